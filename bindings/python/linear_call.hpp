#pragma once

#include "arguments.hpp"

namespace gatefuse::python {

// gf_linear_forward or gf_linear_backward, as python/gatefuse/_native.pyi describes. Python has a
// fallback, so a call that no kernel takes is an outcome here, and not an exception.
nb::tuple run_linear_call(bool backward, const nb::dict& tensors, const nb::dict& quants,
                          const nb::tuple& options, const nb::tuple& settings,
                          const nb::tuple& context, bool run, bool forced);

}  // namespace gatefuse::python
