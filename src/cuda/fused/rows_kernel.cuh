// A sweep along rows: for plain outputs, and for scales that depend on one row or on none.
//
// Work    2^lane_shift threads share a segment of a row, and each takes `steps` pieces of it,
// loading
//         one while it works on the one before. The rest of the block takes the rows that follow.
// Token   A token scale needs the whole row, so there the segment is the row. Each thread holds its
//         results in shared memory until the row's largest magnitude is known.
// Limit   Memory bandwidth.
#pragma once

#include "cuda/fused/activate.cuh"
#include "cuda/fused/quantize.cuh"

namespace gatefuse::cuda {

struct RowsArguments {
  Sweep sweep;
  int lane_shift;
  int steps;
  Divisor segments;
  Divisor blocks_per_tile;  // for each segment
  FusedProblem problem;
};

template <Direction kDirection, class Source>
__global__ void __launch_bounds__(kFusedThreads)
    rows_kernel(const __grid_constant__ RowsArguments arguments) {
  constexpr int kPlanes = kMaxPlanes<kDirection>;
  using Held = Fragment<typename Source::Held, kPiece>;
  const FusedProblem& problem = arguments.problem;
  const Sweep& sweep = arguments.sweep;
  const Quant& quant = problem.quant;

  const int lanes = 1 << arguments.lane_shift;
  uint32_t tile_index = blockIdx.x;
  const uint32_t segment = arguments.segments.split(tile_index);
  const uint32_t block_row =
      arguments.blocks_per_tile.split(tile_index) * (kFusedThreads >> arguments.lane_shift);
  const uint32_t row = block_row + (threadIdx.x >> arguments.lane_shift);
  const uint32_t first_column =
      (segment * arguments.steps * lanes + (threadIdx.x & (lanes - 1))) * kPiece;
  take_turn();

  const RowTile tile = problem.rows.tile(tile_index);
  if (block_row >= tile.live && blockIdx.x > 0) return;
  const uint32_t end_column = min_of(sweep.width, first_column + arguments.steps * lanes * kPiece);
  const auto site_at = [&](int step) {
    return problem.rows.site(tile, row, first_column + step * lanes * kPiece, end_column, kPiece);
  };
  const auto place_of = [&](const Site& site, int plane) {
    const uint32_t position = sweep.output_column(problem, plane, site.column);
    return Place{site.expert, site.line, position, site.count, quant.opens_scale(0, position)};
  };
  const auto held_at = [&](int step, int plane) -> Held& {
    return reinterpret_cast<Held*>(
        ptx::dynamic_shared_memory())[(step * sweep.planes + plane) * kFusedThreads + threadIdx.x];
  };

  Source source;
  source.load(problem, site_at(0));
  GlobalScale globals[kPlanes];
  TensorAmax tensor_amaxes[kPlanes];
  GF_UNROLL
  for (int plane = 0; plane < kPlanes; ++plane) {
    if (plane >= sweep.planes) break;
    globals[plane] = open_global_scale(problem, sweep, plane);
    tensor_amaxes[plane].open(sweep.output_of(problem, plane), sweep);
  }

  for (int step = 0; step < arguments.steps; ++step) {
    const Site site = site_at(step);
    Results results = activate<kDirection>(problem, sweep, source, site, site_at(step + 1));
    GF_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) {
      if (plane >= sweep.planes || !quant) break;
      float* const values = results.planes[plane];
      Source::round(problem, values);
      const Amax amax = amax_of<kPiece>(values);
      tensor_amaxes[plane].add(amax);
      if (quant.recipe == Recipe::kToken) {
        Held held;
        held.pack(values, {});
        held_at(step, plane) = held;
      } else if (!sweep.measure) {
        const Scale scale = scale_for(quant, group_amax<kPiece>(quant, amax), globals[plane]);
        store_scaled<kPiece>(quant, sweep.output_of(problem, plane).rowwise, place_of(site, plane),
                             values, scale);
      }
    }
  }

  GF_UNROLL
  for (int plane = 0; plane < kPlanes; ++plane) {
    if (plane >= sweep.planes) break;
    tensor_amaxes[plane].close(sweep.output_of(problem, plane), sweep);
    if (quant.recipe != Recipe::kToken) continue;
    Amax amax = tensor_amaxes[plane].own();
    if (kPlanes == 2 && problem.packed_output())
      amax = larger(amax, tensor_amaxes[kPlanes - 1 - plane].own());
    const Scale scale = scale_for(quant, largest_in_block(amax, lanes, plane), {});
    for (int step = 0; step < arguments.steps; ++step) {
      float values[kPiece];
      Held(held_at(step, plane)).unpack(values, {});
      store_scaled<kPiece>(quant, sweep.output_of(problem, plane).rowwise,
                           place_of(site_at(step), plane), values, scale);
    }
  }
}

}  // namespace gatefuse::cuda
