// The two directions of a plain call, each compiled in a file of its own.
#pragma once

#include "core/elementwise/problem.hpp"
#include "cuda/launch.cuh"

namespace gatefuse::cuda {

cudaError_t elementwise_forward(const Problem& problem, const Queue& queue);
cudaError_t elementwise_backward(const Problem& problem, const Queue& queue);

}  // namespace gatefuse::cuda
