// Weights times a few tokens, in FP32. Read once for each target.

#if defined(GATEFUSE_CPU_DECODE_MULTIPLY_INL_HPP_) == defined(HWY_TARGET_TOGGLE)
#ifdef GATEFUSE_CPU_DECODE_MULTIPLY_INL_HPP_
#undef GATEFUSE_CPU_DECODE_MULTIPLY_INL_HPP_
#else
#define GATEFUSE_CPU_DECODE_MULTIPLY_INL_HPP_
#endif

#include "cpu/decode/groups-inl.hpp"
#include "cpu/loops.hpp"
#include "cpu/prefetch.hpp"

HWY_BEFORE_NAMESPACE();
namespace gatefuse::cpu::HWY_NAMESPACE::weights {

template <Format kFormat>
inline constexpr int kBlockValues = Decoder<kFormat>::kParts* kWeightLanes;

template <Format kFormat>
constexpr int64_t bytes_of(int64_t values) {
  return (values * bits_per_value(kFormat) + 7) / 8;
}

// The end of a row, with zeros after it, so that no load passes the tensor's edge.
struct LastBlock {
  GF_INLINE const std::byte* fill(const std::byte* source, size_t count) {
    std::memset(bytes, 0, kBlockBytes);
    return static_cast<std::byte*>(std::memcpy(bytes, source, count));
  }

  std::byte bytes[kBlockBytes];
};

template <Format kFormat>
void arrange(const float* values, float* arranged, int count) {
  using Own = Decoder<kFormat>;
  for (int first = 0; first < count; first += kBlockValues<kFormat>) {
    GF_UNROLL
    for (int i = 0; i < kBlockValues<kFormat>; ++i)
      arranged[first + i] =
          values[first + Own::position(i / kWeightLanes, i % kWeightLanes)] / Own::kFactor;
  }
}

// Two rows of weights share each load of the inputs. They are half a tile apart, so that each goes
// on into the row after it, which is what a prefetcher expects.
template <Format kFormat>
class RowPair {
 public:
  static void run(const WeightTile& tile) {
    const Weights& weights = tile.weights;
    for (int token = 0; token < tile.tokens; ++token)
      std::fill_n(tile.sums[token], round_up(tile.count, 2), 0.0f);
    RowPair pair(tile);
    for (int output = 0; output < pair.apart_; ++output) {
      for (uint32_t first = 0; first < tile.depth; first += kSegment) {
        pair.read(output, first);
        for (int token = 0; token < tile.tokens; token += 3) {
          const int left = tile.tokens - token;
          left == 1   ? pair.template add<1>(token, output)
          : left == 2 ? pair.template add<2>(token, output)
                      : pair.template add<3>(token, output);
        }
      }
    }
    const float global = weights.global_scale(tile.expert);
    for (int i = 0; weights.global_scales && i < tile.tokens * tile.count; ++i)
      tile.sums[i / tile.count][i % tile.count] *= global;
  }

 private:
  using Own = Decoder<kFormat>;
  static constexpr bool kScaled = !is_plain(kFormat);
  static constexpr int kValues = kBlockValues<kFormat>;

  GF_INLINE explicit RowPair(const WeightTile& tile)
      : tile_(tile), apart_(ceil_div(tile.count, 2)) {}

  GF_INLINE void read(int output, uint32_t first) {
    const Weights& weights = tile_.weights;
    first_ = first;
    values_ = std::min(tile_.depth - first, kSegment);
    for (int i = 0; i < 2; ++i) {
      const uint32_t row =
          weights.row_of(tile_.first + std::min(output + i * apart_, tile_.count - 1));
      codes_[i] = weights.codes(tile_.expert, row) + bytes_of<kFormat>(first);
      if constexpr (kScaled) groups_[i].read(weights, tile_.expert, row, first, values_);
    }
  }

