// What a layer with quantized weights refuses, and when it leaves the decoding kernel for the
// matmul.

#include <gmock/gmock.h>

#include "../mlp/oracle.hpp"
#include "decoding_layer.hpp"

namespace {

using Refusals = OnEachDevice;
using Choice = OnEachDevice;
using Texts = std::initializer_list<const char*>;

// Three experts, of 128 -> 128 -> 19. It is right until a test spoils it.
class Trial : public DecodingLayer {
 public:
  Trial(const Scheme& scheme, DLDevice device) : DecodingLayer(case_for(device), scheme) {
    prepare_forward();
  }

  // Puts the field back, so that one test can try several faults.
  template <class Field, class Value>
  void expect_refused(Field& field, Value value, Texts texts,
                      gf_status status = GF_INVALID_ARGUMENT) {
    const Field before = std::exchange(field, value);
    EXPECT_EQ(call_forward(), status) << *texts.begin();
    for (const char* const text : texts) EXPECT_THAT(gf_last_error(), testing::HasSubstr(text));
    EXPECT_TRUE(y.is_all_poison());
    EXPECT_TRUE(workspace.is_all_poison());
    field = before;
  }

 private:
  static LayerCase case_for(DLDevice device) {
    LayerCase c = decoding_case(Form::kRouted, device);
    c.hidden_size = c.intermediate_size = 128;
    return c;
  }
};

TEST_P(Refusals, ScalesOfTheWrongShape) {
  Trial trial(kMxFp4, device());
  int64_t* const up = trial.weights(kWUp).scale.value().get()->shape;
  trial.expect_refused(up[2], 3, {"w_up", "scale", "[3, 128, 3]", "must be [3, 128, 4]"});
  trial.expect_refused(up[0], 2, {"w_up", "scale", "must be [3, 128, 4] or [384, 4]"});
  int64_t* const down = trial.weights(kWDown).scale.value().get()->shape;
  trial.expect_refused(down[1], 18, {"w_down", "scale", "must be [3, 19, 4]"});
  trial.expect_refused(trial.weights(kWGate).scales.scale, nullptr, {"w_gate", "scale"});

  Trial blocks(kBlockFp8, device());
  blocks.expect_refused(blocks.weights(kWGate).quant.block_rows, 1,
                        {"w_gate", "scale", "must be [3, 128, 1]"});
  Trial tensor(kTensorFp8, device());
  tensor.expect_refused(tensor.weights(kWDown).global_scale.value().get()->shape[0], 2,
                        {"w_down", "global_scale", "one value, or [3]"});
}

TEST_P(Refusals, ScalesOfTheWrongType) {
  Trial bytes(kMxFp4, device());
  bytes.expect_refused(bytes.weights(kWGate).scale.value().get()->dtype, gf::kF32,
                       {"w_gate", "scale", "float32"}, GF_UNSUPPORTED);
  Trial floats(kInt4, device());
  floats.expect_refused(floats.weights(kWDown).scale.value().get()->dtype, gf::kBytes,
                        {"w_down", "scale", "uint8"}, GF_UNSUPPORTED);
}

TEST_P(Refusals, AGroupThatDoesNotFit) {
  Trial trial(kInt4, device());
  int32_t& group = trial.weights(kWDown).quant.block_columns;
  trial.expect_refused(group, 256, {"w_down", "128 values", "groups of 256", "multiple of 256"});
  trial.expect_refused(group, 48, {"w_down", "1 x 48", "power of two"}, GF_UNSUPPORTED);
  trial.expect_refused(group, 16, {"w_down", "1 x 16", "from 32"}, GF_UNSUPPORTED);
}

TEST_P(Refusals, ZeroPointsThatDoNotFit) {
  Trial trial(kInt4Words, device());
  QuantizedWeights& down = trial.weights(kWDown);
  trial.expect_refused(down.zero_point.value().get()->shape[1], 2,
                       {"w_down", "zero_point", "must be [3, 3, 1]"});
  Trial fp4(kMxFp4, device());
  fp4.expect_refused(fp4.weights(kWUp).scales.zero_point, down.scales.zero_point,
                     {"w_up", "zero_point", "only int4"});
}

TEST_P(Refusals, CodesThatDoNotFit) {
  Trial trial(kNvFp4, device());
  DLTensor& codes = *trial.weights(kWUp).codes.get();
  trial.expect_refused(codes.shape[2], 32, {"w_up", "must be [3, 128, 64]"});
  trial.expect_refused(codes.strides[2], 2, {"w_up", "dense"});
  trial.expect_refused(trial.mlp.transposed, 1, {"w_gate", "transposed"}, GF_UNSUPPORTED);
}

TEST_P(Refusals, AnOutputOnTheScales) {
  Trial trial(kInt4Bytes, device());
  const gf_scales& scales = trial.weights(kWGate).scales;
  trial.expect_refused(trial.y.get()->data, scales.scale->data, {"w_gate", "scale"});
  trial.expect_refused(trial.y.get()->data, scales.zero_point->data, {"w_gate", "zero_point"});
}

TEST_P(Refusals, AGradientOfQuantizedWeights) {
  LayerCase c = decoding_case(Form::kDense, device(), gf::kBF16, kInt4);
  c.save = GF_SAVE_PREACT;
  DecodingLayer layer(c, kInt4, Way::kMatmul);
  layer.forward();
  layer.prepare_backward();
  layer.want({kX, kWDown});
  EXPECT_EQ(layer.call_backward(), GF_INVALID_ARGUMENT);
  EXPECT_THAT(gf_last_error(), testing::HasSubstr("w_down"));
  EXPECT_TRUE(layer.gradients[kX].value().is_all_poison());
}

bool decodes_by_itself(const LayerCase& c, const std::optional<Scheme>& scheme) {
  DecodingLayer layer(c, scheme);
  layer.mlp.kernel = GF_KERNEL_AUTO;
  return layer.forward_plan().kernel == GF_KERNEL_DECODE;
}

TEST_P(Choice, FewRowsForEachExpertDecode) {
  for (const std::optional<Scheme>& scheme : {std::optional<Scheme>(), std::optional(kMxFp4)}) {
    for (const Form form : {Form::kDense, Form::kRouted}) {
      LayerCase c = decoding_case(form, device(), gf::kBF16, scheme);
      EXPECT_TRUE(decodes_by_itself(c, scheme));
      c.tokens = {600};
      EXPECT_FALSE(decodes_by_itself(c, scheme));
    }
  }
  // A GPU has another kernel for dense and plain gate and up alone.
  LayerCase c = decoding_case(Form::kDense, device());
  c.down = false;
  EXPECT_EQ(decodes_by_itself(c, {}), on_cpu());
}

// On a GPU each of these would be a misaligned access, or a wrong result.
TEST_P(Choice, AGpuLeavesWhatItCannotDecodeToTheMatmul) {
  if (on_cpu()) GTEST_SKIP() << "the CPU decodes all of these";
  const auto expect_obstacle = [](DecodingLayer& layer, const char* cause) {
    layer.mlp.path = GF_PATH_FUSED;
    EXPECT_EQ(layer.call_forward(), GF_UNSUPPORTED) << cause;
    EXPECT_THAT(gf_last_error(), testing::HasSubstr(cause));
    layer.mlp.path = GF_PATH_AUTO;
    layer.check();
  };
  const LayerCase usual = decoding_case(Form::kRouted, device(), gf::kBF16, kInt4);
  const auto with = [&](auto field, auto value, const char* cause) {
    LayerCase c = usual;
    c.*field = value;
    DecodingLayer layer(c, kChannelInt4, Way::kMatmul);
    expect_obstacle(layer, cause);
  };
  with(&LayerCase::dtype, gf::kF32, "16-bit tokens");
  with(&LayerCase::hidden_size, 48, "multiple of 16 bytes");
  with(&LayerCase::intermediate_size, 16, "multiple of 16 bytes");
  with(&LayerCase::input_strides, Strides::kPadded, "rows of x");

  DecodingLayer unlike(usual, kInt4Bytes, Way::kMatmul);
  Scheme symmetric = kInt4Bytes;
  symmetric.zero_points = ZeroPoints::kNone;
  unlike.quantize(kWUp, symmetric);
  expect_obstacle(unlike, "w_gate and w_up differ");

  DecodingLayer odd_scales(usual, kNvFp4, Way::kMatmul);
  QuantizedWeights& down = odd_scales.weights(kWDown);
  const std::vector<std::byte> bytes = down.scale.value().bits();
  down.scale = GuardedTensor(gf::kBytes, down.scale.value().shape(), device(), Strides::kPadded);
  for (size_t i = 0; i < bytes.size(); ++i) *down.scale->address(i) = bytes[i];
  expect_obstacle(odd_scales, "NVFP4 scales");

  LayerCase scattered = usual;
  scattered.tokens = {2, 2};
  scattered.input_strides = Strides::kReversed;
  DecodingLayer three_axes(scattered, kInt4, Way::kMatmul);
  expect_obstacle(three_axes, "top_k_index");
}

TEST_P(Choice, PlainWeightsOfAnySizeAndStrideWork) {
  for (const bool transposed : {false, true}) {
    for (const Strides strides : {Strides::kDense, Strides::kPadded, Strides::kStepped}) {
      LayerCase c = decoding_case(Form::kRouted, device(), gf::kF16);
      c.transposed = transposed;
      c.input_strides = strides;
      c.layout = GF_LAYOUT_HALVES;
      c.intermediate_size = strides == Strides::kDense ? 12 : 16;
      c.outputs = 8;
      check_layer(c);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Decode, Refusals, testing::ValuesIn(host_devices()), device_name);
INSTANTIATE_TEST_SUITE_P(Decode, Choice, testing::ValuesIn(host_devices()), device_name);

}  // namespace
