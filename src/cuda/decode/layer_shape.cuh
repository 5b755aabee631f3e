// One instance of the decoding GEMM, and how a geometry lays out its shared memory and its grid.
#pragma once

#include "cuda/decode/layer_kernel.cuh"

namespace gatefuse::cuda {

struct LayerShape {
  template <Dtype kDtype, class Source, int kTokenTiles, int kResidentWarps>
  static constexpr LayerShape of() {
    return {.kernel = layer_decode_kernel<kDtype, Source, kTokenTiles, kResidentWarps>,
            .pitch = Source::pitch,
            .bits = Source::Decoder::kBits,
            .rows = 16 * Source::kTiles,
            .step = Source::kChunks * kChunk,
            .most_tokens = kTokenTiles * kTileTokens,
            .most_warps = most_block_warps(kTokenTiles),
            .resident_warps = kResidentWarps,
            .weight_bytes = Source::kStageBytes,
            .scale_bytes = GroupScales<kDtype, Source>::kSharedBytes,
            .line_bytes = sizeof(typename DecodeEpilogue<kDtype, Source>::Line)};
  }

  static uint32_t choices_together(const Decode& problem) {
    return problem.combines() ? problem.routes.top_k : 1;
  }
  static uint32_t block_warps(const Decode& problem, const Geometry& geometry) {
    return geometry.groups * geometry.slices * choices_together(problem);
  }

  [[nodiscard]] uint32_t steps(const Decode& problem, uint32_t slices) const {
    return ceil_div(problem.depth, slices * step);
  }

  // BlockRows explains the second axis.
  [[nodiscard]] dim3 grid(const Decode& problem, const Geometry& geometry) const {
    const uint32_t features = problem.weights[1] ? rows / 2 : rows;
    return {ceil_div(problem.width, features * geometry.groups),
            problem.apart          ? problem.rows / choices_together(problem)
            : problem.experts != 0 ? min_of(problem.rows, problem.experts)
                                   : ceil_div(problem.rows, dense_share(problem, geometry))};
  }

  [[nodiscard]] SharedLayout layout(const Decode& problem, const Geometry& geometry) const {
    const uint32_t warps = block_warps(problem, geometry);
    const uint32_t choices = choices_together(problem);
    SharedLayout own{};
    own.token_bytes = round_up<uint32_t>(geometry.batch * step * 2, kLineBytes);
    own.stage_bytes = warps * weight_bytes + choices * geometry.slices * own.token_bytes;
    own.ring_end = min_of(geometry.ahead + 1, steps(problem, geometry.slices)) * own.stage_bytes;
    own.terms_start =
        std::max(own.ring_end + warps * scale_bytes, warps * geometry.batch * line_bytes);
    own.addresses_start = own.terms_start + (has_terms(problem) ? warps * rows * sizeof(Terms) : 0);
    own.rows_start = round_up<uint32_t>(
        own.addresses_start + choices * geometry.batch * sizeof(void*), alignof(BlockRows));
    own.shared_bytes = own.rows_start + BlockRows::bytes(problem);
    return own;
  }

  [[nodiscard]] cudaError_t run(const Decode& problem, const Geometry& geometry,
                                const Queue& queue) const {
    const DecodePlan own = plan(problem, geometry);
    return launch(kernel, own, grid(problem, geometry), block_warps(problem, geometry) * kWarpSize,
                  queue, own.shared_bytes);
  }

  void (*kernel)(DecodePlan);
  int64_t (*pitch)(const Weights&);
  uint32_t bits;  // of a weight
  uint32_t rows;  // of a warp
  uint32_t step;  // its depth
  uint32_t most_tokens;
  uint32_t most_warps;      // of a block
  uint32_t resident_warps;  // on an SM
  uint32_t weight_bytes;    // of a warp, in a stage
  uint32_t scale_bytes;     // of a warp
  uint32_t line_bytes;      // of its sums for one token

 private:
  static uint32_t dense_share(const Decode& problem, const Geometry& geometry) {
    constexpr uint32_t kMostShares = 65535;
    return round_up(ceil_div(problem.rows, kMostShares), geometry.batch);
  }

  static bool has_terms(const Decode& problem) {
    return problem.combines() || problem.bias[0] || problem.bias[1] ||
           problem.weights[0].global_scales || problem.weights[1].global_scales;
  }

  static uint32_t entry_bytes(const GroupTable& table) { return table ? size_of(table.dtype) : 0; }

  [[nodiscard]] DecodePlan plan(const Decode& problem, const Geometry& geometry) const {
    DecodePlan plan{problem, layout(problem, geometry), geometry};
    plan.gated = static_cast<bool>(problem.weights[1]);
    if (!plan.gated) plan.weights[1] = plan.weights[0];
    plan.has_terms = has_terms(problem);
    plan.combining = problem.combines();
    plan.listed = BlockRows::is_listed(problem);
    if (problem.reads_tokens()) plan.rows_per_input = Divisor(problem.routes.top_k);
    if (problem.index) plan.index_width = Divisor(problem.index.sizes[0]);
    plan.slices = Divisor(geometry.slices);
    plan.team = Divisor(choices_together(problem) * geometry.slices);
    plan.dense_share = dense_share(problem, geometry);
    plan.steps = steps(problem, geometry.slices);
    plan.step_depth = geometry.slices * step;
    plan.scale_bytes = entry_bytes(plan.weights[0].scales);
    plan.zero_point_bytes = entry_bytes(plan.weights[0].zero_points);
    for (int half = 0; half < 2; ++half) plan.pitches[half] = pitch(plan.weights[half]);
    return plan;
  }
};

}  // namespace gatefuse::cuda
