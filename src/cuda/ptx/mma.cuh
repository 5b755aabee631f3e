// A warp's multiply, from sm_80 on, and what feeds it.
#pragma once

#include <cstdint>

namespace gatefuse::ptx {

// sums[16 x 8] += a[16 x 16] b[16 x 8].
template <bool kBf16>
__device__ __forceinline__ void mma(float* sums, const uint32_t (&a)[4], const uint32_t* b) {
#define GF_MMA(type)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kBf16) {
    GF_MMA("bf16");
  } else {
    GF_MMA("f16");
  }
#undef GF_MMA
}

// Of an 8 x 8 matrix of 16-bit values, of which each lane has a pair.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace gatefuse::ptx
