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
inline constexpr int kBlockValues = Decoder<kFormat>::kParts* kLanes;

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
      arranged[first + i] = values[first + Own::position(i / kLanes, i % kLanes)] / Own::kFactor;
  }
}

// Several rows of weights share each load of the inputs. They are spread over the tile, so that
// each goes on into the row after it, which is what a prefetcher expects.
template <Format kFormat>
class Rows {
 public:
  static void run(const WeightTile& tile) {
    const Weights& weights = tile.weights;
    for (int token = 0; token < tile.tokens; ++token)
      std::fill_n(tile.sums[token], round_up(tile.count, kRows), 0.0f);
    Rows rows(tile);
    for (int output = 0; output < rows.apart_; ++output) {
      for (uint32_t first = 0; first < tile.depth; first += kSegment) {
        rows.read(output, first);
        for (int token = 0; token < tile.tokens; token += kMostTokens)
          rows.template add_up_to<kMostTokens>(token, output);
      }
    }
    const float global = weights.global_scale(tile.expert);
    for (int i = 0; weights.global_scales && i < tile.tokens * tile.count; ++i)
      tile.sums[i / tile.count][i % tile.count] *= global;
  }

 private:
  using Own = Decoder<kFormat>;
  static constexpr bool kScaled = !is_plain(kFormat);
  static constexpr bool kNibbles = bits_per_value(kFormat) == 4;
  static constexpr int kValues = kBlockValues<kFormat>;

  // As many as the registers hold.
  static constexpr int kRows = kLanes > 8 ? 4 : 2;
  static constexpr int kMostTokens = kLanes > 8 ? 4 : 3;
  // With the prefetch of the elementwise loops, 16-bit weights take half as long again.
  static constexpr int kRowAheadBytes = 2048;

  // A run of parts has one vector of scales. Eight-bit codes have groups of 32 or more.
  static constexpr int kRunParts =
      kScaled && !kNibbles ? min_of(Own::kParts, 32 / kLanes) : Own::kParts;

  GF_INLINE explicit Rows(const WeightTile& tile)
      : tile_(tile), apart_(ceil_div(tile.count, kRows)) {}

  GF_INLINE void read(int output, uint32_t first) {
    const Weights& weights = tile_.weights;
    first_ = first;
    values_ = std::min(tile_.depth - first, kSegment);
    for (int i = 0; i < kRows; ++i) {
      const uint32_t row =
          weights.row_of(tile_.first + std::min(output + i * apart_, tile_.count - 1));
      codes_[i] = weights.codes(tile_.expert, row) + bytes_of<kFormat>(first);
      if constexpr (kScaled) groups_[i].read(weights, tile_.expert, row, first, values_);
    }
  }

  template <int kTokens>
  GF_INLINE void add_up_to(int token, int output) const {
    if constexpr (kTokens > 1) {
      if (tile_.tokens - token < kTokens) return add_up_to<kTokens - 1>(token, output);
    }
    add<kTokens>(token, output);
  }

  template <int kTokens>
  HWY_NOINLINE void add(int token, int output) const {
    const float* inputs[kTokens];
    Floats sums[kRows][kTokens];
    GF_UNROLL for (int i = 0; i < kTokens; ++i) inputs[i] = tile_.inputs[token + i] + first_;
    GF_UNROLL
    for (int i = 0; i < kRows * kTokens; ++i) sums[i % kRows][i / kRows] = hn::Zero(kFloats);
    const int shift = tile_.weights.group_shift;
    const Words picks = picks_of_lanes(shift);
    const std::byte* blocks[kRows];
    GF_UNROLL for (int row = 0; row < kRows; ++row) blocks[row] = codes_[row];
    const size_t whole = values_ / kValues * kValues;
    for (size_t at = 0; at < whole; at += kValues) {
      GF_UNROLL
      for (const std::byte* block : blocks) prefetch<1, Cache::kL1>(block + kRowAheadBytes);
      GF_UNROLL
      for (int part = 0; part < Own::kParts; part += kRunParts)
        add_run(blocks, inputs, at, part, shift, picks, sums);
      GF_UNROLL for (const std::byte*& block : blocks) block += kBlockBytes;
    }
    if (whole < values_) {
      LastBlock last[kRows];
      GF_UNROLL
      for (int row = 0; row < kRows; ++row)
        blocks[row] = last[row].fill(blocks[row], bytes_of<kFormat>(values_ - whole));
      GF_UNROLL
      for (int part = 0; part < Own::kParts; part += kRunParts)
        add_run(blocks, inputs, whole, part, shift, picks, sums);
    }
    GF_UNROLL
    for (int i = 0; i < kRows * kTokens; ++i)
      tile_.sums[token + i / kRows][output + i % kRows * apart_] +=
          hn::GetLane(hn::SumOfLanes(kFloats, sums[i % kRows][i / kRows]));
  }

  // Each lane of four-bit codes has a scale of its own. Up to 256 bits, that is among the next
  // four, and a lane picks its bytes, since a shuffle across such a vector is slow on some CPUs.
  static GF_INLINE Words picks_of_lanes(int shift) {
    const Words groups = hn::ShiftRightSame(hn::ShiftLeft<3>(hn::Iota(kWords, 0)), shift);
    return kLanes > 8 ? groups : hn::Add(hn::Mul(groups, words(0x04040404)), words(0x03020100));
  }

