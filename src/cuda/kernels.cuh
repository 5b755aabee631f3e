// The library's kernels, each family compiled in a file of its own.
#pragma once

#include "core/scale_update.hpp"
#include "cuda/launch.cuh"

namespace gatefuse::cuda {

cudaError_t stream_forward(const Problem& problem, const Queue& queue);
cudaError_t stream_backward(const Problem& problem, const Queue& queue);

cudaError_t update_scales(const ScaleUpdate& update, const Queue& queue);

}  // namespace gatefuse::cuda
