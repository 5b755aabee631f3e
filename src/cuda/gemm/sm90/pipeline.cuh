// The stages of shared memory through which the operands reach the tensor cores.
//
// Stage     One step of depth: the lines of x, of 128 bytes each, and then those of the weights. A
//           transposed operand lies in chunks of 64 columns, with a line for each depth. With
//           FP8, the scales follow.
// Barriers  full[s]   For an operand that TMA loads, 1 arrival and its bytes, of which half come
//                     from the other block if it is shared. For a gathered one, 1 arrival for the
//                     copies of each thread, and as many for those of any scales.
//           empty[s]  1 arrival from each warp that reads the stage, in both blocks. With FP8, this
//                     block's warps arrive with every lane.
#pragma once

#include "cuda/gemm/sm90/tiling.cuh"
#include "cuda/ptx/barrier.cuh"

namespace gatefuse::cuda::sm90 {

// Those of the first warpgroup that neither drive TMA nor, backward, load the saved gate and up.
template <class T>
inline constexpr int kGatherWarps = T::kBackward ? 2 : 3;

template <class T>
inline constexpr int kStageBytes = (T::kTileRows + T::kTileColumns) * kLineBytes +
                                   (T::kFp8 ? 1024 << T::kOverRows : 0);

template <class T, int kStages>
class Pipeline {
  static_assert(kStageBytes<T> % 1024 == 0, "the swizzle repeats after 8 lines");

 public:
  static constexpr int kBarriers = 2 * kStages;

  GF_DEVICE Pipeline(uint32_t stages, uint32_t barriers) : stages_(stages), barriers_(barriers) {}

  GF_DEVICE void init(bool gathers) const {
    GF_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::init_barrier(
          full(stage), (gathers ? 1 + kGatherWarps<T> * kWarpSize : 2) + (T::kFp8 ? kWarpSize : 0));
      ptx::init_barrier(empty(stage), (T::kPingPong ? 4 : 8) * (1 + (T::kFp8 ? kWarpSize : 1)));
    }
  }

  GF_DEVICE uint32_t x() const { return stages_ + stage_ * kStageBytes<T>; }
  GF_DEVICE uint32_t weights() const { return x() + T::kTileRows * kLineBytes; }
  GF_DEVICE uint32_t scales() const { return weights() + T::kTileColumns * kLineBytes; }
  GF_DEVICE uint32_t full() const { return full(stage_); }

  GF_DEVICE void wait_until_full() const { ptx::wait_for_phase(full(), parity_); }
  GF_DEVICE void wait_until_empty() const { ptx::wait_for_phase(empty(stage_), parity_ ^ 1); }

  GF_DEVICE void advance() {
    if (++stage_ == kStages) stage_ = 0, parity_ ^= 1;
  }

  // Stages and parities repeat after this many steps.
  static constexpr uint32_t kPeriod = 2 * kStages;

  // Puts a consumer behind so many steps.
  GF_DEVICE void seek(uint32_t steps) {
    stage_ = steps % kStages;
    parity_ = steps / kStages % 2;
  }

  // Each warp calls it once it has finished reading the stage before the current one.
  GF_DEVICE void release_previous() const {
    const uint32_t barrier = empty(stage_ == 0 ? kStages - 1 : stage_ - 1);
    if constexpr (T::kFp8) {
      // Every lane has read scales there, and racecheck credits an arrival to its own lane alone.
      ptx::arrive(barrier);
      __syncwarp();
      if (lane_id() == 1) ptx::arrive_in_block(barrier, blockIdx.x % 2 ^ 1);
    } else if (lane_id() < 2) {
      ptx::arrive_in_block(barrier, lane_id());
    }
  }

  // For an empty tile. The power that this saves speeds up the other SMs.
  GF_DEVICE void discard(uint32_t steps) {
    GF_NO_UNROLLING
    for (uint32_t step = 0; step < steps; ++step) {
      wait_until_full();
      advance();
      release_previous();
    }
  }

  // The block must stay until the other one has made its last arrival here.
  GF_DEVICE void drain() {
    GF_NO_UNROLLING
    for (int i = 0; i < kStages; ++i, advance()) wait_until_empty();
  }

 private:
  GF_DEVICE uint32_t full(uint32_t stage) const { return barriers_ + stage * kBarrierBytes; }
  GF_DEVICE uint32_t empty(uint32_t stage) const { return full(kStages + stage); }

  uint32_t stages_;
  uint32_t barriers_;
  uint32_t stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace gatefuse::cuda::sm90
