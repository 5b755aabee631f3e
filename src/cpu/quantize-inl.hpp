// The quantizer's vector loops, which loops.hpp describes. Read once for each target.

#if defined(GATEFUSE_CPU_QUANTIZE_INL_HPP_) == defined(HWY_TARGET_TOGGLE)
#ifdef GATEFUSE_CPU_QUANTIZE_INL_HPP_
#undef GATEFUSE_CPU_QUANTIZE_INL_HPP_
#else
#define GATEFUSE_CPU_QUANTIZE_INL_HPP_
#endif

#include "core/rows.hpp"
#include "cpu/codec-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace gatefuse::cpu::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<int32_t> kInts;
using Ints = hn::Vec<decltype(kInts)>;

GF_INLINE Ints ints(uint32_t value) { return hn::Set(kInts, static_cast<int32_t>(value)); }

// Magnitudes order like their bits, so this needs no conversion, and a NaN wins.
template <class Integer, size_t kMostLanes>
GF_INLINE Integer largest_bits(const std::byte* values, int count) {
  constexpr hn::CappedTag<Integer, kMostLanes> kTag;
  const auto magnitude = hn::Set(kTag, std::numeric_limits<Integer>::max());
  auto largest = hn::Zero(kTag);
  for (int i = 0; i < count / static_cast<int>(hn::Lanes(kTag)); ++i) {
    largest = hn::Max(largest, hn::And(load_vector(kTag, values, i), magnitude));
  }
  return hn::GetLane(hn::MaxOfLanes(kTag, largest));
}

inline void group_amaxes(const std::byte* values, Dtype dtype, int count, int group, Amax* amaxes) {
  for (int first = 0; first < count; first += group) {
    const int length = min_of(group, count - first);
    if (dtype == Dtype::kF32) {
      *amaxes++ = largest_bits<int32_t, 16>(values + 4 * first, length);
      continue;
    }
    const uint32_t bits = largest_bits<int16_t, 16>(values + 2 * first, length);
    *amaxes++ = dtype == Dtype::kBF16 ? bits << 16 : bits_of(decode(bits, format_of(Dtype::kF16)));
  }
}

// The vector form of `encode` in formats.hpp. The code is in each lane's low byte.
template <Dtype kFormat>
GF_INLINE Ints encode_vector(Floats x) {
  if constexpr (kFormat == Dtype::kInt8) {
    return hn::NearestInt(hn::IfThenZeroElse(hn::IsNaN(x), x));
  } else {
    constexpr FloatFormat kLayout = format_of(kFormat);
    constexpr int kDropped = 23 - kLayout.mantissa_bits;
    constexpr uint32_t kLeastNormal = (128 - kLayout.bias) << 23;
    const Ints bits = hn::BitCast(kInts, x);
    const Ints magnitude = hn::And(bits, ints(kMagnitudeBits));
    const Ints size = hn::Min(magnitude, ints(bits_of(largest_of(kFormat))));
    const Ints power = hn::Max(hn::And(size, ints(kExponentBits)), ints(kLeastNormal));
    // The anchor's low byte already takes off the bias, which is even and so leaves ties alone.
    const Ints anchor =
        hn::Add(power, ints((kDropped << 23) + (-(kLeastNormal >> kDropped) & 0xFF)));
    const Ints steps =
        hn::BitCast(kInts, hn::Add(hn::BitCast(kFloats, size), hn::BitCast(kFloats, anchor)));
    const Ints sign = hn::And(hn::ShiftRight<31>(bits), ints(1U << kLayout.sign_bit));
    const Ints code = hn::Or(hn::Add(steps, hn::ShiftRight<kDropped>(power)), sign);
    return hn::IfThenElse(hn::Gt(magnitude, ints(kExponentBits)), ints(kLayout.nan_code), code);
  }
}

template <Dtype kDtype, Dtype kFormat>
void encode_loop(const std::byte* values, int count, int group, const float* multipliers,
                 std::byte* codes) {
  constexpr hn::Rebind<uint8_t, decltype(kWords)> kBytes;
  for (int first = 0; first < count; first += group) {
    const Floats multiplier = hn::Set(kFloats, *multipliers++);
    for (int i = first / kLanes; i < min_of(first + group, count) / kLanes; ++i) {
      const Ints code =
          encode_vector<kFormat>(hn::Mul(Codec<kDtype>::load_one(values, i), multiplier));
      store_vector(hn::TruncateTo(kBytes, hn::BitCast(kWords, code)), kBytes, codes, i, false);
    }
  }
}

template <Dtype kDtype>
auto encode_loop_for(Dtype format) {
  if (format == Dtype::kE4M3) return encode_loop<kDtype, Dtype::kE4M3>;
  if (format == Dtype::kE5M2) return encode_loop<kDtype, Dtype::kE5M2>;
  return format == Dtype::kE2M1 ? encode_loop<kDtype, Dtype::kE2M1>
                                : encode_loop<kDtype, Dtype::kInt8>;
}

inline void encode_values(const std::byte* values, Dtype dtype, int count, int group,
                          const float* multipliers, Dtype format, std::byte* codes) {
  const auto loop = dtype == Dtype::kF32   ? encode_loop_for<Dtype::kF32>(format)
                    : dtype == Dtype::kF16 ? encode_loop_for<Dtype::kF16>(format)
                                           : encode_loop_for<Dtype::kBF16>(format);
  loop(values, count, group, multipliers, codes);
}

// A square of as many rows as a 16-byte vector has lanes. Each round zips its two halves together.
template <class Lane>
GF_INLINE void transpose_square(const Lane* source, Lane* target) {
  constexpr int kSide = 16 / sizeof(Lane);
  constexpr hn::FixedTag<Lane, kSide> kTag;
  hn::Vec<decltype(kTag)> rows[kSide];
  GF_UNROLL for (int i = 0; i < kSide; ++i) rows[i] = hn::LoadU(kTag, source + i * kTile);
  GF_UNROLL
  for (int round = 1; round < kSide; round *= 2) {
    hn::Vec<decltype(kTag)> zipped[kSide];
    GF_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      zipped[2 * i] = hn::InterleaveLower(kTag, rows[i], rows[i + kSide / 2]);
      zipped[2 * i + 1] = hn::InterleaveUpper(kTag, rows[i], rows[i + kSide / 2]);
    }
    GF_UNROLL for (int i = 0; i < kSide; ++i) rows[i] = zipped[i];
  }
  GF_UNROLL for (int i = 0; i < kSide; ++i) hn::StoreU(rows[i], kTag, target + i * kTile);
}

template <class Lane>
void transpose_columns(const std::byte* first_column, std::byte* rows) {
  constexpr uint32_t kSide = 16 / sizeof(Lane);
  for (uint32_t row = 0; row < kTile; row += kSide) {
    for (uint32_t column = 0; column < 16; column += kSide) {
      transpose_square(reinterpret_cast<const Lane*>(first_column) + row * kTile + column,
                       reinterpret_cast<Lane*>(rows) + column * kTile + row);
    }
  }
}

inline void transpose(const std::byte* first_column, Dtype dtype, std::byte* rows) {
  (dtype == Dtype::kF32 ? transpose_columns<uint32_t> : transpose_columns<uint16_t>)(first_column,
                                                                                     rows);
}

}  // namespace gatefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
