// Either GEMM of a layer that decodes, dense or with experts, from sm_80 on.
//
// Shapes    See Decode. Tokens are BF16 or FP16, weights in any format, and sums FP32.
// Requires  What gpu_limits checks.
// Block     Groups of rows, times slices of the depth, with a warp for each. Slices fill the GPU
//           when rows cannot, and groups share the tokens. The slices' sums meet in shared memory,
//           in a fixed order.
// Ring      Weights and tokens arrive by asynchronous copies, some steps before their turn.
//           A stage has each warp's weights, and then each slice's tokens.
// Combining With rows kept apart, a block of the down GEMM has one token, and warps for each of its
//           choices. Their weighted sums meet as those of slices do.
// Order     A chained launch reads its ids and first weights while the one before it still runs. A
//           dense layer's first launch may not read yet, but it can prefetch.
// Edges     Rows and depth past an edge count as zeros.
// Limit     Memory bandwidth; with 4-bit weights, the instructions that decode them are close.
#pragma once

#include "cuda/decode/block_rows.cuh"
#include "cuda/decode/epilogue.cuh"
#include "cuda/decode/token_copies.cuh"
#include "cuda/decode/warp_sums.cuh"

namespace gatefuse::cuda {

inline constexpr uint32_t kMostAhead = 3;

GF_DEVICE void wait_for_oldest_step(uint32_t ahead) {
  ptx::wait_for_copies<kMostAhead - 1>();
  if (ahead <= 2) ptx::wait_for_copies<1>();
  if (ahead <= 1) ptx::wait_for_copies<0>();
}

// What one warp does with one batch.
template <Dtype kDtype, class Source, int kTokenTiles>
class DecodeWarp {
  using Sums = WarpSums<kDtype, Source, kTokenTiles>;
  using Scales = GroupScales<kDtype, Source>;
  using Tokens = TokenCopies<typename Sums::Tokens>;
  using Epilogue = DecodeEpilogue<kDtype, Source>;
  using Group = typename Source::Group;

 public:
  GF_DEVICE explicit DecodeWarp(const DecodePlan& plan)
      : plan_(plan),
        warp_(common(ptx::moved(threadIdx.x) / kWarpSize)),
        group_index_(warp_),
        member_(plan.team.split(group_index_)),
        choice_(member_),
        first_(plan.slices.split(choice_) * Source::kChunks * kChunk),
        group_{plan,
               (blockIdx.x * plan.geometry.groups + group_index_) * Group::features(plan.gated)} {}

  GF_DEVICE Source source() const {
    return {group_, first_, ptx::first_place() + warp_ * Source::kStageBytes};
  }

  GF_DEVICE Epilogue epilogue() const { return {group_, warp_, member_}; }

  GF_DEVICE Sums multiply(Source source, const Batch& batch) const {
    const uint32_t choice = blockIdx.y * plan_.routes.top_k + choice_;  // if the block combines
    const uint32_t id =
        plan_.combining ? common(BlockRows::expert_of(plan_, choice)) : batch.rows.expert();
    const bool has_expert = !plan_.combining || id < plan_.experts;
    const uint32_t expert = has_expert ? id : 0;
    const uint32_t count = has_expert ? batch.count : 0;

    // Tokens are read only after this kernel's wait, which the weights need not be.
    const uint32_t first_steps = min_of(plan_.geometry.ahead, plan_.steps);
    const uint32_t early_steps = plan_.chained ? first_steps : 1;
    source.choose(expert);
    GF_NO_UNROLLING
    for (uint32_t step = 0; step < early_steps; ++step)
      copy_weights(source, step * plan_.stage_bytes);
    Scales scales(group_, expert, first_,
                  ptx::first_place() + plan_.ring_end + warp_ * Scales::kSharedBytes);
    scales.load();
    list_addresses(batch);
    const LoadedTerms terms = epilogue().load_terms(expert, choice);
    Tokens tokens(plan_, group_index_, first_, tokens_start(),
                  addresses() + choice_ * sizeof(void*));
    Sums sums(tokens_start(), batch.count);
    __syncthreads();
    take_turn();
    GF_NO_UNROLLING
    for (uint32_t step = 0; step < plan_.geometry.ahead; ++step) {
      if (step >= early_steps && step < first_steps) copy_weights(source, step * plan_.stage_bytes);
      if (step < first_steps) tokens.copy_step(step * plan_.stage_bytes, count);
      ptx::commit_copies();
    }
    epilogue().keep_terms(terms, has_expert, first_ == 0);

    run_steps(source, scales, tokens, sums, count);
    return sums;
  }

 private:
  GF_DEVICE uint32_t tokens_start() const {
    return ptx::first_place() + blockDim.x / kWarpSize * Source::kStageBytes +
           member_ * plan_.token_bytes;
  }
  GF_DEVICE uint32_t addresses() const { return ptx::first_place() + plan_.addresses_start; }

