#include "core/elementwise/call.hpp"

#include <algorithm>

#include "core/abi_struct.hpp"
#include "core/activations.hpp"
#include "core/overlap.hpp"

namespace gatefuse {
namespace {

void read_options(const Arguments& arguments, Call& call) {
  gf_options& options = call.options;
  if (arguments.function == Function::kForward || arguments.function == Function::kBackward) {
    options = read_struct(arguments.options, "options");
    call.activation = options.activation.id;
    call.params = read_activation(options);
    return;
  }
  if (arguments.options != nullptr) options = read_struct(arguments.options, "options");
  const gf_activation& activation = options.activation;
  const bool has_params = std::ranges::any_of(activation.params, [](float x) { return x != 0; });
  if (activation.id != 0 || activation.param_count != 0 || has_params || options.layout != 0) {
    refuse("options has an activation or a layout, but this call has neither. Use gf_forward.");
  }
  options.layout = GF_LAYOUT_UNGATED;
  if (arguments.function != Function::kDequantize) return;
  if (options.gate_scales != nullptr || options.gate_bias != nullptr ||
      options.row_scale != nullptr) {
    refuse("options has gate_scales, a bias or a row scale; here it takes only the live rows.");
  }
  options.gate_scales = arguments.scales;
}

void read_input(Call& call, TensorReader& reader, Operand operand, const DLTensor* given,
                const char* name, const gf_scales* scales) {
  std::optional<Dtype> format;
  if (scales != nullptr) {
    call.scales[operand] = read_struct(scales, "an input's gf_scales");
    format = read_quant(call.scales[operand].quant, "an input's quant").quant.format;
  }
  if (call.function != Function::kDequantize &&
      (format == Dtype::kE2M1 || call.scales[operand].columnwise != 0)) {
    fail(GF_UNSUPPORTED, name,
         " is FP4 or column-wise, so its shape does not tell the call's. Dequantize it first.");
  }
  call.tensors[operand] = reader.read(given, name, format);
}

void read_output(Call& call, TensorReader& reader, Operand operand, const gf_output* given,
                 const char* name) {
  const gf_output& output = call.outputs[operand - kY] = read_struct(given, name);
  if (output.quant != nullptr) return;
  refuse_stray_scales(output, name);
  call.tensors[operand] = reader.read(output.data, name);
}

void read_forward(const Arguments& arguments, Call& call, TensorReader& reader) {
  const gf_options& options = call.options;
  if (options.dy_scales != nullptr || has_further_gradients(options)) {
    refuse(
        "options has dy_scales, a gradient or y, which only gf_backward takes. Leave them null.");
  }
  read_output(call, reader, kY, arguments.y, "y");
  if (arguments.function == Function::kQuantize && call.tensors[kY]) {
    refuse("y.quant is null; it says how to quantize.");
  }
}

void read_backward(const Arguments& arguments, Call& call, TensorReader& reader) {
  read_input(call, reader, kDy, arguments.dy, "dy", call.options.dy_scales);
  read_output(call, reader, kDgate, arguments.dgate, "dgate");
  if (arguments.up != nullptr) {
    read_output(call, reader, kDup, arguments.dup, "dup");
  } else if (arguments.dup != nullptr) {
    refuse("dup is given, but up is null. Leave dup null: dgate has the layout of gate.");
  }
  if (call.options.y == nullptr) return;
  read_output(call, reader, kY, call.options.y, "y");
  if (!call.tensors[kY]) {
    fail(GF_UNSUPPORTED, "options.y has a quant, but the backward pass quantizes only gradients. ",
         "Get a quantized y from gf_forward.");
  }
}

void check_shapes(const Call& call) {
  const Tensor& gate = call.tensors[kGate];
  const auto require = [&](Operand operand, const Shape& shape, const char* rule) {
    if (call.tensors[operand]) require_shape(call.tensors[operand], shape, gate, rule);
  };
  require(kUp, gate.shape,
          "Nothing is broadcast. If one tensor holds both halves, pass it alone with its layout.");
  for (const Operand operand : {kY, kDy}) {
    require(operand, call.layout.output_shape(),
            call.layout.packed() ? "A packed input is twice as wide as the activation's output."
                                 : "The activation's output has the shape of its input.");
  }
  for (const Operand operand : {kDgate, kDup}) {
    require(operand, gate.shape, "A gradient has the shape of its input.");
  }
}

// Views, not tensors, are compared, so that an output may replace one half of a packed input.
void check_overlap(const Problem& problem, const Call& call) {
  const auto dims = static_cast<size_t>(problem.dims);
  const auto region = [&](int operand) {
    const View& view = problem.views[operand];
    return Region{view.data,
                  size_of(view.dtype),
                  {problem.sizes.data(), dims},
                  {view.stride_bytes.data(), dims}};
  };
  // The second half of a packed tensor goes by the name of the first.
  const auto name = [&](int operand) {
    return call.tensors[call.tensors[operand] ? operand : operand - 1].name;
  };
  for (int output = kY; output < kOperandCount; ++output) {
    if (problem.views[output].data == nullptr) continue;
    require_distinct_elements(region(output), name(output));
    for (int other = 0; other < output; ++other) {
      if (problem.views[other].data == nullptr) continue;
      if (other < kY && coincide(region(output), region(other))) continue;
      require_apart(region(output), name(output), region(other), name(other));
    }
  }
}

}  // namespace

bool Call::needs_rows() const {
  return function == Function::kCopy || has_further_gradients(options) ||
         any_given(options.gate_scales, options.up_scales, options.dy_scales, options.gate_bias,
                   options.up_bias, options.row_scale, options.row_counts, options.row_offsets,
                   options.columnwise_offsets) ||
         std::ranges::any_of(outputs, [](const gf_output& each) { return each.quant != nullptr; });
}

Call read_call(const Arguments& arguments, TensorReader& reader) {
  Call call{arguments.function};
  read_options(arguments, call);
  read_input(call, reader, kGate, arguments.gate, call.activation != 0 ? "gate" : "x",
             call.options.gate_scales);
  if (arguments.up != nullptr) {
    read_input(call, reader, kUp, arguments.up, "up", call.options.up_scales);
  } else if (call.options.up_scales != nullptr || call.options.up_bias != nullptr ||
             call.options.dup_bias != nullptr) {
    refuse(
        "options has up_scales, up_bias or dup_bias, but up is null. Those of gate cover a packed "
        "input.");
  }
  if (arguments.function == Function::kBackward) {
    read_backward(arguments, call, reader);
  } else {
    read_forward(arguments, call, reader);
  }

  call.layout = Layout(call.options, call.reference(), arguments.up != nullptr);
  if (call.function != Function::kDequantize) check_shapes(call);
  return call;
}

Problem elementwise_problem(const Call& call) {
  const auto& tensors = call.tensors;
  Problem problem{
      .direction = call.direction(), .activation = call.activation, .params = call.params};
  auto& views = problem.views;
  call.layout.set_sizes(problem);
  call.layout.split(tensors[kGate], tensors[kUp], views[kGate], views[kUp]);
  views[kY] = call.layout.view(tensors[kY]);
  if (call.direction() == Direction::kBackward) {
    views[kDy] = call.layout.view(tensors[kDy]);
    call.layout.split(tensors[kDgate], tensors[kDup], views[kDgate], views[kDup]);
  }
  flatten(problem);
  check_overlap(problem, call);
  return problem;
}

}  // namespace gatefuse
