// Both thin products of a wide matrix, from one read of it.
//
// Grid    Block (x, y, z) has 16 of the rank and 512 columns, some rows, and the input z. Each warp
//         has 64 of the columns, and goes down the rows 16 at a time.
// Layout  A lane loads eight adjacent values of a row. A sum does not mind the order of its terms,
//         so those are an operand of mma.sync as they are, and the thin side is arranged to match.
// Edges   Past an edge, a lane loads the last row or columns again, and the thin side has zeros.
// Limit   Memory bandwidth.

#include "cuda/lora/operands.cuh"
#include "cuda/lora/steps.cuh"

namespace gatefuse::cuda {
namespace {

struct Buffers {
  float shares[kLoraWarps][kLoraThreads];
  uint32_t lefts[kRankStep][12];  // transposed, and padded against bank conflicts
};

template <Dtype kDtype, bool kMasked>
class Reducer {
  static constexpr int kRuns = 2;  // of eight columns, in each lane
  static constexpr int kWords = 4 * kRuns;
  static constexpr uint32_t kAhead = 2;  // steps that L2 gets beyond the one that registers hold

 public:
  GF_DEVICE explicit Reducer(const Reduce& problem)
      : problem_(problem),
        input_(problem.inputs[blockIdx.z]),
        first_rank_(blockIdx.x % ceil_div(input_.rank, kRankStep) * kRankStep),
        column_block_(blockIdx.x / ceil_div(input_.rank, kRankStep)),
        end_(min_of((blockIdx.y + 1) * problem.block_rows, problem.rows)) {}

  GF_DEVICE void run(Buffers* buffers) {
    if (column_block_ * kReduceColumns >= input_.width) return;
    load(blockIdx.y * problem_.block_rows);
    for (uint32_t step = 1; step <= kAhead; ++step)
      prefetch(blockIdx.y * problem_.block_rows + step * kReduceRows);
    uint32_t right[2][kWords] = {};
    if (input_.right) load_right(right);
    float sums[kWords][4] = {};
    uint32_t buffer = 0;
    for (uint32_t row = blockIdx.y * problem_.block_rows; row < end_; row += kReduceRows) {
      uint32_t wide[2][kWords];
      take(wide);
      const uint32_t own_left = row + own_row() < end_ ? left_ : 0;
      load(row + kReduceRows);
      prefetch(row + (kAhead + 1) * kReduceRows);
      const uint32_t below = __shfl_xor_sync(kAllLanes, own_left, kRankStep);
      if (lane_id() < kRankStep)
        buffers[buffer].lefts[lane_id()][threadIdx.x / kWarpSize] = own_left | below << 16;
      if (input_.right)
        multiply_right(wide, right, buffers[buffer].shares[threadIdx.x / kWarpSize]);
      __syncthreads();
      if (input_.right) store_row_part(buffers[buffer].shares, row);
      if (input_.left) multiply_left(wide, buffers[buffer].lefts, sums);
      buffer ^= 1;
    }
    if (input_.left) store_column_part(sums);
  }

 private:
  GF_DEVICE uint32_t column_of(int run) const {
    return column_block_ * kReduceColumns + threadIdx.x / kWarpSize * 64 + run * 32 + in_quad() * 8;
  }

  // Of a thin tile of 16 rows, a thread has one value.
  static GF_DEVICE uint32_t own_row() { return threadIdx.x / kRankStep; }
  GF_DEVICE uint32_t own_rank() const { return first_rank_ + threadIdx.x % kRankStep; }

  // Of each row, eight threads ask for the lines of the values, and four for those of a mask.
  GF_DEVICE void prefetch(uint32_t first_row) const {
    const uint32_t row = first_row + own_row();
    const uint32_t line = threadIdx.x % kRankStep;
    const bool of_mask = kMasked && line >= 8;
    const uint32_t column =
        column_block_ * kReduceColumns + (of_mask ? (line - 8) * 128 : line * 64);
    if (row >= end_ || column >= input_.width || line >= (kMasked ? 12 : 8)) return;
    ptx::prefetch(of_mask ? input_.mask.row(row) + column : input_.wide.row(row) + 2 * column);
  }

