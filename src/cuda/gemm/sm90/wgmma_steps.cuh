// A consumer's sums over the depth, for 16-bit and for FP8 operands.
#pragma once

#include "cuda/gemm/epilogues/columns.cuh"
#include "cuda/gemm/sm90/pipeline.cuh"
#include "cuda/ptx/registers.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace gatefuse::cuda::sm90 {

inline constexpr int kWgmmasPerStep = 4;

// Descriptors count in units of 16 bytes.
inline constexpr int kWgmmaUnits = kLineBytes / kWgmmasPerStep / 16;
inline constexpr int kLineUnits = kLineBytes / 16;

// Only the first kBlocks blocks are multiplied. For kTransposed, see ptx::Operands.
template <class T, int kTransposed, int kBlocks, class Stages, class Callback>
GF_DEVICE void multiply_blocks(typename T::Sums& sums, Stages& stages, uint32_t steps,
                               uint32_t depth, bool gathered, Callback issued) {
  using Kind = ptx::Operands<T::kDtype, kTransposed>;
  constexpr int kWgmmaDepth = T::kStepDepth / kWgmmasPerStep;
  constexpr int kTokenUnits = kTransposed > 1 ? kWgmmaDepth * kLineUnits : kWgmmaUnits;
  constexpr int kWeightUnits = kTransposed > 0 ? kWgmmaDepth * kLineUnits : kWgmmaUnits;
  uint64_t tokens = 0;
  uint64_t weights = 0;
  const auto begin_step = [&] {
    stages.wait_until_full();
    if (gathered) ptx::fence_async_proxy();  // unlike TMA, cp.async is an ordinary access
    tokens = ptx::matrix_descriptor(stages.x(), kTransposed > 1 ? kChunkBytes : 16);
    weights = ptx::matrix_descriptor(stages.weights(), kTransposed > 0 ? kChunkBytes : 16);
  };
  const auto issue = [&](int i) {
    GF_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      ptx::wgmma<Kind>(sums[block], tokens + (block * kBlockRows * kLineUnits + i * kTokenUnits),
                       weights + i * kWeightUnits, 1);
    }
  };
  uint32_t step = 0;
  const auto end_step = [&] {
    ptx::wait_for_wgmmas<1>();
    if (step++ > 0) stages.release_previous();
    stages.advance();
  };
  if (!T::kOverRows || steps > 1) {
    GF_NO_UNROLLING
    do {
      begin_step();
      ptx::begin_wgmmas();
      GF_UNROLL
      for (int i = 0; i < kWgmmasPerStep; ++i) issue(i);
      ptx::commit_wgmmas();
      end_step();
    } while (step < (T::kOverRows ? steps - 1 : steps));
  }
  if constexpr (T::kOverRows) {
    // An expert has few steps, so it pays to leave out the zeros of its last.
    begin_step();
    int i = 0;
    GF_NO_UNROLLING
    do {
      ptx::begin_wgmmas();
      issue(i);
      ptx::commit_wgmmas();
    } while (step * T::kStepDepth + ++i * kWgmmaDepth < depth);
  }
  issued();
  if constexpr (T::kOverRows) end_step();
  ptx::wait_for_wgmmas<0>();
  stages.release_previous();
  GF_UNROLL
  for (auto& block : sums) ptx::pin(block);
}

// Calls issued() once the last wgmma is on its way, which is when the other consumer may begin.
template <class T, class Stages, class Callback>
GF_DEVICE void multiply_16_bit(typename T::Sums& sums, Stages& stages, uint32_t steps,
                               const GemmProblem& problem, const Tile& tile, Callback issued) {
  const auto run = [&]<int kTransposed, int kBlocks>() {
    multiply_blocks<T, kTransposed, kBlocks>(sums, stages, steps, tile.depth, problem.gathers(),
                                             issued);
  };
  // An expert's last tile often has only a few rows.
  const auto run_live = [&]<int kTransposed>() {
    if (T::kBlocks > 1 && tile.rows <= kBlockRows) return run.template operator()<kTransposed, 1>();
    run.template operator()<kTransposed, T::kBlocks>();
  };
  if constexpr (T::kOverRows) {
    run_live.template operator()<2>();
  } else if (problem.weights[0].transposed) {
    run_live.template operator()<1>();
  } else {
    run_live.template operator()<0>();
  }
}

// The scales that a thread's FP8 sums take at each step. Lanes 0 to 3 load those of the weights,
// one for each 64 columns; scales that differ from row to row of the weights are left for
// afterwards. Over rows they also differ from step to step, and come with the stage.
template <class T>
class StepScales {
 public:
  GF_DEVICE StepScales(const GemmProblem& problem, const Tile& tile, uint32_t first_row)
      : problem_(problem) {
    GF_UNROLL
    for (int i = 0; i < 2; ++i) {
      // A dead row borrows the scale of a live one.
      const uint32_t row =
          tile.first_row + min_of(first_row + lane_id() / 4 + 8 * i, tile.rows - 1);
      token_[i] = problem.x.scales.index(tile.expert, problem.experts.line_of(tile.expert, row));
      if (T::kOverRows) token_[i] += tile.first_depth / kScaleDepth * problem.x.scales.depth_stride;
    }
    const Column column = column_of<T>(tile, lane_id() % 4 * kChunkColumns);
    const Factors& scales = problem.weights[T::kPaired ? column.half : 0].scales;
    weight_ = scales.data + scales.index(tile.expert, min_of(column.feature, problem.width - 1));
    weight_stride_ = scales.depth_stride;
    deferred_ = scales.differ_by_row();
    load(0);
  }

