// Starts a kernel on a stream.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "cuda/ptx/dependency.cuh"

#define GF_DEVICE __device__ __forceinline__

#ifdef __CUDA_ARCH__
#define GF_NO_UNROLLING _Pragma("unroll 1")
#else
#define GF_NO_UNROLLING
#endif

namespace gatefuse::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = ~0U;

GF_DEVICE uint32_t lane_id() { return threadIdx.x % kWarpSize; }

// The most dynamic shared memory that a kernel for all cards asks for. With its static arrays, that
// stays within the 99 KiB that every card from sm_80 on has.
inline constexpr int kMaxSharedBytes = 96 << 10;

// Every kernel calls this before it touches global memory. Releasing the next kernel only after the
// wait keeps that one from running beside the one before this.
GF_DEVICE void take_turn() {
  ptx::wait_for_prerequisites();
  ptx::launch_dependents();
}

struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 1;
  // Only for kernels compiled for sm_90 or later: older code lacks the wait, and would race.
  bool dependent_launch = false;
};

template <class Arguments>
cudaError_t launch(void (*kernel)(Arguments), const Arguments& arguments, dim3 blocks, int threads,
                   const Queue& queue, int shared_bytes = 0, unsigned cluster_blocks = 1) {
  if (shared_bytes > (40 << 10)) {  // the default limit is 48 KiB, static arrays included
    const cudaError_t status = cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                                                    cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                    std::max(shared_bytes, kMaxSharedBytes));
    if (status != cudaSuccess) return status;
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (queue.dependent_launch) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {cluster_blocks, 1, 1};
  }
  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = queue.stream;
  config.attrs = attributes;
  config.numAttrs = count;
  return cudaLaunchKernelEx(&config, kernel, arguments);
}

}  // namespace gatefuse::cuda
