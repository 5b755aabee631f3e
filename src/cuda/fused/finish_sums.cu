// Adds up the parts that the tiles left. The order is fixed, so every run gives the same bits.

#include "cuda/fused/site.cuh"
#include "cuda/fused/steps.cuh"

namespace gatefuse::cuda {
namespace {

constexpr int kSumWarps = 32;

struct BiasArguments {
  Rows rows;
  Bias dbias;
  const float* parts;
  uint32_t width;
};

// A block has 32 columns of one row of the gradient, and its warps take the tiles in turn.
__global__ void __launch_bounds__(kSumWarps* kWarpSize)
    bias_sums_kernel(const __grid_constant__ BiasArguments arguments) {
  __shared__ float sums[kSumWarps][kWarpSize];
  const auto& [rows, dbias, parts, width] = arguments;
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t warp = threadIdx.x / kWarpSize;
  const uint32_t column = blockIdx.x * kWarpSize + lane;
  take_turn();

  const uint32_t end = rows.first_tile(dbias.per_expert ? blockIdx.y + 1 : rows.experts);
  float sum = 0;
  for (uint32_t tile = rows.first_tile(blockIdx.y) + warp; tile < end && column < width;
       tile += kSumWarps) {
    if (rows.tile(tile).live > 0) sum += parts[size_t{tile} * width + column];
  }
  sums[warp][lane] = sum;
  __syncthreads();
  if (warp != 0 || column >= width) return;
  for (int other = 1; other < kSumWarps; ++other) sum += sums[other][lane];
  Fragment<Mixed, 1>::store(dbias.row(blockIdx.y) + column * dbias.column_stride, &sum,
                            dbias.dtype);
}

struct RowArguments {
  uint32_t column_tiles;
  FusedProblem problem;
};

__global__ void row_sums_kernel(const __grid_constant__ RowArguments arguments) {
  const FusedProblem& problem = arguments.problem;
  const uint32_t row = blockIdx.x * blockDim.x + threadIdx.x;
  take_turn();
  if (row >= problem.rows.count) return;
  const float sum = problem.row_sum(row, arguments.column_tiles);
  Fragment<Mixed, 1>::store(problem.row_of(problem.drow_scale, row), &sum,
                            problem.drow_scale.dtype);
}

}  // namespace

cudaError_t finish_sums(const FusedProblem& problem, const Sweep& last, const Queue& queue) {
  const uint32_t width = problem.output_width;
  for (int index = 0; index < problem.output_count; ++index) {
    const Output& output = problem.outputs[index];
    if (!output.dbias || width == 0) continue;
    const dim3 blocks(ceil_div<uint32_t>(width, kWarpSize),
                      output.dbias.per_expert ? problem.rows.experts : 1);
    const BiasArguments arguments{problem.rows, output.dbias, output.dbias_parts, width};
    const cudaError_t status =
        launch(bias_sums_kernel, arguments, blocks, kSumWarps * kWarpSize, queue);
    if (status != cudaSuccess) return status;
  }
  if (!problem.drow_scale || problem.rows.count == 0) return cudaSuccess;
  return launch(row_sums_kernel, RowArguments{last.column_tiles(), problem},
                dim3(ceil_div(problem.rows.count, kTile)), kTile, queue);
}

}  // namespace gatefuse::cuda