  GF_DEVICE void list_addresses(const Batch& batch) const {
    const uint32_t top_k = plan_.routes.top_k;
    GF_NO_UNROLLING
    for (uint32_t i = ptx::moved(threadIdx.x); i < (plan_.combining ? top_k : batch.count);
         i += blockDim.x) {
      const uint32_t row = plan_.combining ? blockIdx.y * top_k + i : batch.row(plan_, i);
      ptx::at_place<const std::byte*>(addresses())[i] =
          plan_.inputs.at(plan_.rows_per_input.divide(row));
    }
  }

  static GF_DEVICE void copy_weights(Source& source, uint32_t stage) {
    source.take_step(stage, [](uint32_t place, const std::byte* address, bool exists) {
      ptx::stage_if<Source::kWantsNeighbours>(place, address, exists);
    });
  }

  GF_DEVICE void run_steps(Source& source, Scales& scales, Tokens& tokens, Sums& sums,
                           uint32_t count) const {
    const uint32_t ahead = plan_.geometry.ahead;
    const bool has_work = group_.first < plan_.width && count > 0 && first_ < plan_.depth;
    const uint32_t own_depth = ptx::moved(has_work ? plan_.depth - first_ : 0);
    uint32_t stage = 0;
    GF_NO_UNROLLING
    for (uint32_t step = 0; step < plan_.steps; ++step) {
      wait_for_oldest_step(ahead);
      plan_.geometry.groups > 1 ? __syncthreads() : __syncwarp();
      const bool scales_sums = scales.publish();
      scales.load();
      if (step + ahead < plan_.steps) {
        const uint32_t free_stage = (stage == 0 ? plan_.ring_end : stage) - plan_.stage_bytes;
        copy_weights(source, free_stage);
        tokens.copy_step(free_stage, count);
      }
      ptx::commit_copies();
      if (step * plan_.step_depth < own_depth)
        sums.add_step(source, scales, stage, count, scales_sums);
      stage = stage + plan_.stage_bytes == plan_.ring_end ? 0 : stage + plan_.stage_bytes;
    }
  }

  const DecodePlan& plan_;
  uint32_t warp_;
  uint32_t group_index_;
  uint32_t member_;  // of its group
  uint32_t choice_;  // among its token's, if the block combines
  uint32_t first_;   // the depth at which it starts
  Group group_;
};

template <class Source>
GF_DEVICE void prefetch(Source source, uint32_t steps) {
  GF_NO_UNROLLING
  for (uint32_t step = 0; step < steps; ++step) {
    source.take_step(0, [](uint32_t /*place*/, const std::byte* address, bool exists) {
      if (exists) ptx::prefetch(address);
    });
  }
}

// The registers of a thread are those of an SM, shared among this many warps. Only Hopper's limits
// have been measured. Other cards get just enough for the largest block, and so never spill.
constexpr int most_block_warps(int token_tiles) { return token_tiles <= 2 ? 16 : 8; }
constexpr int warps_for_registers([[maybe_unused]] int token_tiles,
                                  [[maybe_unused]] int on_hopper) {
#if __CUDA_ARCH__ == 900
  return on_hopper;
#else
  return most_block_warps(token_tiles);
#endif
}

template <Dtype kDtype, class Source, int kTokenTiles, int kResidentWarps>
__global__ void __launch_bounds__(warps_for_registers(kTokenTiles, kResidentWarps) * kWarpSize, 1)
    layer_decode_kernel(const __grid_constant__ DecodePlan plan) {
  using Warp = DecodeWarp<kDtype, Source, kTokenTiles>;
  auto& rows = *ptx::at_place<BlockRows>(ptx::first_place() + plan.rows_start);
  Source source = Warp(plan).source();
  if (plan.geometry.prefetched != 0) prefetch(source, plan.geometry.prefetched);
  rows.clear();
  if (!plan.chained) take_turn();
  do {
    rows.find(plan);
    GF_NO_UNROLLING
    for (uint32_t start = 0; start < rows.count(); start += plan.geometry.batch) {
      if (start > 0) __syncthreads();
      // The sums take the ring's place. What the main loop has no use for is worked out again.
      const auto sums = Warp(plan).multiply(source, Batch(plan, rows, start));
      __syncthreads();
      const Batch batch(plan, rows, start);
      const auto epilogue = Warp(plan).epilogue();
      sums.store(plan, batch.count, epilogue.own_lines());
      __syncthreads();
      epilogue.finish(batch);
      const bool more = start + batch.count < rows.count() || BlockRows::may_move_on(plan);
      // Without the empty one, the old source would keep its registers all through the main loop.
      source = more ? Warp(plan).source() : Source();
    }
  } while (rows.move_on(plan));
  // Even a block with nothing to do waits, or the next kernel could overtake the one before this.
  take_turn();
  BlockRows::fill_routes(plan);
}

}  // namespace gatefuse::cuda
