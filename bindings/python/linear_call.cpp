#include "linear_call.hpp"

#include <cstring>
#include <functional>

#include "dictionaries.hpp"

namespace gatefuse::python {
namespace {

using Call = std::function<gf_status(const gf_context*)>;

Call bind_forward(named::Structs& structs, const gf_options& options, gf_linear_options& linear) {
  linear.x_scales = structs.scales("x");
  linear.w_scales = structs.scales("w_gate");
  linear.w_up_scales = structs.scales("w_up");
  linear.preact = structs.output("preact");
  return std::bind_front(gf_linear_forward, structs.tensor("x"), structs.tensor("w_gate"),
                         structs.tensor("w_up"), structs.output("y"), &options, &linear);
}

Call bind_backward(named::Structs& structs, gf_options& options, gf_linear_options& linear,
                   const float& alpha, const float& beta) {
  options.y = structs.output("y");
  linear.x_scales = structs.scales("dy");
  linear.w_scales = structs.scales("w");
  linear.source = structs.tensor("source");
  linear.device_alpha = structs.tensor("alpha");
  linear.device_beta = structs.tensor("beta");
  if (linear.device_alpha == nullptr) linear.alpha = &alpha;
  if (linear.device_beta == nullptr) linear.beta = &beta;
  return std::bind_front(gf_linear_backward, structs.tensor("dy"), structs.tensor("w"),
                         structs.tensor("gate"), structs.tensor("up"), structs.output("dgate"),
                         structs.output("dup"), &options, &linear);
}

}  // namespace

nb::tuple run_linear_call(bool backward, const nb::dict& tensors, const nb::dict& quants,
                          const nb::tuple& given_options, const nb::tuple& settings,
                          const nb::tuple& given_context, bool run, bool forced) {
  Dictionaries structs(tensors, quants);
  gf_options options = read_options(given_options);
  structs.add_side_tensors(options);
  gf::LinearOptions linear;
  linear.kernel = nb::cast<int32_t>(settings[0]);
  linear.depth_slices = nb::cast<int32_t>(settings[1]);
  const auto alpha = nb::cast<float>(settings[2]);
  const auto beta = nb::cast<float>(settings[3]);
  linear.zero_dead_rows = nb::cast<bool>(settings[4]) ? 1 : 0;
  const Call call = backward ? bind_backward(structs, options, linear, alpha, beta)
                             : bind_forward(structs, options, linear);

  gf::Context context = read_context(given_context);
  gf_plan plan{sizeof(gf_plan)};
  context.plan = &plan;
  const gf_status status = call(&context);
  if (status == GF_UNSUPPORTED)
    return nb::make_tuple(false, 0, 0, 0, std::strchr(gf_last_error(), ' ') + 1);
  gf::check(status);
  if (plan.faster == 0 && !forced)
    return nb::make_tuple(false, 0, 0, 0, "for this shape, the fused kernel is no faster.");

  run = run && (structs.add_workspace(context) || plan.workspace_bytes == 0);
  if (run) {
    context.plan = nullptr;
    const nb::gil_scoped_release unlocked;
    gf::check(call(&context));
  }
  return nb::make_tuple(run, plan.kernel, plan.depth_slices, plan.workspace_bytes, "");
}

}  // namespace gatefuse::python
