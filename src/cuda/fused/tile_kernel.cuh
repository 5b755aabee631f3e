// A sweep by tiles of 128 x 128: for column-wise outputs, square blocks and sums.
//
// Activate  Sixteen threads share a row, and the block takes sixteen rows a step. Rounded results
//           go to shared memory. The sums are taken here, unrounded, and left as one part for each
//           tile, which finish_sums adds up in a fixed order.
// Quantize  After one barrier, eight lanes share a line of the tile: first each row, then each
//           column. Either way a line leaves as 128 adjacent bytes.
// Edges     Dead rows and columns are held as zeros. An expert's last tile stores them too, so that
//           a product over whole blocks of its rows is right.
// Limit     Memory bandwidth.
#pragma once

#include "cuda/fused/activate.cuh"
#include "cuda/fused/held_tile.cuh"
#include "cuda/fused/quantize.cuh"

namespace gatefuse::cuda {

inline constexpr int kTileWarps = kFusedThreads / kWarpSize;
inline constexpr int kColumnSumBytes = kTileWarps * kTile * sizeof(float);  // for each plane

struct TileArguments {
  Sweep sweep;
  Divisor column_tiles;
  int column_sums_offset;  // in shared memory, after the held planes
  FusedProblem problem;
};

template <Direction kDirection, class Source>
class TileWork {
 public:
  GF_DEVICE TileWork(const TileArguments& arguments, uint32_t row_tile, uint32_t column_tile)
      : problem_(arguments.problem),
        sweep_(arguments.sweep),
        column_sums_(
            reinterpret_cast<float*>(ptx::dynamic_shared_memory() + arguments.column_sums_offset)),
        tile_(problem_.rows.tile(row_tile)),
        row_tile_(row_tile),
        column_tile_(column_tile) {}

  GF_DEVICE bool live() const { return tile_.live > 0; }

  GF_DEVICE void activate_rows() const {
    constexpr int kLanes = kTile / kPiece;
    constexpr int kRowsPerStep = kFusedThreads / kLanes;
    const uint32_t column = threadIdx.x % kLanes * kPiece;
    Source source;
    source.load(problem_, site_at(threadIdx.x / kLanes, column));
#ifndef GF_NO_PREFETCH
    // One 128-byte line of each input for each thread has the whole tile on its way.
    Source::prefetch(problem_, site_at(threadIdx.x / 2, threadIdx.x % 2 * (kTile / 2)));
#endif

    float sums[kPlanes][kPiece] = {};
    for (uint32_t row = threadIdx.x / kLanes; row < kTile; row += kRowsPerStep) {
      Results results = activate<kDirection>(problem_, sweep_, source, site_at(row, column),
                                             site_at(row + kRowsPerStep, column));
      if (kDirection == Direction::kBackward && summing()) {
        GF_UNROLL
        for (int i = 0; i < kPlanes * kPiece; ++i)
          sums[i / kPiece][i % kPiece] += results.planes[i / kPiece][i % kPiece];
        store_row_sum(row, results.row_sum);
      }
      GF_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        if (plane >= sweep_.planes || !problem_.quant) break;
        if constexpr (Held::kWide) Source::round(problem_, results.planes[plane]);
        Held(plane).write_piece(row, column, results.planes[plane]);
      }
    }
    if (kDirection == Direction::kBackward && summing()) hold_column_sums(sums, column);
  }

  GF_DEVICE void store_column_sums() const {
    const int plane = threadIdx.x / kTile;
    const uint32_t column = threadIdx.x % kTile;
    if (!summing() || plane >= sweep_.planes || first_column() + column >= sweep_.width) return;
    float* const parts = sweep_.output_of(problem_, plane).dbias_parts;
    if (parts == nullptr) return;
    float sum = 0;
    GF_UNROLL
    for (int warp = 0; warp < kTileWarps; ++warp)
      sum += column_sums_[(plane * kTileWarps + warp) * kTile + column];
    parts[size_t{row_tile_} * problem_.output_width +
          sweep_.output_column(problem_, plane, first_column() + column)] = sum;
  }

  GF_DEVICE void quantize(int plane) const {
    const Output& output = sweep_.output_of(problem_, plane);
    Scales scales{open_global_scale(problem_, sweep_, plane)};
    scales.tensor.open(output, sweep_);
    if (problem_.quant.square()) scales.square = tile_amax(plane);
    if (output.rowwise) quantize_rows(plane, output.rowwise, scales);
    if (output.columnwise) quantize_columns(plane, output.columnwise, scales);
    scales.tensor.close(output, sweep_);
  }

 private:
  using Held = HeldTile<typename Source::Held>;
  static constexpr int kPlanes = kMaxPlanes<kDirection>;
  static constexpr int kLineLanes = kTile / kRun;
  static constexpr int kLinesPerStep = kFusedThreads / kLineLanes;

  struct Scales {
    GlobalScale global;
    TensorAmax tensor;
    Amax square = 0;
  };

  GF_DEVICE uint32_t first_column() const { return column_tile_ * kTile; }
  GF_DEVICE bool summing() const { return problem_.has_sums() && !sweep_.measure; }
  static GF_DEVICE uint32_t run_start() { return threadIdx.x % kLineLanes * kRun; }

