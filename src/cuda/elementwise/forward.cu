#include "cuda/elementwise/launch.cuh"
#include "cuda/elementwise/steps.cuh"

namespace gatefuse::cuda {

cudaError_t elementwise_forward(const Problem& problem, const Queue& queue) {
  return launch_stream<Direction::kForward>(problem, queue);
}

}  // namespace gatefuse::cuda
