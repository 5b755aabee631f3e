#include "named_call.hpp"

#include "../named/call.hpp"
#include "dictionaries.hpp"

namespace gatefuse::python {
namespace {

size_t workspace_bytes(const named::Call& call, gf::Context context) {
  gf_plan plan{sizeof(gf_plan)};
  context.plan = &plan;
  gf::check(call(&context));
  return plan.workspace_bytes;
}

}  // namespace

size_t plan_named_call(const char* function, const nb::dict& tensors, const nb::dict& quants,
                       const nb::tuple& given_options) {
  Dictionaries structs(tensors, quants);
  gf_options options = read_options(given_options);
  return workspace_bytes(named::bind_call(function, structs, options), gf::Context());
}

size_t run_named_call(const char* function, const nb::dict& tensors, const nb::dict& quants,
                      const nb::tuple& given_options, const nb::tuple& given_context) {
  Dictionaries structs(tensors, quants);
  gf_options options = read_options(given_options);
  gf::Context context = read_context(given_context);
  const named::Call call = named::bind_call(function, structs, options);
  const nb::gil_scoped_release unlocked;
  if (!structs.add_workspace(context)) {
    if (const size_t needed = workspace_bytes(call, context); needed > 0) return needed;
  }
  gf::check(call(&context));
  return 0;
}

}  // namespace gatefuse::python
