// A backward pass computes only the gradients that are asked for, and reads only what they need.

#include "cases.hpp"
#include "oracle.hpp"

namespace {

using Gradients = OnEachDevice;

// By the chain rule, given the saved gate and up. Factors of rows and adapters are always read.
bool reads(Part gradient, Part tensor, gf_save save) {
  if (tensor == kRowScale || tensor == kTopKWeights) return true;
  if (tensor >= kGateA) return true;
  if (gradient == kDownBias || gradient == kDownAdapterBias) return false;
  const bool recomputes = save == GF_SAVE_INPUT;
  switch (tensor) {
    case kX:
      return recomputes || gradient == kWGate || gradient == kWUp || gradient == kGateA ||
             gradient == kUpA;
    case kWGate:
    case kWUp: return recomputes || gradient == kX;
    case kWDown: return gradient != kWDown && gradient < kDownA;
    case kGateBias:
    case kUpBias: return recomputes;
    case kDownBias: return gradient == kTopKWeights;
    default: return true;
  }
}

void check_each_alone(const LayerCase& c) {
  SCOPED_TRACE(c);
  Layer layer(c);
  const Expected expected = oracle(layer);
  layer.forward();
  for (const Part gradient : layer.parts()) {
    SCOPED_TRACE(kPartNames[gradient]);
    layer.want({gradient});
    for (const Part part : layer.parts()) {
      if (!reads(gradient, part, c.save)) layer.inputs[part].value().get()->data = nullptr;
    }
    layer.backward(gradient % 2 == c.save % 2 ? Pass::kStaged : Pass::kWhole);
    for (const Part part : layer.parts()) layer.inputs[part].value().restore_data();
    expect_right_results(layer, expected);
  }
}

TEST_P(Gradients, EachAloneIsRightWithoutTheTensorsThatItDoesNotRead) {
  for (const Form form : kForms) {
    for (const gf_save save : kTrainingSaves) {
      LayerCase c = full_case(form, device(), save == GF_SAVE_PREACT ? gf::kF16 : gf::kF32);
      c.save = save;
      if (save == GF_SAVE_FP8) c.layout = GF_LAYOUT_PAIRS;
      if (save == GF_SAVE_INPUT && form == Form::kDense) c.chunk_tokens = 2;
      check_each_alone(c);
    }
  }
  LayerCase c = fp8_case(device());
  c.biases = true;
  c.layout = GF_LAYOUT_UNGATED;
  check_each_alone(c);
}

TEST_P(Gradients, ChunksDoNotCopyAnXThatTheyDoNotRead) {
  LayerCase c = full_case(Form::kDense, device());
  c.tokens = {2, 3};
  c.input_strides = Strides::kReversed;  // so x is no matrix
  c.save = GF_SAVE_INPUT;
  c.chunk_tokens = 4;
  check_each_alone(c);
}

TEST_P(Gradients, SoIsEachAloneWithAdapters) {
  for (const gf_save save : kTrainingSaves) {
    LayerCase c = adapted_case(device());
    c.save = save;
    c.dropout = 0.25;
    check_each_alone(c);
    if (save != GF_SAVE_INPUT) continue;
    c.chunk_tokens = 2;
    check_each_alone(c);
  }
}

// Counts in GEMMs of one projection's size, since gate and up may share a call and experts may not.
int64_t gemms_for(LayerCase c, const std::vector<Part>& wanted) {
  c.outputs = c.hidden_size;
  c.path = GF_PATH_UNFUSED;
  c.tokens = {4};
  c.top_k = 1;
  c.routing = {0, 1, 2, 2};
  if (c.form == Form::kSorted) c.routing = {0, 1, 2, 4};
  Layer layer(c);
  layer.forward();
  const int64_t each = 4 * c.hidden_size * c.intermediate_size;
  EXPECT_EQ(layer.matmul.multiplications, 3 * each);
  layer.matmul.multiplications = 0;
  layer.want(wanted);
  layer.backward();
  EXPECT_EQ(layer.matmul.multiplications % each, 0);
  return layer.matmul.multiplications / each;
}

TEST_P(Gradients, CostOnlyTheirOwnGemms) {
  const std::pair<std::vector<Part>, int> costs[]{
      {{}, 0},          {{kDownBias}, 0},    {{kWDown}, 1},
      {{kGateBias}, 1}, {{kWGate}, 2},       {{kWUp}, 2},
      {{kX}, 3},        {{kWGate, kWUp}, 3}, {{kX, kWGate, kWUp, kWDown}, 6}};
  for (const Form form : {Form::kDense, Form::kSorted, Form::kRouted}) {
    for (const auto& [wanted, gemms] : costs) {
      LayerCase c = full_case(form, device());
      SCOPED_TRACE(testing::Message() << c << "; " << testing::PrintToString(wanted));
      EXPECT_EQ(gemms_for(c, wanted), gemms);
      c.save = GF_SAVE_INPUT;
      EXPECT_EQ(gemms_for(c, wanted), gemms == 0 ? 0 : gemms + 2);
    }
    EXPECT_EQ(
        gemms_for(full_case(form, device()), {form == Form::kRouted ? kTopKWeights : kRowScale}),
        1);
  }
}

INSTANTIATE_TEST_SUITE_P(Mlp, Gradients, testing::ValuesIn(host_devices()), device_name);

}  // namespace
