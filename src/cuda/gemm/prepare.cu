// What must be in place before a GEMM: the list of the experts' tiles, and what no tile writes.

#include "cuda/expert_rows.cuh"
#include "cuda/gemm/steps.cuh"

namespace gatefuse::cuda {
namespace {

constexpr int kThreads = 256;

// Every warp goes through all experts, and its block lists the tiles of some.
class Lister {
 public:
  GF_DEVICE explicit Lister(const GemmProblem& problem)
      : problem_(problem),
        experts_(problem.experts),
        rows_(problem.over_rows() ? problem.depth : problem.tokens),
        height_(problem.tile_shape().rows) {}

  GF_DEVICE void run() const {
    uint32_t early_pairs = 0;
    uint32_t late_pairs = 0;
    if (problem_.over_rows()) {
      for_each_expert([&](uint32_t expert, RowRange rows) {
        take(late_pairs, is_early(rows) ? pairs_of(expert, rows) : 0);
      });
    }
    uint32_t row_tiles = 0;
    for_each_expert([&](uint32_t expert, RowRange rows) {
      const uint32_t pairs = pairs_of(expert, rows);
      const uint32_t early = take(early_pairs, is_early(rows) ? pairs : 0);
      const uint32_t late = take(late_pairs, is_early(rows) ? 0 : pairs);
      const uint32_t first_pair = is_early(rows) ? early : late;
      const uint32_t first_tile = take(row_tiles, ceil_div(rows.count, height_));
      if (writes_totals()) note(expert, rows, first_tile);

      const uint32_t base = expert - lane_id();
      for (uint32_t lane = (blockIdx.x + gridDim.x - base % gridDim.x) % gridDim.x;
           lane < kWarpSize && base + lane < experts_.count; lane += gridDim.x) {
        const auto its = [&](uint32_t value) { return __shfl_sync(kAllLanes, value, lane); };
        list(base + lane, {its(rows.first), its(rows.count)}, its(first_pair), its(first_tile));
      }
    });
    if (!writes_totals() || lane_id() != 0) return;
    experts_.first_tiles[experts_.count] = row_tiles;
    experts_.list->pairs = late_pairs;
    experts_.list->taken = 0;
    experts_.tiles[2 * late_pairs] = experts_.tiles[2 * late_pairs + 1] = Tile::none();
  }

 private:
  // As for_each_offset, but for row counts too.
  template <class Visitor>
  GF_DEVICE void for_each_expert(Visitor visit) const {
    if (experts_.counts == nullptr)
      return for_each_offset(experts_.offsets, experts_.count, rows_, visit);
    for (uint32_t expert = lane_id(); expert - lane_id() < experts_.count; expert += kWarpSize) {
      const uint32_t live = expert < experts_.count ? experts_.live_rows(expert) : 0;
      visit(expert, RowRange{expert * experts_.capacity, live});
    }
  }

  // Adds each lane's count to the total, and returns what came before its own.
  static GF_DEVICE uint32_t take(uint32_t& total, uint32_t count) {
    const uint32_t end = total + running_sum(count);
    total = from_last_lane(end);
    return end - count;
  }

  static GF_DEVICE bool writes_totals() { return blockIdx.x == 0 && threadIdx.x < kWarpSize; }

  // A deep tile that started last would keep one SM busy long after the others.
  GF_DEVICE bool is_early(RowRange rows) const {
    return problem_.over_rows() && rows.count > rows_ / experts_.count;
  }

  // Gathered rows cannot be shared, so with gathered weights the schedule lies on its side.
  GF_DEVICE Schedule schedule_of(RowRange rows) const {
    const uint32_t row_tiles =
        ceil_div(problem_.over_rows() ? problem_.tokens : rows.count, height_);
    return problem_.weights[0].gathered ? Schedule{problem_.column_tiles.value(), row_tiles}
                                        : Schedule{row_tiles, problem_.column_tiles.value()};
  }

  GF_DEVICE uint32_t pairs_of(uint32_t expert, RowRange rows) const {
    return expert < experts_.count ? schedule_of(rows).pairs() : 0;
  }

  GF_DEVICE void note(uint32_t expert, RowRange rows, uint32_t first_tile) const {
    if (expert < experts_.count) experts_.first_tiles[expert] = first_tile;
    if (expert == 0) experts_.list->first_row = rows.first;
    if (expert == experts_.count - 1) experts_.list->end_row = rows.first + rows.count;
  }

  GF_DEVICE void list(uint32_t expert, RowRange rows, uint32_t first_pair,
                      uint32_t first_tile) const {
    const Schedule schedule = schedule_of(rows);
    const RowRange results = problem_.over_rows() ? RowRange{0, problem_.tokens} : rows;
    RowRange depth = problem_.over_rows() ? rows : RowRange{0, problem_.depth};
    if (problem_.over_rows() && problem_.fp8()) {
      // The quantizer has started each expert on a whole block, which is as long as a tile is high.
      depth.first = min_of(first_tile * kScaleDepth, rows_);
      depth.count = min_of(depth.count, rows_ - depth.first);
    }
    for (uint32_t number = threadIdx.x; number < 2 * schedule.pairs(); number += kThreads) {
      TileIndex index = schedule.at(number / 2, number % 2);
      if (problem_.weights[0].gathered) index = {index.column, index.row, !index.shares_weights};
      experts_.tiles[2 * first_pair + number] = {
          .first_row = results.first + index.row * height_,
          .rows = static_cast<uint32_t>(count_within(index.row * height_, results.count, height_)),
          .row_tile = first_tile + index.row,
          .first_column = index.column * problem_.tile_features(),
          .expert = expert,
          .first_depth = depth.first,
          .depth = depth.count,
          .shares_weights = index.shares_weights};
    }
  }

  const GemmProblem& problem_;
  const Experts& experts_;
  uint32_t rows_;  // that the experts divide
  uint32_t height_;
};

__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const __grid_constant__ GemmProblem problem) {
  take_turn();
  if (problem.experts) Lister(problem).run();
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  for (const Result& result : problem.results) {
    if (result.global_scale != nullptr && thread == 0) *result.global_scale = *result.given_scale;
    // Grids with padding hold whole words, and are small enough to clear whole.
    auto* const words = reinterpret_cast<uint32_t*>(result.scales.data);
    for (int64_t i = thread; result.scales.has_padding && i < result.scales.bytes / 4;
         i += gridDim.x * kThreads)
      words[i] = 0;
  }
}

}  // namespace

cudaError_t prepare_gemm(const GemmProblem& problem, const Queue& queue) {
  const bool clears = std::ranges::any_of(
      problem.results, [](const Result& each) { return each.scales.has_padding; });
  const bool copies = std::ranges::any_of(
      problem.results, [](const Result& each) { return each.global_scale != nullptr; });
  if (!problem.experts && !clears && !copies) return cudaSuccess;
  const uint32_t most = queue.multiprocessors;
  return launch(prepare_kernel, problem, dim3(clears ? most : min_of(problem.experts.count, most)),
                kThreads, queue);
}

}  // namespace gatefuse::cuda
