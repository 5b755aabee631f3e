#include "cuda/fused/steps.cuh"
#include "cuda/fused/sweeps.cuh"

namespace gatefuse::cuda {

cudaError_t sweep_forward(const FusedProblem& problem, const Queue& queue, Sweep& last) {
  return sweep_with_best_source<Direction::kForward>(problem, queue, last);
}

}  // namespace gatefuse::cuda
