#include "core/quantize/call.hpp"

#include <algorithm>

#include "core/backend.hpp"
#include "core/quantize/arguments.hpp"
#include "core/quantize/plan.hpp"
#include "core/side_tensors.hpp"
#include "core/workspace.hpp"

namespace gatefuse {
namespace {

// With these limits, rows, columns and a grid's blocks all count in 31 bits.
constexpr int64_t kMaxRows = int64_t{1} << 29;
constexpr int64_t kMaxColumns = int64_t{1} << 28;
constexpr int64_t kMaxTiles = int64_t{1} << 24;

void read_sizes(const Call& call, QuantizeProblem& problem) {
  const Layout& layout = call.layout;
  const Tensor& reference = call.reference();
  const Shape& y = layout.output_shape();
  if (y.rows() > kMaxRows || y.width() > kMaxColumns) {
    refuse(reference.name, " has shape ", reference.shape,
           "; with quantization, biases, row scales or experts, ",
           "the limits are 2^29 rows and 2^28 columns of y. Reshape it, or split the call.");
  }
  problem.direction = call.direction();
  problem.gated = layout.gated();
  problem.activation = call.activation;
  problem.params = call.params;
  problem.columns = {static_cast<uint32_t>(y.width()),
                     Divisor(std::max<int64_t>(layout.block_size(), 1)), layout.packed(),
                     layout.swapped()};
  problem.output_width = (problem.backward() ? reference.shape : y).width();
  problem.rows.count = problem.rows.capacity = y.rows();
}

void read_experts(QuantizeArguments& arguments, bool stacked) {
  const Tensor& reference = arguments.call.reference();
  Rows& rows = arguments.problem.rows;
  const ExpertList list =
      read_expert_list(arguments.call.options, arguments.reader, arguments.ledger);
  rows.experts = stacked ? reference.shape.sizes[0] : list.experts;
  rows.counts = list.counts;
  rows.offsets = list.offsets;
  rows.stacked = stacked || rows.counts != nullptr;
  if (rows.stacked) rows.capacity = capacity_of(reference, rows.experts);
  // Even without rows there is a tile, so that the global scale gets written.
  rows.tiles_per_expert = Divisor(std::max(ceil_div(rows.capacity, kTile), 1U));
  rows.tiles = rows.experts * rows.tiles_per_expert.value();
  // With offsets, each expert rounds up by less than one tile.
  if (rows.offsets != nullptr) rows.tiles = rows.count / kTile + rows.experts;
  if (int64_t{rows.tiles} * ceil_div(arguments.problem.output_width, kTile) > kMaxTiles) {
    refuse(reference.name, " has shape ", reference.shape,
           "; the limit is 2^24 tiles of 128 x 128. Split the call.");
  }
}

void read_columnwise_offsets(QuantizeArguments& arguments) {
  const DLTensor* const given = arguments.call.options.columnwise_offsets;
  Rows& rows = arguments.problem.rows;
  if (rows.offsets != nullptr && arguments.problem.outputs[0].columnwise) {
    rows.padded_offsets = data_as<int32_t>(arguments.ledger.add_output(arguments.reader.read_dense(
        given, "columnwise_offsets", Dtype::kInt32, rows.experts + 1, "as many as row_offsets.")));
  } else if (given != nullptr) {
    refuse(
        "columnwise_offsets is given, but it is written only with row_offsets and column-wise "
        "outputs. Leave it out.");
  }
}

void read_side_tensors(QuantizeArguments& arguments) {
  const gf_options& options = arguments.call.options;
  const Tensor& reference = arguments.call.reference();
  QuantizeProblem& problem = arguments.problem;
  const auto bias = [&](const DLTensor* given, const char* name, bool written) {
    return read_bias(arguments.reader, arguments.ledger, given, name, written,
                     problem.rows.ragged() ? problem.rows.experts : 0, reference.shape.width(),
                     reference);
  };
  const auto read_rows = [&](Matrix& matrix, const DLTensor* given, const char* name,
                             bool written) {
    if (given == nullptr) return;
    arguments.set_matrix(matrix, read_row_values(arguments.reader, arguments.ledger, given, name,
                                                 written, reference));
  };
  problem.bias[kGateHalf] = bias(options.gate_bias, "gate_bias", false);
  problem.bias[kUpHalf] =
      problem.columns.packed ? problem.bias[kGateHalf] : bias(options.up_bias, "up_bias", false);
  problem.outputs[kGateHalf].dbias = bias(options.dgate_bias, "dgate_bias", true);
  problem.outputs[kUpHalf].dbias = bias(options.dup_bias, "dup_bias", true);
  read_rows(problem.row_scale, options.row_scale, "row_scale", false);
  read_rows(problem.drow_scale, options.drow_scale, "drow_scale", true);
}

void merge_row_dims(const Shape& shape, QuantizeProblem& problem) {
  if (problem.rows.count == 0 || shape.rank < 2) return;
  std::array<int64_t, kMaxRowDims> sizes{};
  std::reverse_copy(shape.sizes.begin(), shape.sizes.begin() + shape.rank - 1, sizes.begin());
  const std::array stride_lists{problem.x[0].row_strides,
                                problem.x[1].row_strides,
                                problem.dy.row_strides,
                                problem.outputs[0].plain.row_strides,
                                problem.outputs[1].plain.row_strides,
                                problem.y.row_strides,
                                problem.row_scale.row_strides,
                                problem.drow_scale.row_strides};
  problem.row_dims = merge_dims(std::span(sizes).first(shape.rank - 1), stride_lists);
  for (int dim = 0; dim < problem.row_dims; ++dim) problem.row_sizes[dim] = Divisor(sizes[dim]);
}

void check_overlap(QuantizeArguments& arguments) {
  const auto& tensors = arguments.call.tensors;
  const bool all_plain =
      !arguments.problem.quant &&
      std::ranges::all_of(tensors, [](const Tensor& each) { return is_plain(each.dtype); });
  const bool planning = arguments.reader.planning();
  if (all_plain && !planning && tensors[kGate].elements > 0) elementwise_problem(arguments.call);
  for (int operand = 0; operand < kOperandCount; ++operand) {
    operand < kY ? arguments.ledger.add_input(tensors[operand], all_plain)
                 : arguments.ledger.add_output(tensors[operand], all_plain);
  }
  planning ? arguments.ledger.check_each_output() : arguments.ledger.check_overlap();
}

QuantizeProblem quantize_problem(const Arguments& given, const Call& call, TensorReader& reader,
                                 const gf_context& context) {
  QuantizeProblem problem;
  QuantizeArguments arguments{call, reader, problem};
  read_sizes(call, problem);
  read_experts(arguments, given.stacked);
  read_inputs(arguments);
  read_outputs(arguments);
  read_columnwise_offsets(arguments);
  read_side_tensors(arguments);
  merge_row_dims(call.reference().shape, problem);
  problem.gathered = given.row_tokens;
  if (problem.gathered) problem.x[kGateHalf].row_strides[0] = given.token_bytes;

  problem.workspace_bytes = assign_workspace(problem, nullptr);
  if (problem.workspace_bytes > 0 && !reader.planning()) {
    const Tensor workspace = checked_workspace(context, problem.workspace_bytes);
    assign_workspace(problem, arguments.ledger.add_output(workspace).data);
  }
  // A packed output stands in both halves.
  if (problem.output_count == 1) problem.outputs[kUpHalf] = problem.outputs[kGateHalf];
  check_overlap(arguments);
  return problem;
}

}  // namespace

size_t run_call(const Arguments& arguments, TensorReader& reader, const gf_context& context) {
  const Call call = read_call(arguments, reader);
  if (call.needs_rows()) {
    const QuantizeProblem problem = quantize_problem(arguments, call, reader, context);
    if (!reader.planning()) submit(&Backend::quantize, problem, reader.device(), context);
    return problem.workspace_bytes;
  }
  if (reader.planning()) {
    for (int output = kY; output < kOperandCount; ++output)
      require_distinct_elements(call.tensors[output]);
  } else if (call.tensors[kGate].elements > 0) {
    submit(&Backend::elementwise, elementwise_problem(call), reader.device(), context);
  }
  return 0;
}

}  // namespace gatefuse
