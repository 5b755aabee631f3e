// The kernels that read weights in their stored formats, as the back ends see them. No size is
// zero.
#pragma once

#include "core/decode/weights.hpp"
#include "core/routing/problem.hpp"

namespace gatefuse {

// A GEMM for so few rows that reading the weights takes all its time:
//
//   with an activation   f(round(input gate^T + bias)) * v(round(input up^T + bias)) * row_scale
//   without one          input weights^T + bias
//
// Sums are FP32, and `round` is to the inputs' type. Rows of no expert are not written.
struct Decode {
  uint32_t rows = 0;
  uint32_t depth = 0;
  uint32_t width = 0;
  uint32_t experts = 0;  // zero in a dense layer

  // Experts have one of these two. With an index there is no sort: row i is choice i.
  ChoiceValues index;
  const int32_t* offsets = nullptr;  // clamped

  // With an index and an activation, row i reads input i / top_k, and the kernel fills in the rows
  // and the expert_ids of `routes`, for Combine.
  Routes routes;

  // On a GPU, for tokens so few that they hardly share experts: each row reads its own weights, and
  // no routes are filled in. Without an activation an output is then a token's, as Combine makes
  // it.
  bool apart = false;
  ChoiceValues choice_weights;

  Grid inputs;         // with dense rows
  Grid outputs;        // of the inputs' type, or without an activation perhaps float32
  Weights weights[2];  // gate and up, in one format and with one group size; or only the first
  Grid bias[2];        // a row for each expert, and a column for each output
  Grid row_scale;
  int activation = 0;  // none
  Params params{};

  // The last launch was one of this call's, which waited for all before it, and wrote none of the
  // weights, the index and the offsets. So a GPU may read those while that launch still runs.
  bool chained = false;

  std::byte* scratch = nullptr;  // of cpu_scratch_bytes(), on the CPU

  GF_INLINE bool reads_tokens() const { return index && activation != 0; }
  GF_INLINE bool fills_routes() const { return reads_tokens() && !apart; }
  GF_INLINE bool combines() const { return apart && activation == 0; }
  GF_INLINE uint32_t input_rows() const { return reads_tokens() ? routes.tokens : rows; }
  GF_INLINE uint32_t input_of(uint32_t row) const {
    return reads_tokens() ? row / routes.top_k : row;
  }

  // With an index. An id that is no expert's gives `experts`.
  GF_INLINE uint32_t expert_of(uint32_t row) const { return Sort{index, routes}.expert_of(row); }

  // The inputs as FP32, each padded to whole steps; and for each row, its place among the experts'.
  static constexpr uint32_t kCpuStep = 128;
  [[nodiscard]] size_t cpu_input_bytes() const {
    return sizeof(float) * input_rows() * round_up(depth, kCpuStep);
  }
  [[nodiscard]] size_t cpu_scratch_bytes() const {
    return cpu_input_bytes() + sizeof(uint64_t) * rows + sizeof(uint32_t) * (rows + 1);
  }
};

// Writes the values of a piece of quantized weights: [experts, rows, columns] of a float type.
struct Dequantize {
  Weights weights;
  uint32_t first_expert = 0;
  uint32_t experts = 1;
  uint32_t rows = 0;          // outputs, as Weights::row_of takes them
  uint32_t first_column = 0;  // a multiple of 128
  uint32_t columns = 0;
  Grid values;  // of the first expert
  int64_t expert_stride = 0;
};

// Writes the codes, the FP32 scales and any zero points, as bytes, of [experts, rows, columns].
struct QuantizeInt4 {
  Weights weights;
  uint32_t experts = 1;
  uint32_t rows = 0;
  uint32_t columns = 0;
  Grid values;  // of the first expert
  int64_t expert_stride = 0;

  GF_INLINE uint32_t groups() const { return ((columns - 1) >> weights.group_shift) + 1; }

  // This runs once for a model, so both back ends take it as it is, a group at a time.
  GF_INLINE void run(uint32_t expert, uint32_t row, uint32_t group) const {
    const uint32_t first = group << weights.group_shift;
    const uint32_t end = first + min_of(columns - first, 1U << weights.group_shift);
    const auto value = [&](uint32_t column) {
      return load_factor(values.at(row, column) + expert * expert_stride, values.dtype);
    };
    float lowest = 0;
    float highest = 0;
    Amax amax = 0;
    for (uint32_t column = first; column < end; ++column) {
      const float x = value(column);
      lowest = min_of(lowest, x);
      highest = -min_of(-highest, -x);
      amax = larger(amax, bits_of(x) & kMagnitudeBits);
    }
    // Each end is divided by itself, since their difference could overflow.
    const bool shifted = weights.zero_points && amax < kExponentBits;
    const float exact = shifted ? highest / 15 - lowest / 15 : float_of(amax) / 7;
    const float scale = exact < FLT_MIN ? FLT_MIN : exact;
    const float inverse = 1 / scale;
    const auto code_of = [&](float x, int zero) {
      constexpr float kRounder = 0x1.8p23f;  // adding it leaves an integer
      const float code = (x * inverse + kRounder) - kRounder + static_cast<float>(zero);
      return code >= 15 ? 15 : code >= 0 ? static_cast<int>(code) : code < 0 ? 0 : zero;
    };
    const int zero = shifted ? code_of(-lowest, 0) : kMiddleCode;
    reinterpret_cast<float*>(weights.scales.line(expert, row))[group] = scale;
    if (weights.zero_points)
      weights.zero_points.line(expert, row)[group] = static_cast<std::byte>(zero);
    for (uint32_t column = first; column < end; column += 2) {
      const int high = column + 1 < end ? code_of(value(column + 1), zero) : 0;
      weights.codes(expert, row)[column / 2] =
          static_cast<std::byte>(code_of(value(column), zero) | high << 4);
    }
  }
};

using WeightProblem = std::variant<Decode, Dequantize, QuantizeInt4>;

}  // namespace gatefuse
