#include "cuda/quantize/steps.cuh"

namespace gatefuse::cuda {
namespace {

__global__ void update_scales_kernel(const __grid_constant__ ScaleUpdate update) {
  take_turn();
  const int64_t tensor = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (tensor < update.count) update.run(tensor);
}

}  // namespace

cudaError_t update_scales(const ScaleUpdate& update, const Queue& queue) {
  return launch(update_scales_kernel, update, dim3(ceil_div<int64_t>(update.count, kWarpSize)),
                kWarpSize, queue);
}

}  // namespace gatefuse::cuda
