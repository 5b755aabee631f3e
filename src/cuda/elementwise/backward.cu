#include "cuda/elementwise/launch.cuh"
#include "cuda/elementwise/steps.cuh"

namespace gatefuse::cuda {

cudaError_t elementwise_backward(const Problem& problem, const Queue& queue) {
  return launch_stream<Direction::kBackward>(problem, queue);
}

}  // namespace gatefuse::cuda
