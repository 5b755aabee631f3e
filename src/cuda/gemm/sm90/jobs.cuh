// The jobs of a block: a tile each, or one slice of its depth.
//
// Dense     The clusters take the pairs of tiles in turn.
// Experts   Their tiles differ in their work, so a cluster asks a counter for each next pair. That
//           also starts neighbours together, so they meet in L2. No sum depends on who takes it.
//           The first block's producer has TMA copy the pair to a ring in both blocks, so that no
//           warp waits for global memory between two tiles.
// Barriers  sent[slot]  1 arrival, and the pair's bytes. None says that a slot is free: the
//                       producer cannot lead any reader by more than its stages and three jobs.
#pragma once

#include "cuda/gemm/sm90/tiling.cuh"
#include "cuda/gemm/tiles.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/shared.cuh"

namespace gatefuse::cuda::sm90 {

class JobRing {
  static constexpr int kPairBytes = 2 * sizeof(Tile);

 public:
  static constexpr int kSlots = 16;
  static constexpr int kBytes = kSlots * (kPairBytes + kBarrierBytes);

  // `memory` is a multiple of 16.
  GF_DEVICE explicit JobRing(uint32_t memory) : memory_(memory) {}

  GF_DEVICE void init() const {
    GF_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) ptx::init_barrier(sent(slot), 1);
  }

  GF_DEVICE void send(uint32_t job, const Tile* pair) const {
    if (lane_id() < 2) ptx::arrive_and_expect_in_block(sent(job), kPairBytes, lane_id());
    __syncwarp();
    if (ptx::is_elected()) ptx::copy_run_to_pair(place(job), pair, kPairBytes, sent(job));
    __syncwarp();
  }

  GF_DEVICE Tile receive(uint32_t job) const {
    ptx::wait_for_phase(sent(job), job / kSlots % 2);
    uint32_t words[8];
    ptx::load_shared_vector(place(job) + blockIdx.x % 2 * sizeof(Tile), words);
    ptx::load_shared_vector(place(job) + blockIdx.x % 2 * sizeof(Tile) + 16, words + 4);
    return {words[0], words[1], words[2], words[3], words[4], words[5], words[6], words[7]};
  }

 private:
  GF_DEVICE uint32_t place(uint32_t job) const { return memory_ + job % kSlots * kPairBytes; }
  GF_DEVICE uint32_t sent(uint32_t job) const {
    return memory_ + kSlots * kPairBytes + job % kSlots * kBarrierBytes;
  }

  uint32_t memory_;
};

template <class T, class Tiles>
class Jobs {
 public:
  GF_DEVICE Jobs(const Arguments& arguments, Tiles tiles, JobRing ring)
      : arguments_(arguments), tiles_(tiles), ring_(ring) {}

  // For the job after its last, and with ping-pong for the one after that, a block gets no tile.
  GF_DEVICE Tile tile(uint32_t job) const {
    if (tiles_.listed()) return uniform(ring_.receive(job));
    return pair(job) < arguments_.problem.pairs ? tiles_.scheduled(pair(job), rank())
                                                : Tile::none();
  }

  // Only tiles that are not listed have slices.
  GF_DEVICE uint32_t pair(uint32_t job) const { return turn(job) / slices(); }
  GF_DEVICE uint32_t slice(uint32_t job) const { return T::kCanSplit ? turn(job) % slices() : 0; }

  // An idle expert's tile has a step too, which keeps the producer close to the others.
  GF_DEVICE uint32_t steps(const Tile& tile) const {
    if (Tiles::kEvenDepth) return arguments_.steps;
    return tile.depth == 0 ? 1 : ceil_div<uint32_t>(tile.depth, T::kStepDepth);
  }

  GF_DEVICE bool are_many() const { return tiles_.pairs() > 2 * clusters(); }

  // These are for the producer that leads.
  GF_DEVICE void send_first() const { send(0, min_of(blockIdx.x / 2, tiles_.pairs())); }
  GF_DEVICE void send_next(uint32_t job) const {
    if (!sends()) return;
    uint32_t* const taken = &arguments_.problem.experts.list->taken;
    const uint32_t end = arguments_.problem.experts.list->pairs;
    const uint32_t answer = lane_id() == 0 ? atomicAdd(taken, 1U) : 0;
    send(job, min_of(clusters() + uniform(answer), end));
  }
  GF_DEVICE void send_end(uint32_t job) const {
    if (T::kPingPong) send(job, tiles_.pairs());
    // The block must stay until what it has sent has arrived.
    if (T::kPingPong && tiles_.listed()) ring_.receive(job);
  }

 private:
  static GF_DEVICE uint32_t rank() { return blockIdx.x % 2; }
  static GF_DEVICE uint32_t clusters() { return gridDim.x / 2; }
  static GF_DEVICE uint32_t turn(uint32_t job) { return blockIdx.x / 2 + job * clusters(); }
  GF_DEVICE uint32_t slices() const { return T::kCanSplit ? arguments_.slices : 1; }
  GF_DEVICE bool sends() const { return tiles_.listed() && rank() == 0; }

  GF_DEVICE void send(uint32_t job, uint32_t pair) const {
    if (sends()) ring_.send(job, arguments_.problem.experts.tiles + 2 * pair);
  }

  const Arguments& arguments_;
  Tiles tiles_;
  JobRing ring_;
};

}  // namespace gatefuse::cuda::sm90
