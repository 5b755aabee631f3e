// Which rows of a quantizing call are live, cut into tiles that never span two experts.
#pragma once

#include "core/divisor.hpp"
#include "core/elementwise/problem.hpp"

namespace gatefuse {

// The height and width of a tile, and a multiple of every group size.
inline constexpr uint32_t kTile = 128;

GF_INLINE int count_within(uint32_t first, uint32_t end, int most) {
  return first < end ? min_of<int>(end - first, most) : 0;
}

struct alignas(16) RowTile {
  uint32_t expert = 0;
  uint32_t first_row = 0;
  uint32_t position = 0;  // of the first row, along a line of the transpose
  uint16_t live = 0;      // rows
  bool opens_expert = false;
  uint8_t unused = 0;  // in place of padding, so that every byte of the table is written
};

// The token of each sorted row. They come from a table that the caller has held, so each is
// checked.
struct RowTokens {
  const uint32_t* list = nullptr;
  uint32_t tokens = 0;

  GF_INLINE explicit operator bool() const { return tokens != 0; }
  GF_INLINE uint32_t clamped(uint32_t token) const { return min_of(token, tokens - 1); }
  GF_INLINE uint32_t of(uint32_t row) const { return tokens != 0 ? clamped(list[row]) : row; }
};

// Some adjacent columns of one row.
struct Site {
  uint32_t expert;
  uint32_t row;
  uint32_t line;      // the row, as its scales count it
  uint32_t position;  // the row, along a line of the transpose
  uint32_t column;    // the first, among a sweep's
  int count;          // of live columns: none in a dead row or past the edge
};

// Counts and offsets are read on the device and cannot be refused, so they are clamped: counts to
// [0, capacity], and each offset to between the one before it and the number of rows.
struct Rows {
  uint32_t count = 0;
  uint32_t experts = 1;
  uint32_t capacity = 0;  // rows for each expert if they are stacked, otherwise all of them
  uint32_t tiles = 0;
  Divisor tiles_per_expert;
  bool stacked = false;  // each expert has a matrix, of which any counts say how much is live
  const int32_t* counts = nullptr;
  const int32_t* offsets = nullptr;
  RowTile* table = nullptr;           // with offsets; filled before the first sweep
  int32_t* padded_offsets = nullptr;  // with offsets: the position of each expert's first row

  GF_INLINE bool ragged() const { return counts != nullptr || offsets != nullptr; }

  GF_INLINE RowTile tile(uint32_t index) const {
    if (offsets != nullptr) return table[index];
    const uint32_t position = tiles_per_expert.split(index) * kTile;
    const uint32_t expert = index;
    uint32_t live = capacity;
    if (counts != nullptr)
      live = counts[expert] < 0 ? 0 : min_of<uint32_t>(counts[expert], capacity);
    live = live > position ? min_of(live - position, kTile) : 0;
    return {expert, expert * capacity + position, position, static_cast<uint16_t>(live),
            position == 0};
  }

  // At most `most` columns, and none from `end` on.
  GF_INLINE Site site(const RowTile& tile, uint32_t row, uint32_t column, uint32_t end,
                      int most) const {
    // Stacked experts each have scales of their own, whose lines start from zero.
    const uint32_t first_line = stacked ? tile.position : tile.first_row;
    return {tile.expert,      tile.first_row + row,
            first_line + row, tile.position + row,
            column,           row < tile.live ? count_within(column, end, most) : 0};
  }

  // The length of a line of the transpose.
  GF_INLINE uint32_t positions() const { return offsets != nullptr ? tiles * kTile : capacity; }

  GF_INLINE uint32_t first_tile(uint32_t expert) const {
    return offsets != nullptr ? padded_offsets[expert] / kTile : expert * tiles_per_expert.value();
  }

  GF_INLINE uint32_t clamp_offset(int32_t offset, uint32_t previous) const {
    return offset < static_cast<int32_t>(previous) ? previous : min_of<uint32_t>(offset, count);
  }

  // Enters the tiles of an expert whose rows are [begin, end), from the one at `index` on.
  GF_INLINE void enter_tiles(uint32_t expert, uint32_t begin, uint32_t end, uint32_t index) const {
    for (uint32_t row = begin; row < end; row += kTile, ++index) {
      table[index] = {expert, row, index * kTile, static_cast<uint16_t>(min_of(end - row, kTile)),
                      row == begin};
    }
  }
};

}  // namespace gatefuse
