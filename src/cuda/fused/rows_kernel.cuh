// A sweep along rows: for plain outputs, and for scales that depend on one row or on none.
//
// Activate  2^lane_shift threads share a segment of a row, and each takes `steps` pieces of it. The
//           rest of the block takes the rows that follow. Rounded results go to shared memory.
// Quantize  After one barrier the same threads take the segment again, in runs twice as long.
// Token     A token scale needs the whole row, so there the segment is the row.
// Limit     Memory bandwidth.
#pragma once

#include "cuda/fused/activate.cuh"
#include "cuda/fused/quantize.cuh"

namespace gatefuse::cuda {

struct RowsArguments {
  Sweep sweep;
  int lane_shift;
  int steps;  // even
  Divisor segments;
  Divisor stacked_experts;  // those of row_counts, or else 1
  Divisor blocks_per_tile;  // for each segment
  FusedProblem problem;
};

// One plane of a block's segments, as the store stage takes it.
template <class Type>
struct SegmentRuns {
  static constexpr int kTurnsAtOnce = 1;

  const RowsArguments& arguments;
  const RowTile& tile;
  Held<Type> held;
  uint32_t first_row;
  uint32_t first_column;
  int plane;

  GF_DEVICE uint32_t turns() const { return arguments.steps / 2; }
  GF_DEVICE uint32_t row_of(uint32_t thread) const { return thread >> arguments.lane_shift; }

  GF_DEVICE uint32_t column_of(uint32_t thread, uint32_t turn) const {
    return (thread + ((turn - row_of(thread)) << arguments.lane_shift)) * kRun;
  }

  GF_DEVICE Place place(uint32_t turn, uint32_t lane) const {
    const uint32_t thread = threadIdx.x - lane_id() + lane;
    const Site site = arguments.problem.rows.site(tile, first_row + row_of(thread),
                                                  first_column + column_of(thread, turn),
                                                  arguments.sweep.width, kRun);
    return {site.expert, site.line,
            arguments.sweep.output_column(arguments.problem, plane, site.column), site.count};
  }

  template <class Visitor>
  GF_DEVICE void for_each_amax(Visitor visit) const {
    GF_NO_UNROLLING
    for (uint32_t turn = 0; turn < turns(); ++turn)
      visit(turn, held.row_amax(plane, row_of(threadIdx.x), column_of(threadIdx.x, turn)));
  }

  template <class Visitor>
  GF_DEVICE void for_each_values(Visitor visit) const {
    GF_NO_UNROLLING
    for (uint32_t turn = 0; turn < turns(); ++turn) {
      float values[kRun];
      held.read_row(plane, row_of(threadIdx.x), column_of(threadIdx.x, turn), values);
      visit(turn, values);
    }
  }
};

template <class Runs>
GF_DEVICE void quantize_segment(const FusedProblem& problem, const Sweep& sweep, const Runs& runs,
                                Amax row_amax) {
  const Quant& quant = problem.quant;
  const Output& output = sweep.output_of(problem, runs.plane);
  const GlobalScale global = open_global_scale(problem, sweep, runs.plane);
  const bool groups = quant.has_groups() && !sweep.measure;
  const int lane_shift = group_lane_shift(quant);
  TensorAmax tensor(output, sweep);
  if (groups && store_if_small_groups(quant, output.rowwise, runs, global, tensor))
    return tensor.close();
  float multiplier = global.inverse;
  if (groups) {
    find_multipliers(runs, lane_shift, tensor, [&](const Place& place, Amax amax) {
      return settle_scale(quant, output.rowwise, place, amax, global, true);
    });
  } else if (quant.recipe == Recipe::kToken) {
    const Place place = runs.place(0, lane_id());
    multiplier = settle_scale(quant, output.rowwise, place, row_amax, global,
                              place.count > 0 && place.position == 0);
    tensor.add(row_amax);
  } else if (tensor.wanted()) {
    tensor.add(amax_of(runs));
  }
  if (!sweep.measure) {
    store_runs(quant.format, output.rowwise, runs, [&](uint32_t turn, const float* /*values*/) {
      return groups ? found_multiplier(turn, lane_shift) : multiplier;
    });
  }
  tensor.close();
}

template <Direction kDirection, class Source>
__global__ void __launch_bounds__(kFusedThreads, Source::kRowBlocks)
    rows_kernel(const __grid_constant__ RowsArguments arguments) {
  const FusedProblem& problem = arguments.problem;
  const Sweep& sweep = arguments.sweep;
  const int shift = arguments.lane_shift;
  const uint32_t column_step = kPiece << shift;
  const uint32_t segment_columns = arguments.steps * column_step;
  const uint32_t block_rows = kFusedThreads >> shift;
  uint32_t tile_index = blockIdx.x;
  const uint32_t first_column = arguments.segments.split(tile_index) * segment_columns;
  // Every expert's first rows come first, so that dead blocks fill the slots that the end leaves.
  const uint32_t expert = arguments.stacked_experts.split(tile_index);
  const uint32_t first_row = arguments.blocks_per_tile.split(tile_index) * block_rows;
  const uint32_t held_row = threadIdx.x >> shift;
  const uint32_t lane = threadIdx.x - (held_row << shift);
  take_turn();

  const RowTile tile =
      problem.rows.tile(expert * problem.rows.tiles_per_expert.value() + tile_index);
  if (first_row >= tile.live && blockIdx.x > 0) return;
  const Held<typename Source::HeldType> held(Source::kScratchBytes, block_rows, segment_columns);
  const Site segment =
      problem.rows.site(tile, first_row + held_row, first_column, sweep.width, segment_columns);
  Walk walk{segment, 0, column_step};
  walk.first.column += lane * kPiece;
  walk.live_steps = (segment.count + column_step - 1 - lane * kPiece) / kPiece >> shift;
  activate<kDirection, Source>(problem, sweep, walk, arguments.steps, held, held_row, lane * kPiece,
                               [](int, const Results&) {});
  if (!problem.quant) return;
  __syncthreads();

  const auto runs_of = [&](int plane) {
    return SegmentRuns<typename Source::HeldType>{arguments, tile,         held,
                                                  first_row, first_column, plane};
  };
  Amax row_amax = 0;
  for (int plane = 0; plane < (kDirection == Direction::kForward ? 1 : sweep.planes); ++plane) {
    // The two planes of a packed output are one row.
    const bool joined =
        kDirection == Direction::kBackward && sweep.planes == 2 && problem.columns.packed;
    if (problem.quant.recipe == Recipe::kToken && !(joined && plane == 1)) {
      row_amax = largest_across(larger(amax_of(runs_of(plane)), joined ? amax_of(runs_of(1)) : 0),
                                1 << shift, plane);
    }
    quantize_segment(problem, sweep, runs_of(plane), row_amax);
  }
}

}  // namespace gatefuse::cuda
