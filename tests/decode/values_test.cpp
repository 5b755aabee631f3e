// Whole layers against the oracle: each format, layout and kind of rows, decoded or not.

#include <cmath>

#include "decoding_layer.hpp"

namespace {

using Values = OnEachDevice;

constexpr std::array kDecodedForms{Form::kDense, Form::kSorted, Form::kRouted};
constexpr std::array kHalfTypes{gf::kBF16, gf::kF16};

// A GPU has one kernel for up to 16 tokens, and others that take more at a time.
constexpr std::array kFewAndMany{3, 21};

template <class List>
auto in_turn(const List& list, size_t turn) {
  return list[turn % list.size()];
}

TEST_P(Values, EachSchemeDecodes) {
  size_t turn = 0;
  for (Scheme scheme : kSchemes) {
    for (const DLDataType dtype : kHalfTypes) {
      for (const int64_t tokens : kFewAndMany) {
        LayerCase c = decoding_case(in_turn(kDecodedForms, ++turn), device(), dtype, scheme);
        c.layout = in_turn(kLayouts, turn);
        c.tokens = {tokens};
        c.experts = 2;
        scheme.shared = turn % 7 < 3;
        DecodingLayer(c, scheme).check();
      }
    }
  }
}

TEST_P(Values, EachSchemeGoesThroughTheMatmul) {
  size_t turn = 0;
  for (Scheme scheme : kSchemes) {
    for (const DLDataType dtype : kFloatTypes) {
      LayerCase c = decoding_case(in_turn(kForms, ++turn), device(), dtype, scheme);
      c.layout = in_turn(kLayouts, turn);
      c.experts = 2;
      scheme.shared = turn % 7 < 3;
      DecodingLayer(c, scheme, Way::kMatmul).check();
    }
  }
}

TEST_P(Values, PlainWeightsDecodeInEachLayout) {
  size_t turn = 0;
  for (const gf_layout layout : kLayouts) {
    for (const bool transposed : {false, true}) {
      for (const Form form : kDecodedForms) {
        LayerCase c = decoding_case(form, device(), in_turn(kHalfTypes, ++turn / 2));
        c.layout = layout;
        c.transposed = transposed;
        c.tokens = {in_turn(kFewAndMany, turn)};
        c.outputs = transposed ? 72 : 19;
        c.act = layout == GF_LAYOUT_PAIRS ? Act::kClampedSilu : Act::kSilu;
        c.shared_biases = turn % 5 == 0;
        if (turn % 3 == 0) c.side_dtype = gf::kF32;
        DecodingLayer(c, {}).check();
      }
    }
  }
}

TEST_P(Values, AnyWidthDecodes) {
  for (const int64_t width : {1, 7, 9, 33}) {
    for (const std::optional<Scheme>& scheme :
         {std::optional<Scheme>(), std::optional(kInt4Words)}) {
      for (const int64_t tokens : kFewAndMany) {
        LayerCase c = decoding_case(Form::kSorted, device(), gf::kF16);
        c.hidden_size = scheme ? 128 : 8;
        c.intermediate_size = width;
        c.tokens = {tokens};
        c.layout = width % 4 == 1 ? GF_LAYOUT_HALVES : GF_LAYOUT_PAIRS;
        c.down = false;
        DecodingLayer(c, scheme).check();
      }
    }
  }
  LayerCase c = decoding_case(Form::kDense, device());
  c.layout = GF_LAYOUT_PAIRS;
  c.transposed = true;
  c.intermediate_size = 36;
  c.down = false;
  DecodingLayer(c, {}).check();
}

// Each warp then has several steps, and the last of all is cut short.
TEST_P(Values, LongRowsDecode) {
  for (const int64_t tokens : {2, 9, 20}) {
    LayerCase c = decoding_case(tokens < 20 ? Form::kDense : Form::kSorted, device());
    c.experts = 1;
    c.tokens = {tokens};
    c.intermediate_size = 8;
    c.down = false;
    c.hidden_size = 4096 + 256 + 32;
    for (const Scheme& scheme : {kMxFp4, kNvFp4, kInt4Bytes, kChannelInt4})
      DecodingLayer(c, scheme).check();
    c.hidden_size = 2048 + 128;
    DecodingLayer(c, kInt4Words).check();
    c.hidden_size = 2048 + 128 + 16;
    DecodingLayer(c, kBlockFp8).check();
    c.hidden_size = 1024 + 64 + 8;
    for (const bool transposed : {false, true}) {
      c.transposed = transposed;
      DecodingLayer(c, {}).check();
    }
  }
}

TEST_P(Values, AnyNumberOfTokensDecodes) {
  for (const Form form : kDecodedForms) {
    for (const int64_t tokens : {1, 8, 9, 16, 17, 33, 41, 49, 57, 70, 80, 90}) {
      LayerCase c = decoding_case(form, device());
      c.hidden_size = c.intermediate_size = 32;
      c.experts = 2;
      c.tokens = {tokens};
      DecodingLayer(c, kMxFp4).check();
    }
  }
}

// A GPU's blocks then have several groups of rows, which share their tokens.
TEST_P(Values, ManyRowsOfWeightsDecode) {
  for (const int64_t tokens : {5, 12, 40}) {
    for (const std::optional<Scheme>& scheme :
         {std::optional<Scheme>(), std::optional(kBlockFp8)}) {
      LayerCase c = decoding_case(Form::kSorted, device(), gf::kBF16, scheme);
      c.tokens = {tokens};
      c.experts = 1;
      c.intermediate_size = 1040;
      c.transposed = !scheme && tokens == 12;
      c.down = false;
      DecodingLayer(c, scheme).check();
    }
  }
}

// In BF16, a GPU takes another way through each step that has a scale above 2.
TEST_P(Values, LargeMxScalesMixWithSmallOnes) {
  for (const int64_t tokens : {3, 12, 21, 60}) {
    LayerCase c = decoding_case(Form::kSorted, device(), gf::kBF16, kMxFp4);
    c.tokens = {tokens};
    c.experts = 1;
    c.hidden_size = 800;
    c.down = false;
    DecodingLayer layer(c, kMxFp4);
    layer.weights(kWUp).set_scale(5, 300, 129);
    layer.weights(kWUp).set_scale(20, 790, 128);
    layer.check();
  }
}

TEST_P(Values, WeightsMayDifferInTheirSchemes) {
  LayerCase c = decoding_case(Form::kRouted, device(), gf::kBF16, kMxFp4);
  for (const Way way : {Way::kDecode, Way::kMatmul}) {
    DecodingLayer only_down(c, {}, way);
    only_down.quantize(kWDown, kInt4);
    only_down.check();
    DecodingLayer two_schemes(c, kMxFp4, way);
    two_schemes.quantize(kWDown, kBlockFp8);
    two_schemes.check();
  }
  DecodingLayer only_up(c, {}, Way::kMatmul);
  only_up.quantize(kWUp, kNvFp4);
  only_up.check();
}

TEST_P(Values, OutputsMayHaveAnyStrides) {
  for (const Strides strides : {Strides::kPadded, Strides::kReversed, Strides::kBackwards}) {
    for (const Form form : kDecodedForms) {
      LayerCase c = decoding_case(form, device());
      c.output_strides = strides;
      c.down = form == Form::kRouted || strides != Strides::kReversed;
      DecodingLayer(c, {}).check();
    }
  }
}

TEST_P(Values, SizesThatCannotBeDecodedStillWork) {
  for (const Scheme& scheme : {kBlockFp8, kMxFp4, kNvFp4, kChannelInt4}) {
    LayerCase c = decoding_case(Form::kRouted, device());
    c.hidden_size = 38;
    c.intermediate_size = 134;  // more than one piece of the matmul
    c.experts = 2;
    DecodingLayer(c, scheme, Way::kMatmul).check();
  }
}

// With sums that are exact, the two ways hand the activation the same gates and ups.
TEST_P(Values, EachActivationHasTheBitsOfTheMatmulsWay) {
  for (int32_t index = 0; index < gf_activation_count(); ++index) {
    gf_activation_info info{sizeof(info)};
    gf::check(gf_activation_describe(index, &info));
    SCOPED_TRACE(info.name);
    LayerCase c = bare_case(4, 8, 16, gf::kF16, device());
    c.layout = GF_LAYOUT_SPLIT;
    std::vector<Layer::Contents> results;
    for (const Way way : {Way::kDecode, Way::kMatmul}) {
      DecodingLayer layer(c, {}, way);
      layer.mlp.activation = {info.id, info.param_count};
      std::copy_n(std::array{1.5f, 0.75f, 0.25f}.data(), info.param_count,
                  layer.mlp.activation.params);
      for (const Part part : {kX, kWGate, kWUp}) {
        GuardedTensor& input = layer.inputs[part].value();
        for (int64_t i = 0; i < input.size(); ++i) input.set(i, std::round(input.at(i) * 8) / 8);
      }
      layer.want({});
      layer.run();
      results.push_back(layer.result_bits());
    }
    EXPECT_TRUE(results[0] == results[1]);
  }
}

TEST_P(Values, TheStagesDecodeByThemselves) {
  for (const Form form : kDecodedForms) {
    DecodingLayer layer(decoding_case(form, device(), gf::kBF16, kInt4), kInt4);
    layer.check();
    const auto whole = layer.y.bits();
    layer.forward(Pass::kStaged);
    EXPECT_TRUE(layer.y.bits() == whole);
  }
}

TEST_P(Values, AllButQuantizedWeightsHaveGradients) {
  size_t turn = 0;
  for (const Scheme& scheme : kSchemes) {
    LayerCase c =
        decoding_case(in_turn(kForms, turn), device(), in_turn(kFloatTypes, turn), scheme);
    ++turn;
    c.layout = in_turn(kLayouts, turn);
    c.save = turn / 4 == 1 ? GF_SAVE_INPUT : GF_SAVE_PREACT;
    c.experts = 2;
    DecodingLayer layer(c, scheme, Way::kMatmul);
    ASSERT_NE(layer.wanted.x, nullptr);
    layer.check();
  }
}

INSTANTIATE_TEST_SUITE_P(Decode, Values, testing::ValuesIn(host_devices()), device_name);

}  // namespace
