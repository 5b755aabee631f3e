// The launches of a matrix product, in order. Those that have nothing to do launch nothing.
#pragma once

#include "core/linear/problem.hpp"
#include "cuda/launch.cuh"

namespace gatefuse::cuda {

// Tiles the experts, and clears the padding of scales.
cudaError_t prepare_linear(const LinearProblem& problem, const Queue& queue);

// One of these two. There is at least one token.
cudaError_t decode(const LinearProblem& problem, const Queue& queue);
cudaError_t multiply_tiles(const LinearProblem& problem, const Queue& queue);

// Adds up the parts of the sums, and zeroes dead rows.
cudaError_t finish_linear(const LinearProblem& problem, const Queue& queue);

}  // namespace gatefuse::cuda
