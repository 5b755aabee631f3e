// The conversion instructions, worked out in double precision.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace gatefuse::ptx {

// A float with an IEEE layout.
template <int kExponentBits, int kMantissaBits>
struct SmallFloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kSign = 1U << (kExponentBits + kMantissaBits);
  static constexpr uint32_t kInfinite = kSign - (1U << kMantissaBits);

  static uint32_t encode(double value) {
    if (std::isnan(value)) return kSign - 1;
    const double size = std::min<double>(std::abs(value), 1e39);
    const int exponent = std::max(std::ilogb(size), 1 - kBias);
    const auto steps = static_cast<uint32_t>(std::rint(std::ldexp(size, kMantissaBits - exponent)));
    const uint32_t code = ((exponent + kBias - 1) << kMantissaBits) + steps;
    return std::min(code, kInfinite) | (std::signbit(value) ? kSign : 0);
  }

  static float decode(uint32_t bits) {
    const uint32_t code = bits & (kSign - 1);
    const int field = std::max(static_cast<int>(code >> kMantissaBits), 1);
    const uint32_t steps = code - ((field - 1) << kMantissaBits);
    float size = std::ldexp(static_cast<float>(steps), field - kBias - kMantissaBits);
    if (code >= kInfinite) size = code == kInfinite ? INFINITY : NAN;
    return (bits & kSign) != 0 ? -size : size;
  }
};

using Bf16 = SmallFloat<8, 7>;
using F16 = SmallFloat<5, 10>;

inline uint32_t to_bf16x2(float low, float high) {
  return Bf16::encode(low) | Bf16::encode(high) << 16;
}
inline uint32_t to_f16x2(float low, float high) {
  return F16::encode(low) | F16::encode(high) << 16;
}

template <bool kBf16>
uint32_t max_magnitude_x2(uint32_t a, uint32_t b) {
  return std::max(a & 0x7FFF, b & 0x7FFF) | std::max(a & 0x7FFF0000, b & 0x7FFF0000) |
         ((a ^ b) & 0x80008000);
}

inline uint32_t abs_bf16x2(uint32_t pair) { return pair & 0x7FFF7FFF; }

inline uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const double product = double{Bf16::decode(a >> shift)} * Bf16::decode(b >> shift);
    return Bf16::encode(product + Bf16::decode(c >> shift)) << shift;
  };
  return half(0) | half(16);
}

inline void from_f16x2(uint32_t pair, float& low, float& high) {
  low = F16::decode(pair);
  high = F16::decode(pair >> 16);
}

}  // namespace gatefuse::ptx
