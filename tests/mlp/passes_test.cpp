// What a plan describes, and that the way in which a pass is run changes no bit.

#include "../core/elements.hpp"
#include "cases.hpp"
#include "oracle.hpp"

namespace {

using Passes = OnEachDevice;

auto bits_of(const LayerCase& c, Pass pass, bool overwrite_saved = false) {
  Layer layer(c);
  layer.forward(pass);
  if (c.save != GF_SAVE_NOTHING) layer.backward(pass, overwrite_saved);
  return layer.result_bits();
}

void expect_same_bits_in_stages(const LayerCase& c) {
  SCOPED_TRACE(c);
  const auto whole = bits_of(c, Pass::kWhole);
  EXPECT_TRUE(bits_of(c, Pass::kStaged) == whole);
  if (c.device.device_type == kDLCPU) {
    EXPECT_TRUE(bits_of(c, Pass::kWholeWithCarry) == whole);
  }
}

TEST_P(Passes, StagesGiveTheBitsOfAWholePass) {
  size_t turn = 0;
  for (const Form form : kForms) {
    for (const gf_save save : {GF_SAVE_NOTHING, GF_SAVE_PREACT, GF_SAVE_FP8, GF_SAVE_INPUT}) {
      for (const bool odd : {false, true}) {
        LayerCase c = full_case(form, device(), gf::kBF16);
        c.save = save;
        c.layout = kLayouts[turn++ % kLayouts.size()];
        c.transposed = odd;
        c.features = odd ? 0 : kAllMatmulFeatures;
        c.input_strides = c.output_strides = odd ? Strides::kStepped : Strides::kDense;
        if (odd && form == Form::kDense && save == GF_SAVE_INPUT) c.chunk_tokens = 2;
        expect_same_bits_in_stages(c);
      }
    }
  }
  expect_same_bits_in_stages({.down = false, .biases = true, .device = device()});
  expect_same_bits_in_stages(fp8_case(device()));
}

TEST_P(Passes, TheBackwardPassMayOverwriteTheSavedPreact) {
  for (const Form form : kForms) {
    for (const gf_layout layout : {GF_LAYOUT_SPLIT, GF_LAYOUT_PAIRS, GF_LAYOUT_UNGATED}) {
      LayerCase c = full_case(form, device(), layout == GF_LAYOUT_SPLIT ? gf::kBF16 : gf::kF32);
      c.layout = layout;
      c.transposed = layout == GF_LAYOUT_PAIRS;
      SCOPED_TRACE(c);
      const auto kept = bits_of(c, Pass::kWhole);
      EXPECT_TRUE(bits_of(c, Pass::kWhole, true) == kept);
      EXPECT_TRUE(bits_of(c, Pass::kStaged, true) == kept);
    }
  }
}

TEST_P(Passes, WhatIsSavedDoesNotChangeY) {
  for (const Form form : kForms) {
    LayerCase c = full_case(form, device(), gf::kBF16);
    c.tokens = {form == Form::kCounted ? 11
                                       : 99};  // too many to decode, which sums in its own order
    const auto y_with = [&](gf_save save) {
      c.save = save;
      Layer layer(c);
      layer.forward();
      return layer.y.bits();
    };
    const auto inferred = y_with(GF_SAVE_NOTHING);
    for (const gf_save save : kTrainingSaves) EXPECT_TRUE(y_with(save) == inferred) << c;
  }
}

TEST_P(Passes, TheFirstSavedTensorHasGatesAndThenUps) {
  for (const gf_layout layout : {GF_LAYOUT_HALVES, GF_LAYOUT_SWAPPED, GF_LAYOUT_PAIRS}) {
    Layer layer({.dtype = gf::kF16, .layout = layout, .device = device()});
    layer.forward();
    const LayerCase& c = layer.c;
    const int64_t width = c.intermediate_size;
    const Matrix packed =
        times_transposed(Matrix(layer.inputs[kX].value(), c.token_count(), c.hidden_size),
                         Matrix(layer.inputs[kWGate].value(), 2 * width, c.hidden_size));
    Matrix expected = packed;
    for (int64_t row = 0; layout != GF_LAYOUT_HALVES && row < packed.rows; ++row) {
      for (int64_t j = 0; j < width; ++j) {
        expected(row, j) = packed(row, layout == GF_LAYOUT_PAIRS ? 2 * j : width + j);
        expected(row, width + j) = packed(row, layout == GF_LAYOUT_PAIRS ? 2 * j + 1 : j);
      }
    }
    EXPECT_EQ(layer.saved.at(0).shape(), (std::vector{c.token_count(), 2 * width}));
    EXPECT_TRUE(matches(layer.saved[0], expected.values)) << c;
  }
}

TEST_P(Passes, APlanDescribesYAndRunsNothing) {
  for (const Form form : kForms) {
    Layer layer(full_case(form, device(), gf::kF16));
    const gf_buffer y = layer.forward_plan().mlp.y;
    EXPECT_EQ(std::vector(y.shape, y.shape + y.ndim), layer.y.shape());
    EXPECT_TRUE(same_type(y.dtype, gf::kF16));
    layer.want({kWGate});
    const gf_mlp_plan plan = layer.backward_plan().mlp;
    for (int part = 0; part < GF_MLP_MAX_GRADIENTS; ++part)
      EXPECT_EQ(plan.gradient_stages[part] != 0, part == kWGate);
    EXPECT_EQ(layer.matmul.calls, 0);
    EXPECT_TRUE(layer.gradients[kWGate].value().is_all_poison());
  }
}

TEST(SavedBytes, AreThoseOfTheSaveMode) {
  const auto saved_bytes = [](gf_save save) {
    const Layer layer({.tokens = {8}, .intermediate_size = 128, .dtype = gf::kBF16, .save = save});
    const gf_mlp_plan plan = layer.forward_plan().mlp;
    size_t bytes = 0;
    for (int64_t i = 0; i < plan.saved_count; ++i) bytes += gf::bytes_of(plan.saved[i]);
    return bytes;
  };
  EXPECT_EQ(saved_bytes(GF_SAVE_NOTHING), 0);
  EXPECT_EQ(saved_bytes(GF_SAVE_PREACT), 8 * 256 * 2);
  EXPECT_EQ(saved_bytes(GF_SAVE_FP8), 8 * (256 + 2 * sizeof(float)));
  EXPECT_EQ(saved_bytes(GF_SAVE_INPUT), 0);
}

TEST(Chunks, KeepTheMemoryFromGrowingWithTheTokens) {
  const auto bytes_for = [](int64_t tokens) {
    const Layer layer({.tokens = {tokens}, .save = GF_SAVE_INPUT, .chunk_tokens = 8});
    return std::pair(layer.forward_plan().workspace_bytes, layer.backward_plan().workspace_bytes);
  };
  EXPECT_EQ(bytes_for(64), bytes_for(640));
}

INSTANTIATE_TEST_SUITE_P(Mlp, Passes, testing::ValuesIn(host_devices()), device_name);

}  // namespace
