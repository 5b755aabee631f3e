// A decoder for each quantized format of weights. It makes four pairs of 16-bit floats of eight
// adjacent codes, in their order and exactly: a code stands for its float times kUnit.
//
// Most move a code's bits into the float's fields, where they mean a tiny or subnormal number, and
// then multiply by a power of two. The scales stay out of this, since 16 bits cannot hold them.
// What does enter, such as a zero point, is the group's `key`.
#pragma once

#include "core/decode/weights.hpp"
#include "cuda/pair.cuh"
#include "cuda/ptx/widen.cuh"

namespace gatefuse::cuda {

inline constexpr int kCodes = 8;
using Pairs = uint32_t[kCodes / 2];

template <Dtype kDtype>
struct PairMath {
  static constexpr int kMantissaBits = format_of(kDtype).mantissa_bits;
  static constexpr int kBias = format_of(kDtype).bias;
  static constexpr uint32_t kBoth = 0x00010001;
  static constexpr uint32_t kSigns = 0x8000 * kBoth;

  static GF_DEVICE constexpr uint32_t power(int exponent) {
    return ((exponent + kBias) << kMantissaBits) * kBoth;
  }
  static GF_DEVICE uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    return kDtype == Dtype::kF16 ? ptx::fma_f16x2(a, b, c) : ptx::fma_bf16x2(a, b, c);
  }
  static GF_DEVICE uint32_t times(uint32_t a, uint32_t b) { return fma(a, b, kSigns); }
};

// Nibbles 2i and 2i + 1, each at the bottom of its half. The top bit of a masked byte is zero, so
// its copies clear the rest.
GF_DEVICE uint32_t nibble_pair(uint32_t word, int i) {
  return ptx::permute(word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F, 0x8480 + i * 0x0101);
}

// Bytes 2i and 2i + 1, likewise.
GF_DEVICE uint32_t byte_pair(uint32_t word, int i) {
  return ptx::permute(word, 0, 0x4140 + i * 0x0202);
}

// Weights of the tokens' own type.
struct Plain {
  static constexpr int kBits = 16;
  static constexpr float kUnit = 1;

  static GF_DEVICE void widen(const uint32_t* words, uint32_t /*key*/, Pairs& pairs) {
    GF_UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = words[i];
  }
};

// The bits of an integer up to 255, read as a float, are that many of the least subnormal.
template <Dtype kDtype>
struct Integers {
  using Math = PairMath<kDtype>;
  static constexpr float kUnit = 1 << (Math::kMantissaBits - 1);

  static GF_DEVICE uint32_t key_of(uint32_t zero_point) {
    return Math::times(zero_point * Math::kBoth, Math::power(Math::kBias) | Math::kSigns);
  }
  static GF_DEVICE uint32_t subtract(uint32_t codes, uint32_t key) {
    return Math::fma(codes, Math::power(Math::kBias), key);
  }
};

template <Dtype kDtype>
struct Int4 : Integers<kDtype> {
  static constexpr int kBits = 4;

  static GF_DEVICE void widen(const uint32_t* words, uint32_t key, Pairs& pairs) {
    GF_UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = Int4::subtract(nibble_pair(words[0], i), key);
  }
};

template <Dtype kDtype>
struct Int8 : Integers<kDtype> {
  static constexpr int kBits = 8;

  static GF_DEVICE void widen(const uint32_t* words, uint32_t /*key*/, Pairs& pairs) {
    GF_UNROLL
    for (int i = 0; i < 4; ++i)
      pairs[i] = Int8::subtract(byte_pair(words[i / 2] ^ 0x80808080, i % 2), Int8::key_of(128));
  }
};

template <Dtype kDtype>
struct E4M3 {
  using Math = PairMath<kDtype>;
  static constexpr int kBits = 8;
  static constexpr float kUnit = 1;

