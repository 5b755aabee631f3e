// The scales and zero points of a warp's rows of quantized weights.
//
// Their tables may have any alignment, so they pass through registers, a step before they are
// needed. The lanes of a quad have the same rows. Each converts a quarter of their scales, and
// leaves those in shared memory for the other three.
#pragma once

#include <type_traits>

#include "cuda/decode/tile.cuh"

namespace gatefuse::cuda {

template <Dtype kDtype, class Source>
class GroupScales {
  using Decoder = typename Source::Decoder;
  static constexpr bool kPlain = std::is_same_v<Decoder, Plain>;
  static constexpr bool kInt4 = std::is_same_v<Decoder, Int4<kDtype>>;
  static constexpr bool kMx = std::is_same_v<Decoder, E2M1<kDtype>>;
  static constexpr bool kNvfp4 = std::is_same_v<Decoder, Nvfp4<kDtype>>;
  static constexpr int kRows = 2 * Source::kTiles;  // of a quad: [tile, half]
  static constexpr int kGroup = Source::kGroupChunks * kChunk;
  static constexpr int kGroups = Source::kChunks / Source::kGroupChunks;  // in a step

  // A quad's scales are numbered by row and then by group, and a lane takes every fourth.
  static constexpr int kOwn = ceil_div(kRows * kGroups, 4);
  static constexpr int kOwnGroups = ceil_div(kGroups, 4);
  static constexpr int kOwnRows = kOwn / kOwnGroups;
  static constexpr int kRowStep = ceil_div(4, kGroups);

  // Where a row's tables start. The main loop has no registers to spare for this.
  struct Lines {
    const std::byte* scales;
    const std::byte* zero_points;
  };

 public:
  // Whether scales multiply the FP32 sums, and not the weights.
  static constexpr bool kScalesSums = !kPlain && !kNvfp4 && !(kMx && kDtype == Dtype::kBF16);
  // MXFP4's do so after all, in a step that has one above E2M1::kLargestKeyed.
  static constexpr bool kMayScaleSums = kMx && !kScalesSums;

  // Of a quad's rows in one group: a scale or a key for each row, or with int4 both.
  struct alignas(kRows*(kInt4 ? 8 : 4) < 16 ? 8 : 16) Group {
    GF_DEVICE float scale(int row) const { return __uint_as_float(words[row]); }
    GF_DEVICE uint32_t key(int row) const {
      if constexpr (kNvfp4) return __byte_perm(words[row], 0, lane_id() % 4 < 2 ? 0x1010 : 0x3232);
      return words[kInt4 ? kRows + row : row];
    }

    uint32_t words[kRows * (kInt4 ? 2 : 1)];
  };

 private:
  // By quad, and padded against bank conflicts.
  static constexpr uint32_t kGroupBytes = (8 + 2) * sizeof(Group);

 public:
  static constexpr uint32_t kSharedBytes =
      kPlain ? 0 : kGroups * kGroupBytes + kRows * 8 * sizeof(Lines);

  // The warp starts at the depth `first`, and has the shared memory from `start` on.
  GF_DEVICE GroupScales(const typename Source::Group& group, uint32_t expert, uint32_t first,
                        uint32_t start)
      : plan_(group.plan) {
    if constexpr (!kPlain) {
      const uint32_t first_row = place_in_quad() / kGroups % kRows;
      const uint32_t first_group = place_in_quad() % kGroups;
      const uint32_t lines = start + kGroups * kGroupBytes + quad_id() * sizeof(Lines);
      column_ = ptx::moved(first + first_group * kGroup);
      groups_ = ptx::moved(static_cast<uint32_t>(start + quad_id() * sizeof(Group)));
      target_ = ptx::moved(groups_ + first_group * kGroupBytes + first_row * 4);
      lines_ = ptx::moved(static_cast<uint32_t>(lines + first_row * 8 * sizeof(Lines)));

      const uint32_t own = place_in_quad() % kRows;
      const Weights& weights = plan_.weights[own % 2];
      const uint32_t row =
          weights.row_of(min_of(group.feature(own % 2, own / 2 * 8 + quad_id()), plan_.width - 1));
      Lines starts{weights.scales.line(expert, row)};
      if (has_zero_points()) {
        // A word of zero points is read as the byte that has this row's nibble.
        starts.zero_points =
            weights.zero_points.line(expert, row) + (packed_zeros() ? row % 8 / 2 : 0);
        GF_UNROLL
        for (int i = 0; i < kOwnRows; ++i) {
          const uint32_t holder = quad_id() * 4 + first_row + i * kRowStep;
          nibble_shifts_ |= __shfl_sync(kAllLanes, row % 2 * 4, holder) << 8 * i;
        }
      }
      if (place_in_quad() < kRows) ptx::at_place<Lines>(lines)[8 * own] = starts;
      __syncwarp();
    }
  }

  // Starts to load those of the next step.
  GF_DEVICE void load() {
    if constexpr (kMx || kNvfp4) {
      load_table<kMx ? 1 : 2, &Lines::scales>(5, kMx ? 1 : 2, scales_);
    } else if constexpr (!kPlain) {
      const uint32_t shift = format().group_shift;
      if (plan_.scale_bytes == 4) {
        load_table<4, &Lines::scales>(shift, 4, scales_);
      } else if (kInt4 || plan_.scale_bytes == 2) {
        load_table<2, &Lines::scales>(shift, 2, scales_);
      } else if (plan_.scale_bytes == 1) {
        load_table<1, &Lines::scales>(shift, 1, scales_);
      }
      if (has_zero_points())
        load_table<1, &Lines::zero_points>(shift, packed_zeros() ? 4 : 1, zero_points_);
    }
    column_ += plan_.step_depth;
  }

