// Checks what every call has: its activation, its layout and its main tensors.
#pragma once

#include "core/elementwise/layout.hpp"
#include "core/quantize/quant_arguments.hpp"
#include "core/quantize/rows.hpp"

namespace gatefuse {

// kCopy is for our own steps: gf_quantize with a plain output.
enum class Function : uint8_t { kForward, kBackward, kQuantize, kDequantize, kCopy };

// As the caller gave them, not yet trusted.
struct Arguments {
  Function function = Function::kForward;
  const DLTensor* dy = nullptr;
  const DLTensor* gate = nullptr;
  const DLTensor* up = nullptr;
  const gf_scales* scales = nullptr;  // gf_dequantize's
  const gf_output* y = nullptr;
  const gf_output* dgate = nullptr;
  const gf_output* dup = nullptr;
  const gf_options* options = nullptr;
  // The rest are for a layer that quantizes.
  bool stacked = false;  // `gate` is as with row_counts, but all of its rows are live
  // On a GPU, these pick each row of `gate`, which itself repeats the first of them.
  RowTokens row_tokens;
  int64_t token_bytes = 0;  // from one to the next
};

struct Call {
  Function function = Function::kForward;
  gf_options options{};
  int activation = 0;
  Params params{};
  Layout layout;
  // A quantized output's tensors are left to quantize_problem, and are absent here.
  std::array<Tensor, kOperandCount> tensors;
  std::array<gf_scales, kY> scales{};                   // of the inputs; `quant` is null if plain
  std::array<gf_output, kOperandCount - kY> outputs{};  // `struct_size` is zero if absent

  [[nodiscard]] Direction direction() const {
    return function == Function::kBackward ? Direction::kBackward : Direction::kForward;
  }

  // The tensor whose shape decides the others'. Quantized bytes alone would not.
  [[nodiscard]] const Tensor& reference() const {
    return tensors[function == Function::kDequantize ? kY : kGate];
  }

  [[nodiscard]] const gf_output& output(int operand) const { return outputs[operand - kY]; }

  // Whether there is more to do than an activation on plain tensors.
  [[nodiscard]] bool needs_rows() const;
};

Call read_call(const Arguments& arguments, TensorReader& reader);

// The plain main tensors as views, after checking that they overlap only in place. None is empty.
Problem elementwise_problem(const Call& call);

}  // namespace gatefuse
