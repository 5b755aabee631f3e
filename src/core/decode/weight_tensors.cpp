#include "core/decode/weight_tensors.hpp"

#include <bit>
#include <utility>

#include "core/abi_struct.hpp"
#include "core/quantize/quant_arguments.hpp"

namespace gatefuse {
namespace {

constexpr int32_t kLeastGroup = 32;

Format weight_format(Dtype dtype) {
  if (is_plain(dtype)) return static_cast<Format>(dtype);
  if (dtype == Dtype::kE4M3) return Format::kE4M3;
  if (dtype == Dtype::kE5M2) return Format::kE5M2;
  return dtype == Dtype::kE2M1 ? Format::kE2M1 : Format::kInt8;
}

static_assert(static_cast<int>(Format::kF16) == static_cast<int>(Dtype::kF16) &&
              static_cast<int>(Format::kBF16) == static_cast<int>(Dtype::kBF16));

void require_dense_rows(const Tensor& tensor) {
  const int64_t stride = tensor.stride_bytes[tensor.shape.rank - 1] / size_of(tensor.dtype);
  if (tensor.elements == 0 || tensor.shape.width() == 1 || stride == 1) return;
  refuse(tensor.name, " has the stride ", stride, " on the last axis of shape ", tensor.shape,
         "; its rows must be dense. Pass a contiguous tensor.");
}

Weights placed(const Array& array) {
  const int bytes = size_of(array.dtype());
  return {address_of(array), array.rank() == 3 ? array.stride(0) * bytes : 0,
          array.stride(-2) * bytes, array.stride(-1) * bytes};
}

}  // namespace

WeightTables tables_of(const gf_scales& scales, const WeightNames& names) {
  const gf_codebook codebook =
      scales.codebook != nullptr ? read_struct(scales.codebook, names.codebook) : gf_codebook{};
  return {{{scales.scale, names.scale},
           {scales.global_scale, names.global_scale},
           {scales.zero_point, names.zero_point},
           {codebook.values, names.values},
           {codebook.scale_values, names.scale_values},
           {codebook.scale_factors, names.scale_factors},
           {codebook.scale_offset, names.scale_offset}}};
}

Weights plain_weights(const Array& array) {
  Weights weights = placed(array);
  weights.format = weight_format(array.dtype());
  return weights;
}

WeightReader::WeightReader(TensorReader& reader, const DLTensor* codes, const gf_scales& scales,
                           const WeightNames& names)
    : reader_(reader), given_codes_(codes), given_(scales), names_(names) {
  if (scales.columnwise != 0)
    refuse(names.codes, " is column-wise, but weights are quantized along their rows.");
  read_format();
  codes_ = reader.describe(codes, names.codes, quant_.format);
}

// Weights have the recipes of activations, and beside them int4, codebooks and wider groups.
void WeightReader::read_format() {
  gf_quant given = read_struct(given_.quant, names_.quant);
  const bool int4 = given.format == GF_FORMAT_INT4;
  if (int4 && given.recipe != GF_RECIPE_TOKEN && given.recipe != GF_RECIPE_BLOCK)
    fail(GF_UNSUPPORTED, names_.codes, " is int4, which goes with the token or the block recipe.");
  const bool codebook = given.format == GF_FORMAT_CODEBOOK;
  if (codebook && given.recipe != GF_RECIPE_BLOCK)
    fail(GF_UNSUPPORTED, names_.codes, " has a codebook, which goes with the block recipe.");
  if (!codebook && given_.codebook != nullptr)
    refuse(names_.codebook, " is given, but the format is not GF_FORMAT_CODEBOOK. Leave it out.");
  if (given.scale_layout != GF_SCALES_COMPACT) {
    fail(GF_UNSUPPORTED, names_.scale,
         " has a GEMM's own layout, but the scales of weights must be compact.");
  }
  const bool own_format = int4 || codebook;
  int32_t group = 0;
  if (given.recipe == GF_RECIPE_BLOCK && (own_format || given.block_rows <= 1)) {
    group = given.block_columns != 0 ? std::exchange(given.block_columns, 0) : 128;
    if (given.block_rows > 1 || group < kLeastGroup || !std::has_single_bit<uint32_t>(group)) {
      fail(GF_UNSUPPORTED, names_.codes, " has blocks of ", std::max(given.block_rows, 1), " x ",
           group, "; they must be 1 x a power of two from ", kLeastGroup, " up",
           own_format ? "." : ", or 128 x 128.");
    }
  }
  if (own_format) given.format = GF_FORMAT_INT8;
  given.struct_size = sizeof(given);
  quant_ = read_quant(&given, names_.quant).quant;
  weights_.format = int4       ? Format::kInt4
                    : codebook ? Format::kCodebook
                               : weight_format(quant_.format);
  weights_.group_shift = group != 0 ? std::countr_zero<uint32_t>(group) : quant_.group_shift;
}

// With `may_span`, one table may cover the rows of all experts.
GroupTable WeightReader::read_table(const Tensor& tensor, const DLTensor* given, int line_shift,
                                    bool may_span, const char* rule) const {
  const Shape& codes = codes_.shape;
  const int64_t rows = codes.sizes[codes.rank - 2];
  const auto lines = [&](int64_t count) { return ceil_div(count, int64_t{1} << line_shift); };
  Shape wanted = codes.with_width(groups_);
  wanted.sizes[wanted.rank - 2] = lines(rows);
  const Shape spanning = may_span ? shape_of({lines(codes.rows()), groups_}) : wanted;
  if (tensor.shape != wanted && tensor.shape != spanning) {
    refuse(tensor.name, " has shape ", tensor.shape, "; it must be ", wanted,
           spanning != wanted ? join(" or ", spanning) : "", ": ", rule, " of ", names_.codes, ".");
  }
  require_dense_rows(tensor);
  const Weights table = placed(Array(given));
  return {table.data,
          table.expert_stride,
          table.row_stride,
          static_cast<uint32_t>(tensor.shape.rank < codes.rank ? rows : 0),
          static_cast<uint8_t>(line_shift),
          tensor.dtype};
}

void WeightReader::read_global_scale() {
  if (!quant_.has_global_scale()) {
    if (given_.global_scale == nullptr) return;
    refuse(names_.global_scale,
           " is given, but only the tensor and nvfp4 recipes have one. Leave it out.");
  }
  const Tensor tensor = reader_.describe(given_.global_scale, names_.global_scale);
  const int64_t experts = codes_.shape.rank == 3 ? codes_.shape.sizes[0] : 1;
  if (tensor.elements != 1 && tensor.elements != experts) {
    refuse(tensor.name, " has shape ", tensor.shape, "; it must be one value",
           experts != 1 ? join(", or [", experts, "]: one for each expert.") : ".");
  }
  TensorReader::require_dense(tensor);
  weights_.global_scales = {.data = address_of(Array(given_.global_scale)),
                            .expert_stride = tensor.elements > 1 ? size_of(tensor.dtype) : 0,
                            .dtype = tensor.dtype};
}

void WeightReader::read_zero_points() {
  if (given_.zero_point == nullptr) return;
  if (weights_.format != Format::kInt4)
    refuse(names_.zero_point, " is given, but only int4 has zero points. Leave it out.");
  const bool words = given_.zero_point->dtype.bits == 32;
  const Tensor tensor =
      reader_.describe(given_.zero_point, names_.zero_point, words ? Dtype::kInt32 : Dtype::kInt8);
  weights_.zero_points =
      read_table(tensor, given_.zero_point, words ? 3 : 0, !words,
                 words ? "an int32 for each group of eight rows" : "a byte for each group");
}

const std::byte* WeightReader::read_vector(const DLTensor* given, const char* name, Dtype dtype,
                                           int64_t size, const char* rule) const {
  const Tensor tensor = reader_.describe(given, name, dtype);
  if (tensor.elements != size)
    refuse(name, " has shape ", tensor.shape, "; it must be [", size, "]: ", rule, ".");
  TensorReader::require_dense(tensor);
  return address_of(Array(given));
}

void WeightReader::read_codebook(int64_t columns) {
  const Shape& shape = codes_.shape;
  if (shape.rank != 2 || columns % 2 != 0) {
    fail(GF_UNSUPPORTED, names_.codes, " has shape ", shape, " for ", columns,
         " inputs; with a codebook it must be one matrix, whose rows are whole bytes.");
  }
  const gf_codebook given = read_struct(given_.codebook, names_.codebook);
  const auto floats = [&](const DLTensor* tensor, const char* name, int64_t size,
                          const char* rule) {
    return reinterpret_cast<const float*>(read_vector(tensor, name, Dtype::kF32, size, rule));
  };
  const bool nested = any_given(given.scale_values, given.scale_factors, given.scale_offset);
  const int64_t blocks = ceil_div(shape.rows() * columns, int64_t{1} << weights_.group_shift);
  Codebook& codebook = weights_.codebook;
  codebook.columns = static_cast<uint32_t>(columns);
  codebook.values = floats(given.values, names_.values, Codebook::kCodes, "a value for each code");
  codebook.scales = read_vector(given_.scale, names_.scale, nested ? Dtype::kInt8 : Dtype::kF32,
                                blocks, "a scale for each block");
  if (!nested) return;
  codebook.scale_values =
      floats(given.scale_values, names_.scale_values, 256, "a value for each byte");
  codebook.scale_factors = floats(given.scale_factors, names_.scale_factors,
                                  ceil_div<int64_t>(blocks, Codebook::kScalesPerFactor),
                                  "a factor for every 256 scales");
  codebook.scale_offset = floats(given.scale_offset, names_.scale_offset, 1, "one value");
}

Weights WeightReader::read(int64_t columns) {
  require_dense_rows(codes_);
  const Weights memory = placed(Array(given_codes_));
  weights_.data = memory.data;
  weights_.expert_stride = memory.expert_stride;
  weights_.row_stride = memory.row_stride;

  const int64_t group = int64_t{1} << weights_.group_shift;
  groups_ = ceil_div(columns, group);
  if (weights_.format == Format::kInt4 && quant_.has_groups() && columns % group != 0) {
    refuse(names_.codes, " has rows of ", columns, " values, which its groups of ", group,
           " do not divide; they must have a multiple of ", group, ", such as ", groups_ * group,
           ". Choose a smaller group.");
  }
  if (weights_.format == Format::kCodebook) {
    read_codebook(columns);
  } else if (quant_.recipe != Recipe::kTensor) {
    const bool floats = quant_.scale_dtype == Dtype::kF32;
    const Tensor scale = reader_.describe(
        given_.scale, names_.scale, floats ? std::nullopt : std::optional(quant_.scale_dtype));
    weights_.scales =
        read_table(scale, given_.scale, quant_.line_shift, true, "a scale for each group");
  } else if (given_.scale != nullptr) {
    refuse(names_.scale, " is given, but the tensor recipe has only a global scale.");
  }
  read_global_scale();
  read_zero_points();
  return weights_;
}

}  // namespace gatefuse
