#include "core/quantize/quant_arguments.hpp"

#include <algorithm>
#include <cmath>

#include "core/abi_struct.hpp"
#include "core/overlap.hpp"

namespace gatefuse {
namespace {

// Indexed by the enums of the C ABI.
constexpr const char* kRecipeNames[] = {"", "tensor", "token", "block", "mx", "nvfp4"};
constexpr const char* kFormatNames[] = {"", "e4m3", "e5m2", "e2m1", "int8"};
constexpr Dtype kFormats[] = {Dtype::kE4M3, Dtype::kE4M3, Dtype::kE5M2, Dtype::kE2M1, Dtype::kInt8};
constexpr const char* kLayoutNames[] = {"compact",  "mn_major", "packed_ue8m0",
                                        "swizzled", "padded",   "grouped_swizzled"};

void require_range(int32_t value, int32_t first, int32_t last, const char* name,
                   const char* field) {
  if (value < first || value > last) {
    refuse(name, ".", field, " is ", value, "; it must be a value of its enum, from ", first,
           " to ", last, ".");
  }
}

template <class... Parts>
[[noreturn]] void refuse_pairing(const gf_quant& given, const Parts&... parts) {
  fail(GF_UNSUPPORTED, "the ", kRecipeNames[given.recipe], " recipe cannot ", parts...);
}

void read_format(const gf_quant& given, Quant& quant) {
  const bool nvfp4 = quant.recipe == Recipe::kNvfp4;
  quant.format = nvfp4 && given.format == GF_FORMAT_DEFAULT ? Dtype::kE2M1 : kFormats[given.format];
  const char* reason = nullptr;
  if (nvfp4 && quant.format != Dtype::kE2M1) {
    reason = "NVFP4 is always e2m1. For FP8 in small groups, use mx.";
  } else if (quant.format == Dtype::kE2M1 && !nvfp4 && quant.recipe != Recipe::kMx) {
    reason = "four bits need the small groups of mx or nvfp4.";
  } else if (quant.format == Dtype::kInt8 && quant.recipe != Recipe::kToken &&
             quant.recipe != Recipe::kBlock) {
    reason = "int8 goes with token or block, whose scales can carry a NaN for it.";
  }
  if (reason != nullptr)
    refuse_pairing(given, "have the dtype ", kFormatNames[given.format], ": ", reason);
  quant.largest = largest_of(quant.format);
  quant.inverse_largest = 1 / quant.largest;
}

void read_groups(const gf_quant& given, Quant& quant) {
  if (quant.recipe != Recipe::kBlock) {
    if (given.block_rows != 0 || given.block_columns != 0) {
      refuse_pairing(given, "take a block shape: its groups are fixed. Use the block recipe.");
    }
    if (quant.recipe == Recipe::kMx) quant.group_shift = 5, quant.scale_dtype = Dtype::kE8M0;
    if (quant.recipe == Recipe::kNvfp4) quant.group_shift = 4, quant.scale_dtype = Dtype::kE4M3;
    return;
  }
  const int32_t rows = given.block_rows != 0 ? given.block_rows : 1;
  const int32_t columns = given.block_columns != 0 ? given.block_columns : 128;
  if (!(columns == 128 && (rows == 1 || rows == 128)) && !(columns == 64 && rows == 1)) {
    refuse_pairing(given, "have blocks of ", rows, " x ", columns,
                   ". Choose 1 x 128, 1 x 64 or 128 x 128.");
  }
  quant.group_shift = columns == 128 ? 7 : 6;
  quant.line_shift = rows == 128 ? 7 : 0;
}

void read_scale_rule(const gf_quant& given, Quant& quant) {
  const bool mx = quant.recipe == Recipe::kMx;
  quant.pow2 = given.scale_rounding == GF_ROUND_POW2_UP && !mx;
  quant.ocp_floor = given.scale_rounding == GF_ROUND_OCP_FLOOR;
  if (quant.ocp_floor && !mx)
    refuse_pairing(given, "use the OCP floor rule, which is defined for mx.");
  if (given.min_scale != 0 && mx) refuse_pairing(given, "take a min_scale: it has no FP32 scale.");
  quant.min_scale = given.min_scale != 0 ? given.min_scale : FLT_MIN;
  if (!(quant.min_scale >= FLT_MIN && quant.min_scale <= 1 / FLT_MIN)) {
    refuse("min_scale is ", given.min_scale,
           "; it must be from 2^-126 to 2^126, so that it has a reciprocal.");
  }
}

void read_scale_layout(const gf_quant& given, Quant& quant) {
  quant.scale_layout = given.scale_layout;
  const bool row_blocks = quant.recipe == Recipe::kBlock && !quant.square();
  const auto require = [&](bool holds, const char* users) {
    if (holds) return;
    refuse_pairing(given, "have the scale layout ", kLayoutNames[given.scale_layout],
                   " here: it is for ", users, ".");
  };
  switch (static_cast<gf_scale_layout>(given.scale_layout)) {
    case GF_SCALES_COMPACT: break;
    case GF_SCALES_MN_MAJOR: require(row_blocks, "1 x 128 and 1 x 64 blocks"); break;
    case GF_SCALES_PACKED_UE8M0:
      require((row_blocks && quant.pow2) || quant.recipe == Recipe::kMx,
              "mx, and for 1 x 128 and 1 x 64 blocks with pow2");
      quant.scale_dtype = Dtype::kE8M0;
      break;
    case GF_SCALES_SWIZZLED:
    case GF_SCALES_GROUPED_SWIZZLED:
      require(quant.scale_dtype != Dtype::kF32, "mx and nvfp4");
      quant.scale_layout = GF_SCALES_SWIZZLED;
      quant.grouped = given.scale_layout == GF_SCALES_GROUPED_SWIZZLED;
      break;
    case GF_SCALES_PADDED: require(quant.square(), "128 x 128 blocks"); break;
  }
}

}  // namespace

CheckedQuant read_quant(const gf_quant* pointer, const char* name) {
  const gf_quant given = read_struct(pointer, name);
  require_range(given.recipe, GF_RECIPE_TENSOR, GF_RECIPE_NVFP4, name, "recipe");
  if (given.format == GF_FORMAT_INT4) {
    fail(GF_UNSUPPORTED, name, " is int4, which is only for weights: quantize them by themselves, ",
         "and pass them to a layer.");
  }
  if (given.format == GF_FORMAT_CODEBOOK)
    fail(GF_UNSUPPORTED, name, " has a codebook, which only the layers and gf_dequantize read.");
  require_range(given.format, GF_FORMAT_DEFAULT, GF_FORMAT_INT8, name, "format");
  require_range(given.scale_rounding, GF_ROUND_DEFAULT, GF_ROUND_OCP_FLOOR, name, "scale_rounding");
  require_range(given.scale_layout, GF_SCALES_COMPACT, GF_SCALES_GROUPED_SWIZZLED, name,
                "scale_layout");
  CheckedQuant result{{.recipe = static_cast<Recipe>(given.recipe)}, float_dtype(given.round_to)};
  const DLDataType round_to = given.round_to;
  if (!result.round_to && (round_to.code != 0 || round_to.bits != 0 || round_to.lanes != 0)) {
    refuse(name, ".round_to has the code ", int{round_to.code}, " and ", int{round_to.bits},
           " bits; it must be float32, float16, bfloat16 or all zero.");
  }
  read_format(given, result.quant);
  read_groups(given, result.quant);
  read_scale_rule(given, result.quant);
  read_scale_layout(given, result.quant);
  return result;
}

void refuse_zero_points(const DLTensor* given, const char* name) {
  if (given != nullptr) refuse(name, " has a zero_point, but only int4 has those. Leave it out.");
}

void refuse_shaping(const Quant& quant, const char* name) {
  if (!quant.pow2 && quant.min_scale == FLT_MIN) return;
  refuse(name,
         " is used as it is, but pow2 or min_scale is set, which shape a scale that is found. ",
         "Leave them out here; updating the scale takes them.");
}

void refuse_weight_tables(const gf_scales& given, const char* name) {
  refuse_zero_points(given.zero_point, name);
  if (given.codebook != nullptr)
    refuse(name, " has a codebook, but only the weights of a layer take one. Leave it out.");
}

ScaleGrid read_scale_grid(TensorReader& reader, const DLTensor* given, const char* name,
                          const Quant& quant, Extent extent, Tensor& tensor) {
  if (quant.recipe == Recipe::kTensor) {
    if (given != nullptr) refuse(name, " is given, but the tensor recipe has only a global scale.");
    return {};
  }
  const auto lines = ceil_div<int64_t>(extent.lines, int64_t{1} << quant.line_shift);
  const auto groups = ceil_div<int64_t>(extent.length, int64_t{1} << quant.group_shift);
  const int64_t bytes = size_of(quant.scale_dtype);
  const auto lines4 = round_up<int64_t>(lines, 4);
  const auto groups4 = round_up<int64_t>(groups, 4);

  ScaleGrid grid{.quad_stride = 4 * bytes, .group_stride = bytes};
  Dtype dtype = quant.scale_dtype;
  std::array<int64_t, 2> stored{lines, groups};
  const auto layout =
      quant.grouped ? GF_SCALES_GROUPED_SWIZZLED : static_cast<gf_scale_layout>(quant.scale_layout);
  switch (layout) {
    case GF_SCALES_COMPACT: grid.line_stride = groups * bytes; break;
    case GF_SCALES_PADDED:
      stored = {lines, groups4};
      grid.line_stride = groups4 * bytes;
      break;
    case GF_SCALES_MN_MAJOR:
      stored = {groups, lines4};
      grid = {.line_stride = 4, .quad_stride = 16 * lines4, .group_stride = 4 * lines4};
      break;
    case GF_SCALES_PACKED_UE8M0:
      stored = {groups4 / 4, lines4};
      dtype = Dtype::kInt32;
      grid = {.line_stride = 4, .quad_stride = 4 * lines4, .group_stride = 1};
      break;
    case GF_SCALES_SWIZZLED:
      stored = {round_up<int64_t>(lines, 128), groups4};
      grid = {.line_stride = 128 * groups4, .quad_stride = 512, .group_stride = 1};
      break;
    case GF_SCALES_GROUPED_SWIZZLED:
      if (extent.sorted_experts == 0) {
        refuse(name, " has the layout grouped_swizzled, which is for experts with row_offsets. ",
               "Pass those. Without them, and with row_counts, use swizzled.");
      }
      grid = {.quad_stride = 512, .group_stride = 1};
      if (extent.columnwise) {
        stored = {round_up<int64_t>(lines, 128), groups + 4 * extent.sorted_experts};
      } else {
        stored = {lines + 128 * extent.sorted_experts, groups4};
        grid.line_stride = 128 * groups4;
      }
      break;
  }
  const int64_t each = stored[0] * stored[1];
  tensor =
      reader.read_dense(given, name, dtype, extent.experts * each, extent.experts, " x [",
                        stored[0], ", ", stored[1], "] in the ", kLayoutNames[layout], " layout.");
  grid.data = tensor.data;
  grid.bytes = tensor.elements * size_of(dtype);
  grid.expert_stride = extent.experts > 1 ? each * size_of(dtype) : 0;
  grid.has_padding = each * size_of(dtype) != lines * groups * bytes;
  return grid;
}

ScaleUpdate read_scale_update(const ScaleUpdateArguments& arguments, TensorReader& reader) {
  const Quant quant = read_quant(arguments.quant, "quant").quant;
  if (!quant.has_global_scale()) {
    refuse_pairing(*arguments.quant, "be delayed: it has no global scale. Use tensor or nvfp4.");
  }
  if (std::abs(int64_t{arguments.margin}) > 64) {
    refuse("margin is ", arguments.margin, "; it is an exponent, and must be from -64 to 64.");
  }
  const Shape shape = reader.read(arguments.history, "history", Dtype::kF32).shape;
  if (shape.width() == 0)
    refuse("history has shape ", shape, "; its last axis needs at least one step.");
  const auto read = [&](const DLTensor* given, const char* name, int64_t elements) {
    return reader.read_dense(given, name, Dtype::kF32, elements, "one for each row of history.");
  };
  const Tensor tensors[] = {read(arguments.scale, "scale", shape.rows()),
                            read(arguments.amax, "amax", shape.rows()),
                            read(arguments.history, "history", shape.rows() * shape.width())};
  for (int i = 0; i < 3 && !reader.planning(); ++i) require_apart(tensors[i], tensors[(i + 1) % 3]);
  const auto floats = [&](int i) { return reinterpret_cast<float*>(tensors[i].data); };
  return {floats(0),
          floats(1),
          floats(2),
          shape.rows(),
          shape.width(),
          quant,
          std::ldexp(1.0f, arguments.margin)};
}

}  // namespace gatefuse
