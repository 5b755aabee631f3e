// The order of a GEMM's tiles, which is a pure function.

#include "core/gemm/schedule.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

namespace gatefuse {
namespace {

void expect_each_tile_once(uint32_t rows, uint32_t columns) {
  const Schedule schedule{rows, columns};
  std::vector<int> visits(size_t{rows} * columns);
  for (uint32_t pair = 0; pair < schedule.pairs(); ++pair) {
    const TileIndex tiles[] = {schedule.at(pair, 0), schedule.at(pair, 1)};
    ASSERT_EQ(tiles[0].shares_weights, tiles[1].shares_weights);
    ASSERT_TRUE(tiles[0].shares_weights ? tiles[0].column == tiles[1].column
                                        : tiles[0].row == tiles[1].row);
    ASSERT_TRUE(tiles[0].row < rows && tiles[0].column < columns) << "a pair has no live tile";
    for (const TileIndex& tile : tiles) {
      ASSERT_LT(tile.row, rows);
      if (tile.column < columns) ++visits[tile.row * columns + tile.column];
    }
  }
  ASSERT_THAT(visits, testing::Each(1)) << rows << " x " << columns;
}

TEST(Schedule, TakesEachTileOnce) {
  for (uint32_t rows = 0; rows <= 70; ++rows) {
    for (uint32_t columns = 1; columns <= 30; ++columns) expect_each_tile_once(rows, columns);
  }
}

TEST(Schedule, OnlyAnOddLastRowSharesItsTokens) {
  for (const uint32_t rows : {1, 2, 5, 16, 17}) {
    const Schedule schedule{rows, 30};
    for (uint32_t pair = 0; pair < schedule.pairs(); ++pair) {
      const TileIndex tile = schedule.at(pair, 0);
      EXPECT_EQ(tile.shares_weights, rows % 2 == 0 || tile.row < rows - 1);
    }
  }
}

}  // namespace
}  // namespace gatefuse
