// Instructions on pairs of narrow floats. Conversions round to nearest, ties to even.
#pragma once

#include <cstdint>

namespace gatefuse::ptx {

__device__ __forceinline__ uint32_t to_bf16x2(float low, float high) {
  uint32_t result;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(low), "f"(high));
  return result;
}

__device__ __forceinline__ uint32_t to_f16x2(float low, float high) {
  uint32_t result;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(low), "f"(high));
  return result;
}

__device__ __forceinline__ void from_f16x2(uint32_t pair, float& low, float& high) {
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(low), "=f"(high)
      : "r"(pair));
}

// The larger magnitude in each half, with any sign. A NaN wins.
template <bool kBf16>
__device__ __forceinline__ uint32_t max_magnitude_x2(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 860
  uint32_t result;
  if constexpr (kBf16) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
#else
  return __vmaxu2(a & 0x7FFF7FFF, b & 0x7FFF7FFF);
#endif
}

__device__ __forceinline__ uint32_t abs_bf16x2(uint32_t pair) {
  uint32_t result;
  asm("abs.bf16x2 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// Rounds once, and keeps subnormals.
__device__ __forceinline__ uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// These two saturate, fill the low 16 bits, and need sm_89.
__device__ __forceinline__ uint32_t to_e4m3x2(float low, float high) {
  uint16_t result;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(result) : "f"(low), "f"(high));
  return result;
}

__device__ __forceinline__ uint32_t to_e5m2x2(float low, float high) {
  uint16_t result;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(result) : "f"(low), "f"(high));
  return result;
}

// These two read the low 16 bits, and need sm_89.
__device__ __forceinline__ uint32_t e4m3x2_to_f16x2(uint32_t pair) {
  uint32_t result;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(static_cast<uint16_t>(pair)));
  return result;
}

__device__ __forceinline__ uint32_t e5m2x2_to_f16x2(uint32_t pair) {
  uint32_t result;
  asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(result) : "h"(static_cast<uint16_t>(pair)));
  return result;
}

}  // namespace gatefuse::ptx
