// The main loop for Hopper: TMA and wgmma.
//
// Grid      One block for each SM, in clusters of two. A block stays, and takes tile after tile.
// Roles     Of the first warpgroup, some warps fill the pipeline, and one loads what the backward
//           epilogue needs. Two consumer warpgroups multiply and then run the
//           epilogue, each hiding it behind the other's multiply.
// Barriers  turn[c] lets consumer c multiply, once the other has issued its last step. That also
//           keeps it from waiting on a stage a whole phase early. The others are in pipeline.cuh,
//           jobs.cuh and saved_ring.cuh.
// Limit     The tensor cores above about 270 tokens, and the bandwidth of the weights below.
#pragma once

#include "cuda/gemm/sm90/producer.cuh"
#include "cuda/gemm/sm90/saved_ring.cuh"
#include "cuda/gemm/sm90/slices.cuh"
#include "cuda/gemm/sm90/wgmma_steps.cuh"

namespace gatefuse::cuda::sm90 {

template <class T, int kScratchBytes>
class Mainloop {
  // Shared memory holds as many stages as fit, then the epilogue's own, and then the barriers.
  static constexpr int kEpilogueBytes =
      T::kBackward ? SavedRing<T>::kBytes : kConsumers * 4 * kScratchBytes;
  static constexpr int kStages = ((226 << 10) - kEpilogueBytes) / kStageBytes<T>;
  using Stages = Pipeline<T, kStages>;
  static constexpr int kEpilogue = kStages * kStageBytes<T>;
  static constexpr int kStageBarriers = kEpilogue + kEpilogueBytes;
  static constexpr int kJobRing = kStageBarriers + Stages::kBarriers * kBarrierBytes;
  static_assert(kStages + 3 <= JobRing::kSlots);

  static constexpr int kRegisters = 3 * 168;  // of three threads, one from each warpgroup
  static constexpr int kProducerRegisters = T::kColumns > 128 && (T::kFp8 || T::kBackward) ? 24
                                                                                           : 40;

 public:
  using Arguments = sm90::Arguments;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kClusterBlocks = 2;
  static constexpr int kSharedBytes = kJobRing + JobRing::kBytes;

  // Without static shared memory, the dynamic one starts on the multiple of 1024 that the swizzle
  // needs.
  GF_DEVICE explicit Mainloop(const Arguments& arguments)
      : arguments_(arguments), memory_(ptx::shared_address(ptx::dynamic_shared_memory())) {
    if (threadIdx.x == 0) {
      const OperandMaps& maps = arguments.operands[0];
      ptx::prefetch_map(maps.x);
      ptx::prefetch_map(maps.weights[0]);
      if (T::kPaired) ptx::prefetch_map(maps.weights[1]);
      stages().init(gathers());
      JobRing(memory_ + kJobRing).init();
      if constexpr (T::kBackward) saved().init();
    }
    ptx::publish_barriers();
  }

  template <class Tiles, class Epilogue>
  GF_DEVICE void run(Tiles tiles, Epilogue epilogue) const {
    const Jobs<T, Tiles> jobs(arguments_, tiles, JobRing(memory_ + kJobRing));
    const uint32_t warp = uniform(threadIdx.x / kWarpSize);
    if (warp < 4) {
      ptx::shrink_registers<kProducerRegisters>();
      produce(jobs, warp);
    } else {
      ptx::grow_registers<(kRegisters - kProducerRegisters) / kConsumers>();
      consume(jobs, warp / 4 - 1, warp % 4, epilogue);
    }
  }

 private:
  struct Worker {
    GF_DEVICE uint32_t first_row(uint32_t block) const {
      return T::block_row(saved.consumer, block) + saved.warp * kWarpRows;
    }
    GF_DEVICE uint32_t scratch() const {
      return memory + (saved.consumer * 4 + saved.warp) * kScratchBytes;
    }
    GF_DEVICE uint32_t part() const { return first_row(0) / kWarpRows; }

    uint32_t memory;
    typename SavedRing<T>::Reader saved;
  };

