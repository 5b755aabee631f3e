// The tiles of a GEMM, by the numbers of their pairs. Those of experts are in a list that
// prepare.cu has made, and the others follow from the schedule. Whole warps ask for them.
#pragma once

#include "cuda/gemm/warp_tile.cuh"

namespace gatefuse::cuda {

GF_DEVICE Tile uniform(const Tile& tile) {
  return {uniform(tile.first_row),    uniform(tile.rows),          uniform(tile.row_tile),
          uniform(tile.first_column), uniform(tile.expert),        uniform(tile.first_depth),
          uniform(tile.depth),        uniform(tile.shares_weights)};
}

// Experts divide the rows, so every tile has the whole depth.
template <class T>
class RowTiles {
 public:
  static constexpr bool kEvenDepth = true;

  GF_DEVICE explicit RowTiles(const GemmProblem& problem) : problem_(problem) {}

  // Listed tiles differ in their work, so a block that stays should ask for each.
  GF_DEVICE bool listed() const { return problem_.experts.tiles != nullptr; }
  GF_DEVICE uint32_t pairs() const {
    return listed() ? uniform(problem_.experts.list->pairs) : problem_.pairs;
  }

  GF_DEVICE Tile at(uint32_t pair, uint32_t rank) const {
    return listed() ? uniform(problem_.experts.tiles[2 * pair + rank]) : scheduled(pair, rank);
  }

  GF_DEVICE Tile scheduled(uint32_t pair, uint32_t rank) const {
    const Divisor& columns = problem_.column_tiles;
    const TileIndex index =
        Schedule{problem_.row_tiles, columns.value()}.at(pair, rank, columns.divide(pair));
    const uint32_t first_row = index.row * T::kTileRows;
    return {.first_row = first_row,
            .rows = min_of<uint32_t>(problem_.tokens - first_row, T::kTileRows),
            .row_tile = index.row,
            .first_column = index.column * T::kTileFeatures,
            .depth = problem_.depth,
            .shares_weights = index.shares_weights};
  }

 private:
  const GemmProblem& problem_;
};

// Experts divide the depth, so each has a whole result, and tiles as deep as it has rows.
template <class T>
struct DepthTiles : RowTiles<T> {
  static constexpr bool kEvenDepth = false;

  using RowTiles<T>::RowTiles;
};

}  // namespace gatefuse::cuda
