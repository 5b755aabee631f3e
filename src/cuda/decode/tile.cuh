// What the parts of the decoding GEMM agree on. Its weights are the rows of mma.sync, in tiles of
// 16, and its tokens the columns, in tiles of 8.
//
// The depth goes by in chunks of 32. Of each, lane t of a quad holds values 8t to 8t + 7, of
// weights and tokens alike. That is not the instruction's order, but any order gives the same sum.
// A step is the chunks that a warp copies and multiplies together, and a piece is 16 bytes.
#pragma once

#include "core/decode/problem.hpp"
#include "core/divisor.hpp"
#include "cuda/decode/formats.cuh"
#include "cuda/ptx/cache.cuh"
#include "cuda/ptx/registers.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/staging.cuh"

namespace gatefuse::cuda {

inline constexpr int kChunk = 4 * kCodes;
inline constexpr int kTileTokens = 8;
inline constexpr int kPieceBytes = 16;
inline constexpr int kLineBytes = 128;

// As lane_id(). What comes of this one is not moved out of the loop over batches, where it would
// take registers from the main loop.
GF_DEVICE uint32_t own_lane() { return ptx::moved(threadIdx.x) % kWarpSize; }
GF_DEVICE uint32_t quad_id() { return own_lane() / 4; }
GF_DEVICE uint32_t place_in_quad() { return own_lane() % 4; }

// A value that all lanes have. This lets the compiler keep it, and all that follows from it, in the
// registers that a warp has in common.
GF_DEVICE uint32_t common(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

// Rows of one step in shared memory. The chunks of a line are permuted, so that those which lanes
// read together lie in different banks.
template <int kBits, int kChunks>
struct StagedRows {
  static constexpr uint32_t kChunkBytes = kChunk * kBits / 8;
  static constexpr uint32_t kRowBytes = kChunks * kChunkBytes;
  static constexpr uint32_t kPieces = kRowBytes / kPieceBytes;  // of a row
  static constexpr uint32_t kRowsAtOnce = kWarpSize / kPieces;  // that a warp copies
  static constexpr uint32_t kSpan = kRowBytes < kLineBytes ? kRowBytes : kLineBytes;

  // The permutation repeats after 8 rows.
  static GF_DEVICE uint32_t offset(uint32_t row, uint32_t byte) {
    return row * kRowBytes + (byte ^ row / (kLineBytes / kSpan) * kChunkBytes % kSpan);
  }

  // From a place in a row's first chunk, to the same place in another. A stage starts with a line.
  static GF_DEVICE uint32_t in_chunk(uint32_t place, uint32_t chunk) {
    return (place ^ chunk * kChunkBytes % kSpan) + chunk * kChunkBytes / kSpan * kSpan;
  }
};

// How a launch shares out its work.
struct Geometry {
  uint32_t groups = 1;      // of rows of weights, in a block
  uint32_t slices = 1;      // of the depth: a block has a warp for each slice of each group
  uint32_t batch = 1;       // the most tokens that a block multiplies together
  uint32_t ahead = 1;       // the steps that are on their way while one is multiplied
  uint32_t prefetched = 0;  // the steps that are brought into L2 before the kernel's wait
};

// A block's shared memory: a ring of stages and each warp's scales, which give way to the warps'
// sums; then their terms, the tokens' addresses and the BlockRows.
struct SharedLayout {
  uint32_t token_bytes;  // of a slice, in a stage
  uint32_t stage_bytes;
  uint32_t ring_end;
  uint32_t terms_start;
  uint32_t addresses_start;
  uint32_t rows_start;
  uint32_t shared_bytes;
};

// A problem, and what the host has worked out for it. Without ups, both weights are the first.
struct DecodePlan : Decode, SharedLayout {
  Geometry geometry;
  bool gated;
  bool has_terms;  // biases, global scales or the weights of choices
  bool combining;
  bool listed;  // whether a block searches the index
  Divisor rows_per_input;
  Divisor index_width;  // of the index's fastest axis
  Divisor slices;
  Divisor team;          // the warps of a group: its slices, for each choice that it combines
  uint32_t dense_share;  // the rows of a block, without experts
  uint32_t steps;        // of each warp
  uint32_t step_depth;   // from one step of a warp to its next
  uint32_t scale_bytes;  // of an entry of each table, or zero
  uint32_t zero_point_bytes;
  int64_t pitches[2];  // from one copy of a lane to its next, in each half
};

// The rows of weights that a warp multiplies have places: the gates come first and then their ups,
// or without ups all are features in their order.
template <uint32_t kRows>
struct RowGroup {
  static GF_INLINE uint32_t features(bool gated) { return gated ? kRows / 2 : kRows; }

  // Of the place `index` in one half. It may be past the edge.
  GF_DEVICE uint32_t feature(int half, uint32_t index) const {
    return first + (plan.gated ? 0 : half * kRows / 2) + index;
  }

  const DecodePlan& plan;
  uint32_t first;
};

}  // namespace gatefuse::cuda