  template <int kTokens>
  HWY_NOINLINE void add(int token, int output) const {
    const Weights& weights = tile_.weights;
    const float* inputs[kTokens];
    F32s sums[2][kTokens];
    GF_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      inputs[i] = tile_.inputs[token + i] + first_;
      sums[0][i] = sums[1][i] = hn::Zero(kF32);
    }
    const int shift = weights.group_shift;
    const U32s group_of_lane = hn::ShiftRightSame(hn::ShiftLeft<3>(hn::Iota(kU32, 0)), shift);
    const Bytes lane_groups = hn::BitCast(
        kAllU8,
        hn::Add(hn::Mul(group_of_lane, hn::Set(kU32, 0x04040404)), hn::Set(kU32, 0x03020100)));
    const std::byte* blocks[] = {codes_[0], codes_[1]};
    const size_t whole = values_ / kValues * kValues;
    for (size_t at = 0; at < whole; at += kValues) {
      GF_UNROLL for (const std::byte* block : blocks) prefetch<1>(block + kAheadBytes);
      add_block(blocks, inputs, at, at >> shift, lane_groups, sums);
      GF_UNROLL for (const std::byte*& block : blocks) block += kBlockBytes;
    }
    if (whole < values_) {
      LastBlock last[2];
      for (int i = 0; i < 2; ++i)
        blocks[i] = last[i].fill(blocks[i], bytes_of<kFormat>(values_ - whole));
      add_block(blocks, inputs, whole, whole >> shift, lane_groups, sums);
    }
    GF_UNROLL
    for (int i = 0; i < 2 * kTokens; ++i)
      tile_.sums[token + i / 2][output + i % 2 * apart_] +=
          hn::GetLane(hn::SumOfLanes(kF32, sums[i % 2][i / 2]));
  }

  // Each lane of four-bit codes has a scale of its own, from among the next four. `lane_groups`
  // picks its bytes, since a shuffle across a whole vector is slow on some CPUs.
  static GF_INLINE F32s of_lanes(const void* table, Bytes lane_groups) {
    if constexpr (bits_per_value(kFormat) == 8)
      return hn::Set(kF32, *static_cast<const float*>(table));
    const Bytes four = hn::LoadDup128(kAllU8, static_cast<const uint8_t*>(table));
    return hn::BitCast(kF32, hn::TableLookupBytes(four, lane_groups));
  }

  template <int kTokens>
  GF_INLINE void add_block(const std::byte* const (&blocks)[2],
                           const float* const (&inputs)[kTokens], size_t at, size_t group,
                           Bytes lane_groups, F32s (&sums)[2][kTokens]) const {
    U32s zeros[] = {hn::Zero(kU32), hn::Zero(kU32)};
    GF_UNROLL
    for (int row = 0; row < 2; ++row) {
      if constexpr (kFormat == Format::kInt4)
        zeros[row] = hn::BitCast(kU32, of_lanes(groups_[row].zeros + group, lane_groups));
    }
    const Own decoders[] = {Own(blocks[0], zeros[0]), Own(blocks[1], zeros[1])};
    // One token would leave a single long chain of sums for each row, whose latency sets the pace.
    constexpr int kChains = kTokens == 1 && Own::kParts == 8 ? 2 : 1;
    F32s unscaled[2][kTokens][kChains];
    GF_UNROLL
    for (int part = 0; part < Own::kParts; ++part) {
      const F32s values[] = {decoders[0].part(part), decoders[1].part(part)};
      GF_UNROLL
      for (int i = 0; i < 2 * kTokens; ++i) {
        const F32s x = hn::LoadU(kF32, inputs[i / 2] + at + part * kWeightLanes);
        F32s& sum = unscaled[i % 2][i / 2][part % kChains];
        sum = part < kChains ? hn::Mul(values[i % 2], x) : hn::MulAdd(values[i % 2], x, sum);
      }
    }
    GF_UNROLL
    for (int i = 0; i < 2 * kTokens; ++i) {
      F32s& sum = sums[i % 2][i / 2];
      const F32s* const own = unscaled[i % 2][i / 2];
      const F32s term = kChains == 1 ? own[0] : hn::Add(own[0], own[kChains - 1]);
      if constexpr (kScaled) {
        sum = hn::MulAdd(term, of_lanes(groups_[i % 2].scales + group, lane_groups), sum);
      } else {
        sum = hn::Add(term, sum);
      }
    }
  }

  const WeightTile& tile_;
  int apart_;
  uint32_t first_ = 0;
  uint32_t values_ = 0;
  const std::byte* codes_[2] = {};
  Groups groups_[2];
};

