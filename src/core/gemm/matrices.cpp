#include "core/gemm/matrices.hpp"

#include "core/abi_struct.hpp"
#include "core/gemm/planes.hpp"
#include "core/quantize/quant_arguments.hpp"
#include "core/side_tensors.hpp"

namespace gatefuse {
namespace {

Plane plane_of(GemmCall& call, const Tensor& tensor, const DLTensor& given, bool is_weights,
               Obstacle& if_misaligned) {
  const Shape& shape = tensor.shape;
  const int last = shape.rank - 1;
  const int64_t row_bytes = shape.width() * size_of(tensor.dtype);
  Plane plane{tensor.data, row_stride_of(call, tensor, is_weights ? last - 1 : 0, last),
              is_weights && shape.rank == 3 ? tensor.stride_bytes[0] : 0};
  if (tensor.elements == 0) return plane;
  if ((is_weights ? shape.sizes[last - 1] : shape.rows()) == 1)
    plane.row_stride = round_up(row_bytes, kVectorBytes);
  if (!is_weights || shape.rank == 2 || shape.sizes[0] == 1) plane.expert_stride = plane.row_stride;

  if (shape.width() > 1 && tensor.stride_bytes[last] != size_of(tensor.dtype)) {
    call.to_all.note(tensor.name, " has the stride ",
                     tensor.stride_bytes[last] / size_of(tensor.dtype),
                     " on its last axis; the kernels need 1.");
  }
  for (const int64_t stride : {plane.row_stride, plane.expert_stride}) {
    if (stride < row_bytes || stride > kMaxStride) {
      call.to_all.note(tensor.name, " has rows of ", row_bytes, " bytes that are ", stride,
                       " apart; the kernels need them to follow each other, within 2^38 bytes.");
    }
    if (stride % kVectorBytes != 0) {
      if_misaligned.note(tensor.name, " has rows that are ", stride,
                         " bytes apart; the kernel needs a multiple of 16.");
    }
  }
  if ((reinterpret_cast<uintptr_t>(given.data) + given.byte_offset) % kVectorBytes != 0)
    if_misaligned.note(tensor.name, " does not start on a multiple of 16 bytes.");
  return plane;
}

// The first 16-bit tensor sets the problem's type.
void require_dtype(GemmCall& call, Dtype dtype, const char* name) {
  if (dtype == Dtype::kF32) {
    call.to_all.note(name, " is float32; the kernels take float16 and bfloat16.");
  } else if (call.problem.dtype == Dtype::kF32) {
    call.problem.dtype = dtype;
  } else if (dtype != call.problem.dtype) {
    call.to_all.note(name, " mixes float16 with bfloat16; the kernels take one of them at a time.");
  }
}

bool is_fp8(Dtype format) { return format == Dtype::kE4M3 || format == Dtype::kE5M2; }

const Tensor& add_float(GemmCall& call, const DLTensor* given, const char* name, bool written) {
  const Tensor tensor = call.reader.read_float(given, name);
  return written ? call.ledger.add_output(tensor) : call.ledger.add_input(tensor);
}

Extent extent_of_rows(const GemmCall& call, const Shape& shape) {
  const Experts& experts = call.problem.experts;
  if (experts.counts == nullptr)
    return {1, shape.rows(), shape.width(), experts.offsets != nullptr ? experts.count : 0};
  return {experts.count, shape.rows() / experts.count, shape.width()};
}

Factors read_factors(GemmCall& call, const gf_scales& given, const Quant& quant, const Tensor& data,
                     bool is_weights) {
  const bool blocks = quant.recipe == Recipe::kBlock && quant.square() == is_weights &&
                      (1U << quant.group_shift) == kScaleDepth;
  if (!is_fp8(quant.format) || (is_weights && quant.format != Dtype::kE4M3) ||
      quant.scale_dtype != Dtype::kF32 || (quant.recipe == Recipe::kBlock && !blocks)) {
    call.to_all.note(data.name, " has a recipe that the kernels do not take. They take ",
                     is_weights ? "e4m3" : "e4m3 and e5m2",
                     " with float32 scales: tensor, token or ", is_weights ? "128" : "1",
                     " x 128 blocks.");
  }
  if (given.columnwise != 0) {
    refuse(data.name, "'s scales have columnwise set, which is for gf_dequantize. Leave it zero.");
  }
  const Shape& shape = data.shape;
  Tensor scale;
  const ScaleGrid grid = read_scale_grid(
      call.reader, given.scale, "an operand's scale", quant,
      is_weights ? Extent{1, shape.rows(), shape.width()} : extent_of_rows(call, shape), scale);
  call.ledger.add_input(scale);
  if (quant.has_global_scale()) {
    return {
        data_as<float>(add_float(call, given.global_scale, "an operand's global_scale", false))};
  }
  if (given.global_scale != nullptr) {
    refuse(data.name, " has a global_scale, but its recipe has none. Leave it out.");
  }
  if (scale.elements > INT32_MAX) call.to_all.note(data.name, " has more than 2^31 scales.");
  if (shape.rows() > INT32_MAX) call.to_all.note(data.name, " has scales and more than 2^31 rows.");
  const auto floats = [](int64_t bytes) { return static_cast<uint32_t>(bytes / sizeof(float)); };
  return {.data = data_as<float>(scale),
          .expert_stride = floats(grid.expert_stride),
          .line_stride = floats(grid.line_stride),
          .depth_stride = blocks ? floats(grid.group_stride) : 0,
          .lines_per_expert = static_cast<uint32_t>(is_weights ? shape.sizes[shape.rank - 2] : 0),
          .line_shift = quant.line_shift};
}

bool epilogue_writes(const gf_output& given, const Quant& quant) {
  const bool blocks =
      quant.recipe == Recipe::kBlock && !quant.square() && (1U << quant.group_shift) == kScaleDepth;
  return is_fp8(quant.format) && !any_given(given.columnwise_data, given.columnwise_scale) &&
         (blocks || (quant.recipe == Recipe::kTensor && given.given_scale != nullptr));
}

// The quantizing kernel checks such a result. Here it only has to stay clear of the operands.
void enter_unchecked(GemmCall& call, const gf_output& given, const char* name) {
  for (const DLTensor* written : {given.data, given.scale, given.columnwise_data,
                                  given.columnwise_scale, given.global_scale, given.amax}) {
    if (written != nullptr) call.ledger.add_output(call.reader.read_memory(written, name));
  }
  if (given.given_scale != nullptr)
    call.ledger.add_input(call.reader.read_memory(given.given_scale, "given_scale"));
}

void read_result_scales(GemmCall& call, const gf_output& given, const Tensor& data,
                        Result& result) {
  const Quant& quant = result.quant;
  const bool one_scale = quant.recipe == Recipe::kTensor;
  Tensor scale;
  result.scales = read_scale_grid(call.reader, given.scale, "an output's scale", quant,
                                  extent_of_rows(call, data.shape), scale);
  call.ledger.add_output(scale);
  if (one_scale) {
    refuse_shaping(quant, "given_scale");
    result.given_scale = data_as<float>(add_float(call, given.given_scale, "given_scale", false));
    result.global_scale = data_as<float>(add_float(call, given.global_scale, "global_scale", true));
  } else if (given.given_scale != nullptr || given.global_scale != nullptr) {
    refuse(data.name, " has a given_scale or a global_scale, but blocks have none. Leave it out.");
  }
  if (given.amax != nullptr) result.amax = data_as<Amax>(add_float(call, given.amax, "amax", true));
}

}  // namespace

int64_t row_stride_of(GemmCall& call, const Tensor& tensor, int first_axis, int end_axis) {
  int64_t stride = 0;
  int64_t rows_inside = 1;
  for (int axis = end_axis - 1; axis >= first_axis && tensor.elements > 0; --axis) {
    if (tensor.shape.sizes[axis] == 1) continue;
    if (rows_inside == 1) stride = tensor.stride_bytes[axis];
    if (tensor.stride_bytes[axis] % rows_inside != 0 ||
        tensor.stride_bytes[axis] / rows_inside != stride) {
      call.to_all.note(tensor.name,
                       " has rows that are not evenly spaced, which the kernels need.");
    }
    rows_inside *= tensor.shape.sizes[axis];
  }
  return stride;
}

Checked<Factor> read_factor(GemmCall& call, const DLTensor* given, const gf_scales* scales,
                            const char* name, bool is_weights) {
  const gf_scales checked =
      scales != nullptr ? read_struct(scales, "an operand's gf_scales") : gf_scales{};
  refuse_weight_tables(checked, name);
  const Quant quant =
      scales != nullptr ? read_quant(checked.quant, "an operand's quant").quant : Quant{};
  const Tensor& tensor = call.ledger.add_input(
      call.reader.read(given, name, quant ? std::optional(quant.format) : std::nullopt));
  const Shape& shape = tensor.shape;
  Experts& experts = call.problem.experts;
  if (is_weights &&
      (shape.rank != (experts ? 3 : 2) || (experts && shape.sizes[0] != experts.count))) {
    refuse(name, " has shape ", shape, "; it must be [", experts ? join(experts.count, ", ") : "",
           call.problem.backward() && !quant ? "depth, width" : "width, depth",
           "]. A matrix for each expert goes with row_counts or row_offsets.");
  }
  if (shape.rank == 0) refuse(name, " has no axis; its last one must be the GEMM's depth.");
  if (!is_weights && experts.counts != nullptr)
    experts.capacity = capacity_of(tensor, experts.count);
  if (quant.format == Dtype::kE2M1) {
    fail(GF_UNSUPPORTED, name, " is FP4, which the kernels do not multiply. Dequantize it first.");
  }
  if (!quant) require_dtype(call, tensor.dtype, name);
  Tensor stored = tensor;
  const int last = shape.rank - 1;
  const bool transposed = is_weights && !quant && shape.width() > 1 &&
                          tensor.stride_bytes[last] != size_of(tensor.dtype) &&
                          tensor.stride_bytes[last - 1] == size_of(tensor.dtype);
  if (transposed) {
    std::swap(stored.shape.sizes[last], stored.shape.sizes[last - 1]);
    std::swap(stored.stride_bytes[last], stored.stride_bytes[last - 1]);
  }
  return {tensor,
          {plane_of(call, stored, *given, is_weights, call.to_all), tensor.dtype, transposed,
           quant ? read_factors(call, checked, quant, tensor, is_weights) : Factors{}}};
}

Checked<Plane> read_plane(GemmCall& call, const DLTensor* given, const char* name,
                          const Shape& shape, const Tensor& reference, const char* rule) {
  const Tensor tensor = call.reader.read(given, name);
  require_shape(tensor, shape, reference, rule);
  require_dtype(call, tensor.dtype, name);
  return {tensor, plane_of(call, tensor, *given, false, call.to_tiles)};
}

Checked<Result> read_result(GemmCall& call, const gf_output* pointer, const char* name,
                            const Shape& shape, const Tensor& reference, const char* rule) {
  const gf_output given = read_struct(pointer, name);
  refuse_zero_points(given.zero_point, name);
  if (given.quant == nullptr) {
    refuse_stray_scales(given, name);
    const auto [tensor, plane] = read_plane(call, given.data, name, shape, reference, rule);
    return {tensor, {plane}};
  }
  if (call.problem.backward()) {
    fail(GF_UNSUPPORTED, name, " has a quant, but only the forward GEMM quantizes its results. ",
         "Use gf_quantize afterwards.");
  }
  const CheckedQuant checked = read_quant(given.quant, "an output's quant");
  if (!call.problem.fp8() || !epilogue_writes(given, checked.quant)) {
    call.to_all.note(
        name, call.problem.fp8()
                  ? " has a recipe that the epilogue cannot write. It writes "
                    "row-wise FP8, in 1 x 128 blocks or with a given scale."
                  : " has a quant, but only the GEMM of FP8 operands quantizes its results.");
    enter_unchecked(call, given, name);
    return {};
  }
  Checked<Result> result{{.name = name, .shape = shape}};
  result.view.quant = checked.quant;
  read_result_scales(call, given, result.tensor, result.view);
  require_dtype(call, checked.round_to.value_or(Dtype::kF32), "an output's quant.round_to");
  result.tensor = call.reader.read(given.data, name, checked.quant.format);
  require_shape(result.tensor, shape, reference, rule);
  static_cast<Plane&>(result.view) =
      plane_of(call, result.tensor, *given.data, false, call.to_tiles);
  return result;
}

}  // namespace gatefuse
