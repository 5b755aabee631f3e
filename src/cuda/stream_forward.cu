#include "cuda/kernels.cuh"
#include "cuda/stream.cuh"

namespace gatefuse::cuda {

cudaError_t stream_forward(const Problem& problem, const Queue& queue) {
  return launch_stream<Direction::kForward>(problem, queue);
}

}  // namespace gatefuse::cuda
