#include "core/mlp/run.hpp"

#include "core/abi_struct.hpp"
#include "core/mlp/backward.hpp"
#include "core/mlp/call.hpp"
#include "core/mlp/forward.hpp"
#include "core/mlp/plan.hpp"
#include "core/workspace.hpp"

namespace gatefuse::mlp {
namespace {

// One call: its checks, its rehearsal and its stages.
class Call {
 public:
  Call(const gf_mlp* given, Direction direction, const gf_mlp_state* given_state,
       const gf_context& context, gf_plan& plan)
      : checker(given, direction, context.plan != nullptr),
        state(given_state != nullptr ? read_struct(given_state, "state") : gf_mlp_state{}),
        saved(checker.read_saved(state, planned_saved(layer(), checker.device()))),
        context_(context),
        plan_(plan) {
    describe_buffers(layer(), saved, plan.mlp);
  }

  [[nodiscard]] const Layer& layer() const { return checker.layer(); }
  [[nodiscard]] bool planning() const { return context_.plan != nullptr; }

  // Whether this call runs that stage, which counts from 0.
  [[nodiscard]] bool runs(int stage) const { return state.stage == 0 || state.stage == stage + 1; }

  void require_signature() const {
    if (state.signature == plan_.mlp.signature || (planning() && state.signature == 0)) return;
    refuse("state.signature is ", state.signature, ", but this layer's is ", plan_.mlp.signature,
           ". The saved tensors belong to another plan, or no forward pass has written them. Pass ",
           "the mlp and the state of one forward pass.");
  }

  // Calls body(pass, stage) for the stages that count, and notes what each needs.
  template <class Body>
  void rehearse(int stages, Body body) {
    if (state.stage < 0 || state.stage > stages)
      refuse("state.stage is ", state.stage, "; it must be from 1 to ", stages, ", or 0 for all.");
    gf_mlp_plan& plan = plan_.mlp;
    plan.stage_count = stages;
    for (int stage = 0; stage < stages; ++stage) {
      if (!planning() && !runs(stage)) continue;
      Steps steps(context_, checker.device());
      Stack carry(checker.device());
      Pass pass(steps, layer(), saved, carry);
      body(pass, stage);
      plan.stage_workspace_bytes[stage] = steps.workspace.peak();
      workspace_bytes_ = std::max(workspace_bytes_, steps.workspace.peak());
      plan.carry_bytes = std::max(plan.carry_bytes, carry.peak());
      if (carry.peak() > 0) plan.last_carry_stage = stage + 1;
    }
    plan_.workspace_bytes = round_up(plan.carry_bytes, Stack::kAlignment) + workspace_bytes_;
  }

  // Once all other tensors have been entered.
  template <class Body>
  void run(Body body) {
    const size_t carry_bytes = plan_.mlp.carry_bytes;
    const bool own_carry = state.stage == 0 && state.carry == nullptr;
    const size_t bytes = own_carry ? plan_.workspace_bytes : workspace_bytes_;
    checker.will_write(checked_workspace(context_, bytes));
    if (!own_carry)
      checker.will_write(
          checked_scratch("state.carry", state.carry, state.carry_bytes, carry_bytes));
    checker.check_overlap();

    Steps steps(context_, checker.device(), bytes);
    void* memory = state.carry;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (own_carry) memory = reinterpret_cast<void*>(steps.workspace.take(carry_bytes));
    for (int stage = 0; stage < plan_.mlp.stage_count; ++stage) {
      if (!runs(stage)) continue;
      const Stack::Scope scope(steps.workspace);
      Stack carry(checker.device(), memory, carry_bytes);
      Pass pass(steps, layer(), saved, carry);
      body(pass, stage);
    }
  }

  Checker checker;
  const gf_mlp_state state;
  const Saved saved;

 private:
  const gf_context& context_;
  gf_plan& plan_;
  size_t workspace_bytes_ = 0;  // beside the carry
};

}  // namespace
}  // namespace gatefuse::mlp

