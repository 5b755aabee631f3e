// Programmatic dependent launch. Both do nothing before sm_90, or in a launch without it.
#pragma once

namespace gatefuse::ptx {

// Returns once the kernels before this one have finished and their writes are visible.
__device__ __forceinline__ void wait_for_prerequisites() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, up to its own wait.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace gatefuse::ptx
