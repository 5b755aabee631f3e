#include "core/gemm/unfused.hpp"

#include "core/abi_struct.hpp"
#include "core/gemm/halves.hpp"
#include "core/gemm/matmul.hpp"
#include "core/routing/steps.hpp"

namespace gatefuse {
namespace {

LiveRows live_rows(const GemmCall& call) {
  return LiveRows::of(call.options.row_counts, call.options.row_offsets);
}

gf_options own_options(const GemmCall& call) {
  gf_options options = call.options;
  options.struct_size = sizeof(options);
  return options;
}

// An operand, dequantized if it has to be.
Array values_of(Steps& steps, const DLTensor* data, const gf_scales* scales, Dtype dtype,
                const LiveRows& live = {}) {
  if (scales == nullptr) return Array(data);
  const Array values = steps.workspace.take(dtype, Array(data).shape());
  steps.dequantize(Array(data), *scales, values, live);
  return values;
}

// FP8 times a scale has more bits than a 16-bit type holds.
Dtype operand_dtype(const GemmArguments& arguments, const GemmCall& call) {
  return call.problem.fp8() ? Dtype::kF32 : Array(arguments.x).dtype();
}

Multiplicand tokens_of(Steps& steps, const GemmArguments& arguments, const GemmCall& call) {
  // The experts' ranges count sorted rows, and say nothing of tokens that are yet to be gathered.
  const LiveRows live = arguments.row_tokens ? LiveRows{} : live_rows(call);
  return {.values = steps.matrix_of(values_of(steps, arguments.x, call.linear.x_scales,
                                              operand_dtype(arguments, call), live)),
          .row_tokens = arguments.row_tokens};
}

// Absent unless the output is there and plain.
Array plain_data(const gf_output* given) {
  if (given == nullptr) return {};
  const gf_output output = read_struct(given, "an output");
  return Array(output.quant == nullptr ? output.data : nullptr);
}

void zero_dead_rows(Steps& steps, const GemmCall& call,
                    std::initializer_list<const gf_output*> outputs) {
  if (!call.problem.experts.zero_dead_rows) return;
  for (const gf_output* output : outputs) {
    const std::optional<Array> matrix = plain_data(output).as_matrix();
    if (!matrix) {
      fail(GF_UNSUPPORTED, "linear.zero_dead_rows is set, but an output has rows that are not ",
           "evenly spaced. Pass a contiguous one.");
    }
    if (*matrix) clear_dead_rows(steps, *matrix, live_rows(call));
  }
}

// The caller's memory, if the matmul can write there. Dead rows may have to stay as they are.
Array direct_target(const GemmArguments& arguments, const GemmCall& call, const Array& given,
                    Dtype dtype) {
  const Experts& experts = call.problem.experts;
  const bool usable = given && given.dtype() == dtype &&
                      (!experts || experts.zero_dead_rows || arguments.may_write_dead_rows);
  return usable ? given.as_matrix().value_or(Array{}) : Array{};
}

}  // namespace

Dtype preact_dtype(const GemmArguments& arguments) {
  const gf_output y = read_struct(arguments.outputs[0], "y");
  if (y.quant == nullptr) return Array(y.data).dtype();
  const Dtype of_x = float_dtype(arguments.x->dtype).value_or(Dtype::kF32);
  return read_quant(y.quant, "y.quant").round_to.value_or(of_x);
}

void quantize_result(Steps& steps, const GemmCall& call, const Array& values,
                     const gf_output* output, bool is_y) {
  const LiveRows live = live_rows(call);
  gf_options options = live.options();
  if (is_y) options.columnwise_offsets = call.options.columnwise_offsets;
  steps.run(
      {.function = Function::kQuantize, .gate = values.get(), .y = output, .options = &options});
}

void unfused_forward(Steps& steps, const GemmArguments& arguments, const GemmCall& call) {
  const Stack::Scope scope(steps.workspace);
  const gf_linear_options& linear = call.linear;
  const LiveRows live = live_rows(call);
  gf_options options = own_options(call);
  // Gate and up that nobody else reads may lie in any order.
  const auto layout = static_cast<gf_layout>(options.layout);
  if (layout == GF_LAYOUT_SPLIT || (linear.preact != nullptr && !arguments.preact_as_weights))
    options.layout = usual_preact(layout);
  if (layout == GF_LAYOUT_BLOCKS && options.layout != layout)
    fail(GF_UNSUPPORTED, "gate and up alternate in blocks, which cannot be saved as a preact.");

  const Dtype dtype = preact_dtype(arguments);
  const Shape shape = arguments.rows_shape();
  const int64_t width = call.problem.width;
  const Array saved = plain_data(linear.preact);
  Array preact = direct_target(arguments, call, saved, dtype);
  const bool direct = static_cast<bool>(preact);
  if (!direct)
    preact = steps.array(dtype, shape_of({shape.rows(), call.problem.gated ? 2 * width : width}));
  const Parts parts(layout, static_cast<gf_layout>(options.layout), width);
  if (parts.size() > 1) steps.workspace.place(preact);

  const Dtype operands = operand_dtype(arguments, call);
  const Multiplicand x = tokens_of(steps, arguments, call);
  const Array weights[] = {values_of(steps, arguments.weights[0], linear.w_scales, operands),
                           values_of(steps, arguments.weights[1], linear.w_up_scales, operands)};
  const Array biases[] = {Array(options.gate_bias), Array(options.up_bias)};
  for (const Part& part : parts) {
    Array columns = part.of_preact(preact);
    multiply(steps, x, {part.of_weights(weights).transposed()}, columns, live,
             part.of_biases(biases));
    if (!preact.placed()) preact = columns;
  }

  const Array gate = preact.with_rows_of(shape);
  if (saved && !direct) {
    const gf_options rows = live.options();
    steps.run(
        {.function = Function::kCopy, .gate = gate.get(), .y = linear.preact, .options = &rows});
  } else if (!saved && linear.preact != nullptr) {
    quantize_result(steps, call, gate, linear.preact, false);
  }
  options.gate_bias = options.up_bias = nullptr;
  steps.run({.function = Function::kForward,
             .gate = gate.get(),
             .y = arguments.outputs[0],
             .options = &options});
  zero_dead_rows(steps, call, {arguments.outputs[0], linear.preact});
}

void unfused_backward(Steps& steps, const GemmArguments& arguments, const GemmCall& call) {
  const Stack::Scope scope(steps.workspace);
  const GemmProblem& problem = call.problem;
  const gf_linear_options& linear = call.linear;
  const gf_options options = own_options(call);
  const bool has_source = problem.beta.value != 0 || problem.beta.on_device != nullptr;
  const bool blends = has_source || problem.alpha.value != 1 || problem.alpha.on_device != nullptr;
  // Rounding dy w first could overflow before it is scaled down, or lose what the source cancels.
  const Dtype operands = operand_dtype(arguments, call);
  const bool wide = blends || (operands == Dtype::kF16 && options.row_scale != nullptr);
  const Dtype dtype = wide ? Dtype::kF32 : operands;

  // y can take the place of dy w, from which it is written element by element.
  const Shape shape = arguments.rows_shape();
  Array upstream = direct_target(arguments, call, plain_data(options.y), dtype);
  if (!upstream) upstream = steps.array(dtype, shape_of({shape.rows(), problem.width}));
  const Multiplicand dy = tokens_of(steps, arguments, call);
  const Array w = values_of(steps, arguments.weights[0], linear.w_scales, operands);
  multiply(steps, dy, {linear.w_scales != nullptr ? w.transposed() : w}, upstream, live_rows(call));
  if (blends) {
    const Array source = steps.matrix_of(Array(has_source ? linear.source : nullptr));
    blend(steps, upstream, {upstream, problem.alpha, {}, source, problem.beta});
  }

  const Array shaped = upstream.with_rows_of(shape);
  steps.run({.function = Function::kBackward,
             .dy = shaped.get(),
             .gate = arguments.saved[kGateHalf],
             .up = arguments.saved[kUpHalf],
             .dgate = arguments.outputs[kGateHalf],
             .dup = arguments.outputs[kUpHalf],
             .options = &options});
  zero_dead_rows(steps, call, {arguments.outputs[0], arguments.outputs[1], options.y});
}

}  // namespace gatefuse
