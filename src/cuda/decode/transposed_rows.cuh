// 16-bit weights whose rows are the dense axis. A piece has 8 rows at one depth, and the load from
// shared memory transposes it.
#pragma once

#include "cuda/decode/tile.cuh"

namespace gatefuse::cuda {

template <int kTileCount, int kChunkCount>
class TransposedRows {
  static constexpr uint32_t kPieces = 2 * kTileCount;  // at each depth
  static constexpr uint32_t kDepthsAtOnce = kWarpSize / kPieces;

 public:
  using Decoder = Plain;
  static constexpr int kTiles = kTileCount;
  static constexpr int kChunks = kChunkCount;
  static constexpr int kGroupChunks = 1;
  static constexpr bool kWantsNeighbours = true;  // which other warps read
  static constexpr int kChunksAtOnce = 1;
  static constexpr uint32_t kStageBytes = kChunks * kChunk * kPieces * kPieceBytes;
  using Group = RowGroup<16 * kTiles>;
  using Words = uint32_t[kChunksAtOnce][2][kTiles][4];

  static int64_t pitch(const Weights& weights) { return kDepthsAtOnce * weights.column_stride; }

  TransposedRows() = default;

  // Where gates and ups alternate, a piece has four of each. Square i of a load has the depths
  // 8t + 2i and the next, for each lane t of a quad.
  GF_DEVICE TransposedRows(const Group& group, uint32_t first, uint32_t start)
      : plan_(&group.plan) {
    const uint32_t piece = own_lane() % kPieces;
    const uint32_t depth = first + own_lane() / kPieces;
    const Weights& weights = own_weights();
    const uint32_t feature = alternate(*plan_) ? group.feature(0, 4 * piece)
                                               : group.feature(piece / kTiles, piece % kTiles * 8);
    next_ = weights.codes(0, alternate(*plan_) ? 2 * feature : weights.row_of(feature)) +
            depth * weights.column_stride;
    depth_left_ = static_cast<int>(ptx::moved(feature < plan_->width ? plan_->depth - depth : 0));
    target_ = ptx::moved(start + offset(own_lane() / kPieces, piece));
    own_ =
        ptx::moved(start + offset(own_lane() % 8 / 2 * 8 + own_lane() / 8 * 2 + own_lane() % 2, 0));
  }

  GF_DEVICE void choose(uint32_t expert) { next_ += expert * own_weights().expert_stride; }

  static GF_DEVICE uint32_t place(const DecodePlan& plan, int tile, int half) {
    const uint32_t row = (half * kTiles + tile) * 8 + quad_id();
    return alternate(plan) ? row % 2 * 8 * kTiles + row / 2 : row;
  }

  template <class Visitor>
  GF_DEVICE void take_step(uint32_t stage, Visitor visit) {
    const std::byte* address = next_;
    GF_UNROLL
    for (int depth = 0; depth < kChunks * kChunk; depth += kDepthsAtOnce) {
      const uint32_t place = offset(depth, 0);
      visit(((stage + target_) ^ place % kLineBytes) + place / kLineBytes * kLineBytes, address,
            depth < depth_left_);
      address += plan_->pitches[0];
    }
    next_ += plan_->step_depth * plan_->weights[0].column_stride;
    ptx::materialize(next_);
    depth_left_ -= static_cast<int>(plan_->step_depth);
  }

  GF_DEVICE void read(uint32_t stage, uint32_t chunk, Words& words) const {
    GF_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      ptx::load_transposed_matrices(
          ((stage + own_) ^ i * kPieceBytes) + chunk * (kStageBytes / kChunks),
          words[0][i / kTiles][i % kTiles]);
    }
  }

 private:
  static GF_DEVICE bool alternate(const DecodePlan& plan) { return plan.weights[0].row_step == 2; }

  GF_DEVICE const Weights& own_weights() const { return plan_->weights[own_lane() / kTiles % 2]; }

  // The eight depths of a square lie in different banks.
  static GF_DEVICE uint32_t offset(uint32_t depth, uint32_t piece) {
    const uint32_t permutation = (depth / 8 % 4 * 2 + depth % 2) * kPieces / 8;
    return (depth * kPieces + (piece ^ permutation)) * kPieceBytes;
  }

  const DecodePlan* plan_;
  const std::byte* next_;
  int depth_left_;
  uint32_t target_;
  uint32_t own_;
};

}  // namespace gatefuse::cuda
