// The thin GEMMs of LoRA, as the CUDA back end sees them. One side of each is the rank, so its time
// is that of reading or writing its one wide matrix. Sums have a fixed order.
#pragma once

#include <variant>

#include "core/routing/problem.hpp"

namespace gatefuse {

inline constexpr uint32_t kRankStep = 16;
inline constexpr uint32_t kMostThinRank = 2 * kRankStep;

// A block of Reduce has so many columns, and takes so many rows at a time.
inline constexpr uint32_t kReduceColumns = 512;
inline constexpr uint32_t kReduceRows = 16;

// Reads each of up to two wide matrices once, for up to two products. `right` may have any type,
// and is rounded to `dtype`. A mask has a byte for each value, and drops it if that is 0.
struct Reduce {
  struct Input {
    Plane wide;  // [rows, width]
    Plane mask;
    uint32_t width;
    uint32_t rank;
    Grid right;           // [width, rank]
    Grid left;            // [rows, rank]
    float* row_parts;     // of wide right: [blocks of columns, rows, rank]
    float* column_parts;  // of left^T wide: [blocks of rows, rank, width]
  };

  Dtype dtype;
  uint32_t rows;
  uint32_t block_rows;
  uint32_t count;
  Input inputs[2];
};

// target = factor * the sum of the parts, or with `accumulate` that is added to it.
struct AddParts {
  struct Sum {
    const float* parts;  // [count, rows, columns]
    uint32_t count;
    uint32_t rows;
    uint32_t columns;
    float factor;
    bool accumulate;
    Grid target;
  };

  uint32_t count;
  Sum sums[4];
};

// target = bias + the sum over the terms of mask * (left right^T).
struct Expand {
  struct Term {
    Grid left;   // [rows, rank]
    Grid right;  // [width, rank]
    Plane mask;
    uint32_t rank;  // zero if there is no such term
  };

  Dtype dtype;
  uint32_t rows;
  uint32_t width;
  Plane target;
  Grid bias;
  Term terms[2];
};

using LoraProblem = std::variant<Reduce, AddParts, Expand>;

}  // namespace gatefuse
