// The tiles of a GEMM, and the order in which they are taken.
//
// Tiles go in pairs of neighbours. On Hopper, the two blocks of a cluster take a pair, and each
// loads half of the operand that they share. Pairs go in bands of a few rows, column by column, so
// that those in flight together find each other's operands in L2. No band spans two experts.
#pragma once

#include "core/elementwise/problem.hpp"

namespace gatefuse {

// Tokens by sums. In a gated forward GEMM, two sums make one result.
struct TileShape {
  uint32_t rows;
  uint32_t columns;
};

GF_INLINE constexpr TileShape tile_of(gf_kernel kernel) {
  switch (kernel) {
    case GF_KERNEL_64X128: return {64, 128};
    case GF_KERNEL_128X128: return {128, 128};
    case GF_KERNEL_128X192: return {128, 192};
    case GF_KERNEL_128X256:
    case GF_KERNEL_MMA_SYNC: return {128, 256};
    case GF_KERNEL_AUTO:
    case GF_KERNEL_DECODE: break;
  }
  return {64, 16};
}

// A part of one expert's results, and the range of the depth that it sums. One that starts past
// the last column only fills up a pair.
struct alignas(16) Tile {
  uint32_t first_row;
  uint32_t rows;
  uint32_t row_tile;  // counted through all experts
  uint32_t first_column;
  uint32_t expert;
  uint32_t first_depth;
  uint32_t depth;
  uint32_t shares_weights;  // then its pair is two tiles high, and otherwise two wide

  // A pair of these ends a list.
  static GF_INLINE Tile none() { return {.rows = ~0U}; }
  GF_INLINE explicit operator bool() const { return rows != ~0U; }
};

struct TileIndex {
  uint32_t row;
  uint32_t column;
  bool shares_weights;
};

struct Schedule {
  uint32_t rows;  // of tiles
  uint32_t columns;

  // Sharing weights moves less from L2. Only an odd last row shares its tokens instead.
  GF_INLINE uint32_t pairs() const { return ceil_div(rows * columns, 2U); }

  GF_INLINE TileIndex at(uint32_t pair, uint32_t rank) const {
    return at(pair, rank, pair / columns);
  }

  // For a kernel that has no registers to spare for the division: `pair_row` is pair / columns.
  GF_INLINE TileIndex at(uint32_t pair, uint32_t rank, uint32_t pair_row) const {
    // A few rows left over join the last band, as one of their own would read all weights again.
    const uint32_t band_shift = columns <= 24 ? 3 : 4;
    const uint32_t band = 1U << band_shift;
    const uint32_t last = rows < band ? 0 : (rows - band / 2) >> band_shift;
    const uint32_t index = min_of(pair_row >> (band_shift - 1), last);
    const uint32_t height = index == last ? rows - index * band : band;

    // Two columns of a band have as many pairs as it has rows.
    const uint32_t within = pair - index * (band / 2) * columns;
    uint32_t column = within / height * 2;
    uint32_t row = within % height * 2;
    if (row >= (height & ~1U) && column + 1 < columns) row -= height & ~1U, ++column;
    const bool shares_weights = row + 1 < height;
    if (shares_weights) {
      row += rank;
    } else {
      column = (column & ~1U) + rank;
    }
    // Every other band runs backwards, and so starts on the weights that the last one left in L2.
    if (index % 2 != 0 && column < columns) column = columns - 1 - column;
    return {index * band + row, column, shares_weights};
  }
};

// What only the device knows of the experts' tiles.
struct TileList {
  uint32_t pairs;
  uint32_t taken;  // the pairs that blocks have asked for, beyond their first
  // With offsets, the rows outside these are dead.
  uint32_t first_row;
  uint32_t end_row;
};

}  // namespace gatefuse
