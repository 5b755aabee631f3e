// Reads, rounds and writes single elements as doubles. It shares no code with the library.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "gatefuse/gatefuse.hpp"

inline constexpr std::array kFloatTypes{gf::kF32, gf::kF16, gf::kBF16};

inline int64_t pieces(int64_t count, int64_t each) { return (count + each - 1) / each; }

inline bool same_type(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

// A type of 8 bits is taken for E4M3.
struct FloatFormat {
  explicit FloatFormat(DLDataType dtype) {
    if (dtype.bits == 8) {
      fraction_bits = 3, least_exponent = -6, largest = 448;
    } else if (same_type(dtype, gf::kF16)) {
      fraction_bits = 10, least_exponent = -14, largest = 65504;
    } else if (same_type(dtype, gf::kBF16)) {
      fraction_bits = 7, largest = 0x1.FEp127;
    }
  }

  // The distance between the numbers near `value`.
  double ulp(double value) const {
    const int exponent = static_cast<int>(std::bit_cast<uint64_t>(value) >> 52 & 0x7FF) - 1023;
    const uint64_t biased = std::max(exponent, least_exponent) - fraction_bits + 1023;
    return std::bit_cast<double>(biased << 52);
  }

  // To nearest, and ties to even.
  double round(double value) const {
    if (!std::isfinite(value)) return value;
    const double rounded = std::nearbyint(value / ulp(value)) * ulp(value);
    return std::abs(rounded) > largest ? std::copysign(INFINITY, value) : rounded;
  }

  // The bits of a small format, without the sign.
  double magnitude_of(unsigned bits) const {
    const unsigned exponent = bits >> fraction_bits;
    const unsigned significand =
        (bits & ((1U << fraction_bits) - 1)) | (exponent != 0 ? 1U << fraction_bits : 0);
    return significand * ulp(0) * (1U << (std::max(exponent, 1U) - 1));
  }

  int fraction_bits = 23;
  int least_exponent = -126;
  double largest = 0x1.FFFFFEp127;
};

template <class T>
T load_bits(const void* address) {
  T bits;
  std::memcpy(&bits, address, sizeof(bits));
  return bits;
}

template <class T>
void store_bits(void* address, T bits) {
  std::memcpy(address, &bits, sizeof(bits));
}

inline double load_element(DLDataType dtype, const void* address) {
  if (dtype.code == kDLInt)
    return dtype.bits == 64 ? load_bits<int64_t>(address) : load_bits<int32_t>(address);
  if (dtype.bits == 32) return load_bits<float>(address);
  if (dtype.code == kDLBfloat)
    return std::bit_cast<float>(uint32_t{load_bits<uint16_t>(address)} << 16);
  const unsigned bits =
      dtype.bits == 8 ? load_bits<uint8_t>(address) : load_bits<uint16_t>(address);
  const unsigned rest = bits & ((1U << (dtype.bits - 1)) - 1);
  double magnitude = FloatFormat(dtype).magnitude_of(rest);
  if (rest >= (dtype.bits == 8 ? 0x7F : 0x7C00)) magnitude = rest == 0x7C00 ? INFINITY : NAN;
  return rest == bits ? magnitude : -magnitude;
}

inline uint16_t half_bits_of(double rounded) {
  if (std::isnan(rounded)) return 0x7E00;
  const unsigned sign = std::signbit(rounded) ? 0x8000 : 0;
  const double magnitude = std::abs(rounded);
  if (std::isinf(magnitude)) return sign | 0x7C00;
  if (magnitude < 0x1p-14) return sign | static_cast<unsigned>(magnitude * 0x1p24);
  return sign | std::bit_cast<uint32_t>(static_cast<float>(magnitude * 0x1p-112)) >> 13;
}

// Not for E4M3.
inline void store_element(DLDataType dtype, void* address, double value) {
  if (same_type(dtype, gf::kInt64)) return store_bits(address, static_cast<int64_t>(value));
  if (same_type(dtype, gf::kInt32)) return store_bits(address, static_cast<int32_t>(value));
  const auto rounded = static_cast<float>(FloatFormat(dtype).round(value));
  if (dtype.bits == 32) return store_bits(address, rounded);
  store_bits<uint16_t>(address, dtype.code == kDLBfloat ? std::bit_cast<uint32_t>(rounded) >> 16
                                                        : half_bits_of(rounded));
}
