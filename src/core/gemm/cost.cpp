// The constants were fitted to the shapes of the "linear-sweep" benchmark, with each kernel forced
// in turn. The typical error is 8%.

#include "core/gemm/cost.hpp"

#include <algorithm>
#include <cmath>

namespace gatefuse {
namespace {

struct TileCost {
  double step;  // of 64 in depth, while every SM is busy
  double forward_epilogue;
  double backward_epilogue;
  double backward_pace;  // the least time for each tile, which its epilogue sets
};

TileCost cost_of(TileShape shape) {
  if (shape.rows == 64) return {0.278, 1, 2.5, 5};
  return shape.columns == 128 ? TileCost{0.392, 2, 4.9, 9} : TileCost{0.539, 3, 10.6, 15.5};
}

// Decoding needs a block for most SMs, unless it is over quickly anyway.
bool suits_decoding(const GemmProblem& problem, const Card& card) {
  const uint32_t blocks = problem.width / (problem.gated ? 8 : 16);
  return problem.tokens <= 16 &&
         (static_cast<int>(blocks) >= card.multiprocessors || problem.depth <= 1024);
}

double pairs_of(const GemmProblem& problem) {
  if (!problem.experts || problem.over_rows()) return problem.pairs;
  const double used = std::min(problem.experts.count, problem.tokens);
  const double whole_tiles = static_cast<double>(problem.tokens) / problem.tile_shape().rows;
  return std::max(used, whole_tiles + used / 2) * problem.column_tiles.value() / 2;
}

double megabytes(double elements) { return 2e-6 * elements; }

double unfused_time(const GemmProblem& problem) {
  const double tokens = problem.tokens;
  const double depth = problem.depth;
  const double columns = problem.width * (problem.paired_columns() ? 2.0 : 1.0);
  const double arithmetic = 2 * round_up(problem.tokens, 64U) * depth * columns / 750e6;
  const double memory = megabytes(depth * columns + tokens * (depth + columns)) / 3.02;
  const int planes = (problem.gated ? 2 : 1) * (problem.backward() ? 2 : 1) + 1;
  return (problem.backward() ? 5.6 : 5.1) +
         std::cbrt(std::pow(arithmetic, 3) + std::pow(memory, 3)) +
         megabytes(tokens * problem.width * planes) / 3.47;
}

}  // namespace

double fused_time(const GemmProblem& problem, const Card& card) {
  if (problem.kernel == GF_KERNEL_DECODE) return suits_decoding(problem, card) ? 0 : FLT_MAX;
  // On Hopper it is only for testing what other cards run.
  if (problem.kernel == GF_KERNEL_MMA_SYNC) return card.forces_mma_sync ? FLT_MIN : FLT_MAX / 2;
  const TileCost cost = cost_of(problem.tile_shape());
  const uint32_t slices = problem.depth_slices;
  const double load = 2 * pairs_of(problem) * slices / card.multiprocessors;
  const double later_rounds = std::max(std::ceil(load) - 1, 0.0);
  const uint32_t depth =
      problem.depth / (problem.over_rows() ? problem.experts.count : 1) + problem.more.depth;
  const double multiply =
      ceil_div(depth, 64 * slices) * cost.step * (0.635 + 0.365 * std::min(load, 1.0));
  const double pace = problem.backward() ? cost.backward_pace * std::min(later_rounds / 8, 1.0) : 0;

  const double tokens = problem.tokens;
  const double weights = 1.0 * depth * problem.width * (problem.paired_columns() ? 2 : 1);
  const int planes = problem.backward() ? (problem.gated ? 4 : 2) : 1;
  const double memory = megabytes(weights + tokens * (depth + problem.width * planes)) / 2.8;
  return 2.5 + std::max(multiply + later_rounds * std::max(multiply, pace), memory) +
         (problem.backward() ? cost.backward_epilogue : cost.forward_epilogue) +
         (slices > 1 ? 2.55 + 0.32 * slices : 0);
}

bool beats_unfused(const GemmProblem& problem, const Card& card) {
  // Nobody has measured it on the cards that it is for.
  if (problem.kernel == GF_KERNEL_MMA_SYNC)
    return card.forces_mma_sync || problem.experts.offsets != nullptr;
  // Unfused, these take more passes than the model counts, or wait for the device.
  if (problem.experts || !is_plain(problem.weights[0].dtype)) return true;
  // The margins cover the model's error, so that the choice is hardly ever the slower one.
  const double time = fused_time(problem, card);
  return (problem.backward() ? (time + 2) / 0.88 : time / 0.96) < unfused_time(problem);
}

}  // namespace gatefuse
