// The rules that turn a group's largest magnitude into its scale, and where that scale is stored.
// Both back ends run exactly this code. Every division is IEEE's, so the bytes are reproducible.
#pragma once

#include <cstring>

#include "core/formats.hpp"
#include "core/integers.hpp"

namespace gatefuse {

enum class Recipe : uint8_t { kNone, kTensor, kToken, kBlock, kMx, kNvfp4 };

inline constexpr int kWholeLine = 31;

struct Quant {
  Recipe recipe = Recipe::kNone;
  Dtype format = Dtype::kE4M3;
  Dtype scale_dtype = Dtype::kF32;
  uint8_t scale_layout = GF_SCALES_COMPACT;
  uint8_t group_shift = kWholeLine;  // log2 of the values along a line that share a scale
  uint8_t line_shift = 0;            // log2 of the lines that do
  bool grouped = false;              // swizzled for each expert by itself: see ExpertScales
  bool pow2 = false;
  bool ocp_floor = false;
  float largest = 0;  // of the format
  float inverse_largest = 0;
  float min_scale = 0;

  bool operator==(const Quant&) const = default;

  GF_INLINE explicit operator bool() const { return recipe != Recipe::kNone; }
  GF_INLINE bool has_global_scale() const {
    return recipe == Recipe::kTensor || recipe == Recipe::kNvfp4;
  }
  GF_INLINE bool has_groups() const { return group_shift != kWholeLine; }
  GF_INLINE bool square() const { return line_shift != 0; }

  // Whether this value is the first of those that share a scale.
  GF_INLINE bool opens_scale(uint32_t line, uint32_t position) const {
    return ((position & ((1U << group_shift) - 1)) | (line & ((1U << line_shift) - 1))) == 0;
  }
};

// Magnitudes are compared by their bits, under which a NaN is the largest and so reaches the scale.
using Amax = uint32_t;

GF_INLINE Amax larger(Amax a, Amax b) { return a < b ? b : a; }

GF_INLINE float fp32_scale(const Quant& quant, Amax amax) {
  const float range = quant.recipe == Recipe::kNvfp4 ? 448 * 6 : quant.largest;
  const float exact = float_of(amax) / range;
  const float scale = exact < quant.min_scale ? quant.min_scale : exact;
  if (!quant.pow2 || amax > kExponentBits) return scale;
  return float_of((bits_of(scale) + 0x7FFFFF) & kExponentBits);
}

GF_INLINE uint32_t e8m0_scale(const Quant& quant, Amax amax) {
  if (amax >= kExponentBits) return amax == kExponentBits ? 254 : 255;
  if (quant.ocp_floor) {
    const uint32_t top_exponent = (bits_of(quant.largest) >> 23) - 127;
    return larger(amax >> 23, top_exponent) - top_exponent;
  }
  const uint32_t exact = bits_of(float_of(amax) * quant.inverse_largest);
  return exact <= bits_of(decode_e8m0(0)) ? 0 : (exact + 0x7FFFFF) >> 23;
}

struct GlobalScale {
  float scale = 1;
  float inverse = 1;
};

// data = cast(value * multiplier). `stored` has the bits of the scale, in its own type.
struct Scale {
  float multiplier;
  uint32_t stored;
};

// A back end may have an instruction for to_e4m3.
template <class ToE4M3>
GF_INLINE Scale nvfp4_scale(Amax amax, GlobalScale global, ToE4M3 to_e4m3) {
  const uint32_t byte = larger(to_e4m3(float_of(amax) / 6 / global.scale), 1);  // never zero
  const float multiplier = global.inverse / decode(byte, format_of(Dtype::kE4M3));
  return {multiplier > FLT_MAX ? FLT_MAX : multiplier, byte};
}

GF_INLINE Scale scale_for(const Quant& quant, Amax amax, GlobalScale global) {
  if (quant.recipe == Recipe::kTensor) return {global.inverse, 0};
  if (quant.recipe == Recipe::kMx) {
    const uint32_t byte = e8m0_scale(quant, amax);
    return {decode_e8m0(byte == 255 ? byte : 254 - byte), byte};
  }
  if (quant.recipe == Recipe::kNvfp4) {
    return nvfp4_scale(amax, global, [](float x) { return encode(x, format_of(Dtype::kE4M3)); });
  }
  const float scale = fp32_scale(quant, amax);
  return {1 / scale, quant.scale_dtype == Dtype::kE8M0 ? bits_of(scale) >> 23 : bits_of(scale)};
}

// One address formula covers every scale layout. Strides are in bytes.
struct ScaleGrid {
  std::byte* data = nullptr;
  int64_t bytes = 0;
  int64_t expert_stride = 0;
  int64_t line_stride = 0;  // when swizzled, that of 128 lines
  int64_t quad_stride = 0;  // of four groups
  int64_t group_stride = 0;
  bool has_padding = false;

  // The scale of the value at `position` along `line`.
  GF_INLINE std::byte* address(const Quant& quant, uint32_t expert, uint32_t line,
                               uint32_t position) const {
    const uint32_t group = position >> quant.group_shift;
    uint32_t in_tile = 0;
    if (quant.scale_layout == GF_SCALES_SWIZZLED) {
      in_tile = line % 32 * 16 + line / 32 % 4 * 4;
      line /= 128;
    }
    return data + expert * expert_stride + (line >> quant.line_shift) * line_stride +
           group / 4 * quad_stride + group % 4 * group_stride + in_tile;
  }
};

GF_INLINE void store_scale(const Quant& quant, std::byte* address, uint32_t stored) {
  if (quant.scale_dtype == Dtype::kF32) {
    *reinterpret_cast<uint32_t*>(address) = stored;
  } else {
    *address = static_cast<std::byte>(stored);
  }
}

GF_INLINE float load_scale(const Quant& quant, const std::byte* address) {
  if (quant.scale_dtype == Dtype::kF32) return *reinterpret_cast<const float*>(address);
  const auto byte = static_cast<uint32_t>(*address);
  return quant.scale_dtype == Dtype::kE8M0 ? decode_e8m0(byte)
                                           : decode(byte, format_of(Dtype::kE4M3));
}

}  // namespace gatefuse
