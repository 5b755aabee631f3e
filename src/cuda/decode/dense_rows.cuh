// Weights whose rows are dense, in any format, as a checkpoint holds them.
#pragma once

#include "cuda/decode/tile.cuh"

namespace gatefuse::cuda {

// TransposedRows has the same members.
template <class Format, int kTileCount, int kChunkCount, int kSharing = 1>
class DenseRows {
  using Stage = StagedRows<Format::kBits, kChunkCount>;
  static constexpr uint32_t kHalfRows = 8 * kTileCount;
  static constexpr int kLaneWords = Format::kBits / 4;  // of a chunk

 public:
  using Decoder = Format;
  static constexpr int kTiles = kTileCount;
  static constexpr int kChunks = kChunkCount;    // in a step
  static constexpr int kGroupChunks = kSharing;  // that are sure to have one scale
  static constexpr bool kWantsNeighbours = false;
  static constexpr int kChunksAtOnce = kLaneWords == 1 ? 2 / kTiles : 1;
  static constexpr uint32_t kStageBytes = 2 * kHalfRows * Stage::kRowBytes;
  using Group = RowGroup<16 * kTiles>;
  using Words = uint32_t[kChunksAtOnce][2][kTiles][kLaneWords];  // [chunk, half, tile, word]

  static int64_t pitch(const Weights& weights) {
    return Stage::kRowsAtOnce * weights.row_step * weights.row_stride;
  }

  DenseRows() = default;

  // The warp starts at the depth `first`, and has the bytes from `start` on in each stage.
  GF_DEVICE DenseRows(const Group& group, uint32_t first, uint32_t start) : plan_(&group.plan) {
    const uint32_t row = own_lane() / Stage::kPieces;
    const uint32_t byte = own_lane() % Stage::kPieces * kPieceBytes;
    GF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Weights& weights = plan_->weights[half];
      const uint32_t feature = group.feature(half, row);
      next_[half] = weights.codes(0, weights.row_of(feature)) + first / 8 * Format::kBits + byte;
      ptx::materialize(next_[half]);
      rows_left_[half] = static_cast<int>(ptx::moved(plan_->width - feature));
    }
    depth_left_ = static_cast<int>(ptx::moved(plan_->depth - first - byte * 8 / Format::kBits));
    target_ = ptx::moved(start + Stage::offset(row, byte));
    own_ = ptx::moved(start + (kLaneWords == 1
                                   ? Stage::offset(own_lane() % (2 * kHalfRows),
                                                   own_lane() / (2 * kHalfRows) * kPieceBytes)
                                   : Stage::offset(quad_id(), place_in_quad() * 4 * kLaneWords)));
  }

  // The rest can be worked out before the expert is known.
  GF_DEVICE void choose(uint32_t expert) {
    GF_UNROLL
    for (int half = 0; half < 2; ++half) next_[half] += expert * plan_->weights[half].expert_stride;
  }

  // Of this lane's two rows of a tile, among the group's.
  static GF_DEVICE uint32_t place(const DecodePlan& /*plan*/, int tile, int half) {
    return half * kHalfRows + tile * 8 + quad_id();
  }

  // Calls visit(its place, its address, whether it exists) for this lane's pieces of the next step.
  template <class Visitor>
  GF_DEVICE void take_step(uint32_t stage, Visitor visit) {
    GF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const std::byte* address = next_[half];
      GF_UNROLL
      for (int row = 0; row < int{kHalfRows}; row += Stage::kRowsAtOnce) {
        const uint32_t place = Stage::offset(half * kHalfRows + row, 0);
        visit(((stage + target_) ^ place % Stage::kSpan) + place / Stage::kSpan * Stage::kSpan,
              address, depth_left_ > 0 && row < rows_left_[half]);
        address += plan_->pitches[half];
      }
      next_[half] += plan_->step_depth / 8 * Format::kBits;
      ptx::materialize(next_[half]);
    }
    depth_left_ -= static_cast<int>(plan_->step_depth);
  }

  // Four-bit codes take one load for all rows, which gives each lane of a quad a word of a piece.
  GF_DEVICE void read(uint32_t stage, uint32_t chunk, Words& words) const {
    const uint32_t own = Stage::in_chunk(stage + own_, chunk);
    if constexpr (kLaneWords == 1) {
      uint32_t squares[4];
      ptx::load_matrices(own, squares);
      GF_UNROLL
      for (int i = 0; i < 4; ++i) words[i / kTiles / 2][i / kTiles % 2][i % kTiles][0] = squares[i];
    } else {
      GF_UNROLL
      for (int i = 0; i < 2 * kTiles; ++i) {
        const auto row =
            *ptx::at_place<Vector<uint32_t, kLaneWords>>(own + i * 8 * Stage::kRowBytes);
        GF_UNROLL
        for (int word = 0; word < kLaneWords; ++word)
          words[0][i / kTiles][i % kTiles][word] = row.at[word];
      }
    }
  }

 private:
  const DecodePlan* plan_;
  const std::byte* next_[2];
  int rows_left_[2];
  int depth_left_;
  uint32_t target_;  // of this lane's first copy
  uint32_t own_;     // where it reads
};

}  // namespace gatefuse::cuda
