// The sums of a split depth, on their way through the workspace. They stay in the order of the
// registers, and are added in the order of the depth, before anything is activated.
#pragma once

#include "cuda/gemm/sm90/tiling.cuh"

namespace gatefuse::cuda::sm90 {

// A thread's first four sums. Its next are a warpgroup further.
template <class T>
GF_DEVICE float4* slice_sums(const GemmProblem& problem, uint32_t pair, uint32_t slice) {
  const size_t tile = size_t{pair} * 2 + blockIdx.x % 2;
  return reinterpret_cast<float4*>(problem.slice_sums + (tile * problem.depth_slices + slice) *
                                                            T::kTileRows * T::kColumns) +
         threadIdx.x % kWarpgroupThreads;
}

template <class T>
GF_DEVICE void store_slice(const typename T::Sums& sums, const GemmProblem& problem, uint32_t pair,
                           uint32_t slice) {
  float4* const target = slice_sums<T>(problem, pair, slice);
  GF_UNROLL
  for (int i = 0; i < T::kSums; i += 4)
    target[i / 4 * kWarpgroupThreads] = {sums[0][i], sums[0][i + 1], sums[0][i + 2],
                                         sums[0][i + 3]};
}

template <class T>
GF_DEVICE void add_slices(typename T::Sums& sums, const GemmProblem& problem, uint32_t pair) {
  GF_NO_UNROLLING
  for (uint32_t slice = 0; slice < problem.depth_slices; ++slice) {
    const float4* const source = slice_sums<T>(problem, pair, slice);
    GF_UNROLL
    for (int i = 0; i < T::kSums; i += 4) {
      const float4 part = source[i / 4 * kWarpgroupThreads];
      sums[0][i] += part.x;
      sums[0][i + 1] += part.y;
      sums[0][i + 2] += part.z;
      sums[0][i + 3] += part.w;
    }
  }
}

}  // namespace gatefuse::cuda::sm90
