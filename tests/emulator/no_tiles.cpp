// The emulated card is not Hopper, so the planner never asks for its kernels.

#include "cuda/linear/steps.cuh"

cudaError_t gatefuse::cuda::multiply_tiles(const LinearProblem&, const Queue&) {
  return cudaErrorNoKernelImageForDevice;
}
