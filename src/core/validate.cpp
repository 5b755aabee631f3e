#include "core/validate.hpp"

#include <array>

#include "core/abi_struct.hpp"
#include "core/activations.hpp"
#include "core/layout.hpp"
#include "core/overlap.hpp"

namespace gatefuse {
namespace {

using Tensors = std::array<Tensor, kOperandCount>;

Tensor read_output(const gf_output* output, const char* name) {
  return read_tensor(read_struct(output, name).data, name);
}

Tensors read_tensors(const Arguments& arguments) {
  Tensors tensors;
  tensors[kGate] = read_tensor(arguments.gate, "gate");
  if (arguments.up != nullptr) tensors[kUp] = read_tensor(arguments.up, "up");
  if (arguments.direction == Direction::kForward) {
    tensors[kY] = read_output(arguments.y, "y");
    return tensors;
  }
  tensors[kDy] = read_tensor(arguments.dy, "dy");
  tensors[kDgate] = read_output(arguments.dgate, "dgate");
  if (arguments.up != nullptr) {
    tensors[kDup] = read_output(arguments.dup, "dup");
  } else if (arguments.dup != nullptr) {
    refuse("dup is given, but up is null. Leave dup null: dgate has the layout of gate.");
  }
  return tensors;
}

void check_shapes(const Tensors& tensors, const Layout& layout) {
  const Tensor& gate = tensors[kGate];
  const auto require = [&](Operand operand, const Shape& shape, const char* rule) {
    if (!tensors[operand]) return;
    require_same_device(tensors[operand], gate);
    require_shape(tensors[operand], shape, gate, rule);
  };
  require(kUp, gate.shape,
          "Nothing is broadcast. If one tensor holds both halves, pass it alone with its layout.");
  for (const Operand operand : {kY, kDy}) {
    require(operand, layout.output_shape(),
            layout.packed() ? "A packed input is twice as wide as the activation's output."
                            : "The activation's output has the shape of its input.");
  }
  for (const Operand operand : {kDgate, kDup}) {
    require(operand, gate.shape, "A gradient has the shape of its input.");
  }
}

// Views, not tensors, are compared, so that an output may replace one half of a packed input.
void check_overlap(const Problem& problem, const Tensors& tensors) {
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
    return tensors[tensors[operand] ? operand : operand - 1].name;
  };
  for (int output = kY; output < kOperandCount; ++output) {
    if (problem.views[output].data == nullptr) continue;
    if (overlaps_itself(region(output))) {
      refuse("the output ", name(output), " overlaps itself: its strides give two elements one ",
             "address. Pass a tensor that is not expanded or broadcast.");
    }
    for (int other = 0; other < output; ++other) {
      if (problem.views[other].data == nullptr) continue;
      const bool in_place = other < kY && coincide(region(output), region(other));
      if (!in_place && overlap(region(output), region(other))) {
        refuse("the output ", name(output), " overlaps ", name(other), ". An output must be ",
               "exactly the memory of an input, or apart from every other tensor. Give it a ",
               "buffer of its own.");
      }
    }
  }
}

}  // namespace

Call validate(const Arguments& arguments) {
  const gf_options options = read_struct(arguments.options, "options");
  const gf_activation_info& activation = find_activation(options.activation.id);
  const Params params = resolve_params(activation, options.activation);
  const Tensors tensors = read_tensors(arguments);
  const Layout layout(options, tensors[kGate], arguments.up != nullptr);
  if (!layout.gated() && activation.up_formula != nullptr) {
    refuse(activation.name, " has no ungated form, since it also transforms up. Use it gated.");
  }
  check_shapes(tensors, layout);

  Call call;
  call.device = tensors[kGate].device;
  call.empty = tensors[kGate].elements == 0;
  if (call.empty) return call;

  Problem& problem = call.problem;
  problem.direction = arguments.direction;
  problem.activation = activation.id;
  problem.params = params;
  layout.set_sizes(problem);
  auto& views = problem.views;
  layout.split(tensors[kGate], tensors[kUp], views[kGate], views[kUp]);
  if (arguments.direction == Direction::kForward) {
    views[kY] = layout.view(tensors[kY]);
  } else {
    views[kDy] = layout.view(tensors[kDy]);
    layout.split(tensors[kDgate], tensors[kDup], views[kDgate], views[kDup]);
  }
  flatten(problem);
  check_overlap(problem, tensors);
  return call;
}

gf_context validate(const gf_context* context) {
  const gf_context result = context != nullptr ? read_struct(context, "context") : gf_context{};
  if (result.threads < 0) {
    refuse("context.threads is ", result.threads, "; it must be positive, or 0 for the default.");
  }
  return result;
}

}  // namespace gatefuse