  GF_DEVICE Site site_at(uint32_t row, uint32_t column, int most = kPiece) const {
    return problem_.rows.site(tile_, row, first_column() + column, sweep_.width, most);
  }

  GF_DEVICE void store_row_sum(uint32_t row, float sum) const {
    if (!problem_.drow_scale || sweep_.output != 0) return;
    GF_UNROLL
    for (int distance = 1; distance < int{kTile} / kPiece; distance *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (threadIdx.x % (kTile / kPiece) == 0 && row < tile_.live && sweep_.width > 0) {
      problem_.drow_parts[size_t{column_tile_} * problem_.rows.count + tile_.first_row + row] = sum;
    }
  }

  GF_DEVICE void hold_column_sums(const float (&sums)[kPlanes][kPiece], uint32_t column) const {
    GF_UNROLL
    for (int i = 0; i < kPlanes * kPiece; ++i) {
      const float own = sums[i / kPiece][i % kPiece];
      const float sum = own + __shfl_xor_sync(kAllLanes, own, kWarpSize / 2);
      if (threadIdx.x % kWarpSize >= kWarpSize / 2) continue;
      column_sums_[(i / kPiece * kTileWarps + threadIdx.x / kWarpSize) * kTile + column +
                   i % kPiece] = sum;
    }
  }

  GF_DEVICE Amax tile_amax(int plane) const {
    Amax amax = 0;
    for (uint32_t row = threadIdx.x / kLineLanes; row < kTile; row += kLinesPerStep) {
      float values[kRun];
      Held(plane).read_row(row, run_start(), values);
      amax = larger(amax, amax_of<kRun>(values));
    }
    return largest_in_block(amax, kFusedThreads, plane);
  }

  // `slot` is the line's among those measured. The whole warp must call it.
  GF_DEVICE void quantize_run(const Lines& lines, const Place& place, size_t slot,
                              const float* values, Scales& scales) const {
    const Quant& quant = problem_.quant;
    Amax amax = amax_of<kRun>(values);
    scales.tensor.add(amax);
    if (sweep_.measure) {
      amax = largest_across<kLineLanes>(amax, kLineLanes);
      if (run_start() == 0 && place.count > 0) raise(lines.measured + slot, amax);
      return;
    }
    amax = quant.square() ? scales.square : group_amax<kRun>(quant, amax);
    if (place.count == 0) return;
    if (quant.recipe == Recipe::kToken) amax = lines.measured[slot];
    store_scaled<kRun>(quant, lines, place, values, scale_for(quant, amax, scales.global));
  }

  GF_DEVICE void quantize_rows(int plane, const Lines& lines, Scales& scales) const {
    const uint32_t position = sweep_.output_column(problem_, plane, first_column() + run_start());
    for (uint32_t row = threadIdx.x / kLineLanes; row < kTile; row += kLinesPerStep) {
      const Site site = site_at(row, run_start(), kRun);
      float values[kRun];
      Held(plane).read_row(row, run_start(), values);
      const Place place{site.expert, site.line, position, site.count,
                        problem_.quant.opens_scale(site.line, position)};
      quantize_run(lines, place, site.row, values, scales);
    }
  }

  GF_DEVICE void quantize_columns(int plane, const Lines& lines, Scales& scales) const {
    const Quant& quant = problem_.quant;
    const uint32_t position = tile_.position + run_start();
    const int count = count_within(position, problem_.rows.positions(), kRun);
    for (uint32_t column = threadIdx.x / kLineLanes * 2; column < kTile;
         column += 2 * kLinesPerStep) {
      const auto pair = Held(plane).read_columns(run_start(), column);
      GF_UNROLL
      for (int i = 0; i < 2; ++i) {
        float values[kRun];
        pair.unpack(i, values);
        const uint32_t line = sweep_.output_column(problem_, plane, first_column() + column + i);
        const bool opens = quant.has_groups() ? quant.opens_scale(line, position)
                                              : tile_.opens_expert && run_start() == 0;
        const Place place{tile_.expert, line, position,
                          first_column() + column + i < sweep_.width ? count : 0, opens};
        quantize_run(lines, place, size_t{tile_.expert} * problem_.output_width + line, values,
                     scales);
      }
    }
  }

  const FusedProblem& problem_;
  const Sweep& sweep_;
  float* column_sums_;  // [plane, warp, column]
  RowTile tile_;
  uint32_t row_tile_;
  uint32_t column_tile_;
};

template <Direction kDirection, class Source>
__global__ void __launch_bounds__(kFusedThreads)
    tile_kernel(const __grid_constant__ TileArguments arguments) {
  const FusedProblem& problem = arguments.problem;
  uint32_t row_tile = blockIdx.x;
  const uint32_t column_tile = arguments.column_tiles.split(row_tile);
  take_turn();

  const TileWork<kDirection, Source> work(arguments, row_tile, column_tile);
  if (!work.live()) {
    for (int plane = 0; plane < arguments.sweep.planes && blockIdx.x == 0; ++plane) {
      open_global_scale(problem, arguments.sweep, plane);
    }
    return;
  }
  work.activate_rows();
  __syncthreads();
  if constexpr (kDirection == Direction::kBackward) work.store_column_sums();
  for (int plane = 0; plane < arguments.sweep.planes && problem.quant; ++plane)
    work.quantize(plane);
}

}  // namespace gatefuse::cuda
