// What must be in place before a product: the experts' tiles, and what no tile writes.

#include "cuda/linear/steps.cuh"
#include "cuda/warp.cuh"

namespace gatefuse::cuda {
namespace {

constexpr int kThreads = 256;

struct RowRange {
  uint32_t first;
  uint32_t count;
};

GF_DEVICE uint32_t add(uint32_t a, uint32_t b) { return a + b; }
GF_DEVICE uint32_t maximum(uint32_t a, uint32_t b) { return larger(a, b); }

// A warp calls visit(expert, rows) for 32 experts at a time. Those past the last have no rows.
template <class Visitor>
GF_DEVICE void for_each_expert(const LinearProblem& problem, Visitor visit) {
  const Experts& experts = problem.experts;
  const auto offset = [&](uint32_t index) {
    return experts.offsets[index] < 0 ? 0
                                      : min_of<uint32_t>(experts.offsets[index], problem.tokens);
  };
  uint32_t rows_before = experts.offsets != nullptr ? offset(0) : 0;
  for (uint32_t expert = lane_id(); expert - lane_id() < experts.count; expert += kWarpSize) {
    const bool real = expert < experts.count;
    if (experts.counts != nullptr) {
      visit(expert, RowRange{expert * experts.capacity, real ? experts.live_rows(expert) : 0});
      continue;
    }
    const uint32_t end = scan(larger(real ? offset(expert + 1) : 0, rows_before), maximum);
    const uint32_t neighbour = __shfl_up_sync(kAllLanes, end, 1);
    const uint32_t first = lane_id() == 0 ? rows_before : neighbour;
    visit(expert, RowRange{first, end - first});
    rows_before = from_last_lane(end);
  }
}

// Only here are the experts' sizes known, so this is where it is decided what a pair shares.
GF_DEVICE void tile_experts(const LinearProblem& problem) {
  const Experts& experts = problem.experts;
  const uint32_t height = problem.tile_shape().rows;
  uint32_t tiles = 0;
  uint32_t paired_tiles = 0;
  for_each_expert(problem, [&](uint32_t expert, RowRange rows) {
    tiles += ceil_div(rows.count, height);
    paired_tiles += 2 * ceil_div(rows.count, 2 * height);
    if (expert == 0) experts.schedule->first_row = rows.first;
    if (expert == experts.count - 1) experts.schedule->end_row = rows.first + rows.count;
  });
  const Schedule schedule =
      Schedule::choose(from_last_lane(scan(tiles, add)), from_last_lane(scan(paired_tiles, add)),
                       problem.column_tiles(), problem.depth);
  if (lane_id() == 0) experts.schedule->schedule = schedule, experts.first_tiles[0] = 0;

  uint32_t tiles_before = 0;
  for_each_expert(problem, [&](uint32_t expert, RowRange rows) {
    const uint32_t count = round_up(ceil_div(rows.count, height), 1 + schedule.shares_weights);
    const uint32_t end = tiles_before + scan(count, add);
    if (expert < experts.count) experts.first_tiles[expert + 1] = end;
    for (uint32_t tile = 0; tile < count; ++tile) {
      experts.tiles[end - count + tile] = {
          expert, rows.first + tile * height,
          static_cast<uint32_t>(count_within(tile * height, rows.count, height))};
    }
    tiles_before = from_last_lane(end);
  });
}

__global__ void prepare_kernel(const __grid_constant__ LinearProblem problem) {
  take_turn();
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (problem.experts && thread < kWarpSize) tile_experts(problem);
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

cudaError_t prepare_linear(const LinearProblem& problem, const Queue& queue) {
  const bool clears = std::ranges::any_of(
      problem.results, [](const Result& each) { return each.scales.has_padding; });
  const bool copies = std::ranges::any_of(
      problem.results, [](const Result& each) { return each.global_scale != nullptr; });
  if (!problem.experts && !clears && !copies) return cudaSuccess;
  return launch(prepare_kernel, problem, dim3(clears ? queue.multiprocessors : 1), kThreads, queue);
}

}  // namespace gatefuse::cuda
