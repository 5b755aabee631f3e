// The jobs of a block: a tile each, or one slice of its depth.
//
// Dense     The clusters take the pairs of tiles in turn.
// Experts   Their tiles differ in their work, so a cluster asks a counter for each next pair. That
//           also starts neighbours together, so they meet in L2. No sum depends on who takes it.
//           The first block's producer sends the number to a ring in both blocks.
// Barriers  sent[slot]  1 arrival, and the number's bytes. None says that a slot is free: the
//                       producer cannot lead any reader by more than its stages and three jobs.
#pragma once

#include "cuda/gemm/sm90/tiling.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/shared.cuh"

namespace gatefuse::cuda::sm90 {

class JobRing {
 public:
  static constexpr int kSlots = 16;
  static constexpr int kBytes = kSlots * (kBarrierBytes + 4);

  GF_DEVICE explicit JobRing(uint32_t memory) : memory_(memory) {}

  GF_DEVICE void init() const {
    GF_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) ptx::init_barrier(sent(slot), 1);
  }

  GF_DEVICE void send(uint32_t job, uint32_t number) const {
    if (lane_id() < 2) ptx::send_to_block(place(job), number, sent(job), lane_id());
  }

  GF_DEVICE uint32_t receive(uint32_t job) const {
    ptx::wait_for_sent(sent(job), job / kSlots % 2);
    return uniform(ptx::load_shared_word(place(job)));
  }

 private:
  GF_DEVICE uint32_t sent(uint32_t job) const { return memory_ + job % kSlots * kBarrierBytes; }
  GF_DEVICE uint32_t place(uint32_t job) const {
    return memory_ + kSlots * kBarrierBytes + job % kSlots * 4;
  }

  uint32_t memory_;
};

template <class T, class Tiles>
class Jobs {
  static constexpr uint32_t kNone = ~0U;

 public:
  GF_DEVICE Jobs(const Arguments& arguments, Tiles tiles, JobRing ring)
      : arguments_(arguments), tiles_(tiles), ring_(ring) {}

  static GF_DEVICE uint32_t rank() { return blockIdx.x % 2; }

  // Of the job after its last, and with ping-pong of the one after that, a block may ask too.
  GF_DEVICE bool has(uint32_t job) const { return number(job) != kNone; }
  GF_DEVICE uint32_t pair(uint32_t job) const { return number(job) / slices(); }
  GF_DEVICE uint32_t slice(uint32_t job) const { return T::kCanSplit ? number(job) % slices() : 0; }
  GF_DEVICE Tile tile(uint32_t job) const { return tiles_.at(pair(job), rank()); }

  // An idle expert's tile has a step too, which keeps the producer close to the others.
  GF_DEVICE uint32_t steps(const Tile& tile) const {
    if (Tiles::kEvenDepth) return arguments_.steps;
    return tile.depth == 0 ? 1 : ceil_div<uint32_t>(tile.depth, T::kStepDepth);
  }

  GF_DEVICE bool are_many() const { return tiles_.pairs() > 2 * clusters(); }

  // These are for the producer. It asks some steps before it sends, as the counter is far away.
  GF_DEVICE void send_first() const { send(0, blockIdx.x / 2); }
  GF_DEVICE uint32_t ask() const {
    return sends() && lane_id() == 0 ? atomicAdd(&arguments_.problem.experts.list->taken, 1U) : 0;
  }
  GF_DEVICE void send_answer(uint32_t job, uint32_t answer) const {
    send(job, clusters() + uniform(answer));
  }
  GF_DEVICE void send_end(uint32_t job) const {
    if (T::kPingPong && sends()) ring_.send(job, kNone);
  }

 private:
  static GF_DEVICE uint32_t clusters() { return gridDim.x / 2; }
  GF_DEVICE uint32_t slices() const { return T::kCanSplit ? arguments_.slices : 1; }
  GF_DEVICE bool sends() const { return tiles_.listed() && rank() == 0; }

  GF_DEVICE void send(uint32_t job, uint32_t pair) const {
    if (sends()) ring_.send(job, pair < tiles_.pairs() ? pair : kNone);
  }

  GF_DEVICE uint32_t number(uint32_t job) const {
    if (tiles_.listed()) return ring_.receive(job);
    const uint32_t turn = blockIdx.x / 2 + job * clusters();
    return turn < tiles_.pairs() * slices() ? turn : kNone;
  }

  const Arguments& arguments_;
  Tiles tiles_;
  JobRing ring_;
};

// Such a tile only fills up a pair, or belongs to an idle expert. Its sums are zeros.
GF_DEVICE bool is_empty(const Tile& tile, const GemmProblem& problem) {
  return tile.rows == 0 || tile.first_column >= problem.width || tile.depth == 0;
}

}  // namespace gatefuse::cuda::sm90
