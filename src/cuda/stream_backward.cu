#include "cuda/kernels.cuh"
#include "cuda/stream.cuh"

namespace gatefuse::cuda {

cudaError_t stream_backward(const Problem& problem, const Queue& queue) {
  return launch_stream<Direction::kBackward>(problem, queue);
}

}  // namespace gatefuse::cuda
