#include "cuda/kernels.cuh"
#include "gatefuse/cuda/stream.cuh"

namespace gatefuse::cuda {

cudaError_t stream_forward(const Problem& problem, const Queue& queue) {
  return launch_stream<math::All, Direction::kForward>(problem, queue);
}

}  // namespace gatefuse::cuda
