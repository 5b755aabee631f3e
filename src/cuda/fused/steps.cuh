// The steps of a fused call, each compiled in a file of its own.
#pragma once

#include "core/fused_plan.hpp"
#include "cuda/launch.cuh"

namespace gatefuse::cuda {

// These two launch nothing if the problem has no need of them.
cudaError_t prepare(const FusedProblem& problem, const Queue& queue);
cudaError_t finish_sums(const FusedProblem& problem, const Sweep& last, const Queue& queue);

cudaError_t sweep_forward(const FusedProblem& problem, const Queue& queue, Sweep& last);
cudaError_t sweep_backward(const FusedProblem& problem, const Queue& queue, Sweep& last);

}  // namespace gatefuse::cuda
