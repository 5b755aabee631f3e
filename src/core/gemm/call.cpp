#include "core/gemm/call.hpp"

#include "core/abi_struct.hpp"
#include "core/activations.hpp"
#include "core/elementwise/layout.hpp"
#include "core/gemm/matrices.hpp"
#include "core/gemm/planes.hpp"
#include "core/side_tensors.hpp"

namespace gatefuse {
namespace {

void refuse_stray(bool given, const char* names, const char* remedy) {
  if (given) refuse("this call does not take ", names, ". ", remedy);
}

void read_settings(const GemmArguments& arguments, GemmCall& call) {
  const gf_options& options = call.options = read_struct(arguments.options, "options");
  if (arguments.linear != nullptr) call.linear = read_struct(arguments.linear, "linear");
  check_wishes(call.linear, "linear");
  GemmProblem& problem = call.problem;
  problem.kind =
      arguments.direction == Direction::kForward ? GemmKind::kForward : GemmKind::kBackward;
  problem.dtype = Dtype::kF32;  // until a tensor tells
  problem.gated = options.layout != GF_LAYOUT_UNGATED;
  problem.activation = options.activation.id;
  problem.params = read_activation(options);
  refuse_stray(options.gate_scales != nullptr || options.up_scales != nullptr ||
                   options.dy_scales != nullptr,
               "options.gate_scales, up_scales or dy_scales",
               "The operands' scales are in gf_linear_options.");

  if (options.columnwise_offsets != nullptr) {
    call.to_all.note("columnwise_offsets is given, but the epilogue writes no column-wise data.");
    call.ledger.add_output(
        call.reader.read_memory(options.columnwise_offsets, "columnwise_offsets"));
  }

  const ExpertList list = read_expert_list(options, call.reader, call.ledger);
  problem.experts = {list.experts, 0, list.counts, list.offsets, call.linear.zero_dead_rows != 0};
  refuse_stray(!problem.experts && problem.experts.zero_dead_rows, "linear.zero_dead_rows",
               "Without row_counts or row_offsets, no row is dead.");
}

void set_sizes(GemmCall& call, const Tensor& x, int64_t width) {
  const int64_t tokens = x.shape.rows();
  const int64_t depth = x.shape.width();
  if (std::max({tokens, depth, width}) > kMaxSide || tokens * width > kMaxResults) {
    fail(GF_UNSUPPORTED, "the GEMM has ", tokens, " tokens, depth ", depth, " and width ", width,
         "; the limits are 2^28 for each, and 2^40 results. Split the call.");
  }
  if (depth == 0 || width == 0) call.to_all.note("the depth or the width is zero.");
  if (width % 8 != 0)
    call.to_tiles.note("the width is ", width, "; the kernel needs a multiple of 8.");
  GemmProblem& problem = call.problem;
  problem.tokens = tokens;
  problem.depth = depth;
  problem.width = width;
}

void require_depth(const Tensor& weights, int axis_from_end, const Tensor& x, const char* form) {
  Shape shape = weights.shape;
  shape.sizes[shape.rank - axis_from_end] = x.shape.width();
  if (shape == weights.shape) return;
  refuse(weights.name, " has shape ", weights.shape, "; it must be ", shape, ": ", form,
         ", with the depth of ", x.name, ", whose shape is ", x.shape, ".");
}

// Where a half lies in a packed tensor, counted in rows or columns.
struct Span {
  uint32_t first;
  uint32_t step;
};

Span span_of(const GemmCall& call, const Layout& layout, int half) {
  if (!layout.packed()) return {0, 1};
  const uint32_t place = half ^ int { layout.swapped() };
  return call.options.layout == GF_LAYOUT_PAIRS ? Span{place, 2}
                                                : Span{place * call.problem.width, 1};
}

// One scale must serve each 64 rows of a tile.
void check_block_rows(GemmCall& call, const Factors& scales) {
  const uint32_t rows = 64 * scales.line_step;
  if (scales.line_shift == 0 || (scales.first_line % rows < scales.line_step &&
                                 (!call.problem.experts || scales.lines_per_expert % rows == 0))) {
    return;
  }
  call.to_tiles.note("the weights have 128 x 128 blocks, and a half or an expert starts off a ",
                     "multiple of ", rows, " rows.");
}

void read_biases(GemmCall& call, const Layout& layout, const Tensor& reference) {
  GemmProblem& problem = call.problem;
  const gf_options& options = call.options;
  const bool written = problem.backward();
  const DLTensor* const given[] = {written ? options.dgate_bias : options.gate_bias,
                                   written ? options.dup_bias : options.up_bias};
  const char* const names[] = {written ? "dgate_bias" : "gate_bias",
                               written ? "dup_bias" : "up_bias"};
  refuse_stray(given[kUpHalf] != nullptr && options.layout != GF_LAYOUT_SPLIT, names[kUpHalf],
               "That of the gate covers a packed tensor.");
  const int64_t width = int64_t{problem.width} * (layout.packed() ? 2 : 1);
  for (const int half : {kGateHalf, kUpHalf}) {
    problem.bias[half] = read_bias(call.reader, call.ledger, given[half], names[half], written,
                                   problem.experts ? problem.experts.count : 0, width, reference);
  }
  if (!layout.packed() || !problem.bias[kGateHalf]) return;
  const Bias packed = problem.bias[kGateHalf];
  for (const int half : {kGateHalf, kUpHalf}) {
    const Span span = span_of(call, layout, half);
    Bias& bias = problem.bias[half] = packed;
    if (!call.reader.planning()) bias.data += span.first * packed.column_stride;
    bias.column_stride *= span.step;
  }
}

RowValues read_rows(GemmCall& call, const DLTensor* given, const char* name, bool written,
                    const Tensor& x) {
  if (given == nullptr) return {};
  const Tensor& tensor = read_row_values(call.reader, call.ledger, given, name, written, x);
  return {tensor.data, row_stride_of(call, tensor, 0, x.shape.rank - 1), tensor.dtype};
}

// A plan has no addresses to move.
template <class View>
View moved(const GemmCall& call, View view, int64_t bytes) {
  if (!call.reader.planning()) view.data += bytes;
  return view;
}

void read_forward_weights(const GemmArguments& arguments, GemmCall& call, const Tensor& x,
                          Layout& layout) {
  const bool has_up = arguments.weights[kUpHalf] != nullptr;
  refuse_stray(!has_up && call.linear.w_up_scales != nullptr, "linear.w_up_scales",
               "w_up is null, and w_scales covers packed weights.");
  const auto gate =
      read_factor(call, arguments.weights[kGateHalf], call.linear.w_scales, "w_gate", true);
  const auto up =
      has_up ? read_factor(call, arguments.weights[kUpHalf], call.linear.w_up_scales, "w_up", true)
             : gate;
  require_depth(gate.tensor, 1, x, "[width, depth]");
  require_shape(up.tensor, gate.tensor.shape, gate.tensor, "Both weights have one shape.");
  if (up.view.dtype != gate.view.dtype) call.to_all.note("w_gate and w_up differ in their type.");
  if (up.view.transposed != gate.view.transposed)
    call.to_all.note("one of w_gate and w_up is transposed, and the other is not.");

  Tensor features = gate.tensor;
  features.shape = shape_of({gate.tensor.shape.sizes[gate.tensor.shape.rank - 2]});
  layout = Layout(call.options, features, has_up);
  set_sizes(call, x, layout.output_shape().width());
  // No load can take every other column, so the epilogue separates those.
  const bool pairs = call.options.layout == GF_LAYOUT_PAIRS;
  const bool interleaved = call.problem.interleaved =
      pairs && (call.linear.preact != nullptr ? arguments.preact_as_weights : gate.view.transposed);
  if (pairs && gate.view.transposed && !interleaved)
    call.to_all.note("w_gate is transposed and in pairs, but preact has halves.");
  for (const int half : {kGateHalf, kUpHalf}) {
    const Factor& whole = (half == kGateHalf ? gate : up).view;
    const Span span = interleaved ? Span{0, 1} : span_of(call, layout, half);
    Factor& weights = call.problem.weights[half] = moved(
        call, whole, span.first * (whole.transposed ? size_of(whole.dtype) : whole.row_stride));
    weights.row_stride *= span.step;
    weights.scales.first_line = span.first;
    weights.scales.line_step = span.step;
  }
  read_biases(call, layout, gate.tensor);
}

void read_preact(GemmCall& call, const Tensor& x) {
  GemmProblem& problem = call.problem;
  const auto [tensor, result] =
      read_result(call, call.linear.preact, "preact",
                  x.shape.with_width(int64_t{problem.width} * (problem.gated ? 2 : 1)), x,
                  "It has a row for each of x, with the gates and then any ups.");
  call.ledger.add_output(tensor);
  problem.results[kGateHalf] = result;
  if (!problem.gated || !tensor) return;
  problem.results[kUpHalf] =
      moved(call, result, problem.interleaved ? 0 : int64_t{problem.width} * size_of(tensor.dtype));
  problem.results[kUpHalf].first_column = problem.width;
  if (result.quant.has_groups() && problem.width % kScaleDepth != 0) {
    call.to_tiles.note("preact has blocks of 128 and the width is ", problem.width,
                       ", so a block would hold both gates and ups.");
  }
}

void read_forward(const GemmArguments& arguments, GemmCall& call, const Tensor& x) {
  const gf_linear_options& linear = call.linear;
  refuse_stray(
      has_further_gradients(call.options) || any_given(linear.source, linear.alpha, linear.beta,
                                                       linear.device_alpha, linear.device_beta),
      "options.y, a gradient, alpha, beta or a source", "They are for gf_linear_backward.");
  Layout layout;
  read_forward_weights(arguments, call, x, layout);
  const auto y =
      read_result(call, arguments.outputs[0], "y", x.shape.with_width(call.problem.width), x,
                  "It has a row for each of x, and a column for each gate.");
  call.ledger.add_output(y.tensor);
  call.problem.results[kActivated] = y.view;
  if (linear.preact != nullptr) read_preact(call, x);
}

Scalar read_scalar(GemmCall& call, const float* value, const DLTensor* on_device, const char* name,
                   float fallback) {
  if (on_device == nullptr) return {value != nullptr ? *value : fallback};
  if (value != nullptr) refuse(name, " is given both by value and on the device. Pass one.");
  return {0, data_as<float>(call.ledger.add_input(call.reader.read_float(on_device, name)))};
}

// A gradient may replace a matrix that the epilogue reads: each element is read before it is
// written, and by the same warp.
void enter_gradient(GemmCall& call, const Checked<Result>& gradient,
                    std::span<const Tensor> inputs) {
  const Tensor& tensor = gradient.tensor;
  for (const Tensor& input : inputs) {
    if (call.reader.planning() ||
        (input.data == tensor.data && input.stride_bytes == tensor.stride_bytes))
      continue;
    require_apart(tensor, input);
  }
  require_distinct_elements(tensor);
  call.ledger.add_output(tensor, true);
}

void read_gradients(const GemmArguments& arguments, GemmCall& call, const Tensor& dy,
                    Layout& layout) {
  GemmProblem& problem = call.problem;
  const bool has_up = arguments.saved[kUpHalf] != nullptr;
  refuse_stray(!has_up && arguments.outputs[kUpHalf] != nullptr, "dup without up",
               "Leave it null: dgate has the layout of gate.");
  layout = Layout(call.options, call.reader.read(arguments.saved[kGateHalf], "gate"), has_up);
  const Shape shape = dy.shape.with_width(int64_t{problem.width} * (layout.packed() ? 2 : 1));
  constexpr const char* kRule =
      "It has a row for each of dy, and a column for each of w; two if packed.";
  Checked<Plane> saved[2] = {
      read_plane(call, arguments.saved[kGateHalf], "gate", shape, dy, kRule)};
  Checked<Result> gradients[2] = {
      read_result(call, arguments.outputs[kGateHalf], "dgate", shape, dy, kRule)};
  if (has_up) {
    saved[kUpHalf] = read_plane(call, arguments.saved[kUpHalf], "up", shape, dy, kRule);
    gradients[kUpHalf] = read_result(call, arguments.outputs[kUpHalf], "dup", shape, dy, kRule);
  } else if (call.linear.source != nullptr) {
    saved[kUpHalf] = read_plane(call, call.linear.source, "source", shape, dy, kRule);
  }
  problem.interleaved = call.options.layout == GF_LAYOUT_PAIRS;
  if (problem.interleaved && problem.fp8())
    call.to_all.note("gate and up are in pairs; the FP8 kernel needs each in whole rows.");
  const Tensor inputs[] = {saved[0].tensor, saved[1].tensor};
  if (!call.reader.planning()) require_apart(gradients[0].tensor, gradients[1].tensor);
  for (const int half : {kGateHalf, kUpHalf}) {
    call.ledger.add_input(inputs[half], true);
    enter_gradient(call, gradients[half], inputs);
    const int tensor = layout.packed() ? kGateHalf : half;
    const int64_t offset =
        problem.interleaved ? 0
                            : int64_t{span_of(call, layout, half).first} * size_of(problem.dtype);
    problem.saved[half] = moved(call, saved[tensor].view, offset);
    problem.results[half] = moved(call, gradients[tensor].view, offset);
  }
}

void read_backward(const GemmArguments& arguments, GemmCall& call, const Tensor& dy) {
  const gf_options& options = call.options;
  const gf_linear_options& linear = call.linear;
  GemmProblem& problem = call.problem;
  refuse_stray(options.gate_bias != nullptr || options.up_bias != nullptr, "a bias",
               "The gate and up that gf_linear_forward saves include theirs.");
  refuse_stray(linear.preact != nullptr || linear.w_up_scales != nullptr,
               "linear.preact or w_up_scales", "They are for gf_linear_forward.");
  refuse_stray(problem.gated && linear.source != nullptr, "a source with a gated activation",
               "It is for GF_LAYOUT_UNGATED.");
  problem.alpha = read_scalar(call, linear.alpha, linear.device_alpha, "alpha", 1);
  problem.beta = read_scalar(call, linear.beta, linear.device_beta, "beta", 0);
  if (linear.source == nullptr && (problem.beta.value != 0 || problem.beta.on_device != nullptr))
    refuse("beta is given, but there is no source for it to scale. Pass one, or leave beta out.");

  auto [tensor, weights] = read_factor(call, arguments.weights[0], linear.w_scales, "w", true);
  const bool transposed = linear.w_scales != nullptr;
  require_depth(tensor, transposed ? 1 : 2, dy,
                transposed ? "[width, depth] in FP8" : "[depth, width]");
  set_sizes(call, dy, tensor.shape.sizes[tensor.shape.rank - (transposed ? 2 : 1)]);
  if (!transposed) weights.transposed = !weights.transposed;
  problem.weights[0] = problem.weights[1] = weights;

  Layout layout;
  read_gradients(arguments, call, dy, layout);
  read_biases(call, layout, tensor);
  problem.drow_scale = read_rows(call, options.drow_scale, "drow_scale", true, dy);
  if (options.y == nullptr) return;
  const auto y = read_result(call, options.y, "y", dy.shape.with_width(problem.width), dy,
                             "It has a row for each of dy, and a column for each of w.");
  call.ledger.add_output(y.tensor);
  problem.results[kActivated] = y.view;
}

void read_more_depth(const GemmArguments& arguments, GemmCall& call) {
  GemmProblem& problem = call.problem;
  const auto read = [&](const Array& stored) {
    const Plane plane = plane_of(stored);
    if (!has_vector_rows(plane, stored.size(1), problem.dtype))
      call.to_all.note("an adapter does not lie as its projection does, in rows of 16 bytes.");
    return plane;
  };
  problem.more.depth = arguments.more_x.size(1);
  problem.more.x = read(arguments.more_x);
  for (const int half : {kGateHalf, kUpHalf}) {
    const Array& weights = arguments.more_weights[problem.paired_columns() ? half : 0];
    problem.more.weights[half] =
        read(problem.weights[0].transposed ? weights.transposed() : weights);
  }
}

}  // namespace

void check_wishes(const gf_linear_options& linear, const char* name) {
  constexpr int32_t kMaxSlices = 32;
  if (linear.kernel < GF_KERNEL_AUTO || linear.kernel > GF_KERNEL_MMA_SYNC)
    refuse(name, ".kernel is ", linear.kernel, "; it must be one of the GF_KERNEL_ values.");
  if (linear.depth_slices < 0 || linear.depth_slices > kMaxSlices) {
    refuse(name, ".depth_slices is ", linear.depth_slices, "; it must be from 1 to ", kMaxSlices,
           ", or 0 to let the library choose.");
  }
  if (linear.path < GF_PATH_AUTO || linear.path > GF_PATH_UNFUSED)
    refuse(name, ".path is ", linear.path, "; it must be one of the GF_PATH_ values.");
  if (linear.path == GF_PATH_UNFUSED && (linear.kernel != 0 || linear.depth_slices != 0))
    refuse(name, ".path is unfused, so it has no kernel or depth_slices. Leave them zero.");
}

void read_gemm_call(const GemmArguments& arguments, GemmCall& call) {
  read_settings(arguments, call);
  GemmProblem& problem = call.problem;
  auto [x, factor] =
      read_factor(call, arguments.x, call.linear.x_scales, problem.backward() ? "dy" : "x", false);
  problem.x = factor;
  if (arguments.row_tokens) {
    problem.x.gathered = row_tokens_of(arguments.row_tokens, x.shape.rows());
    x.shape = arguments.rows_shape();
    if (x.shape.width() % 8 != 0 || factor.row_stride > UINT32_MAX)
      call.to_all.note("the kernels gather only rows of whole vectors, less than 4 GiB apart.");
  }
  (problem.backward() ? read_backward : read_forward)(arguments, call, x);
  if (arguments.more_x && arguments.more_x.size(1) > 0) read_more_depth(arguments, call);
  problem.row_scale = read_rows(call, call.options.row_scale, "row_scale", false, x);
  for (const Factor& weights : problem.weights) check_block_rows(call, weights.scales);
  if (call.options.layout == GF_LAYOUT_BLOCKS)
    call.to_all.note("gate and up alternate in blocks, which the kernels do not take.");
}

}  // namespace gatefuse
