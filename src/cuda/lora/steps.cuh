// The launches of LoRA's kernels.
#pragma once

#include "core/lora/problem.hpp"
#include "cuda/launch.cuh"

namespace gatefuse::cuda {

cudaError_t launch_lora(const Reduce& problem, const Queue& queue);
cudaError_t launch_lora(const AddParts& problem, const Queue& queue);
cudaError_t launch_lora(const Expand& problem, const Queue& queue);

}  // namespace gatefuse::cuda
