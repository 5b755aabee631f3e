// One warp's share of copying the tokens of its slice. The block's groups take turns.
#pragma once

#include "cuda/decode/tile.cuh"

namespace gatefuse::cuda {

template <class Stage>
class TokenCopies {
 public:
  // The slice starts at the depth `first`, and has the bytes from `start` on in each stage.
  // `addresses` is the place of a list of where the tokens are.
  GF_DEVICE TokenCopies(const DecodePlan& plan, uint32_t group, uint32_t first, uint32_t start,
                        uint32_t addresses)
      : plan_(plan),
        addresses_(addresses),
        token_(ptx::moved(group * Stage::kRowsAtOnce + own_lane() / Stage::kPieces)),
        column_(ptx::moved(first + own_lane() % Stage::kPieces * kCodes)),
        target_(ptx::moved(start + own_lane() % Stage::kPieces * kPieceBytes)) {}

  GF_DEVICE void copy_step(uint32_t stage, uint32_t count) {
    GF_NO_UNROLLING
    for (uint32_t token = token_; token < count;
         token += plan_.geometry.groups * Stage::kRowsAtOnce) {
      ptx::stage_if<false>(Stage::offset(token, stage + target_),
                           ptx::at_place<const std::byte*>(addresses_)[token] + 2 * size_t{column_},
                           column_ < plan_.depth);
    }
    column_ += plan_.step_depth;
  }

 private:
  const DecodePlan& plan_;
  uint32_t addresses_;
  uint32_t token_;
  uint32_t column_;
  uint32_t target_;
};

}  // namespace gatefuse::cuda
