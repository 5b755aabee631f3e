#include "named_call.hpp"

#include <functional>
#include <string_view>

#include "structs.hpp"

namespace gatefuse::python {
namespace {

using Call = std::function<gf_status(const gf_context*)>;

Call bind_call(std::string_view function, Structs& structs, gf_options& options) {
  const auto tensor = [&](std::string_view name) { return structs.tensor(name); };
  structs.add_side_tensors(options);
  if (function == "update_scale") {
    return std::bind_front(gf_update_scale, tensor("scale"), tensor("amax"), tensor("history"),
                           structs.quant("scale"), structs.quant_extra("scale"));
  }
  if (function == "dequantize")
    return std::bind_front(gf_dequantize, tensor("gate"), structs.scales("gate"), tensor("y"),
                           &options);
  options.gate_scales = structs.scales("gate");
  options.up_scales = structs.scales("up");
  if (function == "quantize")
    return std::bind_front(gf_quantize, tensor("gate"), structs.output("y"), &options);
  if (function == "forward")
    return std::bind_front(gf_forward, tensor("gate"), tensor("up"), structs.output("y"), &options);
  options.dy_scales = structs.scales("dy");
  options.y = structs.output("y");
  return std::bind_front(gf_backward, tensor("dy"), tensor("gate"), tensor("up"),
                         structs.output("dgate"), structs.output("dup"), &options);
}

}  // namespace

size_t run_named_call(const char* function, const nb::dict& tensors, const nb::dict& quants,
                      const nb::tuple& given_options, const nb::tuple& given_context) {
  Structs structs(tensors, quants);
  gf_options options = read_options(given_options);
  gf::Context context = read_context(given_context);
  const Call call = bind_call(function, structs, options);
  const nb::gil_scoped_release unlocked;
  if (!structs.add_workspace(context)) {
    gf_plan plan{sizeof(gf_plan)};
    context.plan = &plan;
    gf::check(call(&context));
    if (plan.workspace_bytes > 0) return plan.workspace_bytes;
    context.plan = nullptr;
  }
  gf::check(call(&context));
  return 0;
}

}  // namespace gatefuse::python
