// Casts scaled values to the quantized formats, a 32-bit word at a time.
#pragma once

#include "cuda/fused/site.cuh"

namespace gatefuse::cuda {

template <Dtype kFormat>
GF_DEVICE uint32_t encode_fp8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  return kFormat == Dtype::kE4M3 ? ptx::to_e4m3x2(low, high) : ptx::to_e5m2x2(low, high);
#else
  return encode(low, format_of(kFormat)) | encode(high, format_of(kFormat)) << 8;
#endif
}

// Before Blackwell there is no instruction. The code is 2a up to a = 2, grows by a up to 4, and by
// a / 2 up to 6. Summed in units of the least subnormal, that rounds to nearest even and leaves the
// code as the bits. It all runs on the FMA units, which are twice as many as the integer ones.
GF_DEVICE uint32_t e2m1_magnitude(float value) {
  constexpr float kUnit = 0x1p-149f;
  const float size = fabsf(value);
  float code = __saturatef(size * 0.5f) * (4 * kUnit);
  code = fmaf(__saturatef(fmaf(size, 0.5f, -1)), 2 * kUnit, code);
  return bits_of(fmaf(__saturatef(fmaf(size, 0.5f, -2)), kUnit, code));
}

template <int kCount>
GF_DEVICE void encode_fp4(const float* values, float multiplier, uint32_t* words) {
  GF_UNROLL
  for (int first = 0; first < kCount; first += 8) {
    uint32_t word = 0;
    GF_UNROLL
    for (int i = first + 7; i >= first; --i) {
      const float scaled = values[i] * multiplier;
      word = __funnelshift_l(bits_of(scaled), word, 1) * 8 + e2m1_magnitude(scaled);
    }
    words[first / 8] = math::is_nan(multiplier) ? 0 : word;
  }
}

template <int kCount>
GF_DEVICE void encode_bytes(Dtype format, const float* values, float multiplier, uint32_t* words) {
  const auto by_pairs = [&](auto encode_pair) {
    GF_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      words[i / 4] = encode_pair(values[i] * multiplier, values[i + 1] * multiplier) |
                     encode_pair(values[i + 2] * multiplier, values[i + 3] * multiplier) << 16;
    }
  };
  if (format == Dtype::kE4M3) {
    by_pairs([](float low, float high) { return encode_fp8_pair<Dtype::kE4M3>(low, high); });
  } else if (format == Dtype::kE5M2) {
    by_pairs([](float low, float high) { return encode_fp8_pair<Dtype::kE5M2>(low, high); });
  } else {
    // int8 scales are always found from the data, so nothing exceeds 127. A NaN gives zero.
    by_pairs([](float low, float high) {
      return (__float2int_rn(low) & 0xFFU) | (__float2int_rn(high) & 0xFFU) << 8;
    });
  }
}

}  // namespace gatefuse::cuda