  // `nans` has all bits set in a half that must become one.
  static GF_DEVICE uint32_t pair(uint32_t word, int i, uint32_t nans) {
    constexpr int kShift = Math::kMantissaBits - 3;
    constexpr uint32_t kFields = (0x7F << kShift) * Math::kBoth | Math::kSigns;
    const uint32_t sign_extended = ptx::permute(word, 0, 0x9180 + i * 0x2222);
    return Math::times((sign_extended << kShift & kFields) | nans, Math::power(Math::kBias - 7));
  }
  // Only a NaN carries into its top bit.
  static GF_DEVICE uint32_t pair(uint32_t word, int i) {
    return pair(word, i, ptx::permute((word & 0x7F7F7F7F) + 0x01010101, 0, 0x9988 + i * 0x2222));
  }
  static GF_DEVICE void widen(const uint32_t* words, uint32_t /*key*/, Pairs& pairs) {
    GF_UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = pair(words[i / 2], i % 2);
  }
};

// For sums, which any NaN of a row spoils, this only makes the first of eight values a NaN.
template <Dtype kDtype>
struct SummedE4M3 : E4M3<kDtype> {
  static GF_DEVICE void widen(const uint32_t* words, uint32_t /*key*/, Pairs& pairs) {
#if __CUDA_ARCH__ >= 890
    if constexpr (kDtype == Dtype::kF16) {
      GF_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = ptx::e4m3x2_to_f16x2(words[i / 2] >> i % 2 * 16);
    } else
#endif
    {
      GF_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = E4M3<kDtype>::pair(words[i / 2], i % 2, 0);
      // Only a NaN carries into its top bit, or into the next byte.
      const auto carries = [](uint32_t word) { return (word + 0x01010101) ^ word; };
      if (((carries(words[0]) | carries(words[1])) & 0x80808080) != 0) pairs[0] = ~0U;
    }
  }
};

// A code is the high byte of an FP16.
template <Dtype kDtype>
struct E5M2 {
  static constexpr int kBits = 8;
  static constexpr float kUnit = 1;

  static GF_DEVICE void widen(const uint32_t* words, uint32_t /*key*/, Pairs& pairs) {
    GF_UNROLL
    for (int i = 0; i < 4; ++i) {
      pairs[i] = ptx::permute(words[i / 2], 0, 0x1404 + i % 2 * 0x2020);
      if constexpr (kDtype == Dtype::kBF16) {
        float values[2];
        unpack_pair<Dtype::kF16>(pairs[i], values);
        pairs[i] = pack_pair<kDtype>(values[0], values[1]);
      }
    }
  }
};

template <Dtype kDtype>
struct E2M1 {
  using Math = PairMath<kDtype>;
  static constexpr int kBits = 4;
  static constexpr float kUnit = 1;

  // The values times 2^(1 - bias). One copy of a nibble gives the sign, and another the magnitude.
  // In BF16 the copies do not overlap, so one multiplication makes both.
  static GF_DEVICE uint32_t fields(uint32_t word, int i) {
    const uint32_t codes = nibble_pair(word, i);
    return kDtype == Dtype::kF16 ? (codes << 12 | codes << 9) & 0x8E008E00
                                 : codes * 0x1040 & 0x81C081C0;
  }

  // In BF16, the same multiplication can apply an E8M0 scale up to this one.
  static constexpr uint32_t kLargestKeyed = 128;
  static constexpr uint32_t kUnscaled = Math::power(Math::kBias - 1);
  static GF_DEVICE uint32_t key_of(uint32_t scale) { return (scale + 126) * (0x80 * Math::kBoth); }

  static GF_DEVICE void widen(const uint32_t* words, uint32_t key, Pairs& pairs) {
    GF_UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = Math::times(fields(words[0], i), key);
  }
};

// Its groups are shorter than one multiply's depth, so here the scale does enter. The product of an
// E2M1 and an E4M3 has six bits and lies between 2^-10 and 2^12, which both types hold exactly.
template <Dtype kDtype>
struct Nvfp4 {
  using Math = PairMath<kDtype>;
  static constexpr int kBits = 4;
  static constexpr float kUnit = 1 << 7;  // keeps the key of the scale 448 finite

  // Of two scale bytes: a half for each.
  static GF_DEVICE uint32_t key_of(uint32_t scales) {
    return Math::times(E4M3<kDtype>::pair(scales, 0), Math::power(Math::kBias - 8));
  }
  // Both halves of `key` are the same here.
  static GF_DEVICE void widen(const uint32_t* words, uint32_t key, Pairs& pairs) {
    GF_UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = Math::times(E2M1<kDtype>::fields(words[0], i), key);
  }
};

}  // namespace gatefuse::cuda
