// Which weights a column of a warp's sums comes from, and the values of its columns and rows.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/gemm/warp_tile.cuh"
#include "gatefuse/math/scalar.hpp"

namespace gatefuse::cuda {

struct Column {
  int half;
  uint32_t feature;
};

template <class T>
GF_DEVICE Column column_of(const Tile& tile, uint32_t column, bool interleaved = false) {
  if (T::kPaired && interleaved)
    return {static_cast<int>(column % 2), tile.first_column + column / 2};
  const int half = T::kPaired && column >= T::kFeatures ? kUpHalf : kGateHalf;
  return {half, tile.first_column + column - half * T::kFeatures};
}

// Replaces each sum with combine(sum, value_of(its column)). A warp loads each value once.
template <class T, class Combine, class ValueOf>
GF_DEVICE void combine_columns(typename T::Sums& sums, Combine combine, ValueOf value_of) {
  float values[T::kColumns / kWarpSize];
  GF_UNROLL
  for (int group = 0; group < T::kColumns / kWarpSize; ++group)
    values[group] = value_of(group * kWarpSize + lane_id());
  GF_UNROLL
  for (int i = 0; i < T::kSums / 2; ++i) {
    const int column = i / 2 * 8 + i % 2;  // for the first lane of four
    const float value =
        __uint_as_float(__shfl_sync(kAllLanes, __float_as_uint(values[column / kWarpSize]),
                                    column % kWarpSize + lane_id() % 4 * 2));
    GF_UNROLL
    for (auto& block : sums) {
      float* const pair = block + i / 2 * 4 + i % 2;
      pair[0] = combine(pair[0], value);
      pair[2] = combine(pair[2], value);
    }
  }
}

template <class T>
GF_DEVICE void add_biases(typename T::Sums& sums, const GemmProblem& problem, const Tile& tile) {
  if (!problem.bias[kGateHalf] && !problem.bias[kUpHalf]) return;
  combine_columns<T>(
      sums, [](float sum, float bias) { return sum + bias; },
      [&](uint32_t index) {
        const Column column = column_of<T>(tile, index, problem.interleaved);
        const Bias& bias = problem.bias[column.half];
        return bias && column.feature < problem.width
                   ? load_float(bias.row(tile.expert) + column.feature * bias.column_stride,
                                bias.dtype)
                   : 0;
      });
}

// Where 16 rows of a warp belong in a result, and how many of them and of the columns are live.
struct Spot {
  uint32_t first_row;
  int rows;
  uint32_t first_column;
  int columns;

  GF_DEVICE Spot after(int skipped) const {
    return {first_row, rows, first_column + skipped, columns - skipped};
  }

  // The same features, where gates and ups alternate.
  GF_DEVICE Spot interleaved() const { return {first_row, rows, 2 * first_column, 2 * columns}; }
};

GF_DEVICE Spot spot_of(const GemmProblem& problem, const Tile& tile, uint32_t row,
                       uint32_t column) {
  column += tile.first_column;
  return {tile.first_row + row, static_cast<int>(tile.rows - row), column,
          static_cast<int>(problem.width - column)};
}

// One factor for each of a thread's two rows. A dead row borrows that of a live one.
GF_DEVICE void load_row_scales(const RowValues& scales, Spot spot, float (&factors)[2]) {
  factors[0] = factors[1] = 1;
  if (!scales || spot.rows <= 0) return;
  Fragment<Mixed, 1> loaded[2];
  GF_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int row = min_of<int>(lane_id() / 4 + 8 * i, spot.rows - 1);
    loaded[i].load(scales.at(spot.first_row + row), scales.dtype);
  }
  GF_UNROLL
  for (int i = 0; i < 2; ++i) loaded[i].unpack(factors + i, scales.dtype);
}

}  // namespace gatefuse::cuda
