#include "operators.hpp"

#include <algorithm>

#include "lender.hpp"

namespace gatefuse::torch {
namespace {

constexpr std::array kGradients{
    &gf_mlp_gradients::x,         &gf_mlp_gradients::w_gate,    &gf_mlp_gradients::w_up,
    &gf_mlp_gradients::w_down,    &gf_mlp_gradients::gate_bias, &gf_mlp_gradients::up_bias,
    &gf_mlp_gradients::down_bias, &gf_mlp_gradients::row_scale, &gf_mlp_gradients::top_k_weights};
constexpr size_t kGradientCount = kGradients.size() + 9;  // with those of three adapters

bool is_weight(size_t index) { return index >= 1 && index <= 3; }

// After the operands come `save`, the settings and the tables, and then each operator's own
// arguments.
constexpr size_t kOwn = kOperands.size() + 3;

// A checkpoint that is mapped from its file can leave a tensor between two elements' addresses.
void align(Tensor& tensor, DLTensor& described) {
  described = tensor.describe();
  if (reinterpret_cast<uintptr_t>(described.data) % std::max(described.dtype.bits / 8, 1) == 0)
    return;
  Value stack[] = {std::move(tensor).give(), 0};
  if (!call("aten::clone", "", stack))
    throw std::runtime_error(
        "gatefuse could not copy a misaligned tensor, and PyTorch has logged why.");
  tensor = Tensor::take(stack[0]);
  described = tensor.describe();
}

// It points into itself.
struct Layer : Settings {
  explicit Layer(const Value* stack) : Layer(stack, take_tensors(stack[kOwn - 1])) {}

  std::array<Tensor, kOperands.size()> tensors;
  std::array<DLTensor, kOperands.size()> described{};

 private:
  Layer(const Value* stack, std::vector<Tensor> tables)
      : Settings(static_cast<int64_t>(stack[kOwn - 3]), take_numbers(stack[kOwn - 2]),
                 describe(tables)),
        owned_(std::move(tables)) {
    std::transform(stack, stack + tensors.size(), tensors.begin(), Tensor::take_optional);
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (!tensors[index]) continue;
      align(tensors[index], described[index]);
      this->*kOperands[index] = &described[index];
    }
  }

  static std::vector<DLTensor> describe(std::vector<Tensor>& tensors) {
    std::vector<DLTensor> result(tensors.size());
    for (size_t index = 0; index < tensors.size(); ++index) align(tensors[index], result[index]);
    return result;
  }

  std::vector<Tensor> owned_;
};

// One direction of a layer.
class Call {
 public:
  explicit Call(const Value* stack) : layer(stack), lender(layer.described[0].device) {}

  [[nodiscard]] Tensor allocate(const gf_buffer& buffer) const {
    return lender.empty(buffer.dtype, buffer.ndim, buffer.shape);
  }

  void set_saved(std::span<const Tensor> tensors, const gf_mlp_plan& plan) {
    for (size_t index = 0; index < tensors.size(); ++index) {
      saved_.at(index) = tensors[index].describe();
      state.saved[index] = &saved_[index];
    }
    state.signature = plan.signature;  // autograd has kept them with these very settings
  }

  void set_carry(const Tensor& tensor) {
    const DLTensor described = tensor.describe();
    state.carry = described.data;
    state.carry_bytes = described.dtype.bits / 8;
    for (int axis = 0; axis < described.ndim; ++axis) state.carry_bytes *= described.shape[axis];
  }

  // The workspace lasts only as long as the stage.
  template <class Function>
  void run(int64_t stage, const gf_plan& plan, Function function) {
    gf_context& context = lender.context;
    state.stage = stage;
    context.workspace_bytes =
        stage == 0 ? plan.workspace_bytes : plan.mlp.stage_workspace_bytes[stage - 1];
    const Tensor workspace =
        context.workspace_bytes > 0 ? lender.bytes(context.workspace_bytes) : Tensor();
    context.workspace = workspace ? workspace.data() : nullptr;
    lender.check(function(&context));
  }

  // Returns y, unless more stages are to come.
  Tensor run_forward(int64_t stage, const gf_plan& plan) {
    Tensor y = stage != 1 ? allocate(plan.mlp.y) : Tensor();
    const DLTensor described = y ? y.describe() : DLTensor{};
    run(stage, plan, [&](const gf_context* context) {
      return gf_mlp_forward(&layer, y ? &described : nullptr, &state, context);
    });
    return y;
  }

  Layer layer;
  Lender lender;
  gf::MlpState state;