namespace gatefuse {

using namespace mlp;

void run_mlp_forward(const gf_mlp* given, const DLTensor* given_y, gf_mlp_state* state,
                     const gf_context& context, gf_plan& plan) {
  mlp::Call call(given, Direction::kForward, state, context, plan);
  Checker& checker = call.checker;
  if (call.layer().decodes) plan.kernel = GF_KERNEL_DECODE;
  const int stages = forward_stages(call.layer());
  const bool writes_y = call.runs(stages - 1);
  Array y(call.layer().dtype(), call.layer().y_shape(), checker.device());
  y.place(0);
  if (given_y != nullptr || (writes_y && !call.planning()))
    y = checker.read_result(given_y, "y", true);
  const auto body = [&](Pass& pass, int stage) { run_forward_stage(pass, stage, y); };
  call.rehearse(stages, body);
  if (!call.runs(0)) call.require_signature();
  if (call.planning()) return;

  checker.will_read_layer(nullptr);
  if (writes_y) checker.will_write(given_y, "y");
  for (int index = 0; index < GF_MLP_MAX_SAVED; ++index)
    checker.will_write(call.state.saved[index], kSavedNames[index]);
  call.run(body);
  if (state != nullptr && state->struct_size >= offsetof(gf_mlp_state, stage))
    state->signature = plan.mlp.signature;
}

void run_mlp_backward(const gf_mlp* given, const DLTensor* given_dy, const gf_mlp_state* state,
                      const gf_mlp_gradients* given_gradients, const gf_context& context,
                      gf_plan& plan) {
  mlp::Call call(given, Direction::kBackward, state, context, plan);
  Checker& checker = call.checker;
  const Layer& layer = call.layer();
  if (layer.save == GF_SAVE_NOTHING)
    refuse("mlp.save is GF_SAVE_NOTHING, which has no backward pass. Choose what to save.");
  call.require_signature();
  const Array dy = checker.read_result(given_dy, "dy", false);
  const gf_mlp_gradients wanted = read_struct(given_gradients, "gradients");
  const auto slots = slots_of(wanted);
  Gradients gradients = checker.read_gradients(wanted);
  const Stages stages(layer, gradients);
  Steps steps(context, checker.device());
  steps.wishes = layer.wishes;
  const bool allocates = matmul_allocates_gradients(steps, layer, gradients);
  plan.mlp.matmul_allocates = allocates ? 1 : 0;
  for (int slot = 0; slot < kSlotCount; ++slot) {
    if (!gradients[slot]) continue;
    const auto* const place =
        std::ranges::find(stages.list, stage_of(static_cast<Slot>(slot), layer));
    plan.mlp.gradient_stages[slot] = place - stages.list.begin() + 1;
  }
  const auto body = [&](Pass& pass, int stage) {
    run_backward_stage(pass, stages.list[stage], dy, gradients);
  };
  call.rehearse(stages.count, body);
  if (call.planning()) return;

  checker.will_read_layer(&gradients);
  checker.will_read(given_dy, "dy");
  // The carry stands for the saved tensor that it overwrites.
  const bool overwrites = layer.save == GF_SAVE_PREACT && plan.mlp.carry_bytes > 0 &&
                          call.state.carry != nullptr &&
                          call.state.carry == call.saved.preact.data();
  for (int index = overwrites ? 1 : 0; index < GF_MLP_MAX_SAVED; ++index)
    checker.will_read(call.state.saved[index], kSavedNames[index]);
  std::array<bool, kSlotCount> from_matmul{};
  for (int slot = 0; slot < kSlotCount; ++slot) {
    if (!gradients[slot] || !call.runs(plan.mlp.gradient_stages[slot] - 1)) continue;
    from_matmul[slot] = allocates && is_weight(slot) && slots[slot]->data == nullptr;
    from_matmul[slot] ? gradients[slot].unplace()
                      : checker.will_write(slots[slot], kGradientNames[slot]);
  }
  call.run(body);
  for (int slot = 0; slot < kSlotCount; ++slot) {
    if (from_matmul[slot]) slots[slot]->data = gradients[slot].data(), slots[slot]->byte_offset = 0;
  }
}

}  // namespace gatefuse
