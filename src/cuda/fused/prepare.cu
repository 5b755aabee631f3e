// What must be in place before a sweep: zeros, and with row offsets the table of tiles.

#include <algorithm>

#include "cuda/fused/site.cuh"
#include "cuda/fused/steps.cuh"
#include "cuda/warp.cuh"

namespace gatefuse::cuda {
namespace {

struct PrepareArguments {
  Rows rows;
  ByteRange clears[kMaxClears];
};

GF_DEVICE void clear(const ByteRange& range) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const auto head = min_of<int64_t>(-reinterpret_cast<uintptr_t>(range.data) % 16, range.bytes);
  const int64_t vectors = (range.bytes - head) / 16;
  const uint32_t zeros[4] = {};
  for (int64_t i = thread; i < vectors; i += int64_t{gridDim.x} * blockDim.x) {
    ptx::store_global<16>(range.data + head + 16 * i, zeros);
  }
  if (thread < range.bytes - 16 * vectors)
    range.data[thread < head ? thread : thread + 16 * vectors] = {};
}

// One warp takes 32 experts at a time.
GF_DEVICE void tile_experts(const Rows& rows) {
  uint32_t rows_before = rows.clamp_offset(rows.offsets[0], 0);
  uint32_t tiles_before = 0;
  for (uint32_t first = 0; first < rows.experts; first += kWarpSize) {
    const uint32_t expert = first + threadIdx.x;
    const int32_t given = expert < rows.experts ? rows.offsets[expert + 1] : 0;
    const uint32_t end = scan(rows.clamp_offset(given, rows_before),
                              [](uint32_t a, uint32_t b) { return larger(a, b); });
    const uint32_t neighbour = __shfl_up_sync(kAllLanes, end, 1);
    const uint32_t begin = threadIdx.x == 0 ? rows_before : neighbour;
    const uint32_t tiles = ceil_div(end - begin, kTile);
    const uint32_t next_tile =
        tiles_before + scan(tiles, [](uint32_t a, uint32_t b) { return a + b; });
    if (expert < rows.experts)
      rows.padded_offsets[expert + 1] = static_cast<int32_t>(next_tile * kTile);
    rows.enter_tiles(expert, begin, end, next_tile - tiles);
    rows_before = from_last_lane(end);
    tiles_before = from_last_lane(next_tile);
  }
  if (threadIdx.x == 0) rows.padded_offsets[0] = 0;
  for (uint32_t index = tiles_before + threadIdx.x; index < rows.tiles; index += kWarpSize)
    rows.table[index] = {};
}

__global__ void prepare_kernel(const __grid_constant__ PrepareArguments arguments) {
  take_turn();
  if (arguments.rows.offsets != nullptr && blockIdx.x == 0 && threadIdx.x < kWarpSize)
    tile_experts(arguments.rows);
  for (const ByteRange& range : arguments.clears) clear(range);
}

}  // namespace

cudaError_t prepare(const FusedProblem& problem, const Queue& queue) {
  PrepareArguments arguments{problem.rows};
  std::ranges::copy(problem.clears, arguments.clears);
  const int64_t bytes = std::ranges::max(problem.clears, {}, &ByteRange::bytes).bytes;
  if (bytes == 0 && problem.rows.offsets == nullptr) return cudaSuccess;
  const auto blocks =
      std::clamp<int64_t>(bytes / (16 * kFusedThreads), 1, 4 * queue.multiprocessors);
  return launch(prepare_kernel, arguments, dim3(blocks), kFusedThreads, queue);
}

}  // namespace gatefuse::cuda
