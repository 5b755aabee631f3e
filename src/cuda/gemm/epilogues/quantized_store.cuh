// Stores a patch of 128 columns as FP8. It holds rounded values, so the bytes are those that
// gf_quantize would give.
#pragma once

#include "cuda/gemm/epilogues/patch.cuh"
#include "cuda/quantize/encode.cuh"

namespace gatefuse::cuda {

// Eight lanes share a row, and each has two chunks of it, 64 columns apart. A warp has 4 rows a
// turn.
template <Dtype kDtype>
class QuantizedStore {
  static constexpr int kTurns = kWarpRows / 4;

 public:
  GF_DEVICE QuantizedStore(const Patch<kScaleDepth, true>& patch, Spot spot) : spot_(spot) {
    __syncwarp();
    GF_UNROLL
    for (int i = 0; i < 2 * kTurns; ++i) {
      if (is_live(i / 2, i % 2))
        ptx::load_shared_vector(patch.chunk(row_of(i / 2), chunk_of(i % 2)), words_[i / 2][i % 2]);
    }
    __syncwarp();
  }

  GF_DEVICE void run(const Result& result, const Experts& experts, uint32_t expert) const {
    const Quant& quant = result.quant;
    // The divisions are slow, so each lane does those of one turn.
    const int turn = lane_id() % kTurns;
    const Amax amax = amax_of(turn);
    const float scale = quant.has_groups() ? fp32_scale(quant, amax) : *result.given_scale;
    if (quant.format == Dtype::kE4M3) {
      store<Dtype::kE4M3>(result, 1 / scale);
    } else {
      store<Dtype::kE5M2>(result, 1 / scale);
    }
    if (quant.has_groups() && lane_id() % 8 < kTurns && row_of(turn) < spot_.rows &&
        spot_.columns > 0) {
      const uint32_t line = experts.line_of(expert, spot_.first_row + row_of(turn));
      store_scale(
          quant,
          result.scales.address(quant, expert, line, result.first_column + spot_.first_column),
          quant.scale_dtype == Dtype::kE8M0 ? bits_of(scale) >> 23 : bits_of(scale));
    }
    if (result.amax == nullptr) return;
    const Amax largest = __reduce_max_sync(kAllLanes, amax);
    if (lane_id() == 0) atomicMax(reinterpret_cast<int*>(result.amax), static_cast<int>(largest));
  }

 private:
  static GF_DEVICE int row_of(int turn) { return turn * 4 + lane_id() / 8; }
  static GF_DEVICE int chunk_of(int which) { return lane_id() % 8 + 8 * which; }
  GF_DEVICE bool is_live(int turn, int which) const {
    return row_of(turn) < spot_.rows && chunk_of(which) * 8 < spot_.columns;
  }

  static GF_DEVICE uint32_t larger_pair(uint32_t a, uint32_t b) {
    return ptx::max_magnitude_x2<kDtype == Dtype::kBF16>(a, b);
  }

  // Of the whole row. Lanes trade turns as they combine, which takes 4 shuffles in place of 12.
  GF_DEVICE Amax amax_of(int turn) const {
    uint32_t sizes[kTurns];
    GF_UNROLL
    for (int each = 0; each < kTurns; ++each) {
      sizes[each] = words_[each][0][0];
      GF_UNROLL
      for (int i = 1; i < 8; ++i)
        sizes[each] = larger_pair(sizes[each], words_[each][i / 4][i % 4]);
    }
    const auto trade = [&](uint32_t low, uint32_t high, int bit) {
      const bool keeps_high = (turn & bit) != 0;
      return larger_pair(keeps_high ? high : low,
                         __shfl_xor_sync(kAllLanes, keeps_high ? low : high, bit));
    };
    const uint32_t half = trade(trade(sizes[0], sizes[1], 1), trade(sizes[2], sizes[3], 1), 2);
    float values[2];
    unpack_pair<kDtype>(larger_pair(half, __shfl_xor_sync(kAllLanes, half, 4)), values);
    return larger(bits_of(values[0]) & kMagnitudeBits, bits_of(values[1]) & kMagnitudeBits);
  }

  template <Dtype kFormat>
  GF_DEVICE void store(const Plane& plane, float own_multiplier) const {
    std::byte* target =
        plane.row(spot_.first_row + row_of(0)) + spot_.first_column + chunk_of(0) * 8;
    const int64_t turn_bytes = 4 * plane.row_stride;
    GF_UNROLL
    for (int turn = 0; turn < kTurns; ++turn, target += turn_bytes) {
      const float multiplier = __shfl_sync(kAllLanes, own_multiplier, lane_id() / 8 * 8 + turn);
      GF_UNROLL
      for (int which = 0; which < 2; ++which) {
        float values[8];
        GF_UNROLL
        for (int i = 0; i < 4; ++i) unpack_pair<kDtype>(words_[turn][which][i], values + 2 * i);
        uint32_t bytes[2];
        encode_bytes<kFormat, 8>(values, multiplier, bytes);
        if (is_live(turn, which)) ptx::store_global<8>(target + 64 * which, bytes);
      }
    }
  }

  Spot spot_;
  uint32_t words_[kTurns][2][4] = {};
};

}  // namespace gatefuse::cuda
