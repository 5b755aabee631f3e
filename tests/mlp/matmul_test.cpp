// The layer works with whatever a matmul can do, uses it, and stops when it fails.

#include <gmock/gmock.h>

#include "cases.hpp"
#include "oracle.hpp"

namespace {

using LentMatmul = OnEachDevice;

LayerCase unfused_case(Form form, DLDevice device) {
  LayerCase c = full_case(form, device);
  c.path = GF_PATH_UNFUSED;
  return c;
}

TEST_P(LentMatmul, EveryCombinationOfFeatures) {
  for (int64_t features = 0; features <= kAllMatmulFeatures; ++features) {
    for (const Form form : kForms) {
      // The emulator is slow, and experts have no use for these two.
      if (!on_cpu() && form != Form::kDense && (features & (GF_MATMUL_BIAS | GF_MATMUL_FP8)) != 0)
        continue;
      LayerCase c = full_case(form, device(), features % 3 == 0 ? gf::kBF16 : gf::kF16);
      c.features = features;
      c.path = GF_PATH_UNFUSED;
      c.save = kTrainingSaves[features / 4 % 3];
      if (form == Form::kDense && c.save == GF_SAVE_INPUT) c.chunk_tokens = 2;
      check_layer(c);
    }
  }
}

TEST_P(LentMatmul, Fp8WithEachOtherFeature) {
  for (const int64_t other : {0, +GF_MATMUL_HALF, +GF_MATMUL_WIDE, +GF_MATMUL_BIAS}) {
    LayerCase c = fp8_case(device());
    c.tokens = {2};
    c.layout = GF_LAYOUT_UNGATED;
    c.biases = true;
    c.save = GF_SAVE_NOTHING;
    for (const int64_t fp8 : {0, +GF_MATMUL_FP8}) {
      c.features = other | fp8;
      check_layer(c);
    }
  }
}

int64_t features_used_by(LayerCase c) {
  c.features = kAllMatmulFeatures;
  c.path = GF_PATH_UNFUSED;
  Layer layer(c);
  layer.forward();
  layer.backward();
  return layer.matmul.features_used;
}

TEST_P(LentMatmul, FeaturesSpareTheConversions) {
  LayerCase c = full_case(Form::kDense, device(), gf::kBF16);
  EXPECT_EQ(features_used_by(c), GF_MATMUL_HALF | GF_MATMUL_BIAS);
  c.save = GF_SAVE_INPUT;
  c.chunk_tokens = 1;
  EXPECT_NE(features_used_by(c) & GF_MATMUL_WIDE, 0);
  EXPECT_EQ(features_used_by(fp8_case(device())), GF_MATMUL_FP8);
}

TEST_P(LentMatmul, MayAllocateTheGradientsOfExpertsWeights) {
  int allocating = 0;
  for (const Form form : kForms) {
    for (const gf_layout layout : {GF_LAYOUT_SPLIT, GF_LAYOUT_HALVES, GF_LAYOUT_PAIRS}) {
      for (const bool transposed : {false, true}) {
        LayerCase c = full_case(form, device(), gf::kBF16);
        c.layout = layout;
        c.transposed = transposed;
        c.outputs = 24;  // a size that a grouped GEMM takes
        c.features = kAllMatmulFeatures;
        SCOPED_TRACE(c);
        Layer layer(c);
        if (layer.backward_plan().mlp.matmul_allocates == 0) continue;
        ++allocating;
        layer.forward();
        for (const Part part : {kWGate, kWUp, kWDown}) {
          if (DLTensor* const gradient = layer.gradient_field(part)) gradient->data = nullptr;
        }
        layer.backward(transposed ? Pass::kStaged : Pass::kWhole);
        expect_right_results(layer, oracle(layer));
      }
    }
  }
  // Only a GPU's matmul gets row_offsets.
  EXPECT_EQ(allocating > 0, !on_cpu());
}

TEST_P(LentMatmul, SeesOneDeviceForPinnedOrManagedMemory) {
  for (const Form form : kForms) {
    Layer layer(unfused_case(form, device()));
    for (GuardedTensor* tensor : {&layer.inputs[kX].value(), &layer.gradients[kWUp].value()})
      tensor->get()->device.device_type = on_cpu() ? kDLCUDAHost : kDLCUDAManaged;
    layer.forward();
    layer.backward();
    expect_right_results(layer, oracle(layer));
  }
}

TEST_P(LentMatmul, AFailureEndsTheCallAtOnce) {
  for (const Form form : kForms) {
    Layer layer(unfused_case(form, device()));
    for (const bool backward : {false, true}) {
      SCOPED_TRACE(testing::Message() << layer.c << ", backward " << backward);
      NaiveMatmul& matmul = layer.matmul;
      const auto call = [&](int failing_call) {
        matmul.calls = 0;
        matmul.failing_call = failing_call;
        backward ? layer.prepare_backward() : layer.prepare_forward();
        return backward ? layer.call_backward() : layer.call_forward();
      };
      ASSERT_EQ(call(-1), GF_OK);
      const int calls = matmul.calls;
      for (const int failing_call : {0, calls / 2, calls - 1}) {
        EXPECT_EQ(call(failing_call), GF_MATMUL_FAILED);
        EXPECT_THAT(gf_last_error(), testing::HasSubstr("matmul"));
        EXPECT_THAT(gf_last_error(), testing::HasSubstr(std::to_string(NaiveMatmul::kFailure)));
        EXPECT_EQ(matmul.calls, failing_call + 1);
        EXPECT_TRUE(layer.y.guards_are_intact() && layer.workspace.guards_are_intact());
      }
      ASSERT_EQ(call(-1), GF_OK);
    }
    expect_right_results(layer, oracle(layer));
  }
}

INSTANTIATE_TEST_SUITE_P(Mlp, LentMatmul, testing::ValuesIn(host_devices()), device_name);

}  // namespace
