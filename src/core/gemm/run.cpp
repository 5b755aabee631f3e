#include "core/gemm/run.hpp"

#include <cstdio>

#include "core/abi_struct.hpp"
#include "core/gemm/cost.hpp"
#include "core/gemm/plain.hpp"
#include "core/gemm/plan.hpp"
#include "core/gemm/unfused.hpp"
#include "core/workspace.hpp"

namespace gatefuse {
namespace {

// Why our kernel will not run. If it will, this is null and the problem is planned.
const char* obstacle_to_fusing(const Steps& steps, GemmCall& call, gf_plan* plan) {
  if (call.linear.path == GF_PATH_UNFUSED) return "the caller asked for the unfused path.";
  if (steps.on_cpu()) return "the tensors are on the CPU, where gatefuse has no GEMM.";
  const Card card = steps.card();
  if (const char* const obstacle = choose_kernel(call, card)) return obstacle;
  const GemmProblem& problem = call.problem;
  const bool faster = beats_unfused(problem, card) &&
                      (problem.experts.offsets == nullptr || owns_experts(steps, problem.x.dtype));
  if (!faster && !is_forced(call.linear) && steps.context().matmul != nullptr)
    return problem.kernel == GF_KERNEL_MMA_SYNC ? "the fused kernel has not been measured on this "
                                                  "card. GATEFUSE_MMA_SYNC=1 takes it."
                                                : "for this shape, the fused kernel is no faster.";
  if (plan != nullptr) {
    plan->kernel = problem.kernel;
    plan->depth_slices = static_cast<int32_t>(problem.depth_slices);
    plan->faster = faster ? 1 : 0;
  }
  return nullptr;
}

// A forward GEMM with plain results in place of the quantized ones, which a second kernel writes.
class PlainResults {
 public:
  PlainResults(const Steps& steps, const GemmArguments& given, const GemmCall& call)
      : arguments(given), call_(call), options_(call.options), linear_(call.linear) {
    options_.struct_size = sizeof(options_);
    options_.columnwise_offsets = nullptr;
    linear_.struct_size = sizeof(linear_);
    arguments.options = &options_;
    arguments.linear = &linear_;
    const gf_output** const places[] = {&arguments.outputs[0], &linear_.preact};
    for (int index = 0; index < 2; ++index) {
      if (*places[index] == nullptr || read_struct(*places[index], "y").quant == nullptr) continue;
      const int64_t width =
          int64_t{call.problem.width} * (index == 1 && call.problem.gated ? 2 : 1);
      quantized_[index] = *places[index];
      values_[index] = steps.array(preact_dtype(given), given.rows_shape().with_width(width));
      outputs_[index] = plain_output(values_[index]);
      *places[index] = &outputs_[index];
    }
  }

  explicit operator bool() const { return any_given(quantized_[0], quantized_[1]); }

  void run(Steps& steps) {
    const Stack::Scope scope(steps.workspace);
    for (int index = 0; index < 2; ++index) {
      if (values_[index]) steps.workspace.place(values_[index]);
      outputs_[index] = plain_output(values_[index]);
    }
    run_gemm(steps, arguments);
    for (int index = 0; index < 2; ++index) {
      if (values_[index])
        quantize_result(steps, call_, values_[index], quantized_[index], index == 0);
    }
  }

  GemmArguments arguments;

 private:
  const GemmCall& call_;
  gf_options options_;
  gf_linear_options linear_;
  const gf_output* quantized_[2] = {};  // y and preact
  Array values_[2];
  gf_output outputs_[2] = {};
};

// For results that the epilogue cannot quantize. The bytes are the same. Inlined, its second
// call would lie on the stack under every GEMM.
[[gnu::noinline]] bool run_kernel_then_quantizer(Steps& steps, const GemmArguments& arguments,
                                                 const GemmCall& call, gf_plan* plan,
                                                 Obstacle& obstacle) {
  if (call.problem.backward() || steps.context().matmul == nullptr) return false;
  PlainResults plain(steps, arguments, call);
  if (!plain) return false;
  TensorReader reader(true);
  GemmCall second{reader};
  read_gemm_call(plain.arguments, second);
  if (const char* const reason = obstacle_to_fusing(steps, second, plan)) {
    obstacle.note(reason);
    return false;
  }
  plain.run(steps);
  return true;
}

}  // namespace

void run_gemm(Steps& steps, const GemmArguments& arguments, gf_plan* plan) {
  TensorReader reader(steps.planning());
  GemmCall call{reader};
  read_gemm_call(arguments, call);
  steps.workspace.device = reader.device();
  steps.wishes = {.kernel = call.linear.kernel,
                  .depth_slices = call.linear.depth_slices,
                  .path = call.linear.path};
  if (steps.planning()) {
    call.ledger.check_each_output();
  } else {
    const auto [workspace, bytes] = steps.workspace.rest();
    call.ledger.add_output(scratch_tensor("context.workspace", workspace, bytes));
    call.ledger.check_overlap();
  }

  const char* reason = obstacle_to_fusing(steps, call, plan);
  if (reason == nullptr) return submit_gemm(steps, call.problem);
  Obstacle to_plain;
  if (!run_kernel_then_quantizer(steps, arguments, call, plan, to_plain)) {
    if (to_plain) reason = to_plain.reason();
    if (is_forced(call.linear))
      fail(GF_UNSUPPORTED, "the fused path was asked for, but ", reason, " Leave the path open.");
    if (steps.context().matmul == nullptr)
      fail(GF_UNSUPPORTED, reason, " Such a call needs context.matmul, which is null.");
    (call.problem.backward() ? unfused_backward : unfused_forward)(steps, arguments, call);
  }
  if (plan != nullptr) std::snprintf(plan->reason, sizeof(plan->reason), "%s", reason);
}

bool would_fuse(const Steps& steps, const GemmArguments& arguments) {
  if (steps.on_cpu()) return is_forced(*arguments.linear);
  TensorReader reader(true);
  GemmCall call{reader};
  read_gemm_call(arguments, call);
  return is_forced(call.linear) || obstacle_to_fusing(steps, call, nullptr) == nullptr;
}

void run_single_gemm(const GemmArguments& arguments, const gf_context& context, gf_plan& plan) {
  Steps rehearsal(context, {});
  run_gemm(rehearsal, arguments, &plan);
  plan.workspace_bytes = rehearsal.workspace.peak();
  if (context.plan != nullptr) return;
  Steps steps(context, rehearsal.workspace.device, plan.workspace_bytes);
  run_gemm(steps, arguments);
}

}  // namespace gatefuse
