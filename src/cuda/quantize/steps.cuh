// The steps of a quantizing call, each compiled in a file of its own.
#pragma once

#include "core/quantize/plan.hpp"
#include "core/quantize/scale_update.hpp"
#include "cuda/launch.cuh"

namespace gatefuse::cuda {

// These two launch nothing if the problem has no need of them.
cudaError_t prepare(const QuantizeProblem& problem, const Queue& queue);
cudaError_t finish_sums(const QuantizeProblem& problem, const Sweep& last, const Queue& queue);

cudaError_t sweep_forward(const QuantizeProblem& problem, const Queue& queue, Sweep& last);
cudaError_t sweep_backward(const QuantizeProblem& problem, const Queue& queue, Sweep& last);

cudaError_t update_scales(const ScaleUpdate& update, const Queue& queue);

}  // namespace gatefuse::cuda
