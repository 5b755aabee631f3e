// The scales and zero points of a segment of a row, ready for vector loads. Read once for each
// target.

#if defined(GATEFUSE_CPU_DECODE_GROUPS_INL_HPP_) == defined(HWY_TARGET_TOGGLE)
#ifdef GATEFUSE_CPU_DECODE_GROUPS_INL_HPP_
#undef GATEFUSE_CPU_DECODE_GROUPS_INL_HPP_
#else
#define GATEFUSE_CPU_DECODE_GROUPS_INL_HPP_
#endif

#include <algorithm>

#include "cpu/decode/decoders-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace gatefuse::cpu::HWY_NAMESPACE::weights {

// The most values of a row whose groups are held at once.
inline constexpr uint32_t kSegment = 4096;

template <Dtype kDtype>
GF_INLINE Floats load_scales(const std::byte* address) {
  if constexpr (kDtype == Dtype::kE8M0) {
    const Words bits = hn::ShiftLeft<23>(hn::PromoteTo(kWords, load(kU8, address)));
    // The bytes 0 and 255 are the two that also set the first bit of the mantissa.
    const auto special = hn::Or(hn::Eq(bits, hn::Zero(kWords)), hn::Eq(bits, words(kExponentBits)));
    return from_bits(hn::Or(bits, hn::IfThenElseZero(special, words(0x00400000))));
  } else {
    using Own = Decoder<kDtype == Dtype::kE4M3 ? Format::kE4M3 : static_cast<Format>(kDtype)>;
    return hn::Mul(Own::in_order(address, hn::Zero(kWords)), hn::Set(kFloats, 1 / Own::kFactor));
  }
}

template <Dtype kDtype>
GF_INLINE void widen_scales(const std::byte* source, int count, float* scales) {
  if (count < kLanes) {
    for (int i = 0; i < count; ++i) scales[i] = load_factor(source + i * size_of(kDtype), kDtype);
    return;
  }
  for (int i = 0; i < count; i += kLanes) {
    const int at = std::min(i, count - kLanes);
    hn::StoreU(load_scales<kDtype>(source + at * size_of(kDtype)), kFloats, scales + at);
  }
}

// Entry 0 is the group of the segment's first value. A vector's worth past the last are harmless.
struct Groups {
  static constexpr int kRoom = kSegment / 16 + kLanes;

  // `first` is a multiple of 128.
  HWY_NOINLINE void read(const Weights& weights, uint32_t expert, uint32_t row, uint32_t first,
                         uint32_t values) {
    const uint32_t start = first >> weights.group_shift;
    const int count = static_cast<int>(((first + values - 1) >> weights.group_shift) - start + 1);
    hn::StoreU(hn::Zero(kFloats), kFloats, scales + count);
    if (weights.scales) {
      read_scales(weights.scales.line(expert, row) + size_t{start} * size_of(weights.scales.dtype),
                  weights.scales.dtype, count);
    } else {
      scales[0] = 1;
    }
    if (weights.format != Format::kInt4) return;
    for (int i = 0; i < count + kLanes; i += kLanes)
      hn::StoreU(words(kMiddleCode * kEachByte), kWords, zeros + i);
    if (!weights.zero_points) return;
    for (int i = 0; i < count; ++i)
      zeros[i] = weights.zero_point(expert, row, start + i) * kEachByte;
  }

  float scales[kRoom];
  uint32_t zeros[kRoom];

 private:
  static constexpr uint32_t kEachByte = 0x01010101;

  GF_INLINE void read_scales(const std::byte* source, Dtype dtype, int count) {
    if (dtype == Dtype::kE8M0) return widen_scales<Dtype::kE8M0>(source, count, scales);
    if (dtype == Dtype::kE4M3) return widen_scales<Dtype::kE4M3>(source, count, scales);
    if (dtype == Dtype::kF32) return widen_scales<Dtype::kF32>(source, count, scales);
    dtype == Dtype::kF16 ? widen_scales<Dtype::kF16>(source, count, scales)
                         : widen_scales<Dtype::kBF16>(source, count, scales);
  }
};

}  // namespace gatefuse::cpu::HWY_NAMESPACE::weights
HWY_AFTER_NAMESPACE();

#endif