  GF_DEVICE void load(uint32_t first_row) {
    GF_UNROLL
    for (int i = 0; i < 2 * kRuns; ++i) {
      const uint32_t row = min_of(first_row + quad() + i / kRuns * 8, end_ - 1);
      const uint32_t column = min_of(column_of(i % kRuns), input_.width - 8);
      ptx::load_global<16>(input_.wide.row(row) + 2 * column, loaded_[i]);
      if constexpr (kMasked) masks_[i].load(input_.mask.row(row) + column);
    }
    // A rank past the last makes sums that are not stored.
    if (input_.left) {
      ptx::load_global<2>(input_.left.at(min_of(first_row + own_row(), end_ - 1),
                                         min_of(own_rank(), input_.rank - 1)),
                          &left_);
    }
  }

  GF_DEVICE void take(uint32_t (&wide)[2][kWords]) const {
    GF_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) wide[i / kWords][i % kWords] = loaded_[i / 4][i % 4];
    GF_UNROLL
    for (int i = 0; i < 2 * kWords && kMasked; ++i) {
      const MaskPiece& mask = masks_[i / 4];
      uint32_t& word = wide[i / kWords][i % kWords];
      if (!mask.keeps(i % 4 * 2)) word &= 0xFFFF0000;
      if (!mask.keeps(i % 4 * 2 + 1)) word &= 0xFFFF;
    }
  }

  GF_DEVICE void load_right(uint32_t (&right)[2][kWords]) const {
    GF_UNROLL
    for (int half = 0; half < 2; ++half) {
      load_pairs<kDtype, kWords>(input_.right, right[half], [&](int i) {
        const uint32_t column = column_of(i / 8) + i % 8;
        const uint32_t rank = first_rank_ + half * 8 + quad();
        return ThinPlace{column, rank, column < input_.width && rank < input_.rank};
      });
    }
  }

  // Leaves the warp's share of [16 rows, 16 of the rank].
  static GF_DEVICE void multiply_right(const uint32_t (&wide)[2][kWords],
                                       const uint32_t (&right)[2][kWords], float* share) {
    GF_UNROLL
    for (int half = 0; half < 2; ++half) {
      float sums[4] = {};
      GF_UNROLL
      for (int i = 0; i < kWords; i += 2) {
        ptx::mma<kDtype == Dtype::kBF16>(
            sums, {wide[0][i], wide[1][i], wide[0][i + 1], wide[1][i + 1]}, right[half] + i);
      }
      GF_UNROLL
      for (int i = 0; i < 4; ++i)
        share[(quad() + i / 2 * 8) * kRankStep + half * 8 + in_quad() * 2 + i % 2] = sums[i];
    }
  }

  GF_DEVICE void store_row_part(const float (&shares)[kLoraWarps][kLoraThreads],
                                uint32_t first_row) const {
    float sum = 0;
    GF_UNROLL
    for (const auto& share : shares) sum += share[threadIdx.x];
    const uint32_t row = first_row + own_row();
    if (row < end_ && own_rank() < input_.rank)
      input_.row_parts[(size_t{column_block_} * problem_.rows + row) * input_.rank + own_rank()] =
          sum;
  }

  static GF_DEVICE void multiply_left(const uint32_t (&wide)[2][kWords],
                                      const uint32_t (&lefts)[kRankStep][12],
                                      float (&sums)[kWords][4]) {
    const uint32_t left[] = {lefts[quad()][in_quad()], lefts[quad() + 8][in_quad()],
                             lefts[quad()][in_quad() + 4], lefts[quad() + 8][in_quad() + 4]};
    GF_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const uint32_t columns[] = {ptx::transposed(wide[0][i]), ptx::transposed(wide[1][i])};
      ptx::mma<kDtype == Dtype::kBF16>(sums[i], left, columns);
    }
  }

