// The launches of the routing kernels.
#pragma once

#include "core/routing/problem.hpp"
#include "cuda/launch.cuh"

namespace gatefuse::cuda {

cudaError_t route(const Sort& problem, const Queue& queue);
cudaError_t route(const ClampOffsets& problem, const Queue& queue);

cudaError_t route(const ListRows& problem, const Queue& queue);
cudaError_t route(const Gather& problem, const Queue& queue);
cudaError_t route(const Combine& problem, const Queue& queue);
cudaError_t route(const WeightGradients& problem, const Queue& queue);

cudaError_t route(const ColumnSums& problem, const Queue& queue);
cudaError_t route(const ClearRows& problem, const Queue& queue);
cudaError_t route(const Blend& problem, const Queue& queue);

}  // namespace gatefuse::cuda
