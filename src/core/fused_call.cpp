#include "core/fused_call.hpp"

#include <algorithm>

#include "core/fused_arguments.hpp"
#include "core/fused_plan.hpp"

namespace gatefuse {
namespace {

// With these limits, rows, columns and a grid's blocks all count in 31 bits.
constexpr int64_t kMaxRows = int64_t{1} << 29;
constexpr int64_t kMaxColumns = int64_t{1} << 28;
constexpr int64_t kMaxTiles = int64_t{1} << 24;
constexpr int64_t kMaxExperts = 32768;

void read_sizes(const Call& call, FusedProblem& problem) {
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

// The list has `extra` more entries than there are experts.
const int32_t* read_expert_list(FusedArguments& arguments, const DLTensor* given, const char* name,
                                int64_t extra) {
  const Shape shape = arguments.reader.read(given, name, Dtype::kInt32).shape;
  const int64_t experts = shape.width() - extra;
  if (shape.rank != 1 || experts < 1 || experts > kMaxExperts) {
    refuse(name, " has shape ", shape, "; it must be [experts", extra != 0 ? " + 1" : "",
           "], for 1 to ", kMaxExperts, " experts.");
  }
  arguments.problem.rows.experts = experts;
  return data_as<int32_t>(arguments.ledger.add_input(
      arguments.reader.read_dense(given, name, Dtype::kInt32, shape.width())));
}

void read_experts(FusedArguments& arguments) {
  const gf_options& options = arguments.call.options;
  const Tensor& reference = arguments.call.reference();
  Rows& rows = arguments.problem.rows;
  if (options.row_counts != nullptr && options.row_offsets != nullptr) {
    refuse(
        "row_counts and row_offsets are both given; they are two ways to say which rows are live. "
        "Pass one.");
  }
  if (options.row_counts != nullptr) {
    rows.counts = read_expert_list(arguments, options.row_counts, "row_counts", 0);
    if (reference.shape.rank != 3 || reference.shape.sizes[0] != rows.experts) {
      refuse(reference.name, " has shape ", reference.shape, "; with ", rows.experts,
             " row_counts it must be [", rows.experts,
             ", capacity, width]. For experts whose rows follow each other, pass row_offsets.");
    }
    rows.capacity = reference.shape.sizes[1];
  }
  // Even without rows there is a tile, so that the global scale gets written.
  rows.tiles_per_expert = Divisor(std::max(ceil_div(rows.capacity, kTile), 1U));
  rows.tiles = rows.experts * rows.tiles_per_expert.value();
  if (options.row_offsets != nullptr) {
    rows.offsets = read_expert_list(arguments, options.row_offsets, "row_offsets", 1);
    rows.tiles = rows.count / kTile + rows.experts;  // each expert rounds up by less than one
  }
  if (int64_t{rows.tiles} * ceil_div(arguments.problem.output_width, kTile) > kMaxTiles) {
    refuse(reference.name, " has shape ", reference.shape,
           "; the limit is 2^24 tiles of 128 x 128. Split the call.");
  }
}

void read_columnwise_offsets(FusedArguments& arguments) {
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

const Tensor& read_side_tensor(FusedArguments& arguments, const DLTensor* given, const char* name,
                               bool written) {
  const Tensor tensor = arguments.reader.read(given, name);
  return written ? arguments.ledger.add_output(tensor) : arguments.ledger.add_input(tensor);
}

Bias read_bias(FusedArguments& arguments, const DLTensor* given, const char* name, bool written) {
  if (given == nullptr) return {};
  const Tensor& tensor = read_side_tensor(arguments, given, name, written);
  const Tensor& reference = arguments.call.reference();
  const Rows& rows = arguments.problem.rows;
  const int64_t width = reference.shape.width();
  const bool per_expert = tensor.shape.rank == 2 && rows.ragged();
  require_shape(tensor, per_expert ? shape_of({rows.experts, width}) : shape_of({width}), reference,
                "A bias is as wide as its input, and with row_counts or row_offsets may have a row "
                "for each expert.");
  return {tensor.data, tensor.stride_bytes[tensor.shape.rank - 1],
          per_expert ? tensor.stride_bytes[0] : 0, tensor.dtype, per_expert};
}

// These have the shape of the rows, with or without a last axis of one.
Matrix read_row_values(FusedArguments& arguments, const DLTensor* given, const char* name,
                       bool written) {
  Matrix matrix;
  if (given == nullptr) return matrix;
  const Tensor& tensor = read_side_tensor(arguments, given, name, written);
  const int row_rank = arguments.row_rank();
  const int last_axis = tensor.shape.rank == row_rank + 1 && tensor.shape.width() == 1 ? 1 : 0;
  Shape shape = arguments.call.reference().shape;
  shape.rank = row_rank + last_axis;
  shape.sizes[row_rank] = last_axis;
  require_shape(tensor, shape, arguments.call.reference(), "There is one value for each row.");
  arguments.set_matrix(matrix, tensor);
  return matrix;
}

void read_side_tensors(FusedArguments& arguments) {
  const gf_options& options = arguments.call.options;
  FusedProblem& problem = arguments.problem;
  problem.bias[kGateHalf] = read_bias(arguments, options.gate_bias, "gate_bias", false);
  problem.bias[kUpHalf] = problem.columns.packed
                              ? problem.bias[kGateHalf]
                              : read_bias(arguments, options.up_bias, "up_bias", false);
  problem.outputs[kGateHalf].dbias = read_bias(arguments, options.dgate_bias, "dgate_bias", true);
  problem.outputs[kUpHalf].dbias = read_bias(arguments, options.dup_bias, "dup_bias", true);
  problem.row_scale = read_row_values(arguments, options.row_scale, "row_scale", false);
  problem.drow_scale = read_row_values(arguments, options.drow_scale, "drow_scale", true);
}

void merge_row_dims(const Shape& shape, FusedProblem& problem) {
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

std::byte* read_workspace(FusedArguments& arguments, const gf_context& context) {
  const size_t needed = arguments.problem.workspace_bytes;
  const size_t given = context.workspace != nullptr ? context.workspace_bytes : 0;
  if (given < needed) {
    fail(GF_WORKSPACE_TOO_SMALL, "context.workspace has ", given, " bytes, but this call needs ",
         needed, ". Ask beforehand with context.plan.");
  }
  if (reinterpret_cast<uintptr_t>(context.workspace) % 16 != 0) {
    refuse("context.workspace starts at ", context.workspace, "; it must be a multiple of 16.");
  }
  const auto bytes = static_cast<int64_t>(needed);
  auto* const data = static_cast<std::byte*>(context.workspace);
  arguments.ledger.add_output({"workspace", data, Dtype::kInt8, bytes, shape_of({bytes}), {1}});
  return data;
}

void check_overlap(FusedArguments& arguments) {
  const auto& tensors = arguments.call.tensors;
  const bool all_plain =
      !arguments.problem.quant && std::ranges::all_of(tensors, is_plain, &Tensor::dtype);
  if (all_plain && tensors[kGate].elements > 0) elementwise_problem(arguments.call);
  for (int operand = 0; operand < kOperandCount; ++operand) {
    operand < kY ? arguments.ledger.add_input(tensors[operand], all_plain)
                 : arguments.ledger.add_output(tensors[operand], all_plain);
  }
  arguments.ledger.check_overlap();
}

}  // namespace

FusedProblem fused_problem(const Call& call, TensorReader& reader, const gf_context& context) {
  FusedProblem problem;
  FusedArguments arguments{call, reader, problem};
  read_sizes(call, problem);
  read_experts(arguments);
  read_inputs(arguments);
  read_outputs(arguments);
  read_columnwise_offsets(arguments);
  read_side_tensors(arguments);
  merge_row_dims(call.reference().shape, problem);

  problem.workspace_bytes = assign_workspace(problem, nullptr);
  if (reader.planning()) return problem;
  if (problem.workspace_bytes > 0) assign_workspace(problem, read_workspace(arguments, context));
  // A packed output stands in both halves.
  if (problem.output_count == 1) problem.outputs[kUpHalf] = problem.outputs[kGateHalf];
  check_overlap(arguments);
  return problem;
}

}  // namespace gatefuse