// Transposed weights: each input adds its line of them to the sums, which wait in L1.
template <Format kFormat>
class Columns {
 public:
  static void run(const WeightTile& tile) {
    const int padded = round_up(tile.count, kValues);
    for (int token = 0; token < tile.tokens; ++token) std::fill_n(tile.sums[token], padded, 0.0f);
    const Weights& weights = tile.weights;
    const std::byte* const start = weights.codes(tile.expert, weights.row_of(tile.first));
    const int whole = tile.count / kValues * kValues;
    static constexpr std::byte kNothing[bytes_of<kFormat>(WeightTile::kMostCount)] = {};
    for (uint32_t first = 0; first < tile.depth; first += kLines) {
      const std::byte* lines[kLines];
      for (int i = 0; i < kLines; ++i)
        lines[i] = first + i < tile.depth ? start + (first + i) * weights.column_stride : kNothing;
      for (int at = 0; at < whole; at += kValues) {
        GF_UNROLL for (const std::byte* line : lines)
            prefetch<1>(line + kAheadLines * weights.column_stride);
        add_block(tile, lines, first, at);
        GF_UNROLL for (const std::byte*& line : lines) line += kBlockBytes;
      }
      if (whole == tile.count) continue;
      LastBlock last[kLines];
      for (int i = 0; i < kLines; ++i)
        lines[i] = last[i].fill(lines[i], bytes_of<kFormat>(tile.count - whole));
      add_block(tile, lines, first, whole);
    }
    for (int token = 0; token < tile.tokens; ++token) {
      for (int at = 0; at < padded; at += kValues) put_in_order(tile.sums[token] + at);
    }
  }

 private:
  using Own = Decoder<kFormat>;
  static constexpr int kValues = kBlockValues<kFormat>;
  static constexpr int kLines = 4;
  static constexpr int kAheadLines = 8;

  static GF_INLINE void add_block(const WeightTile& tile, const std::byte* const (&lines)[kLines],
                                  uint32_t first, int at) {
    F32s values[kLines][Own::kParts];
    GF_UNROLL
    for (int i = 0; i < kLines * Own::kParts; ++i)
      values[i / Own::kParts][i % Own::kParts] =
          Own(lines[i / Own::kParts], hn::Zero(kU32)).part(i % Own::kParts);
    for (int token = 0; token < tile.tokens; ++token) {
      const float* const inputs = tile.inputs[token] + first;
      float* const sums = tile.sums[token] + at;
      F32s totals[Own::kParts];
      GF_UNROLL
      for (int part = 0; part < Own::kParts; ++part) {
        totals[part] = hn::LoadU(kF32, sums + part * kWeightLanes);
        GF_UNROLL
        for (int i = 0; i < kLines; ++i)
          totals[part] = hn::MulAdd(values[i][part], hn::Set(kF32, inputs[i]), totals[part]);
      }
      GF_UNROLL
      for (int part = 0; part < Own::kParts; ++part)
        hn::StoreU(totals[part], kF32, sums + part * kWeightLanes);
    }
  }

  static GF_INLINE void put_in_order(float* block) {
    float parts[kValues];
    std::copy_n(block, kValues, parts);
    for (int i = 0; i < kValues; ++i)
      block[Own::position(i / kWeightLanes, i % kWeightLanes)] = parts[i];
  }
};

template <Format kFormat>
void dequantize(const Weights& weights, uint32_t expert, uint32_t row, uint32_t first, int count,
                float* values) {
  Groups groups;
  groups.read(weights, expert, row, first, count);
  const std::byte* const codes = weights.codes(expert, row) + bytes_of<kFormat>(first);
  const F32s global = hn::Set(kF32, weights.global_scale(expert));
  const int shift = weights.group_shift;
  const int whole = count / kWeightLanes * kWeightLanes;
  for (int at = 0; at < whole; at += kWeightLanes) {
    const uint32_t group = ((first + at) >> shift) - (first >> shift);
    const U32s zeros = hn::Set(kU32, kFormat == Format::kInt4 ? groups.zeros[group] : 0);
    const F32s unscaled = hn::Mul(Decoder<kFormat>::in_order(codes + bytes_of<kFormat>(at), zeros),
                                  hn::Set(kF32, 1 / Decoder<kFormat>::kFactor));
    hn::StoreU(hn::Mul(hn::Mul(unscaled, hn::Set(kF32, groups.scales[group])), global), kF32,
               values + at);
  }
  for (int at = whole; at < count; ++at) values[at] = weights.value(expert, row, first + at);
}

}  // namespace gatefuse::cpu::HWY_NAMESPACE::weights
HWY_AFTER_NAMESPACE();

#endif