  struct Values {
    float tokens[2];
    float weight;
  };

  // Gives this step's, and starts loading the next.
  GF_DEVICE Values take(uint32_t step, uint32_t steps) {
    const Values values{{ptx::moved(loaded_.tokens[0]), ptx::moved(loaded_.tokens[1])},
                        ptx::moved(deferred_ ? 1 : loaded_.weight)};
    load(min_of(step + 1, steps - 1));
    return values;
  }

 private:
  GF_DEVICE void load(uint32_t step) {
    const Factors& tokens = problem_.x.scales;
    GF_UNROLL
    for (int i = 0; i < 2; ++i)
      loaded_.tokens[i] = tokens.data[token_[i] + step * tokens.depth_stride];
    loaded_.weight = T::kOverRows ? 1 : weight_[step * weight_stride_];
  }

  const GemmProblem& problem_;
  uint32_t token_[2];
  const float* weight_;
  uint32_t weight_stride_;
  bool deferred_;
  Values loaded_;
};

// The tensor cores keep too few bits of an FP8 sum, so each step's goes to a fresh partial sum,
// which is then scaled and added in FP32. Meanwhile they work for the other consumer.
template <class T, Dtype kFormat, class Stages>
GF_DEVICE void multiply_fp8(float (&sums)[T::kSums], Stages& stages, uint32_t steps,
                            StepScales<T>& scales, uint32_t block_row) {
  constexpr int kPartSums = 64;
  constexpr int kParts = T::kSums / kPartSums;
  constexpr int kChunkSums = kChunkColumns / 2;
  GF_NO_UNROLLING
  for (uint32_t step = 0; step < steps; ++step) {
    const auto current = scales.take(step, steps);
    stages.wait_until_full();
    const uint64_t tokens = ptx::matrix_descriptor(stages.x() + block_row * kLineBytes);
    const uint64_t weights = ptx::matrix_descriptor(stages.weights());
    const uint32_t column_scales = stages.column_scales() + lane_id() % 4 * 8;
    stages.advance();
    GF_UNROLL
    for (int part = 0; part < kParts; ++part) {
      float partial[kPartSums];
      ptx::begin_wgmmas();
      GF_UNROLL
      for (int i = 0; i < kWgmmasPerStep; ++i) {
        ptx::wgmma<ptx::Operands<kFormat, 0>>(
            partial, tokens + i * kWgmmaUnits,
            weights + (part * 2 * kPartSums * kLineUnits + i * kWgmmaUnits), i);
      }
      ptx::commit_wgmmas();
      // Of each chunk of columns, and each of the thread's rows.
      float factors[kPartSums / kChunkSums][2];
      GF_UNROLL
      for (int chunk = 0; chunk < kPartSums / kChunkSums; ++chunk) {
        const float weight = T::kOverRows ? 1
                                          : __shfl_sync(kAllLanes, current.weight,
                                                        part * kPartSums / kChunkSums + chunk);
        factors[chunk][0] = current.tokens[0] * weight;
        factors[chunk][1] = current.tokens[1] * weight;
      }
      ptx::wait_for_wgmmas<0>();
      if (!T::kOverRows && part == kParts - 1) stages.release_previous();
      ptx::pin(partial);
      float columns[2] = {1, 1};
      GF_UNROLL
      for (int i = 0; i < kPartSums; ++i) {
        if (T::kOverRows && i % 4 == 0)
          ptx::load_shared_floats(column_scales + (part * kPartSums + i) * 8, columns);
        float& sum = sums[part * kPartSums + i];
        sum = fmaf(partial[i], factors[i / kChunkSums][i / 2 % 2] * columns[i % 2], sum);
      }
    }
    if constexpr (T::kOverRows) {
      __syncwarp();
      stages.release_previous();
    }
  }
}

// `first_row` is the warp's.
template <class T, class Stages>
GF_DEVICE void multiply_scaled(typename T::Sums& sums, Stages& stages, uint32_t steps,
                               const GemmProblem& problem, const Tile& tile, uint32_t first_row) {
  StepScales<T> scales(problem, tile, first_row);
  const uint32_t block_row = first_row / kBlockRows * kBlockRows;
  if (T::kKind > GemmKind::kBackward || problem.x.dtype == Dtype::kE4M3) {
    multiply_fp8<T, Dtype::kE4M3>(sums[0], stages, steps, scales, block_row);
  } else {
    multiply_fp8<T, Dtype::kE5M2>(sums[0], stages, steps, scales, block_row);
  }
  if (T::kOverRows ||
      (!problem.weights[0].scales.differ_by_row() && !problem.weights[1].scales.differ_by_row()))
    return;
  combine_columns<T>(
      sums, [](float sum, float scale) { return sum * scale; },
      [&](uint32_t index) {
        const Column column = column_of<T>(tile, index);
        const Factors& factors = problem.weights[column.half].scales;
        return column.feature < problem.width && factors.differ_by_row()
                   ? factors.data[factors.index(tile.expert, column.feature)]
                   : 1;
      });
}

}  // namespace gatefuse::cuda::sm90
