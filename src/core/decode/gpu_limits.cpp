#include <algorithm>

#include "core/decode/limits.hpp"

namespace gatefuse {
namespace {

// A lane loads 16 bytes at a time, which are 8 plain values.
constexpr uint32_t kLoadBytes = 16;
constexpr uint32_t kLoadValues = 8;

bool is_aligned(const std::byte* address, int64_t strides, uint32_t bytes = kLoadBytes) {
  return (reinterpret_cast<uintptr_t>(address) | strides) % bytes == 0;
}

const char* obstacle_to_rows(const Decode& problem, const Weights& weights) {
  if (!is_aligned(weights.data, weights.expert_stride | weights.row_stride) ||
      problem.depth % (8 * kLoadBytes / bits_per_value(weights.format)) != 0) {
    return "the decoding kernel needs rows of weights that are a multiple of 16 bytes, and aligned "
           "to that.";
  }
  const GroupTable& scales = weights.scales;
  if (scales.dtype == Dtype::kE4M3 &&
      !is_aligned(scales.data, scales.expert_stride | scales.line_stride, 2)) {
    return "the decoding kernel needs rows of NVFP4 scales that are aligned to 2 bytes.";
  }
  return nullptr;
}

// Where gates and ups alternate, one load has both.
const char* obstacle_to_columns(const Decode& problem, const Weights& weights) {
  const bool alternate = weights.row_step == 2;
  const std::byte* const first = weights.codes(0, alternate ? 0 : weights.first_row);
  if (!is_aligned(first, weights.expert_stride | weights.column_stride) ||
      problem.width * weights.row_step % kLoadValues != 0 || problem.depth % kLoadValues != 0) {
    return "the decoding kernel needs transposed weights whose sizes are multiples of 8, aligned "
           "to 16 bytes.";
  }
  return nullptr;
}

// The kernel reads both by the description of the first.
bool are_alike(const Weights& gate, const Weights& up) {
  return gate.has_dense_rows() == up.has_dense_rows() &&
         (gate.has_dense_rows() || gate.column_stride == up.column_stride) &&
         static_cast<bool>(gate.scales) == static_cast<bool>(up.scales) &&
         static_cast<bool>(gate.zero_points) == static_cast<bool>(up.zero_points) &&
         gate.zero_points.dtype == up.zero_points.dtype;
}

const char* obstacle_to(const Decode& problem) {
  const auto& [gate, up] = problem.weights;
  if (problem.inputs.dtype == Dtype::kF32) return "the decoding kernel takes 16-bit tokens.";
  if (up && !are_alike(gate, up)) return "w_gate and w_up differ in their strides or their scales.";
  for (const Weights& weights : problem.weights) {
    if (!weights) continue;
    const char* const obstacle = weights.has_dense_rows() ? obstacle_to_rows(problem, weights)
                                 : weights.has_dense_columns()
                                     ? obstacle_to_columns(problem, weights)
                                     : "the weights are dense along neither of their axes.";
    if (obstacle != nullptr) return obstacle;
  }
  if (!is_aligned(problem.inputs.data, problem.input_rows() > 1 ? problem.inputs.row_stride : 0))
    return "the decoding kernel needs rows of x that are aligned to 16 bytes.";
  if (problem.index.rank > 2) return "the decoding kernel needs evenly spaced rows of top_k_index.";
  return nullptr;
}

// Where the two ways take the same time on an H100.
uint32_t rows_per_expert(const Decode& problem) {
  const Weights& weights = problem.weights[0];
  if (is_plain(weights.format)) {
    // gf_linear_forward's own kernel is the faster one for more tokens of a dense layer. Experts
    // stop where random routing would give many of them a second pass.
    return problem.experts == 0 ? 4 : weights.has_dense_rows() ? 32 : 64;
  }
  // Dequantizing moves 5 times the weights' bytes at 8 bits and 9 times at 4, which pays for
  // several passes. Its launches take some 60 us, in which a small layer decodes many more rows.
  const bool nibbles = bits_per_value(weights.format) == 4;
  if (problem.experts != 0) return nibbles ? 256 : 192;
  const double for_launches = 6e8 / problem.depth / problem.width;
  return static_cast<uint32_t>(
      std::min<double>((nibbles ? 180 : 128) + for_launches, kMostDecodedRows));
}

}  // namespace

DecodeLimits gpu_limits(const Decode& problem) {
  return {obstacle_to(problem), rows_per_expert(problem)};
}

// That saves a launch and the searches, some 3 us, but reads an expert again for each further row.
// With random routing the two ways tie at twice this many bytes; real tokens agree more often.
bool gpu_keeps_rows_apart(const Decode& down) {
  constexpr uint32_t kMostTokens = 4;
  constexpr uint32_t kMostChoices = 10;  // each has a warp's shared memory
  constexpr double kMostRepeatedBytes = 4e6;
  const Routes& routes = down.routes;
  if (routes.tokens > kMostTokens || routes.top_k > kMostChoices) return false;
  const double repeats = 0.5 * down.rows * (down.rows - routes.top_k) / down.experts;
  const double bytes = bits_per_value(down.weights[0].format) / 8.0 * down.depth * down.width;
  return repeats * bytes <= kMostRepeatedBytes;
}

}  // namespace gatefuse
