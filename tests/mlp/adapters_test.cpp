// Dense layers with LoRA adapters, against the oracle.

#include "cases.hpp"
#include "oracle.hpp"

namespace {

using Adapters = OnEachDevice;

TEST_P(Adapters, EachLayoutTypeAndSave) {
  int turn = 0;
  for (const gf_layout layout : kLayouts) {
    for (const DLDataType dtype : kFloatTypes) {
      for (const gf_save save : {GF_SAVE_NOTHING, GF_SAVE_PREACT, GF_SAVE_FP8, GF_SAVE_INPUT}) {
        LayerCase c = adapted_case(device(), dtype);
        c.layout = layout;
        c.save = save;
        c.biases = ++turn % 3 == 0;
        c.dropout = turn % 5 < 2 ? 0.25 : 0;
        c.transposed = turn % 7 < 2;
        check_layer(c);
      }
    }
  }
}

TEST_P(Adapters, OnAnyOfTheProjections) {
  for (unsigned present = 1; present < 8; ++present) {
    for (const double dropout : {0.0, 0.5}) {
      LayerCase c = adapted_case(device());
      for (int projection = 0; projection < 3; ++projection) {
        if ((present >> projection & 1) == 0) c.ranks[projection].reset();
      }
      c.dropout = dropout;
      check_layer(c);
      c.down = false;
      check_layer(c);
    }
  }
}

TEST_P(Adapters, OfAnyTypeOnAnyMatmul) {
  for (const DLDataType dtype : kFloatTypes) {
    for (const DLDataType own : kFloatTypes) {
      for (const int64_t features : {0, +GF_MATMUL_HALF | GF_MATMUL_BIAS,
                                     +GF_MATMUL_HALF | GF_MATMUL_WIDE | GF_MATMUL_ALLOCATES}) {
        LayerCase c = adapted_case(device(), dtype);
        c.adapter_dtype = own;
        c.features = features;
        c.row_scale = features == 0;
        c.dropout = features == 0 ? 0 : 0.5;
        check_layer(c);
      }
    }
  }
}

TEST_P(Adapters, AnySizeRankAndStride) {
  for (const Strides strides : {Strides::kPadded, Strides::kReversed, Strides::kStepped}) {
    LayerCase c = adapted_case(device());
    c.tokens = {2, 3};
    c.hidden_size = 7;
    c.intermediate_size = 133;
    c.ranks = {1, 40, 0};
    c.dropout = 0.1;
    c.input_strides = c.output_strides = strides;
    check_layer(c);
  }
  LayerCase c = adapted_case(device());
  c.dropout = 1;
  check_layer(c);
  c.tokens = {0};
  check_layer(c);
}

// The emulated card takes our kernels only when it is asked to.
TEST_P(Adapters, OnOurOwnThinKernels) {
  int turn = 0;
  for (const gf_layout layout : {GF_LAYOUT_SPLIT, GF_LAYOUT_SWAPPED, GF_LAYOUT_UNGATED}) {
    for (const gf_save save : {GF_SAVE_PREACT, GF_SAVE_INPUT}) {
      LayerCase c = adapted_case(device(), ++turn % 3 == 0 ? gf::kF16 : gf::kBF16);
      c.path = on_cpu() ? GF_PATH_AUTO : GF_PATH_FUSED;
      c.layout = layout;
      c.save = save;
      c.tokens = {turn == 1 ? 70 : 19};
      c.hidden_size = turn == 1 ? 520 : 16;
      c.outputs = 8;
      c.ranks = {turn % 2 == 0 ? 17 : 3, 32, 8};
      if (save == GF_SAVE_INPUT) c.chunk_tokens = 10;
      if (turn % 3 == 1) c.dropout = 0.25, c.ranks[2].reset();
      if (turn == 2) c.adapter_dtype = gf::kF32;
      check_layer(c);
    }
  }
}

TEST_P(Adapters, InChunks) {
  for (const int64_t chunk_tokens : {2, 4}) {
    for (const DLDataType dtype : {gf::kF32, gf::kF16}) {
      LayerCase c = adapted_case(device(), dtype);
      c.layout = chunk_tokens == 2 ? GF_LAYOUT_PAIRS : GF_LAYOUT_SPLIT;
      c.save = GF_SAVE_INPUT;
      c.chunk_tokens = chunk_tokens;
      c.dropout = 0.25;
      check_layer(c);
    }
  }
}

TEST_P(Adapters, StagesGiveTheBitsOfAWholePass) {
  for (const gf_save save : kTrainingSaves) {
    LayerCase c = adapted_case(device(), gf::kBF16);
    c.save = save;
    c.dropout = 0.25;
    SCOPED_TRACE(c);
    Layer whole(c);
    Layer staged(c);
    whole.forward();
    whole.backward();
    staged.forward(Pass::kStaged);
    staged.backward(Pass::kStaged, save == GF_SAVE_PREACT);
    EXPECT_TRUE(staged.result_bits() == whole.result_bits());
  }
}

INSTANTIATE_TEST_SUITE_P(Mlp, Adapters, testing::ValuesIn(host_devices()), device_name);

}  // namespace
