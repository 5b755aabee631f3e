// Widens two FP8 values, which is exact.
#pragma once

#include "core/formats.hpp"
#include "cuda/launch.cuh"
#include "cuda/ptx/convert.cuh"

namespace gatefuse::cuda {

// They are the low 16 bits of `bytes`.
template <Dtype kFormat>
GF_DEVICE void decode_fp8_pair(uint32_t bytes, float* values) {
#if __CUDA_ARCH__ >= 890
  ptx::from_f16x2(
      kFormat == Dtype::kE4M3 ? ptx::e4m3x2_to_f16x2(bytes) : ptx::e5m2x2_to_f16x2(bytes),
      values[0], values[1]);
#else
  values[0] = decode(bytes & 0xFF, format_of(kFormat));
  values[1] = decode(bytes >> 8 & 0xFF, format_of(kFormat));
#endif
}

}  // namespace gatefuse::cuda
