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

// Fills kCount / 4 words, or half as many for FP4.
template <int kCount>
GF_DEVICE void encode_words(Dtype format, const float* values, float multiplier, uint32_t* words) {
  float scaled[kCount];
  GF_UNROLL
  for (int i = 0; i < kCount; ++i) scaled[i] = values[i] * multiplier;

  const auto each_word = [&](auto encode_four) {
    GF_UNROLL
    for (int word = 0; word < kCount / 4; ++word) words[word] = encode_four(scaled + 4 * word);
  };
  if (format == Dtype::kE4M3) {
    each_word([](const float* x) {
      return encode_fp8_pair<Dtype::kE4M3>(x[0], x[1]) | encode_fp8_pair<Dtype::kE4M3>(x[2], x[3])
                                                             << 16;
    });
  } else if (format == Dtype::kE5M2) {
    each_word([](const float* x) {
      return encode_fp8_pair<Dtype::kE5M2>(x[0], x[1]) | encode_fp8_pair<Dtype::kE5M2>(x[2], x[3])
                                                             << 16;
    });
  } else if (format == Dtype::kInt8) {
    // int8 scales are always found from the data, so nothing exceeds 127. A NaN gives zero.
    each_word([](const float* x) {
      uint32_t word = 0;
      GF_UNROLL
      for (int i = 0; i < 4; ++i)
        word |= static_cast<uint32_t>(__float2int_rn(x[i]) & 0xFF) << 8 * i;
      return word;
    });
  } else {
    GF_UNROLL
    for (int first = 0; first < kCount; first += 8) {
      uint32_t word = 0;
      GF_UNROLL
      for (int i = first + 7; i >= first; --i) {
        word = __funnelshift_l(bits_of(scaled[i]), word, 1) * 8 + e2m1_magnitude(scaled[i]);
      }
      words[first / 8] = math::is_nan(multiplier) ? 0 : word;
    }
  }
}

}  // namespace gatefuse::cuda
