// Stores a patch of 128 columns as FP8. It holds rounded values, so the bytes are those that
// gf_quantize would give.
#pragma once

#include "cuda/fused/encode.cuh"
#include "cuda/sm90/patch.cuh"

namespace gatefuse::cuda::sm90 {

// Eight lanes share a row, and each has two chunks of it, 64 columns apart.
template <Dtype kDtype>
GF_DEVICE void store_quantized(const Patch<kScaleDepth>& patch, const LinearProblem& problem,
                               const Result& result, uint32_t expert, Spot spot) {
  const Quant& quant = result.quant;
  const int index = lane_id() % 8;
  float multiplier = quant.has_groups() ? 0 : 1 / *result.given_scale;
  Amax largest = 0;
  __syncwarp();
  GF_UNROLL
  for (int turn = 0; turn < kWarpRows / 4; ++turn) {
    const int row = turn * 4 + lane_id() / 8;
    const auto is_live = [&](int chunk) {
      return row < spot.rows && (index + 8 * chunk) * 8 < spot.columns;
    };
    uint32_t words[2][4] = {};
    uint32_t sizes = 0;
    GF_UNROLL
    for (int chunk = 0; chunk < 2; ++chunk) {
      if (is_live(chunk))
        ptx::load_shared_vector(patch.chunk(row, index + 8 * chunk), words[chunk]);
      GF_UNROLL
      for (const uint32_t word : words[chunk])
        sizes = ptx::max_magnitude_x2<kDtype == Dtype::kBF16>(sizes, word);
    }
    GF_UNROLL
    for (int distance = 1; distance < 8; distance *= 2)
      sizes = ptx::max_magnitude_x2<kDtype == Dtype::kBF16>(
          sizes, __shfl_xor_sync(kAllLanes, sizes, distance));
    float values[8];
    unpack_pair<kDtype>(sizes, values);
    const Amax amax =
        larger(bits_of(values[0]) & kMagnitudeBits, bits_of(values[1]) & kMagnitudeBits);
    largest = larger(largest, amax);

    if (quant.has_groups()) {
      const float scale = fp32_scale(quant, amax);
      multiplier = 1 / scale;
      if (index == 0 && is_live(0)) {
        store_scale(quant,
                    result.scales.address(quant, expert,
                                          problem.experts.line_of(expert, spot.first_row + row),
                                          result.first_column + spot.first_column),
                    quant.scale_dtype == Dtype::kE8M0 ? bits_of(scale) >> 23 : bits_of(scale));
      }
    }
    GF_UNROLL
    for (int chunk = 0; chunk < 2; ++chunk) {
      GF_UNROLL
      for (int i = 0; i < 4; ++i) unpack_pair<kDtype>(words[chunk][i], values + 2 * i);
      uint32_t bytes[2];
      if (quant.format == Dtype::kE4M3) {
        encode_bytes<Dtype::kE4M3, 8>(values, multiplier, bytes);
      } else {
        encode_bytes<Dtype::kE5M2, 8>(values, multiplier, bytes);
      }
      if (is_live(chunk))
        ptx::store_global<8>(
            result.row(spot.first_row + row) + spot.first_column + (index + 8 * chunk) * 8, bytes);
    }
  }
  __syncwarp();
  if (result.amax == nullptr) return;
  largest = __reduce_max_sync(kAllLanes, largest);
  if (lane_id() == 0) atomicMax(reinterpret_cast<int*>(result.amax), static_cast<int>(largest));
}

}  // namespace gatefuse::cuda::sm90
