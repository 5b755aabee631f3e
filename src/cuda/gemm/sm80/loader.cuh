// One operand's way through a stage: in with cp.async, and out with ldmatrix.
//
// K-major     A line of 64 bytes for each of the tile's rows or columns.
// Transposed  A line for each depth.
// Both are swizzled in chunks of 16 bytes, which keeps either side free of bank conflicts. Whatever
// lies past an edge, or past an expert's last row, arrives as zeros.
#pragma once

#include "core/quantize/rows.hpp"
#include "cuda/gemm/warp_tile.cuh"
#include "cuda/ptx/shared.cuh"

namespace gatefuse::cuda::sm80 {

inline constexpr int kThreads = 256;
inline constexpr int kStepDepth = 32;

// Where one of a tile's rows or columns is in an operand.
struct Place {
  const Plane& plane;
  uint32_t index;
  bool live;
};

// What of an operand a tile sums.
struct Range {
  uint32_t expert;
  uint32_t first_depth;
  uint32_t depth;
};

// kExtent is the tile's rows or columns.
template <int kExtent, bool kTransposed>
class Loader {
  static constexpr int kLineChunks = (kTransposed ? kExtent : kStepDepth) / 8;
  static constexpr int kLinesAtOnce = kThreads / kLineChunks;
  static constexpr int kCopies = (kTransposed ? kStepDepth : kExtent) / kLinesAtOnce;

 public:
  static constexpr int kBytes = kExtent * kStepDepth * 2;

  // place_of(index within the tile) is a Place.
  template <class PlaceOf>
  GF_DEVICE void begin(Range range, const RowTokens& gathered, PlaceOf place_of) {
    if constexpr (kTransposed) {
      const Place place = place_of(own_chunk() * 8);
      sources_[0] = place.plane.data + range.expert * place.plane.expert_stride +
                    (place.live ? 2 * place.index : 0);
      stride_ = place.plane.row_stride;
      next_ = range.first_depth + own_line();
      left_ = place.live ? static_cast<int>(range.depth - own_line()) : 0;
      look_up_rows(gathered);
    } else {
      GF_UNROLL
      for (int i = 0; i < kCopies; ++i) {
        const Place place = place_of(own_line() + i * kLinesAtOnce);
        sources_[i] = place.plane.row(place.live ? gathered.of(place.index) : 0) +
                      range.expert * place.plane.expert_stride + own_chunk() * 16;
        live_[i] = place.live;
      }
      left_ = 2 * static_cast<int>(range.depth - own_chunk() * 8);
    }
  }

  // Starts the copies of the next step.
  GF_DEVICE void load(uint32_t stage, const RowTokens& gathered) {
    const uint32_t target = stage + offset(own_line(), own_chunk());
    const uint32_t bytes = left_ < 0 ? 0 : min_of(left_, 16);
    GF_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      const uint32_t own = target + i * kLinesAtOnce * kLineChunks * 16;
      if constexpr (kTransposed) {
        const uint32_t row = gathered ? gathered.clamped(rows_[i]) : rows_[i];
        ptx::copy_if(own, sources_[0] + row * stride_, i * kLinesAtOnce < left_);
      } else {
        ptx::copy_or_clear(own, sources_[i], live_[i] ? bytes : 0);
        sources_[i] += 2 * kStepDepth;
      }
    }
    left_ -= kTransposed ? kStepDepth : 2 * kStepDepth;
    if constexpr (kTransposed) next_ += kStepDepth, look_up_rows(gathered);
  }

  // 16 rows or columns from `first` on, at one half of the step's depth. For the rows of mma.sync
  // they come before the depth, and for its columns after.
  template <bool kColumns>
  static GF_DEVICE void read(uint32_t stage, uint32_t first, int half, uint32_t* words) {
    const uint32_t matrix = lane_id() / 8;
    const uint32_t across = first / 8 + (kColumns ? matrix / 2 : matrix % 2);
    const uint32_t along = 2 * half + (kColumns ? matrix % 2 : matrix / 2);
    if constexpr (kTransposed) {
      ptx::load_transposed_matrices(stage + offset(8 * along + lane_id() % 8, across), words);
    } else {
      ptx::load_matrices(stage + offset(8 * across + lane_id() % 8, along), words);
    }
  }

 private:
  static GF_DEVICE uint32_t own_line() { return threadIdx.x / kLineChunks; }
  static GF_DEVICE uint32_t own_chunk() { return threadIdx.x % kLineChunks; }

  static GF_DEVICE uint32_t offset(uint32_t line, uint32_t chunk) {
    return (line * kLineChunks + (chunk ^ (kTransposed ? line % 8 : line / 2 % 4))) * 16;
  }

  // A step ahead, since gathered ones come from memory.
  GF_DEVICE void look_up_rows(const RowTokens& gathered) {
    GF_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      rows_[i] = next_ + i * kLinesAtOnce;
      if (gathered && i * kLinesAtOnce < left_) rows_[i] = gathered.list[rows_[i]];
    }
  }

  const std::byte* sources_[kTransposed ? 1 : kCopies] = {};
  int left_ = 0;  // bytes of a line, or lines, from this thread's own on
  bool live_[kCopies] = {};
  uint32_t rows_[kCopies] = {};
  uint32_t next_ = 0;
  int64_t stride_ = 0;
};

}  // namespace gatefuse::cuda::sm80
