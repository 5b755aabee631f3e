// One small decoder for each format of weights. Read once for each target.
//
// A block is the bytes of one vector. Its decoder makes kParts vectors of FP32 from it, in whatever
// order costs least, since the inputs can be arranged once to match.
//
//   kParts        vectors from a block
//   kFactor       the values come out times this power of two
//   position      of a part's lane among the block's values
//   part          one of those vectors
//   in_order      the next kLanes values, for a reader that cannot choose the order

#if defined(GATEFUSE_CPU_DECODE_DECODERS_INL_HPP_) == defined(HWY_TARGET_TOGGLE)
#ifdef GATEFUSE_CPU_DECODE_DECODERS_INL_HPP_
#undef GATEFUSE_CPU_DECODE_DECODERS_INL_HPP_
#else
#define GATEFUSE_CPU_DECODE_DECODERS_INL_HPP_
#endif

#include <cstring>

#include "core/decode/weights.hpp"
#include "cpu/codec-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace gatefuse::cpu::HWY_NAMESPACE::weights {

inline constexpr hn::Rebind<int32_t, decltype(kFloats)> kI32;
inline constexpr hn::Rebind<uint8_t, decltype(kFloats)> kU8;
inline constexpr hn::Repartition<uint64_t, decltype(kFloats)> kAllU64;
inline constexpr hn::Repartition<uint16_t, decltype(kFloats)> kAllU16;
inline constexpr hn::Repartition<uint8_t, decltype(kFloats)> kAllU8;
using Bytes = hn::Vec<decltype(kAllU8)>;

inline constexpr int kBlockBytes = 4 * kLanes;

template <class Tag>
GF_INLINE auto load(Tag tag, const std::byte* address) {
  return load_vector(tag, address, 0);
}

template <Format kFormat>
struct Decoder;

template <>
struct Decoder<Format::kF32> {
  static constexpr int kParts = 1;
  static constexpr float kFactor = 1;
  static constexpr int position(int /*part*/, int lane) { return lane; }

  GF_INLINE Floats part(int /*index*/) const { return load(kFloats, block); }
  static GF_INLINE Floats in_order(const std::byte* codes, Words /*zeros*/) {
    return load(kFloats, codes);
  }

  GF_INLINE Decoder(const std::byte* block, Words /*zeros*/) : block(block) {}
  const std::byte* block;
};

template <>
struct Decoder<Format::kF16> {
  static constexpr int kParts = 2;
  static constexpr float kFactor = 1;
  static constexpr int position(int part, int lane) { return part * kLanes + lane; }

  GF_INLINE Floats part(int index) const { return from_f16(load_vector(kHalves, block, index)); }
  static GF_INLINE Floats in_order(const std::byte* codes, Words /*zeros*/) {
    return from_f16(load(kHalves, codes));
  }

  GF_INLINE Decoder(const std::byte* block, Words /*zeros*/) : block(block) {}
  const std::byte* block;
};

template <>
struct Decoder<Format::kBF16> {
  static constexpr int kParts = 2;
  static constexpr float kFactor = 1;
  static constexpr int position(int part, int lane) { return 2 * lane + part; }

  GF_INLINE Floats part(int index) const {
    return from_bits(index == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, words(0xFFFF0000)));
  }
  static GF_INLINE Floats in_order(const std::byte* codes, Words /*zeros*/) {
    return from_bits(hn::ShiftLeft<16>(hn::PromoteTo(kWords, load(kHalves, codes))));
  }

  GF_INLINE Decoder(const std::byte* block, Words /*zeros*/) : pairs(load(kWords, block)) {}
  Words pairs;
};

// FP8 goes by way of FP16, whose conversion takes no longer over subnormals.
template <bool kE4M3>
struct Fp8Decoder {
  static constexpr int kParts = 4;
  static constexpr float kFactor = kE4M3 ? 0x1p-8f : 1;
  static constexpr int position(int part, int lane) {
    return 2 * (part / 2 * kLanes + lane) + part % 2;
  }

  // From the high byte of each lane, whose low byte is zero.
  template <class Halves>
  static GF_INLINE Halves to_f16(Halves high) {
    if constexpr (!kE4M3) return high;
    constexpr hn::DFromV<Halves> kTag;
    const auto shifted = hn::ShiftRight<1>(hn::BitCast(hn::RebindToSigned<decltype(kTag)>(), high));
    const Halves finite = hn::And(hn::BitCast(kTag, shifted), hn::Set(kTag, 0xBF80));
    // Only the code of NaN carries into the exponent's top bit.
    return hn::Or(finite, hn::And(hn::Add(finite, hn::Set(kTag, 0x0080)), hn::Set(kTag, 0x4000)));
  }

  GF_INLINE Floats part(int index) const {
    const auto halves = index % 2 == 0 ? even : odd;
    return from_f16(index < 2 ? hn::LowerHalf(kHalves, halves) : hn::UpperHalf(kHalves, halves));
  }
  static GF_INLINE Floats in_order(const std::byte* codes, Words /*zeros*/) {
    return from_f16(to_f16(hn::ShiftLeft<8>(hn::PromoteTo(kHalves, load(kU8, codes)))));
  }