  GF_DEVICE Stages stages() const { return {memory_, memory_ + kStageBarriers}; }
  GF_DEVICE SavedRing<T> saved() const { return SavedRing<T>(memory_ + kEpilogue); }
  GF_DEVICE bool gathers() const { return !T::kFp8 && arguments_.problem.gathers(); }
  GF_DEVICE Pass pass() const { return T::kCanSplit ? arguments_.pass : Pass::kWhole; }

  template <class Jobs>
  GF_DEVICE void produce(const Jobs& jobs, uint32_t warp) const {
    const auto fill = [&](bool leads, bool gathering) {
      if (pass() != Pass::kFinish)
        Producer<T, Stages>(arguments_, stages()).run(jobs, leads, gathering);
    };
    if constexpr (!T::kBackward) {
      if (warp == 0 || gathers()) fill(warp == 0, gathers());
    } else if (warp == 0) {
      fill(true, false);
    } else if (warp == 1) {
      if (pass() != Pass::kSlices) saved().produce(arguments_, jobs);
    } else if (gathers()) {
      fill(false, true);
    }
  }

  template <class Jobs, class Epilogue>
  GF_DEVICE void consume(const Jobs& jobs, uint32_t consumer, uint32_t warp,
                         Epilogue epilogue) const {
    constexpr int kBoth = kConsumers * kWarpgroupThreads;
    constexpr uint32_t kFirstTurn = 1;  // barrier 0 is __syncthreads
    const GemmProblem& problem = arguments_.problem;
    Stages stages = this->stages();
    // Consumers that share a tile stay as far apart as they begin. With a head start, one
    // multiplies during part of the other's epilogue, which gains 5 to 10% in the "fp8" benchmark.
    if (!T::kPingPong && consumer == 1 && jobs.are_many()) {
      stages.wait_until_full();
      __nanosleep(3000);
    }
    uint32_t position = 0;  // among the steps, where tiles differ in theirs
    uint32_t job = T::kPingPong ? consumer : 0;
    GF_NO_UNROLLING
    for (; jobs.has(job); job += T::kPingPong ? kConsumers : 1) {
      const Tile tile = jobs.tile(job);
      const uint32_t steps = jobs.steps(tile);
      const Worker worker{memory_ + kEpilogue, {saved(), job, consumer, warp}};
      // A first wgmma could ignore the old sums, but the compiler would keep them alive all through
      // the epilogue, which needs their registers.
      typename T::Sums sums = {};
      if constexpr (T::kFp8) {
        is_empty(tile, problem)
            ? stages.discard(steps)
            : multiply_scaled<T>(sums, stages, steps, problem, tile, worker.first_row(0));
      } else if (pass() == Pass::kFinish) {
        add_slices<T>(sums, problem, jobs.pair(job));
      } else {
        GF_UNROLL
        for (auto& block : sums) ptx::pin(block);  // so that they are cleared before the wait
        if constexpr (T::kOverRows) {
          if (job > 0) position += jobs.steps(jobs.tile(job - 1));
          stages.seek(position);
          position = (position + steps) % Stages::kPeriod;
        } else {
          stages.seek(job % Stages::kPeriod * (steps % Stages::kPeriod));
        }
        if (job > 0) ptx::wait_at<kBoth>(kFirstTurn + consumer);
        const auto pass_turn = [&] { ptx::signal_at<kBoth>(kFirstTurn + (consumer ^ 1)); };
        if (is_empty(tile, problem)) {
          stages.discard(steps);
          pass_turn();
        } else {
          multiply_16_bit<T>(sums, stages, steps, problem, tile, pass_turn);
        }
      }
      if (pass() == Pass::kSlices) {
        store_slice<T>(sums, problem, jobs.pair(job), jobs.slice(job));
      } else {
        epilogue(sums, tile, worker);
      }
    }
    // The last job has passed its turn on too.
    if (T::kPingPong && pass() != Pass::kFinish && job > 0 && jobs.has(job - 1))
      ptx::wait_at<kBoth>(kFirstTurn + consumer);
  }

  const Arguments& arguments_;
  uint32_t memory_;
};

}  // namespace gatefuse::cuda::sm90