 private:
  std::array<DLTensor, GF_MLP_MAX_SAVED> saved_{};
};

void forward(Value* stack) {
  const bool whole = stack[kOwn] != 0;
  Call call(stack);
  const gf_plan plan = gf::plan_mlp_forward(call.layer, call.lender.context);
  std::vector<Tensor> results(1 + plan.mlp.saved_count);
  for (size_t index = 1; index < results.size(); ++index)
    results[index] = call.allocate(plan.mlp.saved[index - 1]);
  call.set_saved(std::span(results).subspan(1), plan.mlp);
  if (whole) {
    results[0] = call.run_forward(0, plan);
  } else {
    call.set_carry(results[0] = call.lender.bytes(plan.mlp.carry_bytes));
    call.run_forward(1, plan);
  }
  stack[0] = give_tensors(std::move(results));
}

void down(Value* stack) {
  const std::vector<Tensor> given = take_tensors(stack[kOwn]);
  Call call(stack);
  const gf_plan plan = gf::plan_mlp_forward(call.layer, call.lender.context);
  call.set_carry(given.at(0));
  call.set_saved(std::span(given).subspan(1), plan.mlp);
  stack[0] = call.run_forward(2, plan).give();
}

// Calls visit(its place in the plan, its place among the arguments, the operand, its gradient) for
// each operand that the layer has and that can have one. The tables count after the operands.
template <class Visitor>
void for_each_gradient(const Layer& layer, gf_mlp_gradients& gradients, Visitor visit) {
  size_t index = 0;
  for (; index < kGradients.size(); ++index) {
    if (const DLTensor* const operand = layer.*kOperands[index])
      visit(index, index, *operand, gradients.*kGradients[index]);
  }
  const auto visit_adapter = [&](const gf_adapter* given, gf_adapter_gradients& own) {
    const gf_adapter adapter = given != nullptr ? *given : gf_adapter{};
    for (const auto& [operand, gradient] :
         {std::pair(adapter.a, &own.a), std::pair(adapter.b, &own.b),
          std::pair(adapter.bias, &own.bias)}) {
      if (operand != nullptr)
        visit(index, kOperands.size() + layer.index_of(operand), *operand, *gradient);
      ++index;
    }
  };
  visit_adapter(layer.gate_adapter, gradients.gate_adapter);
  visit_adapter(layer.up_adapter, gradients.up_adapter);
  visit_adapter(layer.down_adapter, gradients.down_adapter);
}

void backward(Value* stack) {
  const Tensor dy_tensor = Tensor::take(stack[kOwn]);
  const std::vector<Tensor> saved = take_tensors(stack[kOwn + 1]);
  const Value wanted = stack[kOwn + 2];
  const bool overwrite = stack[kOwn + 3] != 0;
  Call call(stack);
  const DLTensor dy = dy_tensor.describe();

  // Until its stage, a gradient has only its operand's type and shape.
  std::array<DLTensor, kGradientCount> described{};
  gf::MlpGradients gradients;
  for_each_gradient(
      call.layer, gradients,
      [&](size_t index, size_t argument, const DLTensor& operand, DLTensor*& gradient) {
        if ((wanted >> argument & 1) == 0) return;
        described[index] = {nullptr, operand.device, operand.ndim, operand.dtype, operand.shape};
        gradient = &described[index];
      });
  const gf_plan whole_plan = gf::plan_mlp_backward(call.layer, dy, gradients, call.lender.context);
  const gf_mlp_plan& plan = whole_plan.mlp;
  call.set_saved(saved, plan);
  Tensor carry = overwrite ? saved.at(0).share() : call.lender.bytes(plan.carry_bytes);
  call.set_carry(carry);

  std::vector<Tensor> results(kGradientCount);
  for (int64_t stage = 1; stage <= plan.stage_count; ++stage) {
    for (size_t index = 0; index < results.size(); ++index) {
      if (plan.gradient_stages[index] != stage || (plan.matmul_allocates != 0 && is_weight(index)))
        continue;
      DLTensor& gradient = described[index];
      results[index] = call.lender.empty(gradient.dtype, gradient.ndim, gradient.shape);
      gradient.data = results[index].data();
    }
    call.run(stage, whole_plan, [&](const gf_context* context) {
      return gf_mlp_backward(&call.layer, &dy, &call.state, &gradients, context);
    });
    for (size_t index = 0; index < results.size(); ++index) {
      if (plan.gradient_stages[index] == stage && !results[index])
        results[index] = call.lender.take_result(described[index].data);
    }
    call.lender.release_results();
    if (stage == plan.last_carry_stage) carry = {};
  }
  std::erase_if(results, [](const Tensor& each) { return !each; });
  stack[0] = give_tensors(std::move(results));
}

// PyTorch makes a RuntimeError of every exception. By these words errors.py knows a ValueError.
template <void (*kKernel)(Value*)>
void kernel(Value* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  try {
    kKernel(stack);
  } catch (const gf::Error& error) {
    if (error.status() == GF_INVALID_ARGUMENT || error.status() == GF_UNSUPPORTED)
      throw std::runtime_error(std::string("Refused by ") + error.what());
    throw std::runtime_error(error.what());
  }
}

}  // namespace

void implement_operators() {
  load_abi();
  implement("mlp_forward", kernel<forward>);
  implement("mlp_down", kernel<down>);
  implement("mlp_backward", kernel<backward>);
}

}  // namespace gatefuse::torch
