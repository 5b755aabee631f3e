// The saved gate and up on their way to the backward epilogue. Each warp copies its own pieces, a
// few ahead, into the shared memory that the stages no longer need.
#pragma once

#include "cuda/gemm/epilogues/gradient.cuh"
#include "cuda/ptx/memory.cuh"

namespace gatefuse::cuda::sm80 {

template <class T>
struct SavedSlots {
  using Saved = Patch<kGradientColumns, false>;
  static constexpr int kSlots = 3;
  static constexpr int kBytes = kSlots * 2 * Saved::kBytes;

  GF_DEVICE void begin(const Tile& /*tile*/) const {
    GF_NO_UNROLLING
    for (int piece = 0; piece < kSlots; ++piece) fetch(piece);
  }

  GF_DEVICE Tile tile() const { return own_tile; }

  GF_DEVICE SavedPatches wait(uint32_t piece) const {
    ptx::wait_for_copies<kSlots - 1>();
    __syncwarp();
    return {patch(piece, kGateHalf), patch(piece, kUpHalf)};
  }

  GF_DEVICE void release(uint32_t piece) const { fetch(piece + kSlots); }

  GF_DEVICE uint32_t patch(uint32_t piece, int half) const {
    return memory + (piece % kSlots * 2 + half) * Saved::kBytes;
  }

  GF_DEVICE void fetch(uint32_t piece) const {
    static_assert(kGradientPieces<T> == T::kBlocks);
    const int planes = piece >= T::kBlocks ? 0 : T::kGated || problem.beta.get() != 0 ? 2 : 1;
    GF_NO_UNROLLING
    for (int half = 0; half < planes; ++half) {
      Spot spot = spot_of(problem, own_tile, first_row + piece * kWarpRows, 0);
      if (problem.interleaved) spot = spot.interleaved().after(half * kGradientColumns);
      const int index = lane_id() % 8;
      GF_NO_UNROLLING
      for (int i = 0; i < kWarpRows / 4; ++i) {
        const int row = 4 * i + lane_id() / 8;
        ptx::copy_if(
            Saved(patch(piece, half)).chunk(row, index),
            problem.saved[half].row(spot.first_row + row) + 2 * (spot.first_column + 8 * index),
            row < spot.rows && 8 * index < spot.columns);
      }
    }
    ptx::commit_copies();
  }

  const GemmProblem& problem;
  const Tile& own_tile;
  uint32_t first_row;
  uint32_t memory;
};

}  // namespace gatefuse::cuda::sm80