  GF_DEVICE void store_column_part(const float (&sums)[kWords][4]) const {
    GF_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const int word = i / 2 * 2;
      const int half = i % 2;
      const uint32_t rank = first_rank_ + quad() + half * 8;
      const uint32_t column = column_of(word / 4) + word % 4 * 2;
      if (rank >= input_.rank || column >= input_.width) continue;
      const float values[] = {sums[word][2 * half], sums[word][2 * half + 1],
                              sums[word + 1][2 * half], sums[word + 1][2 * half + 1]};
      float* const target =
          input_.column_parts + (size_t{blockIdx.y} * input_.rank + rank) * input_.width + column;
      Fragment<Fixed<Dtype::kF32>, 4>::store(reinterpret_cast<std::byte*>(target), values, {});
    }
  }

  const Reduce& problem_;
  const Reduce::Input input_;
  uint32_t first_rank_;
  uint32_t column_block_;
  uint32_t end_;

  // The next step's, on their way.
  uint32_t loaded_[2 * kRuns][4];
  MaskPiece masks_[2 * kRuns];
  uint32_t left_ = 0;
};

// With two blocks on a multiprocessor, sm_80 would spill registers.
#if __CUDA_ARCH__ == 800
[[maybe_unused]] constexpr int kResidentBlocks = 1;
#else
[[maybe_unused]] constexpr int kResidentBlocks = 2;
#endif

template <Dtype kDtype>
__global__ void __launch_bounds__(kLoraThreads, kResidentBlocks)
    lora_reduce_kernel(const __grid_constant__ Reduce problem) {
  take_turn();
  // Each step has the other buffers than the one before it, so one barrier is enough.
  __shared__ Buffers buffers[2];
  problem.inputs[blockIdx.z].mask ? Reducer<kDtype, true>(problem).run(buffers)
                                  : Reducer<kDtype, false>(problem).run(buffers);
}

__global__ void __launch_bounds__(kLoraThreads)
    lora_sums_kernel(const __grid_constant__ AddParts problem) {
  const AddParts::Sum& sum = problem.sums[blockIdx.y];
  const size_t size = size_t{sum.rows} * sum.columns;
  const size_t index = size_t{blockIdx.x} * kLoraThreads + threadIdx.x;
  take_turn();
  if (index >= size) return;
  std::byte* const target = sum.target.at(index / sum.columns, index % sum.columns);
  float total = 0;
  for (uint32_t first = 0; first < sum.count; first += 8) {
    float terms[8];
    GF_UNROLL
    for (uint32_t i = 0; i < 8; ++i)
      terms[i] = first + i < sum.count ? sum.parts[(first + i) * size + index] : 0;
    GF_UNROLL
    for (const float term : terms) total += term;
  }
  total = fmaf(total, sum.factor, sum.accumulate ? load_float(target, sum.target.dtype) : 0);
  Fragment<Mixed, 1>::store(target, &total, sum.target.dtype);
}

}  // namespace

cudaError_t launch_lora(const Reduce& problem, const Queue& queue) {
  uint32_t across = 0;
  for (const Reduce::Input& input : problem.inputs) {
    across =
        std::max(across, ceil_div(input.width, kReduceColumns) * ceil_div(input.rank, kRankStep));
  }
  return launch(problem.dtype == Dtype::kF16 ? lora_reduce_kernel<Dtype::kF16>
                                             : lora_reduce_kernel<Dtype::kBF16>,
                problem, dim3(across, ceil_div(problem.rows, problem.block_rows), problem.count),
                kLoraThreads, queue);
}

cudaError_t launch_lora(const AddParts& problem, const Queue& queue) {
  size_t size = 0;
  for (const AddParts::Sum& sum : problem.sums)
    size = std::max(size, size_t{sum.rows} * sum.columns);
  return launch(lora_sums_kernel, problem,
                dim3(ceil_div<size_t>(size, kLoraThreads), problem.count), kLoraThreads, queue);
}

}  // namespace gatefuse::cuda
