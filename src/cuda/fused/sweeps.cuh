// Shapes the grids of the two sweep kernels, and launches a problem's sweeps.
#pragma once

#include <algorithm>

#include "cuda/fused/rows_kernel.cuh"
#include "cuda/fused/tile_kernel.cuh"
#include "cuda/fused/vector_source.cuh"

namespace gatefuse::cuda {

#ifndef GF_STEPS
#define GF_STEPS 4
#endif

// The most lanes for a row that leave few of them idle, given how many pieces each should take.
inline int lane_shift_for(uint32_t pieces, int steps) {
  int shift = 8;
  while (shift > 4 && (pieces < (uint32_t(steps) << shift) ||
                       round_up(pieces, 1U << shift) > pieces + pieces / 8))
    --shift;
  return shift;
}

template <Direction kDirection, class Source>
cudaError_t launch_rows(const FusedProblem& problem, const Sweep& sweep, const Queue& queue) {
  const uint32_t pieces = std::max(ceil_div<uint32_t>(sweep.width, kPiece), 1U);
  // Several pieces for each thread share its setup. With few tokens, latency counts for more.
  const bool few = int64_t{problem.rows.count} * pieces < int64_t{queue.multiprocessors} * 4096;
  const int wanted_steps = few ? 1 : GF_STEPS;
  const bool token = problem.quant.recipe == Recipe::kToken;
  const auto held_bytes = [&](int lane_shift) -> int {
    if (!token) return 0;
    return ceil_div(pieces, 1U << lane_shift) * sweep.planes * kFusedThreads * kPiece *
           Source::Held::kMaxBytes;
  };
  int lane_shift = lane_shift_for(pieces, wanted_steps);
  while (lane_shift < 8 && held_bytes(lane_shift) > kMaxSharedBytes / 3) ++lane_shift;

  const uint32_t all_steps = ceil_div(pieces, 1U << lane_shift);
  const uint32_t segments = token ? 1 : std::max((all_steps + wanted_steps / 2) / wanted_steps, 1U);
  const uint32_t tile_rows = std::clamp(problem.rows.capacity, 1U, kTile);
  const uint32_t blocks_per_tile = ceil_div<uint32_t>(tile_rows, kFusedThreads >> lane_shift);
  const RowsArguments arguments{sweep,
                                lane_shift,
                                static_cast<int>(ceil_div(all_steps, segments)),
                                Divisor(segments),
                                Divisor(blocks_per_tile),
                                problem};
  return launch(rows_kernel<kDirection, Source>, arguments,
                dim3(problem.rows.tiles * blocks_per_tile * segments), kFusedThreads, queue,
                held_bytes(lane_shift));
}

template <Direction kDirection, class Source>
cudaError_t launch_tiles(const FusedProblem& problem, const Sweep& sweep, const Queue& queue) {
  const int held_bytes = problem.quant ? sweep.planes * HeldTile<typename Source::Held>::kBytes : 0;
  const uint32_t column_tiles = std::max(sweep.column_tiles(), 1U);
  const TileArguments arguments{sweep, Divisor(column_tiles), held_bytes, problem};
  return launch(tile_kernel<kDirection, Source>, arguments, dim3(problem.rows.tiles * column_tiles),
                kFusedThreads, queue, held_bytes + (problem.has_sums() ? 2 * kColumnSumBytes : 0));
}

// Sets `last` to the last sweep.
template <Direction kDirection, class Source>
cudaError_t launch_sweeps(const FusedProblem& problem, const Queue& queue, Sweep& last) {
  constexpr uint32_t kHeldValues = kMaxSharedBytes / Source::Held::kMaxBytes;
  static_assert(kHeldValues >= kMinHeldValues);
  cudaError_t status = cudaSuccess;
  // Two planes of FP32 would not fit in shared memory.
  last = for_each_sweep(problem, !Source::kByOutput, kHeldValues, [&](const Sweep& sweep) {
    if (status != cudaSuccess) return;
    status = sweep.tiles ? launch_tiles<kDirection, Source>(problem, sweep, queue)
                         : launch_rows<kDirection, Source>(problem, sweep, queue);
  });
  return status;
}

template <Direction kDirection>
cudaError_t sweep_with_best_source(const FusedProblem& problem, const Queue& queue, Sweep& last) {
  using Bf16 = VectorSource<kDirection, Dtype::kBF16>;
  using F16 = VectorSource<kDirection, Dtype::kF16>;
  if (Bf16::fits(problem)) return launch_sweeps<kDirection, Bf16>(problem, queue, last);
  if (F16::fits(problem)) return launch_sweeps<kDirection, F16>(problem, queue, last);
  return launch_sweeps<kDirection, GeneralSource<kDirection>>(problem, queue, last);
}

}  // namespace gatefuse::cuda
