// The emulated card is not Hopper, so the planner never asks for its kernels.

#include "cuda/gemm/steps.cuh"

cudaError_t gatefuse::cuda::sm90::multiply(const GemmProblem&, const Queue&) {
  return cudaErrorNoKernelImageForDevice;
}
