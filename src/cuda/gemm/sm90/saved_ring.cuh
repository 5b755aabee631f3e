// The saved gate and up on their way to the backward epilogue. A second producer loads them ahead,
// in pieces of 64 x 64, into a ring of slots.
//
// Barriers  loaded[consumer, piece]  1 arrival, and the piece's bytes. There is one for each piece
//                                    of a tile, so neither consumer can mistake the other's phase.
//           vacant[slot]             1 arrival from each of the 4 warps that used it.
#pragma once

#include "cuda/gemm/epilogues/gradient.cuh"
#include "cuda/gemm/sm90/tiling.cuh"
#include "cuda/ptx/barrier.cuh"

namespace gatefuse::cuda::sm90 {

template <class T>
class SavedRing {
  static constexpr int kPieces = kGradientPieces<T>;
  static constexpr int kPlaneBytes = kBlockRows * kGradientColumns * 2;
  static constexpr int kSlots = 4;
  static constexpr int kRingBytes = kSlots * 2 * kPlaneBytes;
  static constexpr int kNoteBytes = 16;
  static constexpr int kBarriers = kConsumers * kPieces + kSlots;

 public:
  static constexpr int kBytes =
      kRingBytes + kConsumers * 4 * kNoteBytes + kBarriers * kBarrierBytes;

  GF_DEVICE explicit SavedRing(uint32_t memory) : memory_(memory) {}

  GF_DEVICE void init() const {
    GF_UNROLL
    for (int i = 0; i < kBarriers; ++i) ptx::init_barrier(vacant(i), i < kSlots ? 4 : 1);
  }

  // The second producer's whole life, on one warp.
  template <class Jobs>
  GF_DEVICE void produce(const Arguments& arguments, const Jobs& jobs) const {
    constexpr uint32_t kShares = T::kPingPong ? 1 : kConsumers;
    const GemmProblem& problem = arguments.problem;
    const uint32_t planes = T::kGated || problem.beta.get() != 0 ? 2 : 1;
    for (uint32_t job = 0, turn = 0; jobs.has(job); ++job) {
      const Tile tile = jobs.tile(job);
      GF_NO_UNROLLING
      for (uint32_t i = 0; i < kPieces * kShares; ++i, ++turn) {
        const uint32_t piece = i / kShares;
        const uint32_t consumer = (T::kPingPong ? job : i) % kConsumers;
        const uint32_t barrier = loaded(consumer, piece);
        ptx::Corner corner =
            clipped(tile.first_column + piece / T::kBlocks * kGradientColumns,
                    T::block_row(consumer, piece % T::kBlocks), tile.first_row, tile.rows);
        if (problem.interleaved) corner.column *= 2;
        ptx::wait_for_phase(vacant(turn % kSlots), turn / kSlots % 2 ^ 1);
        if (ptx::is_elected()) {
          // The consumers wrote the slot with stmatrix. On their side this fence would also wait
          // for their stores to reach global memory.
          ptx::fence_async_proxy();
          ptx::arrive_and_expect(barrier, planes * kPlaneBytes);
          ptx::copy_box(plane(turn % kSlots, 0), arguments.saved[0], corner, barrier);
          if (problem.interleaved) corner.column += kGradientColumns;
          if (planes == 2)
            ptx::copy_box(plane(turn % kSlots, 1), arguments.saved[1], corner, barrier);
        }
        __syncwarp();
      }
    }
  }

  // One warp's side of it, during one job.
  struct Reader {
    GF_DEVICE void begin(const Tile& tile) const {
      const uint32_t words[] = {tile.first_row, tile.rows, tile.row_tile, tile.first_column};
      if (lane_id() == 0) ptx::store_shared_vector(note(), words);
      __syncwarp();
    }

    GF_DEVICE Tile tile() const {
      uint32_t words[4];
      ptx::load_shared_vector(note(), words);
      return {uniform(words[0]), uniform(words[1]), uniform(words[2]), uniform(words[3])};
    }

    GF_DEVICE SavedPatches wait(uint32_t piece) const {
      ptx::wait_for_phase(ring.loaded(consumer, piece),
                          (T::kPingPong ? job / kConsumers : job) % 2);
      const uint32_t gates = ring.plane(slot(piece), 0) + warp * (kPlaneBytes / 4);
      return {gates, gates + kPlaneBytes};
    }

    GF_DEVICE void release(uint32_t piece) const {
      if (lane_id() == 0) ptx::arrive(ring.vacant(slot(piece)));
    }

    GF_DEVICE uint32_t note() const {
      return ring.memory_ + kRingBytes + (consumer * 4 + warp) * kNoteBytes;
    }

    GF_DEVICE uint32_t slot(uint32_t piece) const {
      const uint32_t turn = job * kPieces + piece;
      return (T::kPingPong ? turn : turn * kConsumers + consumer) % kSlots;
    }

    SavedRing ring;
    uint32_t job;
    uint32_t consumer;
    uint32_t warp;
  };

 private:
  GF_DEVICE uint32_t vacant(uint32_t slot) const {
    return memory_ + kRingBytes + kConsumers * 4 * kNoteBytes + slot * kBarrierBytes;
  }
  GF_DEVICE uint32_t loaded(uint32_t consumer, uint32_t piece) const {
    return vacant(kSlots + consumer * kPieces + piece);
  }
  GF_DEVICE uint32_t plane(uint32_t slot, int half) const {
    return memory_ + (2 * slot + half) * kPlaneBytes;
  }

  uint32_t memory_;
};

}  // namespace gatefuse::cuda::sm90
