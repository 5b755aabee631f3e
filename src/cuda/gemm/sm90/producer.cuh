// The warps that fill the stages. One of them drives TMA, and any that gather keep step. Whatever
// lies past an edge, or past an expert's last row, arrives as zeros.
#pragma once

#include "core/quantize/rows.hpp"
#include "cuda/gemm/sm90/gatherer.cuh"
#include "cuda/gemm/sm90/jobs.cuh"

namespace gatefuse::cuda::sm90 {

template <class T, class Stages>
class Producer {
  // wgmma transposes only 16-bit operands, so the quantizer has done it for FP8.
  static constexpr bool kClipsDepth = T::kOverRows && !T::kFp8;

 public:
  GF_DEVICE Producer(const Arguments& arguments, Stages stages)
      : arguments_(arguments), problem_(arguments.problem), stages_(stages) {}

  template <class Jobs>
  GF_DEVICE void run(const Jobs& jobs, bool leads, bool gathers) {
    constexpr uint32_t kStepsToAnswer = 3;
    if (leads) jobs.send_first();
    uint32_t job = 0;
    for (; jobs.has(job); ++job) {
      const uint32_t answer = leads ? jobs.ask() : 0;
      const Tile tile = jobs.tile(job);
      const uint32_t steps = jobs.steps(tile);
      const uint32_t first = jobs.slice(job) * steps;
      Gatherer<T> gatherer(problem_, tile);
      if (gathers) gatherer.begin();
      GF_NO_UNROLLING
      for (uint32_t step = 0; step < steps; stages_.advance()) {
        stages_.wait_until_empty();
        if (leads && ptx::is_elected()) load(tile, first + step);
        __syncwarp();
        if (gathers) {
          gatherer.copy(stages_.x(), step);
          ptx::arrive_after_copies(stages_.full());
        }
        if (++step == min_of(steps, kStepsToAnswer) && leads) jobs.send_answer(job + 1, answer);
      }
    }
    if (!leads) return;
    jobs.send_end(job + 1);
    stages_.drain();
  }

 private:
  // An operand comes in two halves, so that each block can load one of what they share.
  struct Half {
    uint32_t index;
    bool shared;
  };

  template <class Visitor>
  static GF_DEVICE void for_each_half(bool shared, Visitor visit) {
    GF_NO_UNROLLING
    for (uint32_t index = shared ? blockIdx.x % 2 : 0; index < 2; index += shared ? 2 : 1)
      visit(Half{index, shared});
  }

  GF_DEVICE void copy(Half half, uint32_t target, const CUtensorMap& map,
                      ptx::Corner corner) const {
    if (half.shared) return ptx::copy_box_to_pair(target, map, corner, stages_.full());
    ptx::copy_box(target, map, corner, stages_.full());
  }

  GF_DEVICE void load(const Tile& tile, uint32_t step) const {
    const bool more = !T::kOverRows && !T::kFp8 && step >= arguments_.first_steps;
    const OperandMaps& maps = arguments_.operands[more ? 1 : 0];
    const uint32_t depth = (step - (more ? arguments_.first_steps : 0)) * T::kStepDepth;
    const bool loads_x = T::kFp8 || !problem_.x.gathered;
    const bool loads_weights = !kClipsDepth || !problem_.weights[0].gathered;
    const uint32_t scale_bytes =
        kColumnScaleBytes<T> == 0 || tile.depth == 0
            ? 0
            : count_within(tile.first_column, problem_.width, T::kColumns) * sizeof(float);
    ptx::arrive_and_expect(
        stages_.full(),
        ((loads_x ? T::kTileRows : 0) + (loads_weights ? T::kColumns : 0)) * kLineBytes +
            scale_bytes);
    if (loads_weights) {
      for_each_half(tile.shares_weights != 0,
                    [&](Half half) { load_weights(maps, tile, depth, half); });
    }
    if (loads_x)
      for_each_half(tile.shares_weights == 0, [&](Half half) { load_x(maps, tile, depth, half); });
    if (scale_bytes == 0) return;
    const Factors& scales = problem_.weights[0].scales;
    const size_t line = (tile.first_depth + depth) / kScaleDepth;
    ptx::copy_run(stages_.column_scales(),
                  scales.data + line * scales.depth_stride + tile.first_column, scale_bytes,
                  stages_.full());
  }

  GF_DEVICE void load_x(const OperandMaps& maps, const Tile& tile, uint32_t depth,
                        Half half) const {
    if constexpr (kClipsDepth) {
      load_rows<T::kTileRows>(stages_.x(), maps.x, tile, tile.first_row, depth, half);
    } else {
      const uint32_t row = half.index * (T::kTileRows / 2);
      copy(half, stages_.x() + row * kLineBytes, maps.x,
           clipped(first_depth(tile) + depth, row, tile.first_row, tile.rows));
    }
  }

  GF_DEVICE void load_weights(const OperandMaps& maps, const Tile& tile, uint32_t depth,
                              Half half) const {
    const bool apart = T::kPaired && !problem_.interleaved;  // gates and ups are
    const uint32_t first = T::kPaired && !apart ? 2 * tile.first_column : tile.first_column;
    const uint32_t expert = T::kOverRows ? 0 : tile.expert;
    if constexpr (kClipsDepth) {
      load_rows<T::kColumns>(stages_.weights(), maps.weights[0], tile, first, depth, half);
    } else if (!T::kFp8 && problem_.weights[0].transposed) {
      const uint32_t line = half.index * (T::kStepDepth / 2);
      GF_UNROLL
      for (int chunk = 0; chunk < T::kColumns / kChunkColumns; ++chunk) {
        // The plan gives halves that are apart a tile of one chunk each.
        copy(half, stages_.weights() + chunk * kChunkBytes + line * kLineBytes,
             maps.weights[apart ? chunk % 2 : 0],
             {first + (apart ? 0 : chunk * kChunkColumns), depth + line, {expert}});
      }
    } else {
      const uint32_t line = half.index * (T::kColumns / 2);
      copy(half, stages_.weights() + line * kLineBytes, maps.weights[apart ? half.index : 0],
           {first_depth(tile) + depth, first + (apart ? 0 : line), {expert}});
    }
  }

  // Of an operand whose rows are the depth.
  template <int kColumns>
  GF_DEVICE void load_rows(uint32_t target, const CUtensorMap& map, const Tile& tile,
                           uint32_t first_column, uint32_t depth, Half half) const {
    const uint32_t line = half.index * (T::kStepDepth / 2);
    GF_UNROLL
    for (int chunk = 0; chunk < kColumns / kChunkColumns; ++chunk) {
      copy(half, target + chunk * kChunkBytes + line * kLineBytes, map,
           clipped(first_column + chunk * kChunkColumns, depth + line, tile.first_depth,
                   tile.depth));
    }
  }

  static GF_DEVICE uint32_t first_depth(const Tile& tile) {
    return T::kOverRows ? tile.first_depth : 0;
  }

  const Arguments& arguments_;
  const GemmProblem& problem_;
  Stages stages_;
};

}  // namespace gatefuse::cuda::sm90