  // Makes those that were loaded last the current ones. Returns whether they scale the sums.
  GF_DEVICE bool publish() const requires kPlain { return false; }
  GF_DEVICE bool publish() const requires(!kPlain) {
    const bool scales_sums = kScalesSums || (kMayScaleSums && !all_have_keys());
    if (!scales_sums) {
      if constexpr (kMx || kNvfp4) write(0, [&](int i) { return Decoder::key_of(scales_[i]); });
    } else if (kMx || (!kInt4 && plan_.scale_bytes == 1)) {
      write(0, [&](int i) { return bits_of(widen_e8m0(scales_[i])); });
    } else if (plan_.scale_bytes == 4) {
      write(0, [&](int i) { return scales_[i]; });
    } else if (kInt4 || plan_.scale_bytes == 2) {
      const bool f16 = format().scales.dtype == Dtype::kF16;
      write(0, [&](int i) { return f16 ? bits_of(widen_f16(scales_[i])) : scales_[i] << 16; });
    } else {
      write(0, [](int /*i*/) { return bits_of(1.0f); });
    }
    if constexpr (kInt4) {
      if (has_zero_points()) {
        write(kRows, [&](int i) { return Decoder::key_of(zero_point(i)); });
      } else {
        write(kRows, [](int /*i*/) { return Decoder::key_of(kMiddleCode); });
      }
    }
    __syncwarp();
    return scales_sums;
  }

  GF_DEVICE Group of_chunk(uint32_t chunk) const {
    return kPlain ? Group{}
                  : *ptx::at_place<Group>(groups_ + chunk / Source::kGroupChunks * kGroupBytes);
  }

 private:
  using Loaded = uint32_t[kOwn];  // [row, group]

  GF_DEVICE const Weights& format() const { return plan_.weights[0]; }
  GF_DEVICE bool has_zero_points() const { return kInt4 && plan_.zero_point_bytes != 0; }
  GF_DEVICE bool packed_zeros() const { return plan_.zero_point_bytes == 4; }

  // Groups are powers of two, and a step starts at a multiple of its length. So the way from a
  // lane's first group to its others is always the same. Past the edge, this gives zeros.
  template <int kBytes, const std::byte* Lines::*kLine>
  GF_DEVICE void load_table(uint32_t shift, uint32_t stride, Loaded& loaded) const {
    const std::byte* starts[kOwnRows];
    GF_UNROLL
    for (int row = 0; row < kOwnRows; ++row) {
      starts[row] = ptx::at_place<Lines>(lines_)[8 * kRowStep * row].*kLine +
                    size_t{column_ >> shift} * stride;
      ptx::materialize(starts[row]);
    }
    GF_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const uint32_t further = i % kOwnGroups * 4 * kGroup;
      const std::byte* const address = starts[i / kOwnGroups] + (further >> shift) * stride;
      loaded[i] = column_ + further < plan_.depth ? ptx::load_with_neighbours<kBytes>(address) : 0;
    }
  }

  // With two rows and one group, half the lanes have nothing of their own.
  template <class Convert>
  GF_DEVICE void write(int first_word, Convert convert) const {
    if (kRows * kGroups < 4 && lane_id() % 4 >= 2) return;
    GF_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      ptx::at_place<uint32_t>(target_ + i % kOwnGroups * 4 *
                                            kGroupBytes)[first_word + i / kOwnGroups * kRowStep] =
          convert(i);
    }
  }

  GF_DEVICE bool all_have_keys() const {
    uint32_t largest = 0;
    GF_UNROLL
    for (const uint32_t byte : scales_) largest = std::max(largest, byte);
    return __all_sync(kAllLanes, largest <= E2M1<kDtype>::kLargestKeyed);
  }

  GF_DEVICE uint32_t zero_point(int i) const {
    const uint32_t shift = nibble_shifts_ >> 8 * (i / kOwnGroups) & 4;
    return packed_zeros() ? zero_points_[i] >> shift & 15 : zero_points_[i];
  }

  // As decode_e8m0, in fewer integer instructions. Only an infinity times zero is a NaN.
  static GF_DEVICE float widen_e8m0(uint32_t byte) {
    const float power = fmaxf(__uint_as_float(byte << 23), decode_e8m0(0));
    return fmaf(power, 0, power);
  }

  static GF_DEVICE float widen_f16(uint32_t bits) {
    float values[2];
    unpack_pair<Dtype::kF16>(bits, values);
    return values[0];
  }

  const DecodePlan& plan_;
  uint32_t column_ = 0;  // of this lane's first group in the next step
  uint32_t groups_ = 0;  // its places in shared memory
  uint32_t target_ = 0;
  uint32_t lines_ = 0;
  uint32_t nibble_shifts_ = 0;  // a byte for each row
  Loaded scales_ = {};
  Loaded zero_points_ = {};
};

}  // namespace gatefuse::cuda
