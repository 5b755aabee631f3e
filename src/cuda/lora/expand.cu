// Writes a wide matrix from thin ones.
//
// Grid    A block has 256 x 256 of it. The thin side of its rows goes to shared memory. Each warp
//         keeps that of its 32 columns in registers, and goes down the rows 16 at a time.
// Layout  The columns are arranged so that a lane's sums are eight adjacent values of a row.
// Limit   Memory bandwidth.

#include "cuda/lora/operands.cuh"
#include "cuda/lora/steps.cuh"

namespace gatefuse::cuda {
namespace {

constexpr uint32_t kSide = kLoraThreads;
constexpr int kTerms = 2;
constexpr int kRankSteps = kMostThinRank / kRankStep;

template <Dtype kDtype>
class Expander {
  // Of one row, padded against bank conflicts.
  using Left = uint32_t[kTerms * kMostThinRank / 2 + 4];
  using Right = uint32_t[kRankSteps][8];

 public:
  GF_DEVICE explicit Expander(const Expand& problem)
      : problem_(problem),
        first_row_(blockIdx.x / ceil_div(problem.width, kSide) * kSide),
        first_column_(blockIdx.x % ceil_div(problem.width, kSide) * kSide +
                      threadIdx.x / kWarpSize * 32) {}

  GF_DEVICE void run() {
    __shared__ Left lefts[kSide];
    prefetch_masks();
    Right rights[kTerms] = {};
    GF_UNROLL
    for (int i = 0; i < kTerms * kRankSteps; ++i) {
      const Expand::Term& term = problem_.terms[i / kRankSteps];
      const uint32_t rank = i % kRankSteps * kRankStep;
      if (rank >= term.rank) continue;
      load_left(term, rank, lefts, i * kRankStep / 2);
      load_right(term, rank, rights[i / kRankSteps][i % kRankSteps]);
    }
    float biases[8] = {};
    GF_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (problem_.bias)
        biases[i] = load_float(problem_.bias.at(0, clamped_column() + i), problem_.bias.dtype);
    }
    load_masks(0);
    __syncthreads();

    for (uint32_t row = 0; row < kSide && first_row_ + row < problem_.rows; row += 16) {
      float totals[2][8];
      GF_UNROLL
      for (int i = 0; i < 16; ++i) totals[i / 8][i % 8] = biases[i % 8];
      GF_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        if (problem_.terms[term].rank > 0) add_term(term, lefts + row, rights[term], totals);
      }
      load_masks(row + 16);
      GF_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (const uint32_t own = row_of(row, half);
            own < problem_.rows && column() < problem_.width)
          Fragment<Fixed<kDtype>, 8>::store(problem_.target.row(own) + 2 * column(), totals[half],
                                            {});
      }
    }
  }

 private:
  GF_DEVICE uint32_t column() const { return first_column_ + in_quad() * 8; }
  GF_DEVICE uint32_t clamped_column() const { return min_of(column(), problem_.width - 8); }
  GF_DEVICE uint32_t row_of(uint32_t row, int half) const {
    return first_row_ + row + quad() + half * 8;
  }

  // Eight threads share a row.
  GF_DEVICE void load_left(const Expand::Term& term, uint32_t first_rank, Left* lefts,
                           int first_word) const {
    uint32_t pairs[8];
    load_pairs<kDtype, 8>(term.left, pairs, [&](int i) {
      const uint32_t row = first_row_ + i / 2 * 32 + threadIdx.x / 8;
      const uint32_t rank = first_rank + threadIdx.x % 8 * 2 + i % 2;
      return ThinPlace{row, rank, row < problem_.rows && rank < term.rank};
    });
    GF_UNROLL
    for (int i = 0; i < 8; ++i)
      lefts[i * 32 + threadIdx.x / 8][first_word + threadIdx.x % 8] = pairs[i];
  }

  GF_DEVICE void load_right(const Expand::Term& term, uint32_t first_rank,
                            uint32_t (&right)[8]) const {
    load_pairs<kDtype, 8>(term.right, right, [&](int i) {
      const uint32_t own = first_column_ + quad() / 2 * 8 + i / 4 * 2 + quad() % 2;
      const uint32_t rank = first_rank + i / 2 % 2 * 8 + in_quad() * 2 + i % 2;
      return ThinPlace{own, rank, own < problem_.width && rank < term.rank};
    });
  }

  // Each of the block's rows has two lines, which the two halves of its threads share out.
  GF_DEVICE void prefetch_masks() const {
    GF_UNROLL
    for (int i = 0; i < 2 * kTerms; ++i) {
      const Plane& mask = problem_.terms[i / 2].mask;
      const uint32_t row = first_row_ + i % 2 * 128 + threadIdx.x % 128;
      const uint32_t first = first_column_ / 128 * 128;
      if (mask && row < problem_.rows && first < problem_.width)
        ptx::prefetch(mask.row(row) + first);
    }
  }

  GF_DEVICE void load_masks(uint32_t row) {
    GF_UNROLL
    for (int i = 0; i < 2 * kTerms; ++i) {
      const Plane& mask = problem_.terms[i / 2].mask;
      const uint32_t own = min_of(row_of(row, i % 2), problem_.rows - 1);
      if (mask) masks_[i / 2][i % 2].load(mask.row(own) + clamped_column());
    }
  }

  GF_DEVICE void add_term(int index, const Left* lefts, const Right& right,
                          float (&totals)[2][8]) const {
    const Expand::Term& term = problem_.terms[index];
    float sums[4][4] = {};
    GF_UNROLL
    for (uint32_t step = 0; step < kRankSteps; ++step) {
      if (step * kRankStep >= term.rank) break;
      const uint32_t word = (index * kRankSteps + step) * kRankStep / 2 + in_quad();
      const uint32_t left[] = {lefts[quad()][word], lefts[quad() + 8][word],
                               lefts[quad()][word + 4], lefts[quad() + 8][word + 4]};
      GF_UNROLL
      for (int i = 0; i < 4; ++i)
        ptx::mma<kDtype == Dtype::kBF16>(sums[i], left, right[step] + 2 * i);
    }
    const auto add = [&](bool all) {
      GF_UNROLL
      for (int i = 0; i < 16; ++i) {
        const int half = i / 8;
        if (all || masks_[index][half].keeps(i % 8))
          totals[half][i % 8] += sums[i % 8 / 2][2 * half + i % 2];
      }
    };
    term.mask ? add(false) : add(true);
  }

  const Expand& problem_;
  uint32_t first_row_;
  uint32_t first_column_;
  MaskPiece masks_[kTerms][2];  // the next step's
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kLoraThreads, 2)
    lora_expand_kernel(const __grid_constant__ Expand problem) {
  take_turn();
  Expander<kDtype>(problem).run();
}

}  // namespace

cudaError_t launch_lora(const Expand& problem, const Queue& queue) {
  return launch(problem.dtype == Dtype::kF16 ? lora_expand_kernel<Dtype::kF16>
                                             : lora_expand_kernel<Dtype::kBF16>,
                problem, dim3(ceil_div(problem.rows, kSide) * ceil_div(problem.width, kSide)),
                kLoraThreads, queue);
}

}  // namespace gatefuse::cuda
