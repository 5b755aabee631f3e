// What the stages of the quantizing kernels hand to each other.
#pragma once

#include "core/quantize/plan.hpp"
#include "cuda/fragment.cuh"
#include "gatefuse/math/scalar.hpp"

namespace gatefuse::cuda {

inline constexpr int kQuantizeThreads = 256;

// The adjacent columns that a thread loads and activates at a time.
inline constexpr int kPiece = 8;

template <Direction kDirection>
inline constexpr int kMaxPlanes = kDirection == Direction::kForward ? 1 : 2;

// The pieces that one thread takes, a step apart. The live ones come first.
struct Walk {
  Site first;
  uint32_t row_step;
  uint32_t column_step;
  int live_steps;

  // With kWhole, a piece is either all live or all dead.
  template <bool kWhole>
  GF_DEVICE Site at(int step, uint32_t width) const {
    const uint32_t rows = step * row_step;
    const uint32_t column = first.column + step * column_step;
    const int count = kWhole ? kPiece : count_within(column, width, kPiece);
    return {first.expert,          first.row + rows, first.line + rows,
            first.position + rows, column,           step < live_steps ? count : 0};
  }
};

// With biases added and scales applied.
struct Operands {
  float x[2][kPiece];
  float dy[kPiece];
  float row_scale;
};

struct Results {
  float planes[2][kPiece];  // zero where dead
  float row_sum;            // this piece's share of the row scale's gradient
};

// The thread's index, as a value that the compiler cannot follow. Otherwise it moves the arithmetic
// of every recipe out of the loop over planes, and runs out of registers.
GF_DEVICE uint32_t opaque_thread_index() {
  uint64_t index = threadIdx.x;
  ptx::materialize(index);
  return static_cast<uint32_t>(index);
}

}  // namespace gatefuse::cuda
