#pragma once

#include "arguments.hpp"

namespace gatefuse::python {

// Any call of the C ABI, with its tensors and quants by name. If it needs a workspace and has none,
// it does nothing and returns the bytes needed.
size_t run_named_call(const char* function, const nb::dict& tensors, const nb::dict& quants,
                      const nb::tuple& options, const nb::tuple& context);

}  // namespace gatefuse::python
