// A bad call gets a status, and a message that names the cause, before anything is written.

#include <gmock/gmock.h>

#include <cmath>

#include "cases.hpp"

namespace {

using Shape = std::vector<int64_t>;

constexpr DLDevice kCpu{kDLCPU, 0};

// A layer that is ready for one of its passes, and is right until a test spoils it.
class Trial : public Layer {
 public:
  Trial(const LayerCase& given, bool is_backward) : Layer(given), is_backward_(is_backward) {
    if (is_backward) forward();
    is_backward ? prepare_backward() : prepare_forward();
    plan = is_backward ? backward_plan() : forward_plan();
  }

  void expect_refused(const std::string& cause, gf_status status = GF_INVALID_ARGUMENT) {
    SCOPED_TRACE(testing::Message() << c << (is_backward_ ? ", backward" : ", forward"));
    const Contents before = all_memory();
    const int calls = matmul.calls;
    const uint64_t signature = state.signature;
    EXPECT_EQ(is_backward_ ? call_backward() : call_forward(), status) << cause;
    EXPECT_THAT(
        gf_last_error(),
        testing::AllOf(testing::StartsWith(is_backward_ ? "gf_mlp_backward: " : "gf_mlp_forward: "),
                       testing::HasSubstr(cause)));
    EXPECT_TRUE(all_memory() == before) << cause;
    EXPECT_EQ(matmul.calls, calls);
    EXPECT_EQ(state.signature, signature);
  }

  // Puts the field back, so that one test can try several faults.
  template <class Field, class Value>
  void expect_refused(Field& field, Value value, const std::string& cause,
                      gf_status status = GF_INVALID_ARGUMENT) {
    const Field before = std::exchange(field, value);
    expect_refused(cause, status);
    field = before;
  }

  // With each axis one longer, with one more axis, and with a type that nothing takes.
  void expect_header_checked(DLTensor& tensor, const std::string& name) {
    for (int axis = 0; axis < tensor.ndim; ++axis)
      expect_refused(tensor.shape[axis], tensor.shape[axis] + 1, name);
    Shape shape(tensor.shape, tensor.shape + tensor.ndim);
    shape.insert(shape.begin(), 2);
    expect_refused(tensor, *gf::Tensor(tensor.data, tensor.dtype, shape).get(), name);
    expect_refused(tensor.dtype, DLDataType{kDLFloat, 64, 1}, name, GF_UNSUPPORTED);
    expect_refused(tensor.device, DLDevice{kDLCUDA, 0}, name);
  }

  DLTensor& input(Part part) { return *inputs[part].value().get(); }

  gf_plan plan{};

 private:
  Contents all_memory() const {
    Contents memory{y.memory(), dy.memory(), workspace.memory()};
    for (const GuardedTensor& tensor : saved) memory.push_back(tensor.memory());
    for (const Part part : parts()) {
      memory.push_back(inputs[part].value().memory());
      memory.push_back(gradients[part].value().memory());
    }
    return memory;
  }

