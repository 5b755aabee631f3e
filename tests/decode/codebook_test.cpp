// Weights with a codebook, as bitsandbytes stores NF4 and FP4.

#include <gmock/gmock.h>

#include <random>

#include "../core/elements.hpp"
#include "../mlp/cases.hpp"
#include "../mlp/oracle.hpp"

namespace {

using Codebooks = OnEachDevice;
using Shape = std::vector<int64_t>;

// Random, and with so few bits in each factor that FP32 holds the values exactly.
struct CodebookWeights {
  CodebookWeights(const Shape& shape, int32_t block, bool nested, DLDevice device)
      : shape(shape),
        codes(gf::kBytes, {shape[0], shape[1] / 2}, device),
        scale(nested ? gf::kBytes : gf::kF32, {pieces(shape[0] * shape[1], block)}, device),
        values(gf::kF32, {16}, device),
        scale_values(gf::kF32, {256}, device),
        scale_factors(gf::kF32, {pieces(scale.size(), 256)}, device),
        scale_offset(gf::kF32, {}, device) {
    std::mt19937 random(shape[0]);
    for (GuardedTensor* const each : {&values, &scale_values, &scale_factors, &scale_offset}) {
      for (int64_t i = 0; i < each->size(); ++i) each->set(i, (random() % 31 - 15.5) / 32);
    }
    for (int64_t i = 0; i < codes.size(); ++i) *codes.address(i) = static_cast<std::byte>(random());
    for (int64_t i = 0; i < scale.size(); ++i) {
      if (nested) *scale.address(i) = static_cast<std::byte>(random());
      if (!nested) scale.set(i, (1 + random() % 31) / 32.0);
    }
    quant.block_columns = block;
    codebook.values = values.get();
    if (!nested) return;
    codebook.scale_values = scale_values.get();
    codebook.scale_factors = scale_factors.get();
    codebook.scale_offset = scale_offset.get();
  }

  double value(int64_t index) const {
    const auto byte = static_cast<int>(*codes.address(index / 2));
    const int64_t block = index / quant.block_columns;
    const double own = codebook.scale_values == nullptr
                           ? scale.at(block)
                           : scale_values.at(static_cast<int>(*scale.address(block))) *
                                     scale_factors.at(block / 256) +
                                 scale_offset.at(0);
    return values.at(index % 2 == 0 ? byte / 16 : byte % 16) * own;
  }

  gf_status dequantize(GuardedTensor& y) const {
    return gf_dequantize(codes.get(), &scales, y.get(), nullptr, nullptr);
  }

  Shape shape;
  GuardedTensor codes, scale, values, scale_values, scale_factors, scale_offset;
  gf::Quant quant{GF_RECIPE_BLOCK, GF_FORMAT_CODEBOOK};
  gf_codebook codebook{sizeof(gf_codebook)};
  gf_scales scales{.struct_size = sizeof(gf_scales),
                   .quant = &quant,
                   .scale = scale.get(),
                   .codebook = &codebook};
};

TEST_P(Codebooks, DequantizeWithBlocksThatRunOnBetweenRows) {
  for (const Shape& shape : {Shape{1, 2}, {5, 26}, {9, 64}, {7, 1064}, {130, 136}}) {
    for (const DLDataType dtype : kFloatTypes) {
      for (const bool nested : {false, true}) {
        const CodebookWeights weights(shape, nested ? 32 : 64, nested, device());
        GuardedTensor y(dtype, shape, device());
        ASSERT_EQ(weights.dequantize(y), GF_OK) << gf_last_error();
        for (int64_t i = 0; i < y.size(); ++i)
          ASSERT_EQ(y.at(i), FloatFormat(dtype).round(weights.value(i))) << shape[1] << ": " << i;
        EXPECT_TRUE(y.guards_are_intact());
      }
    }
  }
}

TEST_P(Codebooks, TrainAdaptersInPieces) {
  for (const gf_layout layout : {GF_LAYOUT_SPLIT, GF_LAYOUT_PAIRS}) {
    LayerCase c = adapted_case(device());
    c.layout = layout;
    c.tokens = {3};
    c.hidden_size = 136;
    c.intermediate_size = 130;
    SCOPED_TRACE(c);
    Layer layer(c);
    std::array<std::optional<CodebookWeights>, 3> weights;
    const std::array fields{&layer.mlp.w_gate_scales, &layer.mlp.w_up_scales,
                            &layer.mlp.w_down_scales};
    for (const Part part : {kWGate, kWUp, kWDown}) {
      if (!layer.inputs[part]) continue;
      GuardedTensor& plain = *layer.inputs[part];
      const auto& own = weights[part - kWGate].emplace(plain.shape(), 64, part != kWUp, device());
      for (int64_t i = 0; i < plain.size(); ++i) plain.set(i, own.value(i));
      layer.input_field(part) = own.codes.get();
      layer.gradient_field(part) = nullptr;
      *fields[part - kWGate] = &own.scales;
    }
    layer.forward();
    layer.backward();
    expect_right_results(layer, oracle(layer));
  }
}

TEST_P(Codebooks, WhatDoesNotFitIsNamed) {
  CodebookWeights weights({8, 64}, 64, true, device());
  GuardedTensor y(gf::kF32, weights.shape, device());
  const auto expect_refused = [&](auto& field, auto value, const char* cause) {
    const auto before = std::exchange(field, value);
    EXPECT_NE(weights.dequantize(y), GF_OK) << cause;
    EXPECT_THAT(gf_last_error(), testing::HasSubstr(cause));
    EXPECT_TRUE(y.is_all_poison());
    field = before;
  };
  expect_refused(weights.scales.codebook, nullptr, "x.codebook is null");
  expect_refused(weights.codebook.scale_offset, nullptr, "x.codebook.scale_offset is null");
  expect_refused(weights.values.get()->shape[0], 15, "values has shape [15]; it must be [16]");
  expect_refused(weights.scale.get()->shape[0], 7, "x.scale has shape [7]; it must be [8]");
  expect_refused(weights.scale.get()->dtype, gf::kF32, "it must be int8 or uint8");
  expect_refused(weights.quant.block_columns, 48, "a power of two");
  expect_refused(weights.quant.recipe, GF_RECIPE_TOKEN, "goes with the block recipe");
  expect_refused(weights.quant.format, GF_FORMAT_INT4, "the format is not GF_FORMAT_CODEBOOK");
  expect_refused(weights.values.get()->data, y.get()->data, "overlaps");
}

INSTANTIATE_TEST_SUITE_P(Decode, Codebooks, testing::ValuesIn(host_devices()), device_name);

}  // namespace
