#include "core/mlp/pass.hpp"

#include "core/decode/matmul.hpp"
#include "core/gemm/run.hpp"
#include "core/mlp/adapter.hpp"

namespace gatefuse::mlp {
namespace {

// Of a tensor that was made from a matrix.
Array matrix_of(const DLTensor* tensor) { return Array(tensor).as_matrix().value_or(Array{}); }

}  // namespace

Pass::Pass(Steps& steps, const Layer& layer, const Saved& saved, Stack& carry)
    : steps(steps), layer(layer), saved(saved), carry(carry), live(layer.sorted) {
  steps.wishes = layer.wishes;
  // The GEMMs find each expert's FP8 columns by the offsets that the quantizer went by.
  if (layer.fp8) live = clamped(steps, live, layer.rows());
  if (!layer.routed()) return;
  const Array table = saved.routing
                          ? saved.routing
                          : carry.take(Dtype::kInt32, Routing::shape(layer.rows(), layer.experts));
  live = routing.emplace(table, layer.tokens, layer.top_k, layer.experts).live();
}

bool Pass::gathers_in_loads() const {
  return routing && !layer.fp8 && !layer.has_quantized_weights() &&
         owns_experts(steps, layer.dtype());
}

Multiplicand Pass::rows_of(const Array& tokens, bool dense_rows, const Array& row_weights) {
  if (!routing && layer.rows() == layer.tokens)
    return {steps.matrix_of(tokens, dense_rows || layer.sorted.by_offsets())};
  const bool later = gathers_in_loads() || (routing && layer.fp8 && !steps.on_cpu());
  const Array row_tokens =
      later ? steps.workspace.take(Dtype::kInt32, shape_of({layer.rows()})) : Array{};
  if (routing) routing->list_rows(steps, row_tokens, layer[kTopKWeights], row_weights);
  if (row_tokens) return {.values = steps.matrix_of(tokens, true), .row_tokens = row_tokens};
  const Array rows = take_rows(steps.workspace, tokens.size(-1), layer.dtype());
  if (routing) {
    const Stack::Scope scope(steps.workspace);
    routing->gather(steps, steps.matrix_of(tokens), rows);
  } else {
    steps.copy(tokens, rows.with_rows_of(tokens.shape()));
    clear(steps, rows.slice(0, layer.tokens, layer.rows() - layer.tokens));
  }
  return {rows};
}

// A whole copy lets the activation fuse. With so many rows, it is no larger than the result.
bool Pass::has_plain_weights(Slot weight) const {
  constexpr int64_t kLeastRows = 512;
  if (!layer.fuses_quantized(weight)) return true;
  const int64_t depth = weight == kWDown ? layer.outputs : layer.hidden_size;
  return layer.experts == 0 && layer.dtype() != Dtype::kF32 &&
         layer.rows() >= std::max(depth, kLeastRows) && !is_forced(layer.wishes) &&
         prefers_own_kernels(steps) && std::ranges::all_of(kWeightSlots, [&](Slot slot) {
           return !layer.is_quantized(slot) ||
                  dequantizes_to(steps, layer.weights(slot), layer.dtype());
         });
}

Array Pass::plain_weights(Slot weight) {
  if (!layer.is_quantized(weight)) return layer[weight];
  return dequantize(steps, layer.weights(weight), layer[weight].size(0),
                    weight == kWDown ? layer.intermediate_size : layer.hidden_size, layer.dtype());
}

void Pass::multiply_weights(const Array& rows, int slot, const Part& part, Direction direction,
                            Array& d, const Array& bias, bool accumulate) {
  if (layer.is_quantized(slot))
    return multiply(steps, rows, layer.weights(slot, part), direction, d, live, bias, accumulate);
  const Array weights = layer[slot].slice(-2, part.first_row, part.count, part.row_step);
  multiply(steps, {rows}, {direction == Direction::kForward ? weights.transposed() : weights}, d,
           live, bias, accumulate);
}

void Pass::multiply_last(const Multiplicand& rows, Direction direction, Array& result,
                         const Array& bias, bool accumulate, const Array& row_scale) {
  const Parts parts = layer.parts();
  const bool forward = direction == Direction::kForward;
  if (layer.fp8) {
    std::array<Array, 2> weights{layer[kWDown].transposed()};
    for (int part = 0; !forward && part < parts.size(); ++part)
      weights[part] = parts[part].of_weights(layer.tensors.weights());
    const Fp8 quantized =
        Fp8::of_weights(steps, layer, std::span(weights).first(forward ? 1 : parts.size()));
    return multiply(steps, rows, quantized.operand(steps, layer, {}).transposed(), result, live,
                    bias);
  }
  if (forward && layer.is_quantized(kWDown))
    return multiply_weights(rows.values, kWDown, {.count = layer.outputs}, direction, result, bias,
                            accumulate);
  PlainGemm gemm{.bias = bias, .live = live, .accumulate = accumulate, .row_scale = row_scale};
  if (forward) {
    gemm.a = rows;
    gemm.b.values = layer[kWDown].transposed();
    return multiply(steps, gemm, result);
  }
  if (!layer.fuses_quantized(kWGate)) {
    for (int index = 0; index < parts.size(); ++index) {
      (index == 0 ? gemm.a.values : gemm.more_a) = parts[index].of_preact(rows.values);
      (index == 0 ? gemm.b.values : gemm.more_b) = parts[index].of_weights(layer.tensors.weights());
    }
    return multiply(steps, gemm, result);
  }
  for (const Part& part : parts) {
    multiply_weights(part.of_preact(rows.values), kWGate + part.tensor, part, direction, result, {},
                     accumulate || &part != parts.begin());
  }
}

void Pass::multiply_into_tokens(const Multiplicand& rows, const Array& tokens, Direction direction,
                                bool accumulate) {
  const bool is_y = direction == Direction::kForward;
  const Array bias = is_y && !accumulate ? layer[kDownBias] : Array{};
  steps.write_matrix(tokens, [&](Array& matrix) {
    if (!routing && layer.rows() == layer.tokens) {
      multiply_last(rows, direction, matrix, bias, accumulate);
      return clear_dead_rows(steps, matrix, live);
    }
    // A routing weight multiplies the FP32 sum. In float16, the rounded one could overflow before a
    // small weight, as the hidden values could after a large one.
    if (is_y && gathers_in_loads()) {
      const Array weights = take_rows(steps.workspace, 1, Dtype::kF32);
      routing->list_rows(steps, {}, layer[kTopKWeights], weights);
      Array weighted = take_rows(steps.workspace, layer.outputs, layer.dtype());
      multiply_last(rows, direction, weighted, bias, false, weights);
      return routing->combine(steps, weighted, matrix);
    }
    const bool wide = is_y && routing && layer.dtype() == Dtype::kF16;
    Array result =
        steps.array(wide ? Dtype::kF32 : layer.dtype(), shape_of({layer.rows(), matrix.size(1)}));
    multiply_last(rows, direction, result, routing ? Array{} : bias);
    if (!routing) return steps.copy(result.slice(0, 0, layer.tokens), matrix);
    routing->combine(steps, result, matrix, is_y ? layer[kTopKWeights] : Array{}, bias);
  });
}

Multiplicand Pass::operand(const Multiplicand& rows, bool columnwise) {
  if (!layer.fp8) return rows;
  return quantize_rows(steps, layer, rows, live, columnwise).operand(steps, layer, live);
}

gf_options Pass::options(gf_layout layout, const Array& shaped_row_scale) const {
  gf_options result = live.options();
  result.activation = layer.activation;
  result.layout = layout;
  result.row_scale = shaped_row_scale.get();
  return result;
}

// For quantized weights, and adapters that the GEMM with the activation does not take.
void Pass::project_in_steps(const GemmArguments& arguments, const Array& preact) {
  const Array x = matrix_of(arguments.x);
  const Array values =
      preact ? preact : take_rows(steps.workspace, layer.preact_size(), layer.dtype());
  if (const Adapters adapters{*this, kWGate}) {
    const Stack::Scope scope(steps.workspace);
    adapters.expand(adapters.reduce(x), values);
  }
  for (const Part& part : layer.parts()) {
    Array columns = part.of_preact(values);
    const bool adapted = layer.is_adapted(kWGate + part.tensor);
    multiply_weights(x, kWGate + part.tensor, part, Direction::kForward, columns,
                     adapted ? Array{} : part.of_biases(layer.tensors.biases()), adapted);
  }
  const Array gate = live.shaped(values);
  gf_options call = *arguments.options;
  call.layout = layer.preact_layout;
  call.gate_bias = call.up_bias = nullptr;
  const gf_output* const hidden = arguments.outputs[0];
  steps.run({.function = Function::kForward, .gate = gate.get(), .y = hidden, .options = &call});
  if (arguments.linear->zero_dead_rows == 0) return;
  clear_dead_rows(steps, matrix_of(hidden->data), live);
  if (preact) clear_dead_rows(steps, preact, live);
}

// Returns false if no fused kernel would take the adapters, or the weights stay quantized.
bool Pass::project_at_once(GemmArguments arguments) {
  const Adapters adapters{*this, kWGate};
  if (!has_plain_weights(kWGate) || (adapters && !layer.adapter_joins(kWGate))) return false;
  const Stack::Scope scope(steps.workspace);
  const Array weights[] = {plain_weights(kWGate), plain_weights(kWUp)};
  for (const int half : {kGateHalf, kUpHalf}) arguments.weights[half] = weights[half].get();
  if (adapters) return adapters.join(arguments);
  run_gemm(steps, arguments);
  return true;
}

// With adapters or quantized weights, gate and up come plain. So a quantized preact takes a step of
// its own.
void Pass::project_with_extras(GemmArguments arguments) {
  gf_linear_options linear = *arguments.linear;
  const gf_output* const given = linear.preact;
  const bool quantizes = given != nullptr && given->quant != nullptr;
  Array preact;
  if (given != nullptr) {
    preact = quantizes ? take_rows(steps.workspace, layer.preact_size(), layer.dtype())
                       : matrix_of(given->data);
  }
  const Array shaped = live.shaped(preact);
  const gf_output plain = plain_output(shaped);
  if (quantizes) linear.preact = &plain;
  arguments.linear = &linear;
  if (!project_at_once(arguments)) project_in_steps(arguments, preact);
  if (!quantizes) return;
  const gf_options rows = live.options();
  steps.run({.function = Function::kQuantize, .gate = shaped.get(), .y = given, .options = &rows});
}

void Pass::project(const gf_output& hidden, const gf_output* preact, bool zero_dead_rows) {
  const Stack::Scope scope(steps.workspace);
  const Multiplicand rows = rows_of(layer[kX]);
  const Array x = live.shaped(rows.values);
  const Array row_scale = live.shaped(steps.matrix_of(layer[kRowScale]));
  gf_options call = options(layer.layout, row_scale);
  call.gate_bias = layer[kGateBias].get();
  call.up_bias = layer[kUpBias].get();
  gf_linear_options linear = layer.wishes;
  linear.preact = preact;
  linear.zero_dead_rows = zero_dead_rows && live ? 1 : 0;
  GemmArguments arguments{.x = x.get(),
                          .weights = {layer[kWGate].get(), layer[kWUp].get()},
                          .outputs = {&hidden},
                          .options = &call,
                          .linear = &linear,
                          .preact_as_weights = layer.preact_layout != usual_preact(layer.layout),
                          .may_write_dead_rows = true,
                          .row_tokens = rows.row_tokens};
  if (layer.fuses_quantized(kWGate) || layer.is_adapted(kWGate) || layer.is_adapted(kWUp))
    return project_with_extras(arguments);
  layer.fp8 ? project_in_fp8(arguments) : run_gemm(steps, arguments);
}

// Each half has blocks of its own, as the backward pass will give it.
void Pass::project_in_fp8(GemmArguments arguments) {
  gf_options call = *arguments.options;
  gf_linear_options linear = *arguments.linear;
  arguments.options = &call;
  arguments.linear = &linear;
  const Fp8 tokens = quantize_rows(
      steps, layer, {.values = Array(arguments.x), .row_tokens = arguments.row_tokens}, live,
      false);
  arguments.row_tokens = tokens.row_tokens;
  const Parts parts = layer.parts();
  std::array<Fp8, 2> weights;
  std::array<Array, 2> biases;
  for (int half = 0; half < parts.size(); ++half) {
    const Array matrix[] = {parts[half].of_weights(layer.tensors.weights()).transposed()};
    weights[half] = Fp8::of_weights(steps, layer, matrix);
    biases[half] = parts[half].of_biases(layer.tensors.biases());
    arguments.weights[half] = weights[half].data.get();
  }
  const gf_scales scales[] = {tokens.scales(), weights[0].scales(), weights[1].scales()};
  arguments.x = tokens.data.get();
  linear.x_scales = &scales[0];
  linear.w_scales = &scales[1];
  if (parts.size() == 2) linear.w_up_scales = &scales[2], call.layout = GF_LAYOUT_SPLIT;
  call.gate_bias = biases[0].get();
  call.up_bias = biases[1].get();
  run_gemm(steps, arguments);
}

}  // namespace gatefuse::mlp