  bool is_backward_;
};

template <class Check>
void for_each_pass(const LayerCase& c, Check check) {
  for (const bool is_backward : {false, true}) {
    Trial trial(c, is_backward);
    check(trial);
  }
}

template <class Check>
void for_each_form_and_pass(Check check) {
  for (const Form form : kForms) for_each_pass(full_case(form, kCpu), check);
}

TEST(MlpRefusals, InputsOfTheWrongShapeTypeOrDevice) {
  for_each_form_and_pass([](Trial& t) {
    // The others' sizes follow from those of x, w_gate and w_down.
    for (const Part part : t.parts()) {
      if (part == kWUp || part >= kGateBias)
        t.expect_header_checked(t.input(part), kPartNames[part]);
    }
    for (const Part part : {kX, kWGate, kWDown}) {
      if (!t.inputs[part]) continue;
      DLTensor& tensor = t.input(part);
      int64_t& depth = tensor.shape[tensor.ndim - 1];
      t.expect_refused(depth, depth + 1, kPartNames[part]);
      t.expect_refused(tensor.ndim, 0, kPartNames[part]);
      t.expect_refused(tensor.dtype, gf::kF16, kPartNames[part]);
    }
  });
}

TEST(MlpRefusals, OutputsOfTheWrongShapeTypeOrDevice) {
  for (const Form form : kForms) {
    Trial forward(full_case(form, kCpu), false);
    forward.expect_header_checked(*forward.y.get(), "y");
    Trial backward(full_case(form, kCpu), true);
    backward.expect_header_checked(*backward.dy.get(), "dy");
    for (const Part part : backward.parts())
      backward.expect_header_checked(*backward.gradient_field(part), kPartNames[part]);
  }
}

TEST(MlpRefusals, AdaptersThatDoNotFit) {
  LayerCase c = adapted_case(kCpu);
  c.dropout = 0.5;
  for_each_pass(c, [](Trial& t) {
    for (int projection = 0; projection < 3; ++projection) {
      const std::string name =
          std::array{"gate", "up", "down"}[projection] + std::string("_adapter");
      gf_adapter& adapter = t.adapters[projection];
      for (int kind = 0; kind < 3; ++kind)
        t.expect_header_checked(t.input(adapter_part(projection, kind)), name);
      t.expect_header_checked(*t.masks[projection].value().get(), name + ".mask");
      t.expect_refused(adapter.a, nullptr, name + ".a is null");
      t.expect_refused(adapter.b, nullptr, name + ".b is null");
      t.expect_refused(adapter.mask, nullptr, name + ".dropout is 0.5, but its mask is null");
      t.expect_refused(adapter.struct_size, 0, name + ".struct_size");
      for (const double chance : {-0.1, 1.5, double{NAN}})
        t.expect_refused(adapter.dropout, chance, "it must be from 0 to 1");
    }
    t.expect_refused(t.scalings[1], INFINITY, "up_adapter.scaling is inf");
    t.expect_refused(t.mlp.path, GF_PATH_FUSED, "the fused path was asked for", GF_UNSUPPORTED);
  });
  Trial backward(c, true);
  backward.expect_refused(backward.scalings[1], 3, "belong to another plan");
  backward.expect_refused(backward.wanted.up_adapter.b, backward.wanted.up_adapter.a,
                          "up_adapter.b");
  backward.expect_refused(backward.gradient_field(kDownA)->data,
                          backward.masks[0].value().get()->data, "overlaps");

  Trial experts(full_case(Form::kRouted, kCpu), false);
  const gf_adapter* const adapter = backward.adapters.data();
  experts.expect_refused(experts.mlp.gate_adapter, adapter, "with experts", GF_UNSUPPORTED);
  Trial fp8(fp8_case(kCpu), false);
  fp8.expect_refused(fp8.mlp.gate_adapter, adapter, "with fp8", GF_UNSUPPORTED);
  Trial packed({.layout = GF_LAYOUT_HALVES}, false);
  packed.expect_refused(packed.mlp.up_adapter, adapter, "up_adapter is given, but w_up is not");
}

TEST(MlpRefusals, MissingTensors) {
  for_each_form_and_pass([](Trial& t) {
    for (const Part part : {kX, kWGate, kWUp}) {
      t.expect_refused(t.input_field(part), nullptr, kPartNames[part]);
      t.expect_refused(t.input(part).data, nullptr, kPartNames[part]);
    }
    t.expect_refused(t.state.saved[0], nullptr, "saved[0]");
    t.expect_refused(t.saved[0].get()->data, nullptr, "saved[0]");
  });
  Trial t({}, true);
  t.expect_refused(t.wanted.w_down->data, nullptr, "w_down");
  GuardedTensor bias(gf::kF32, {t.c.outputs});
  t.expect_refused(t.wanted.down_bias, bias.get(), "down_bias");
}

TEST(MlpRefusals, MissingStructs) {
  Trial t({}, true);
  const auto expect = [](gf_status status, const char* cause) {
    EXPECT_EQ(status, GF_INVALID_ARGUMENT) << cause;
    EXPECT_THAT(gf_last_error(), testing::HasSubstr(cause));
  };
  expect(gf_mlp_forward(nullptr, t.y.get(), &t.state, &t.context), "mlp is null");
  expect(gf_mlp_forward(&t.mlp, nullptr, &t.state, &t.context), "y is null");
  expect(gf_mlp_forward(&t.mlp, t.y.get(), nullptr, &t.context), "state.saved[0] is null");
  expect(gf_mlp_backward(&t.mlp, nullptr, &t.state, &t.wanted, &t.context), "dy is null");
  expect(gf_mlp_backward(&t.mlp, t.dy.get(), nullptr, &t.wanted, &t.context),
         "state.saved[0] is null");
  expect(gf_mlp_backward(&t.mlp, t.dy.get(), &t.state, nullptr, &t.context), "gradients is null");
  t.expect_refused(t.mlp.struct_size, 0, "mlp.struct_size");
  t.expect_refused(t.state.struct_size, 0, "state.struct_size");
  t.expect_refused(t.wanted.struct_size, 0, "gradients.struct_size");
}

TEST(MlpRefusals, OptionsOutOfRange) {
  for_each_pass({}, [](Trial& t) {
    t.expect_refused(t.mlp.activation.id, 0, "activation");
    t.expect_refused(t.mlp.layout, 6, "layout");
    t.expect_refused(t.mlp.layout, GF_LAYOUT_HALVES, "w_up");
    t.expect_refused(t.mlp.save, 4, "save");
    t.expect_refused(t.mlp.chunk_tokens, -1, "chunk_tokens");
    t.expect_refused(t.mlp.path, 3, "path");
    t.expect_refused(t.mlp.path, GF_PATH_FUSED, "CPU", GF_UNSUPPORTED);
    t.expect_refused(t.mlp.kernel, 99, "kernel");
    t.expect_refused(t.state.stage, -1, "stage");
    t.expect_refused(t.state.stage, t.plan.mlp.stage_count + 1, "stage");
  });
  for_each_pass({.layout = GF_LAYOUT_UNGATED}, [](Trial& t) {
    t.expect_refused(t.mlp.activation, activation_of(Act::kClampedSilu), "clamped_silu");
  });
  for_each_pass({.save = GF_SAVE_FP8}, [](Trial& t) { t.expect_refused(t.mlp.fp8, 1, "128"); });
  for_each_pass(fp8_case(kCpu),
                [](Trial& t) { t.expect_refused(t.mlp.save, GF_SAVE_PREACT, "save"); });
  Trial t({}, true);
  t.state = {};
  t.expect_refused(t.mlp.save, GF_SAVE_NOTHING, "GF_SAVE_NOTHING");
}

TEST(MlpRefusals, RoutingThatDoesNotFit) {
  const GuardedTensor offsets(gf::kInt32, {4});
  const GuardedTensor counts(gf::kInt32, {3});
  const GuardedTensor factors(gf::kF32, {11});
  for_each_pass({.form = Form::kRouted}, [&](Trial& t) {
    t.expect_header_checked(*t.routing.value().get(), "top_k_index");
    t.expect_refused(t.mlp.top_k_weights, nullptr, "top_k_weights");
    t.expect_refused(t.input(kWDown).shape[0], 2, "w_gate is for 3 experts");
    t.expect_refused(t.mlp.row_offsets, offsets.get(), "row_offsets");
    t.expect_refused(t.mlp.row_scale, factors.get(), "row_scale");
  });
  Trial forward({.form = Form::kRouted}, false);  // the backward pass has the saved routes
  forward.expect_refused(forward.mlp.top_k_index, nullptr, "top_k_index");
  forward.expect_refused(forward.routing.value().get()->ndim, 1, "even if k is 1");
  for_each_pass({.form = Form::kSorted}, [&](Trial& t) {
    t.expect_refused(t.routing.value().get()->shape[0], 3, "row_offsets is for 2 experts");
    t.expect_refused(t.mlp.row_counts, counts.get(), "row_counts");
    t.expect_refused(t.mlp.row_offsets, nullptr, "w_gate");
  });
  for_each_pass({.form = Form::kCounted}, [&](Trial& t) {
    const GuardedTensor w_down(gf::kF32, {3, t.c.outputs, t.c.intermediate_size});
    t.expect_refused(t.mlp.w_down, w_down.get(), "row_counts");
    t.expect_refused(t.routing.value().get()->shape[0], 2, "row_counts");
  });
}

TEST(MlpRefusals, ScratchMemoryThatIsShortOrMisaligned) {
  int checked = 0;
  for_each_form_and_pass([&](Trial& t) {
    gf::Context& context = t.context;
    if (t.plan.workspace_bytes == 0) return;
    ++checked;
    t.expect_refused(context.workspace_bytes, context.workspace_bytes - 1, "workspace",
                     GF_WORKSPACE_TOO_SMALL);
    t.expect_refused(context.workspace, nullptr, "workspace", GF_WORKSPACE_TOO_SMALL);
    t.expect_refused(context.workspace, static_cast<char*>(context.workspace) + 8,
                     "multiple of 16");

    if (t.plan.mlp.carry_bytes == 0) return;
    GuardedTensor carry = guarded_bytes(t.plan.mlp.carry_bytes);
    t.state.stage = t.plan.mlp.last_carry_stage;
    t.state.signature = t.plan.mlp.signature;
    t.expect_refused("carry", GF_WORKSPACE_TOO_SMALL);
    t.state.carry = carry.get()->data;
    t.state.carry_bytes = carry.size();
    t.expect_refused(t.state.carry_bytes, carry.size() - 1, "carry", GF_WORKSPACE_TOO_SMALL);
    t.expect_refused(t.state.carry, carry.address(8), "multiple of 16");
    EXPECT_TRUE(carry.is_all_poison());
  });
  EXPECT_GE(checked, 7);  // row_counts writes y and the saved tensor directly
}

TEST(MlpRefusals, NoMatmul) {
  for_each_form_and_pass(
      [](Trial& t) { t.expect_refused(t.context.matmul, nullptr, "matmul", GF_UNSUPPORTED); });
}

TEST(MlpRefusals, SavedTensorsFromAnotherPlan) {
  for (const Form form : kForms) {
    for (const gf_save save : kTrainingSaves) {
      LayerCase c = full_case(form, kCpu);
      c.save = save;
      Trial t(c, true);
      t.expect_refused(t.state.signature, 0, "signature");
      for (size_t i = 0; i < t.saved.size(); ++i) {
        DLTensor& tensor = *t.saved[i].get();
        const std::string name = "saved[" + std::to_string(i) + "]";
        t.expect_refused(tensor.shape[0], tensor.shape[0] - 1, name);
      }
    }
  }
}

// The saved tensors of these have the same shapes and types, so only the signature can tell.
TEST(MlpRefusals, SavedTensorsThatOnlyLookAlike) {
  const std::pair<LayerCase, LayerCase> pairs[]{
      {{.layout = GF_LAYOUT_HALVES}, {.intermediate_size = 32, .layout = GF_LAYOUT_UNGATED}},
      {{.layout = GF_LAYOUT_PAIRS}, {.layout = GF_LAYOUT_PAIRS, .transposed = true}},
      {{.form = Form::kDense}, {.form = Form::kSorted}},
      {{.form = Form::kRouted, .tokens = {6}, .top_k = 2},
       {.form = Form::kRouted, .tokens = {4}, .top_k = 3}}};
  for (const auto& [ours, theirs] : pairs) {
    Trial t(ours, true);
    const Trial other(theirs, true);
    t.expect_refused(t.state, other.state, "signature");
  }
}

TEST(MlpRefusals, OutputsThatOverlap) {
  for (const Form form : kForms) {
    Trial forward(full_case(form, kCpu, gf::kF16), false);  // whose conversions need a workspace
    void*& y = forward.y.get()->data;
    for (void* const other : {forward.input(kX).data, forward.input(kWUp).data,
                              forward.saved[0].get()->data, forward.context.workspace}) {
      forward.expect_refused(y, other, "overlaps");
    }
    forward.expect_refused(forward.y.get()->strides[0], 0, "overlaps itself");
    forward.expect_refused(forward.saved[0].get()->data, forward.input(kWGate).data, "overlaps");
    forward.expect_refused(forward.context.workspace, forward.input(kX).data, "overlaps");

    Trial backward(full_case(form, kCpu), true);
    for (const Part part : backward.parts()) {
      for (void* const other : {backward.input(kWGate).data, backward.dy.get()->data,
                                backward.saved[0].get()->data, backward.context.workspace}) {
        backward.expect_refused(backward.gradient_field(part)->data, other, "overlaps");
      }
    }
    backward.expect_refused(backward.wanted.w_up, backward.wanted.w_gate, "overlaps");
    backward.state.carry_bytes = backward.plan.mlp.carry_bytes;
    backward.expect_refused(backward.state.carry, backward.saved[0].address(4), "overlaps");
    backward.expect_refused(backward.state.carry, backward.input(kX).data, "overlaps");
  }
}

}  // namespace
