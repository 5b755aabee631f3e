// Checks the inputs and outputs of a quantizing call, any of which may be quantized.

#include <tuple>

#include "core/quantize/arguments.hpp"

namespace gatefuse {
namespace {

// What messages call the tensors of one operand.
struct Names {
  const char *data, *quant, *scale, *columnwise_data, *columnwise_scale, *global_scale,
      *given_scale, *amax;
};

#define GF_NAMES(name)                                                                     \
  {                                                                                        \
    name, name ".quant", name ".scale", name ".columnwise_data", name ".columnwise_scale", \
        name ".global_scale", name ".given_scale", name ".amax"                            \
  }
constexpr Names kNames[kOperandCount] = {GF_NAMES("gate"), GF_NAMES("up"),    GF_NAMES("dy"),
                                         GF_NAMES("y"),    GF_NAMES("dgate"), GF_NAMES("dup")};
#undef GF_NAMES

// The shape of quantized bytes, and the values that their scales cover.
struct Geometry {
  Shape shape;
  Extent extent;
  const char* rule;
};

Geometry geometry_of(const Shape& values, bool columnwise, const Quant& quant, const Rows& rows) {
  if (quant.square() && rows.offsets != nullptr) {
    fail(GF_UNSUPPORTED,
         "128 x 128 blocks cannot go with row_offsets: a block of rows would span two experts. ",
         "Use row_counts, or 1 x 128 blocks.");
  }
  const bool stacked = rows.stacked;
  const int64_t width = values.width();
  Geometry geometry{values,
                    {stacked ? rows.experts : 1, rows.capacity, width},
                    "That is the shape of the values, in bytes."};
  if (columnwise) {
    geometry = {
        stacked ? shape_of({rows.experts, width, rows.positions()})
                : shape_of({width, rows.positions()}),
        {stacked || quant.recipe == Recipe::kToken ? rows.experts : 1, width, rows.positions()},
        "That is their transpose, in bytes, with room for the padding of any experts."};
  }
  geometry.extent.sorted_experts = rows.offsets != nullptr ? rows.experts : 0;
  geometry.extent.columnwise = columnwise;
  Shape& shape = geometry.shape;
  if (shape.rank > 0) shape.sizes[shape.rank - 1] = bytes_of(quant.format, shape.width());
  return geometry;
}

// Lines of adjacent bytes, evenly spaced through all axes but the last.
Lines lines_of(const Tensor& tensor, const Rows& rows) {
  const Shape& shape = tensor.shape;
  Lines lines{tensor.data};
  int64_t lines_inside = 1;
  for (int axis = shape.rank - 1; axis >= 0 && tensor.elements > 0; --axis) {
    if (shape.sizes[axis] == 1) continue;
    const bool last = axis == shape.rank - 1;
    if (!last && lines_inside == 1) lines.line_stride = tensor.stride_bytes[axis];
    if (tensor.stride_bytes[axis] != (last ? 1 : lines.line_stride * lines_inside)) {
      refuse(tensor.name, " has the stride ", tensor.stride_bytes[axis], " on axis ", axis,
             " of shape ", shape,
             "; its rows must be dense and evenly spaced. Pass a contiguous tensor.");
    }
    if (!last) lines_inside *= shape.sizes[axis];
  }
  if (rows.stacked) lines.expert_stride = lines.line_stride * shape.sizes[1];
  return lines;
}

ExpertScales read_scales(TensorReader& reader, const DLTensor* given, const char* name,
                         const Quant& quant, const Extent& extent, Tensor& tensor) {
  ExpertScales scales{read_scale_grid(reader, given, name, quant, extent, tensor)};
  if (extent.columnwise) scales.padded_lines = round_up<uint32_t>(extent.lines, kTile);
  return scales;
}

void refuse_stray_global(const Quant& quant, const DLTensor* given, const char* name) {
  if (given != nullptr && !quant.has_global_scale()) {
    refuse(name,
           " is given, but only the tensor and nvfp4 recipes have a scale for the whole tensor. "
           "Leave it out.");
  }
}

void read_input(QuantizeArguments& arguments, Operand operand, Input& input) {
  const Call& call = arguments.call;
  const Rows& rows = arguments.problem.rows;
  const Tensor& tensor = call.tensors[operand];
  const gf_scales& given = call.scales[operand];
  const Names& names = kNames[operand];
  if (!tensor) return;
  if (given.quant == nullptr) return arguments.set_matrix(input, tensor);

  input.quant = read_quant(given.quant, names.quant).quant;
  refuse_weight_tables(given, names.data);
  input.transposed = given.columnwise != 0;
  const Tensor& values = operand == kGate ? call.reference() : tensor;
  const Geometry geometry = geometry_of(values.shape, input.transposed, input.quant, rows);
  require_shape(tensor, geometry.shape, values, geometry.rule);
  if (input.transposed) {
    const Lines lines = lines_of(tensor, rows);
    static_cast<Matrix&>(input) = {lines.data, lines.line_stride, tensor.dtype};
    input.expert_stride = lines.expert_stride;
  } else {
    arguments.set_matrix(input, tensor);
  }

  Tensor scale;
  input.scales =
      read_scales(arguments.reader, given.scale, names.scale, input.quant, geometry.extent, scale);
  arguments.ledger.add_input(scale);
  refuse_stray_global(input.quant, given.global_scale, names.global_scale);
  if (input.quant.has_global_scale()) {
    input.global_scale = data_as<float>(arguments.ledger.add_input(
        arguments.reader.read_float(given.global_scale, names.global_scale)));
  }
}

Lines read_orientation(QuantizeArguments& arguments, const gf_output& given, const Names& names,
                       bool columnwise) {
  const auto& [call, reader, problem, ledger] = arguments;
  const Shape& values = problem.backward() ? call.reference().shape : call.layout.output_shape();
  const Geometry geometry = geometry_of(values, columnwise, problem.quant, problem.rows);
  const Tensor data =
      columnwise ? reader.read(given.columnwise_data, names.columnwise_data, problem.quant.format)
                 : reader.read(given.data, names.data, problem.quant.format);
  require_shape(data, geometry.shape, call.reference(), geometry.rule);
  Lines lines = lines_of(arguments.ledger.add_output(data), problem.rows);
  Tensor scale;
  lines.scales = read_scales(reader, columnwise ? given.columnwise_scale : given.scale,
                             columnwise ? names.columnwise_scale : names.scale, problem.quant,
                             geometry.extent, scale);
  arguments.ledger.add_output(scale);
  return lines;
}

void read_quantized_output(QuantizeArguments& arguments, const gf_output& given, const Names& names,
                           Output& output) {
  const Quant& quant = arguments.problem.quant;
  Ledger& ledger = arguments.ledger;
  refuse_zero_points(given.zero_point, names.data);
  const bool columnwise = given.columnwise_data != nullptr || given.columnwise_scale != nullptr;
  if (given.data != nullptr || given.scale != nullptr || !columnwise) {
    output.rowwise = read_orientation(arguments, given, names, false);
  }
  if (columnwise) output.columnwise = read_orientation(arguments, given, names, true);

  refuse_stray_global(quant, given.global_scale, names.global_scale);
  refuse_stray_global(quant, given.given_scale, names.given_scale);
  if (quant.has_global_scale()) {
    output.global_scale = data_as<float>(
        ledger.add_output(arguments.reader.read_float(given.global_scale, names.global_scale)));
  }
  if (given.given_scale != nullptr) {
    refuse_shaping(quant, names.given_scale);
    output.given_scale = data_as<float>(
        ledger.add_input(arguments.reader.read_float(given.given_scale, names.given_scale)));
  }
  if (given.amax != nullptr) {
    const Tensor amax = arguments.reader.read_float(given.amax, names.amax);
    if (data_as<Amax>(amax) != arguments.problem.outputs[0].amax)
      ledger.add_output(amax);  // both gradients may raise one
    output.amax = data_as<Amax>(amax);
  }
}

CheckedQuant quant_of(const Call& call, int operand) {
  const gf_quant* const given = call.output(operand).quant;
  CheckedQuant checked =
      given != nullptr ? read_quant(given, kNames[operand].quant) : CheckedQuant{};
  const Tensor& gate = call.tensors[kGate];
  const Tensor& up = call.tensors[kUp];
  const bool shared = is_plain(gate.dtype) && (!up || up.dtype == gate.dtype);
  if (!checked.round_to) checked.round_to = shared ? gate.dtype : Dtype::kF32;
  return checked;
}

void require_alike(const Call& call, const CheckedQuant& of_dgate) {
  const auto traits = [&](int operand, const CheckedQuant& checked) {
    const gf_output& given = call.output(operand);
    return std::tuple(checked.quant, checked.round_to, given.data != nullptr,
                      given.columnwise_data != nullptr, given.given_scale != nullptr);
  };
  if (traits(kDgate, of_dgate) == traits(kDup, quant_of(call, kDup))) return;
  fail(GF_UNSUPPORTED,
       "dgate and dup differ in their quant, their orientations or whether their scale is given; ",
       "one pass writes both alike. Make them agree.");
}

}  // namespace

void read_inputs(QuantizeArguments& arguments) {
  QuantizeProblem& problem = arguments.problem;
  read_input(arguments, kGate, problem.x[kGateHalf]);
  read_input(arguments, kUp, problem.x[kUpHalf]);
  read_input(arguments, kDy, problem.dy);
  if (problem.columns.packed) problem.x[kUpHalf] = problem.x[kGateHalf];
}

void read_outputs(QuantizeArguments& arguments) {
  const Call& call = arguments.call;
  QuantizeProblem& problem = arguments.problem;
  const Operand first = problem.backward() ? kDgate : kY;
  problem.output_count = problem.backward() && call.tensors[kUp] ? 2 : 1;
  const CheckedQuant checked = quant_of(call, first);
  if (problem.output_count == 2) require_alike(call, checked);
  problem.quant = checked.quant;
  problem.round_to = *checked.round_to;
  for (int index = 0; index < problem.output_count; ++index) {
    if (problem.quant) {
      read_quantized_output(arguments, call.output(first + index), kNames[first + index],
                            problem.outputs[index]);
    } else {
      arguments.set_matrix(problem.outputs[index].plain, call.tensors[first + index]);
    }
  }
  if (problem.backward() && call.tensors[kY]) arguments.set_matrix(problem.y, call.tensors[kY]);
}

}  // namespace gatefuse
