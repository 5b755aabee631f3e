// The saved gate and up on their way to the backward epilogue. Each warp copies its own pieces, a
// few ahead, into the shared memory that the stages no longer need.
#pragma once

#include "cuda/gemm/epilogues/gradient.cuh"
#include "cuda/ptx/memory.cuh"

namespace gatefuse::cuda::sm80 {

template <class T>
struct SavedSlots {
  using Saved = Patch<kGradientColumns, false>;
  static constexpr int kSlots = 5;  // of a patch each. The gates and ups of the pieces take turns
  static constexpr int kBytes = (kSlots + 1) * Saved::kBytes;  // with the one for y

  GF_DEVICE void begin() const { fetch(0, kSlots); }

  GF_DEVICE SavedPiece wait(uint32_t piece) const {
    SavedPiece result{
        .spot = spot_of(problem, own_tile, first_row + piece * kWarpRows, 0),
        .part = own_tile.row_tile * problem.parts_per_tile + first_row / (T::kBlocks * kWarpRows),
        .gates = patch(2 * piece),
        .ups = patch(2 * piece + 1),
        .y = memory + kSlots * Saved::kBytes};
    load_row_scales(problem.row_scale, result.spot, result.factors);
    ptx::wait_for_copies<kSlots - 2>();
    __syncwarp();
    return result;
  }

  GF_DEVICE void release(uint32_t piece) const {
    __syncwarp();
    fetch(2 * piece + kSlots, 2);
  }

  GF_DEVICE uint32_t patch(uint32_t turn) const { return memory + turn % kSlots * Saved::kBytes; }

  GF_DEVICE void fetch(uint32_t first, uint32_t count) const {
    static_assert(kGradientPieces<T> == T::kBlocks);
    GF_NO_UNROLLING
    for (uint32_t turn = first; turn < first + count; ++turn, ptx::commit_copies()) {
      const int half = turn % 2;
      if (turn / 2 >= T::kBlocks || (half > 0 && !T::kGated && problem.beta.get() == 0)) continue;
      Spot spot = spot_of(problem, own_tile, first_row + turn / 2 * kWarpRows, 0);
      if (problem.interleaved) spot = spot.interleaved().after(half * kGradientColumns);
      const int index = lane_id() % 8;
      GF_NO_UNROLLING
      for (int i = 0; i < kWarpRows / 4; ++i) {
        const int row = 4 * i + lane_id() / 8;
        ptx::copy_if(
            Saved(patch(turn)).chunk(row, index),
            problem.saved[half].row(spot.first_row + row) + 2 * (spot.first_column + 8 * index),
            row < spot.rows && 8 * index < spot.columns);
      }
    }
  }

  const GemmProblem& problem;
  const Tile& own_tile;
  uint32_t first_row;
  uint32_t memory;
};

}  // namespace gatefuse::cuda::sm80
