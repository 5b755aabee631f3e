// Sums, clears and blends the rows of a matrix. A warp takes one row at a time.

#include "cuda/routing/pieces.cuh"
#include "cuda/routing/steps.cuh"

namespace gatefuse::cuda {
namespace {

constexpr uint32_t kWarps = 8;
constexpr uint32_t kThreads = kWarps * kWarpSize;
constexpr uint32_t kRowsInFlight = 4;

template <int kCount>
GF_DEVICE void add_rows(const ColumnSums& problem, uint32_t first, uint32_t end, uint32_t column,
                        float (&sums)[kCount]) {
  const Grid& source = problem.source;
  Fragment<Mixed, kCount> pieces[kRowsInFlight];
  GF_UNROLL
  for (uint32_t j = 0; j < kRowsInFlight; ++j) {
    if (first + j < end)
      pieces[j].load(source.at(problem.gathered.of(first + j), column), source.dtype);
  }
  GF_UNROLL
  for (uint32_t j = 0; j < kRowsInFlight; ++j) {
    if (first + j >= end) continue;
    const float weight = problem.row_weights != nullptr ? problem.row_weights[first + j] : 1;
    float terms[kCount];
    pieces[j].unpack(terms, source.dtype);
    GF_UNROLL
    for (int i = 0; i < kCount; ++i) sums[i] = fmaf(weight, terms[i], sums[i]);
  }
}

// Block (x, y, z) has 32 pieces of slice z of group y.
template <int kCount>
__global__ void __launch_bounds__(kThreads)
    column_sums_kernel(const __grid_constant__ ColumnSums problem) {
  __shared__ float shares[kWarps][kCount][kWarpSize];
  const uint32_t warp = threadIdx.x / kWarpSize;
  const uint32_t column = (blockIdx.x * kWarpSize + lane_id()) * kCount;
  take_turn();
  const ColumnSums::Span span = problem.span_of(blockIdx.y, blockIdx.z);
  float sums[kCount] = {};
  for (uint32_t row = span.first + warp * kRowsInFlight; row < span.end && column < problem.width;
       row += kWarps * kRowsInFlight)
    add_rows(problem, row, span.end, column, sums);
  GF_UNROLL
  for (int i = 0; i < kCount; ++i) shares[warp][i][lane_id()] = sums[i];
  __syncthreads();
  if (warp != 0 || column >= problem.width) return;
  for (uint32_t other = 1; other < kWarps; ++other) {
    GF_UNROLL
    for (int i = 0; i < kCount; ++i) sums[i] += shares[other][i][lane_id()];
  }
  store(problem.sums, blockIdx.y * problem.slices + blockIdx.z, column, sums);
}

GF_DEVICE uint32_t own_row() { return blockIdx.x * kWarps + threadIdx.x / kWarpSize; }

template <int kCount>
__global__ void clear_rows_kernel(const __grid_constant__ ClearRows problem) {
  take_turn();
  if (own_row() >= problem.rows || problem.is_live(own_row())) return;
  const float zeros[kCount] = {};
  for (uint32_t column = lane_id() * kCount; column < problem.width; column += kWarpSize * kCount)
    store(problem.target, own_row(), column, zeros);
}

template <int kCount>
__global__ void blend_kernel(const __grid_constant__ Blend problem) {
  take_turn();
  if (own_row() >= problem.rows) return;
  const float alpha = problem.alpha.get();
  const float beta = problem.beta.get();
  for (uint32_t column = lane_id() * kCount; column < problem.width; column += kWarpSize * kCount) {
    float values[kCount];
    float source[kCount] = {};
    uint32_t mask = ~0U;
    if (problem.mask) ptx::load_global<kCount>(problem.mask.at(own_row(), column), &mask);
    load(problem.values, own_row(), column, values);
    if (beta != 0) load(problem.source, own_row(), column, source);
    GF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float factor = (mask >> 8 * i & 0xFF) != 0 ? alpha : 0;
      values[i] = fmaf(beta, source[i], factor * values[i]);
    }
    store(problem.target, own_row(), column, values);
  }
}

}  // namespace

cudaError_t route(const ColumnSums& problem, const Queue& queue) {
  const bool wide = has_wide_pieces(problem.width, {problem.source, problem.sums});
  const dim3 blocks(ceil_div<uint32_t>(problem.width, kWarpSize * (wide ? kWidePiece : 1)),
                    problem.groups, problem.slices);
  return launch(wide ? column_sums_kernel<kWidePiece> : column_sums_kernel<1>, problem, blocks,
                kThreads, queue);
}

cudaError_t route(const ClearRows& problem, const Queue& queue) {
  const bool wide = has_wide_pieces(problem.width, {problem.target});
  return launch(wide ? clear_rows_kernel<kWidePiece> : clear_rows_kernel<1>, problem,
                dim3(ceil_div(problem.rows, kWarps)), kThreads, queue);
}

cudaError_t route(const Blend& problem, const Queue& queue) {
  const bool wide = has_wide_pieces(problem.width,
                                    {problem.values, problem.mask, problem.source, problem.target});
  return launch(wide ? blend_kernel<kWidePiece> : blend_kernel<1>, problem,
                dim3(ceil_div(problem.rows, kWarps)), kThreads, queue);
}

}  // namespace gatefuse::cuda
