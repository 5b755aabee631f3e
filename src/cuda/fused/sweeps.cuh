// Shapes the grids of the two sweep kernels, and launches a problem's sweeps.
#pragma once

#include <algorithm>

#include "cuda/fused/rows_kernel.cuh"
#include "cuda/fused/tile_kernel.cuh"
#include "cuda/fused/vector_source.cuh"

namespace gatefuse::cuda {

inline int tune(const char* name, int fallback) {
  const char* v = getenv(name);
  return v ? atoi(v) : fallback;
}

struct RowsShape {
  int lane_shift;
  int steps;
  uint32_t segments;
};

// The most lanes for a row at which each has about `wanted_steps` to do, and few steps are idle.
inline RowsShape shape_rows(uint32_t pieces, uint32_t wanted_steps, bool whole_row) {
  for (int shift = 8;; --shift) {
    const uint32_t all_steps = ceil_div(pieces, 1U << shift);
    const uint32_t segments = whole_row ? 1 : ceil_div(all_steps, wanted_steps);
    const uint32_t steps = round_up(ceil_div(all_steps, segments), 2U);
    const bool busy =
        2 * steps > wanted_steps && (segments * steps << shift) <= pieces + pieces / 4;
    if (busy || shift == 4 || (whole_row && 2 * steps > wanted_steps))
      return {shift, static_cast<int>(steps), segments};
  }
}

template <Direction kDirection, class Source>
cudaError_t launch_rows(const FusedProblem& problem, const Sweep& sweep, const Queue& queue) {
  const uint32_t pieces = std::max(ceil_div<uint32_t>(sweep.width, kPiece), 1U);
  // Several pieces for each thread share its setup. With few tokens, latency counts for more.
  const bool few = int64_t{problem.rows.count} * pieces < int64_t{queue.multiprocessors} * 4096;
  const RowsShape shape = shape_rows(pieces, few ? 2 : tune("GF_STEPS", 8) / sweep.planes,
                                     problem.quant.recipe == Recipe::kToken);
  const uint32_t tile_rows = std::clamp(problem.rows.capacity, 1U, kTile);
  const auto blocks_per_tile = ceil_div<uint32_t>(tile_rows, kFusedThreads >> shape.lane_shift);
  const int held_values = problem.quant ? sweep.planes * shape.steps * kFusedThreads * kPiece : 0;
  const RowsArguments arguments{
      sweep,  shape.lane_shift, shape.steps, Divisor(shape.segments), Divisor(blocks_per_tile),
      problem};
  return launch(rows_kernel<kDirection, Source>, arguments,
                dim3(problem.rows.tiles * blocks_per_tile * shape.segments), kFusedThreads, queue,
                held_values * Source::HeldType::kMaxBytes);
}

template <Direction kDirection, class Source>
cudaError_t launch_tiles(const FusedProblem& problem, const Sweep& sweep, const Queue& queue) {
  const int held_bytes =
      problem.quant ? sweep.planes * kTile * kTile * Source::HeldType::kMaxBytes : 0;
  const uint32_t column_tiles = std::max(sweep.column_tiles(), 1U);
  const TileArguments arguments{sweep, Divisor(column_tiles), held_bytes, problem};
  return launch(tile_kernel<kDirection, Source>, arguments, dim3(problem.rows.tiles * column_tiles),
                kFusedThreads, queue, held_bytes + (problem.has_sums() ? 2 * kColumnSumBytes : 0));
}

// Sets `last` to the last sweep.
template <Direction kDirection, class Source>
cudaError_t launch_sweeps(const FusedProblem& problem, const Queue& queue, Sweep& last) {
  // Whole pairs of steps, for each of two planes.
  constexpr uint32_t kStepPairs = (Source::kGeneral ? 2 : 4) * kFusedThreads * kPiece;
  constexpr uint32_t kHeldValues =
      kMaxSharedBytes / Source::HeldType::kMaxBytes / kStepPairs * kStepPairs;
  static_assert(kHeldValues >= kMinHeldValues);
  cudaError_t status = cudaSuccess;
  // Two planes of FP32 would not fit in shared memory.
  last = for_each_sweep(problem, !Source::kGeneral, kHeldValues, [&](const Sweep& sweep) {
    if (status != cudaSuccess) return;
    status = sweep.tiles ? launch_tiles<kDirection, Source>(problem, sweep, queue)
                         : launch_rows<kDirection, Source>(problem, sweep, queue);
  });
  return status;
}

// Uses the first source that fits. The last takes anything.
template <Direction kDirection, class Source, class... Others>
cudaError_t sweep_with_first_fit(const FusedProblem& problem, const Queue& queue, Sweep& last) {
  if constexpr (sizeof...(Others) > 0) {
    if (!Source::fits(problem))
      return sweep_with_first_fit<kDirection, Others...>(problem, queue, last);
  }
  return launch_sweeps<kDirection, Source>(problem, queue, last);
}

template <Direction kDirection>
cudaError_t sweep_with_best_source(const FusedProblem& problem, const Queue& queue, Sweep& last) {
  return sweep_with_first_fit<kDirection, VectorSource<kDirection, Dtype::kBF16, false>,
#ifndef GF_TUNING
                              VectorSource<kDirection, Dtype::kF16, false>,
                              VectorSource<kDirection, Dtype::kBF16, true>,
                              VectorSource<kDirection, Dtype::kF16, true>, GeneralSource<kDirection>
#else
                              VectorSource<kDirection, Dtype::kBF16, false>
#endif
                              >(problem, queue, last);
}

}  // namespace gatefuse::cuda
