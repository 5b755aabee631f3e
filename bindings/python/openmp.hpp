#pragma once

#include "gatefuse/gatefuse.h"

namespace gatefuse::python {

// Runs tasks on the OpenMP threads that the process already has. Null if it has no such runtime.
//
// PyTorch's threads spin for milliseconds after each of its operators, so a second pool would
// compete with them for the cores.
gf_parallel_for openmp_parallel_for();

}  // namespace gatefuse::python