  GF_INLINE Fp8Decoder(const std::byte* block, Words /*zeros*/)
      : even(to_f16(hn::ShiftLeft<8>(load(kAllU16, block)))),
        odd(to_f16(hn::And(load(kAllU16, block), hn::Set(kAllU16, 0xFF00)))) {}
  hn::Vec<decltype(kAllU16)> even;
  hn::Vec<decltype(kAllU16)> odd;
};

template <>
struct Decoder<Format::kE4M3> : Fp8Decoder<true> {
  GF_INLINE Decoder(const std::byte* block, Words zeros) : Fp8Decoder(block, zeros) {}
};

template <>
struct Decoder<Format::kE5M2> : Fp8Decoder<false> {
  GF_INLINE Decoder(const std::byte* block, Words zeros) : Fp8Decoder(block, zeros) {}
};

template <>
struct Decoder<Format::kInt8> {
  static constexpr int kParts = 4;
  static constexpr float kFactor = 1;
  static constexpr int position(int part, int lane) { return part * kLanes + lane; }

  GF_INLINE Floats part(int index) const { return in_order(block + index * kLanes, words(0)); }
  static GF_INLINE Floats in_order(const std::byte* codes, Words /*zeros*/) {
    return hn::ConvertTo(kFloats,
                         hn::PromoteTo(kI32, load(hn::RebindToSigned<decltype(kU8)>(), codes)));
  }

  GF_INLINE Decoder(const std::byte* block, Words /*zeros*/) : block(block) {}
  const std::byte* block;
};

// One signed byte of each word, times 2^24: moving it to the top takes a single instruction.
GF_INLINE Floats byte_of_words(Bytes bytes, int index) {
  const Words bits = hn::BitCast(kWords, bytes);
  const Words word_starts = hn::ShiftLeft<26>(hn::And(hn::Iota(kWords, 0), words(3)));
  const Words picks = hn::Or(word_starts, words(index << 24 | 0x808080));
  const Words top =
      index == 0 ? hn::ShiftLeft<24>(bits)
      : index == 3
          ? hn::And(bits, words(0xFF000000))
          : hn::BitCast(kWords, hn::TableLookupBytesOr0(bytes, hn::BitCast(kAllU8, picks)));
  return hn::ConvertTo(kFloats, hn::BitCast(kI32, top));
}

// Four-bit codes become signed bytes. `zeros` has the zero point of each word in all its bytes.
template <bool kE2M1>
struct NibbleDecoder {
  static constexpr int kParts = 8;
  static constexpr float kFactor = kE2M1 ? 0x1p25f : 0x1p24f;
  static constexpr int position(int part, int lane) { return 8 * lane + part; }

  static GF_INLINE Bytes low_nibbles(Words bits, Words zeros) {
    alignas(16) static constexpr uint8_t kDoubled[] = {0, 1,   2,   3,   4,   6,   8,   12,
                                                       0, 255, 254, 253, 252, 250, 248, 244};
    const Bytes codes = hn::BitCast(kAllU8, hn::And(bits, words(0x0F0F0F0F)));
    if constexpr (kE2M1) return hn::TableLookupBytes(hn::LoadDup128(kAllU8, kDoubled), codes);
    return hn::Sub(codes, hn::BitCast(kAllU8, zeros));
  }

  GF_INLINE Floats part(int index) const {
    return byte_of_words(index % 2 == 0 ? even : odd, index / 2);
  }
  static GF_INLINE Floats in_order(const std::byte* codes, Words zeros) {
    uint64_t bytes = 0;
    std::memcpy(&bytes, codes, kLanes / 2);
    // Each pair of lanes takes a byte, and its second lane the high code.
    const auto own = hn::Shr(hn::Set(kAllU64, bytes), hn::ShiftLeft<3>(hn::Iota(kAllU64, 0)));
    const auto both = hn::Or(hn::And(own, hn::Set(kAllU64, 15)), hn::ShiftLeft<28>(own));
    return byte_of_words(low_nibbles(hn::BitCast(kWords, both), zeros), 0);
  }

  GF_INLINE NibbleDecoder(const std::byte* block, Words zeros)
      : even(low_nibbles(load(kWords, block), zeros)),
        odd(low_nibbles(hn::ShiftRight<4>(load(kWords, block)), zeros)) {}
  Bytes even;
  Bytes odd;
};

template <>
struct Decoder<Format::kE2M1> : NibbleDecoder<true> {
  GF_INLINE Decoder(const std::byte* block, Words zeros) : NibbleDecoder(block, zeros) {}
};

template <>
struct Decoder<Format::kInt4> : NibbleDecoder<false> {
  GF_INLINE Decoder(const std::byte* block, Words zeros) : NibbleDecoder(block, zeros) {}
};

}  // namespace gatefuse::cpu::HWY_NAMESPACE::weights
HWY_AFTER_NAMESPACE();

#endif
