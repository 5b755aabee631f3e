#include "core/mlp/decoding.hpp"

#include <utility>

#include "core/activations.hpp"
#include "core/decode/limits.hpp"
#include "core/decode/weight_tensors.hpp"
#include "core/gemm/call.hpp"

namespace gatefuse::mlp {
namespace {

// Unlike grid_of, this is there in a plan too.
Grid grid_or_absent(const Array& array) {
  Grid grid = grid_of(array);
  if (array) grid.data = address_of(array);
  return grid;
}

Decode problem_of(const Layer& layer, const Array& inputs, const Array& outputs) {
  Decode problem{.rows = static_cast<uint32_t>(layer.rows()),
                 .depth = static_cast<uint32_t>(inputs.size(1)),
                 .width = static_cast<uint32_t>(outputs.size(1)),
                 .experts = static_cast<uint32_t>(layer.experts),
                 .index = choices_of(layer.top_k_index),
                 .routes = {static_cast<uint32_t>(layer.tokens), static_cast<uint32_t>(layer.top_k),
                            static_cast<uint32_t>(layer.experts)},
                 .inputs = grid_or_absent(inputs),
                 .outputs = grid_or_absent(outputs)};
  if (layer.routed()) problem.index.data = address_of(layer.top_k_index);
  if (layer.sorted) problem.offsets = reinterpret_cast<int32_t*>(address_of(layer.sorted.list));
  return problem;
}

Decode hidden_problem(const Layer& layer, const Array& x, const Array& hidden) {
  Decode problem = problem_of(layer, x, hidden);
  const Parts halves(layer.layout,
                     layer.layout == GF_LAYOUT_UNGATED ? layer.layout : GF_LAYOUT_SPLIT,
                     layer.intermediate_size);
  for (int half = 0; half < halves.size(); ++half) {
    problem.weights[half] = layer.weights(kWGate + halves[half].tensor, halves[half]);
    problem.bias[half] = grid_or_absent(halves[half].of_biases(layer.tensors.biases()));
  }
  problem.activation = layer.activation.id;
  problem.params = read_activation({.activation = layer.activation, .layout = layer.layout});
  return problem;
}

Decode down_problem(const Layer& layer, const Array& hidden, const Array& result) {
  Decode problem = problem_of(layer, hidden, result);
  problem.weights[0] = layer.weights(kWDown);
  problem.bias[0] = grid_or_absent(layer[kDownBias]);
  return problem;
}

// A routing weight multiplies the FP32 sum.
Dtype down_dtype(const Layer& layer) { return layer.routed() ? Dtype::kF32 : layer.dtype(); }

const char* obstacle_in_options(const Layer& layer) {
  const gf_linear_options& wishes = layer.wishes;
  if (wishes.path == GF_PATH_UNFUSED || wishes.depth_slices != 0 ||
      (wishes.kernel != GF_KERNEL_AUTO && wishes.kernel != GF_KERNEL_DECODE)) {
    return "only the decoding kernel reads quantized weights.";
  }
  if (layer.save != GF_SAVE_NOTHING || layer.fp8) return "the decoding kernel is for inference.";
  if (layer.has_adapters()) return "the decoding kernel takes no adapters.";
  if (std::ranges::count(layer.quantized_weights, Format::kCodebook, &Weights::format) > 0)
    return "the decoding kernel reads no codebook.";
  if (layer.sorted.by_counts) return "the decoding kernel takes no row_counts.";
  if (std::min({layer.hidden_size, layer.intermediate_size, layer.outputs}) == 0)
    return "the layer is empty.";
  return nullptr;
}

DecodeLimits limits_of(const Layer& layer, DLDevice device) {
  if (const char* const obstacle = obstacle_in_options(layer)) return {obstacle};
  const auto dense = [&](int64_t rows, int64_t width, Dtype dtype) {
    return Array(dtype, shape_of({rows, width}), device);
  };
  const std::optional<Array> view = layer[kX].as_matrix();
  const Array x = view && view->has_dense_rows()
                      ? *view
                      : dense(layer.tokens, layer.hidden_size, layer.dtype());
  const Array hidden = dense(layer.rows(), layer.intermediate_size, layer.dtype());
  const Decode first = hidden_problem(layer, x, hidden);
  const auto& [gate, up] = first.weights;
  if (up && (gate.format != up.format || gate.group_shift != up.group_shift ||
             gate.scales.dtype != up.scales.dtype)) {
    return {"w_gate and w_up differ in their formats."};
  }
  const auto limits = device.device_type == kDLCPU ? cpu_limits : gpu_limits;
  const DecodeLimits own = limits(first);
  if (own.obstacle != nullptr) return own;
  if (!layer[kWDown]) {
    // With no down GEMM to overlap, gf_linear_forward's own kernel is the faster one.
    const bool has_other = limits == gpu_limits && layer.experts == 0 && is_plain(gate.format);
    return has_other ? DecodeLimits{} : own;
  }
  const DecodeLimits down =
      limits(down_problem(layer, hidden, dense(layer.rows(), layer.outputs, down_dtype(layer))));
  return {down.obstacle, std::min(own.rows_per_expert, down.rows_per_expert)};
}

bool keeps_rows_apart(const Pass& pass, const Array& hidden) {
  const Layer& layer = pass.layer;
  if (!pass.routing || pass.steps.on_cpu()) return false;
  Decode down = down_problem(layer, hidden, hidden);
  down.width = static_cast<uint32_t>(layer.outputs);
  return gpu_keeps_rows_apart(down);
}

void submit(Pass& pass, Decode problem) {
  Steps& steps = pass.steps;
  const Stack::Scope scope(steps.workspace);
  if (pass.routing) {
    problem.routes = pass.routing->routes();
  } else if (pass.live) {
    problem.offsets =
        reinterpret_cast<int32_t*>(clamped(steps, pass.live, problem.rows).list.data());
  }
  if (steps.on_cpu()) {
    const auto bytes = static_cast<int64_t>(problem.cpu_scratch_bytes());
    problem.scratch = steps.workspace.take(Dtype::kInt8, shape_of({bytes})).data();
  }
  // Offsets have only just been clamped.
  problem.chained = std::exchange(steps.has_decoded, true) && problem.offsets == nullptr;
  steps.submit(&Backend::weights, WeightProblem(problem));
}

}  // namespace

bool should_decode(const Layer& layer, DLDevice device) {
  if (layer.rows() == 0) return false;
  const bool must = layer.has_quantized_weights() && is_forced(layer.wishes);
  const bool wished = must || layer.wishes.kernel == GF_KERNEL_DECODE;
  const int64_t busy_experts = std::clamp<int64_t>(layer.experts, 1, layer.rows());
  if (!wished && layer.rows() > kMostDecodedRows * busy_experts) return false;
  const DecodeLimits limits = limits_of(layer, device);
  if (limits.obstacle != nullptr && must) {
    fail(GF_UNSUPPORTED, "the fused path was asked for, but ", limits.obstacle,
         " Leave the path open.");
  }
  return limits.obstacle == nullptr &&
         (wished || layer.rows() <= limits.rows_per_expert * busy_experts);
}

void decode_hidden(Pass& pass, const Array& hidden) {
  Steps& steps = pass.steps;
  const Stack::Scope scope(steps.workspace);
  Decode problem = hidden_problem(pass.layer, steps.matrix_of(pass.layer[kX], true), hidden);
  problem.apart = keeps_rows_apart(pass, hidden);
  problem.row_scale = grid_of(steps.matrix_of(pass.layer[kRowScale]));
  submit(pass, problem);
}

void decode_down(Pass& pass, const Array& hidden, const Array& y) {
  Steps& steps = pass.steps;
  const Layer& layer = pass.layer;
  steps.write_matrix(y, [&](const Array& matrix) {
    if (keeps_rows_apart(pass, hidden)) {
      Decode problem = down_problem(layer, hidden, matrix);
      problem.apart = true;
      problem.choice_weights = choices_of(layer[kTopKWeights]);
      return submit(pass, problem);
    }
    const Array result =
        pass.routing ? pass.take_rows(steps.workspace, layer.outputs, down_dtype(layer)) : matrix;
    submit(pass, down_problem(layer, hidden, result));
    if (!pass.routing) return clear_dead_rows(steps, matrix, pass.live);
    pass.routing->combine(steps, result, matrix, layer[kTopKWeights], {});
  });
}

}  // namespace gatefuse::mlp