  static GF_INLINE Floats of_lanes(const void* table, Words picks) {
    const auto* const floats = static_cast<const float*>(table);
    if constexpr (!kNibbles) {
      return hn::Set(kFloats, *floats);
    } else if constexpr (kLanes > 8) {
      return hn::TableLookupLanes(hn::LoadU(kFloats, floats), hn::IndicesFromVec(kFloats, picks));
    } else {
      const Bytes four = hn::LoadDup128(kAllU8, static_cast<const uint8_t*>(table));
      return hn::BitCast(kFloats, hn::TableLookupBytes(four, hn::BitCast(kAllU8, picks)));
    }
  }

  GF_INLINE Floats decode(const std::byte* block, int row, int part, size_t group,
                          Words picks) const {
    if constexpr (kFormat == Format::kInt4)
      return Own(block, to_bits(of_lanes(groups_[row].zeros + group, picks))).part(part);
    return Own(block, words(0)).part(part);
  }

  // The run that starts with part `first` of the blocks, which start with value `at`.
  template <int kTokens>
  GF_INLINE void add_run(const std::byte* const (&blocks)[kRows],
                         const float* const (&inputs)[kTokens], size_t at, int first, int shift,
                         Words picks, Floats (&sums)[kRows][kTokens]) const {
    // One token would leave a single long chain of sums for each row, whose latency sets the pace.
    constexpr int kChains = kTokens == 1 && kNibbles ? 2 : 1;
    const size_t group = (at + first * kLanes) >> shift;
    Floats unscaled[kRows][kTokens][kChains];
    GF_UNROLL
    for (int part = 0; part < kRunParts; ++part) {
      Floats values[kRows];
      GF_UNROLL
      for (int row = 0; row < kRows; ++row)
        values[row] = decode(blocks[row], row, first + part, group, picks);
      GF_UNROLL
      for (int i = 0; i < kRows * kTokens; ++i) {
        const Floats value = values[i % kRows];
        const Floats x = hn::LoadU(kFloats, inputs[i / kRows] + at + (first + part) * kLanes);
        Floats& sum = unscaled[i % kRows][i / kRows][part % kChains];
        sum = part < kChains ? hn::Mul(value, x) : hn::MulAdd(value, x, sum);
      }
    }
    GF_UNROLL
    for (int i = 0; i < kRows * kTokens; ++i) {
      Floats& sum = sums[i % kRows][i / kRows];
      const Floats* const own = unscaled[i % kRows][i / kRows];
      const Floats term = kChains == 1 ? own[0] : hn::Add(own[0], own[kChains - 1]);
      if constexpr (kScaled) {
        sum = hn::MulAdd(term, of_lanes(groups_[i % kRows].scales + group, picks), sum);
      } else {
        sum = hn::Add(term, sum);
      }
    }
  }

  const WeightTile& tile_;
  int apart_;
  uint32_t first_ = 0;
  uint32_t values_ = 0;
  const std::byte* codes_[kRows] = {};
  Groups groups_[kRows];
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
    Floats values[kLines][Own::kParts];
    GF_UNROLL
    for (int i = 0; i < kLines * Own::kParts; ++i)
      values[i / Own::kParts][i % Own::kParts] =
          Own(lines[i / Own::kParts], hn::Zero(kWords)).part(i % Own::kParts);
    for (int token = 0; token < tile.tokens; ++token) {
      const float* const inputs = tile.inputs[token] + first;
      float* const sums = tile.sums[token] + at;
      Floats totals[Own::kParts];
      GF_UNROLL
      for (int part = 0; part < Own::kParts; ++part) {
        totals[part] = hn::LoadU(kFloats, sums + part * kLanes);
        GF_UNROLL
        for (int i = 0; i < kLines; ++i)
          totals[part] = hn::MulAdd(values[i][part], hn::Set(kFloats, inputs[i]), totals[part]);
      }
      GF_UNROLL
      for (int part = 0; part < Own::kParts; ++part)
        hn::StoreU(totals[part], kFloats, sums + part * kLanes);
    }
  }

  static GF_INLINE void put_in_order(float* block) {
    float parts[kValues];
    std::copy_n(block, kValues, parts);
    for (int i = 0; i < kValues; ++i) block[Own::position(i / kLanes, i % kLanes)] = parts[i];
  }
};

template <Format kFormat>
void dequantize(const Weights& weights, uint32_t expert, uint32_t row, uint32_t first, int count,
                float* values) {
  Groups groups;
  groups.read(weights, expert, row, first, count);
  const std::byte* const codes = weights.codes(expert, row) + bytes_of<kFormat>(first);
  const Floats global = hn::Set(kFloats, weights.global_scale(expert));
  const int shift = weights.group_shift;
  const int whole = count / kLanes * kLanes;
  for (int at = 0; at < whole; at += kLanes) {
    const uint32_t group = ((first + at) >> shift) - (first >> shift);
    const Words zeros = words(kFormat == Format::kInt4 ? groups.zeros[group] : 0);
    const Floats unscaled =
        hn::Mul(Decoder<kFormat>::in_order(codes + bytes_of<kFormat>(at), zeros),
                hn::Set(kFloats, 1 / Decoder<kFormat>::kFactor));
    hn::StoreU(hn::Mul(hn::Mul(unscaled, hn::Set(kFloats, groups.scales[group])), global), kFloats,
               values + at);
  }
  for (int at = whole; at < count; ++at) values[at] = weights.value(expert, row, first + at);
}

}  // namespace gatefuse::cpu::HWY_NAMESPACE::weights
HWY_AFTER_NAMESPACE();

#endif
