// Layers large enough for several tiles of the kernel with mma.sync, which the emulator runs. So
// the tiles and the epilogues that every main loop shares are tested without a GPU.

#include "../mlp/cases.hpp"
#include "../mlp/oracle.hpp"

namespace {

struct Tiles : testing::Test {
  void SetUp() override {
    if (host_devices().size() == 1) GTEST_SKIP() << "this needs the emulator";
  }

  static LayerCase forced(Form form, DLDataType dtype) {
    LayerCase c = full_case(form, {kDLCUDA, 0}, dtype);
    c.outputs = 40;
    c.path = GF_PATH_FUSED;
    return c;
  }

  // Experts need no matmul at all.
  static void check_alone(const LayerCase& c) {
    SCOPED_TRACE(c);
    Layer layer(c);
    layer.context.matmul = nullptr;
    layer.forward();
    layer.backward();
    expect_right_results(layer, oracle(layer));
  }
};

TEST_F(Tiles, EveryLayoutInBothOrders) {
  int turn = 0;
  for (const gf_layout layout : kLayouts) {
    for (const bool transposed : {false, true}) {
      for (const Form form : kForms) {
        LayerCase c = forced(form, turn++ % 3 == 0 ? gf::kBF16 : gf::kF16);
        c.intermediate_size = 40;
        c.layout = layout;
        c.transposed = transposed;
        c.save = turn % 5 == 0 ? GF_SAVE_INPUT : GF_SAVE_PREACT;
        form == Form::kDense || form == Form::kCounted ? check_layer(c) : check_alone(c);
      }
    }
  }
}

TEST_F(Tiles, SeveralAlongEachAxis) {
  // Tokens, hidden size, intermediate size and outputs.
  const std::array<int64_t, 4> all_sizes[]{
      {300, 8, 8, 8}, {5, 264, 8, 16}, {5, 8, 264, 8}, {5, 16, 8, 264}};
  for (const auto& [tokens, hidden, width, outputs] : all_sizes) {
    for (const bool transposed : {false, true}) {
      LayerCase c = forced(Form::kRouted, gf::kF16);
      c.tokens = {tokens};
      c.hidden_size = hidden;
      c.intermediate_size = width;
      c.outputs = outputs;
      c.experts = 2;
      c.layout = transposed ? GF_LAYOUT_PAIRS : GF_LAYOUT_SPLIT;
      c.transposed = transposed;
      check_alone(c);
    }
  }
}

TEST_F(Tiles, AdaptersAreMoreDepth) {
  int turn = 0;
  for (const gf_layout layout : kLayouts) {
    for (const gf_save save : {GF_SAVE_NOTHING, GF_SAVE_PREACT, GF_SAVE_FP8, GF_SAVE_INPUT}) {
      // With both of the coarse roundings, the oracle's bounds would be too wide to mean anything.
      const bool coarse = ++turn % 3 == 0 && save != GF_SAVE_FP8;
      LayerCase c = adapted_case({kDLCUDA, 0}, coarse ? gf::kBF16 : gf::kF16);
      c.hidden_size = c.outputs = 8;
      c.layout = layout;
      c.save = save;
      c.path = GF_PATH_FUSED;
      if (turn % 3 == 1) c.ranks[turn % 2] = std::nullopt;
      if (turn % 5 == 0) c.ranks = {35, 1, 33}, c.dtype = gf::kF16;
      if (turn % 7 == 0) c.ranks[2] = std::nullopt, c.dropout = 0.25;
      check_layer(c);
    }
  }
}

TEST_F(Tiles, TheScalarLoopTakesAnyTypeSizeAndStride) {
  for (const Strides strides : {Strides::kDense, Strides::kPadded, Strides::kStepped}) {
    LayerCase c =
        full_case(Form::kRouted, {kDLCUDA, 0}, strides == Strides::kDense ? gf::kF32 : gf::kF16);
    c.tokens = {strides == Strides::kDense ? 170 : 9};
    c.hidden_size = strides == Strides::kPadded ? 131 : 19;
    c.intermediate_size = 5;
    c.experts = 2;
    c.input_strides = c.output_strides = strides;
    SCOPED_TRACE(c);
    Layer layer(c);
    layer.forward();
    layer.backward();
    expect_right_results(layer, oracle(layer));
    EXPECT_EQ(layer.matmul.calls, 0);
  }
}

}  // namespace
