// Brings tokens into a stage as sorted rows, with cp.async, since TMA cannot gather. The lines are
// swizzled as TMA would.
//
// While the tensor cores read shared memory, a warp gets a copy or a shuffle through only every 30
// cycles. So each thread keeps its own lines' tokens in registers.
#pragma once

#include "cuda/gemm/sm90/pipeline.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/shared.cuh"

namespace gatefuse::cuda::sm90 {

template <class T>
class Gatherer {
  static constexpr int kLinesAtOnce = 16;
  static constexpr int kLanes = kGatherWarps<T> * kWarpSize / kLinesAtOnce;  // for each line
  static constexpr int kLines = (T::kOverRows ? T::kStepDepth : T::kTileRows) / kLinesAtOnce;

 public:
  GF_DEVICE Gatherer(const GemmProblem& problem, const Tile& tile)
      : problem_(problem),
        source_(T::kOverRows && !problem.x.gathered ? problem.weights[0] : problem.x),
        tile_(tile) {}

  GF_DEVICE void begin() {
    if constexpr (T::kOverRows) {
      look_up(tile_.first_depth, tile_.depth);
    } else {
      look_up(tile_.first_row, tile_.rows);
      GF_UNROLL
      for (uint32_t& token : tokens_) token = source_.gathered.clamped(token);
    }
  }

  GF_DEVICE void copy(uint32_t stage, uint32_t step) {
    const uint32_t depth = step * T::kStepDepth;
    if constexpr (T::kOverRows) {
      const int left = static_cast<int>(tile_.depth - depth);
      const bool is_x = static_cast<bool>(problem_.x.gathered);
      copy_lines<T::kColumns / kChunkColumns>(stage + (is_x ? 0 : T::kTileRows * kLineBytes), left,
                                              (is_x ? T::kTileRows : T::kColumns) / kChunkColumns,
                                              is_x ? tile_.first_row : tile_.first_column,
                                              is_x ? problem_.tokens : problem_.width);
      look_up(tile_.first_depth + depth + T::kStepDepth, left - T::kStepDepth);
    } else {
      GF_NO_UNROLLING
      for (uint32_t part = 0; part < 8; part += kLanes)
        copy_lines<1>(stage, tile_.rows, 1, depth, problem_.depth, part);
    }
  }

 private:
  static GF_DEVICE int own_line() { return threadIdx.x / kLanes % kLinesAtOnce; }

  // They are not checked here, so that nothing waits for them.
  GF_DEVICE void look_up(uint32_t first, int count) {
    const uint32_t* const list = source_.gathered.list + (first + own_line());
    GF_UNROLL
    for (int i = 0; i < kLines; ++i)
      tokens_[i] = i * kLinesAtOnce + own_line() < count ? list[i * kLinesAtOnce] : 0;
  }

  // Lines from `count` on become zeros, and so do columns from `width` on.
  template <int kMostChunks>
  GF_DEVICE void copy_lines(uint32_t target, int count, int chunks, uint32_t column, uint32_t width,
                            uint32_t part = 0) const {
    const uint32_t index = lane_id() % 8 ^ part;  // of 16 bytes
    target += own_line() * kLineBytes + (index ^ own_line() % 8) * 16;
    column += index * 8;
    const std::byte* start = source_.data + 2 * column;
    ptx::materialize(start);
    const auto stride = static_cast<uint32_t>(source_.row_stride);
    const std::byte* lines[kLines];
    GF_UNROLL
    for (int i = 0; i < kLines; ++i) {
      const uint32_t token = T::kOverRows ? source_.gathered.clamped(tokens_[i]) : tokens_[i];
      lines[i] = start + uint64_t{token} * stride;
    }
    GF_UNROLL
    for (int chunk = 0; chunk < kMostChunks; ++chunk) {
      if (chunk >= chunks) break;
      const int live = column + chunk * kChunkColumns < width ? count - own_line() : 0;
      GF_UNROLL
      for (int i = 0; i < kLines; ++i) {
        ptx::copy_if(target + i * kLinesAtOnce * kLineBytes + chunk * kChunkBytes,
                     lines[i] + chunk * kLineBytes, i * kLinesAtOnce < live);
      }
    }
  }

  const GemmProblem& problem_;
  const Factor& source_;
  const Tile& tile_;
  uint32_t tokens_[kLines] = {};
};

}  // namespace gatefuse::cuda::sm90
