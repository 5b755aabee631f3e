// Quantized weights for tests: their tensors, and their values from the formats' definitions.
#pragma once

#include <array>
#include <optional>
#include <ostream>

#include "../core/guarded_tensor.hpp"

enum class ZeroPoints : uint8_t { kNone, kBytes, kWords };

struct Scheme {
  int bits() const { return format == GF_FORMAT_E2M1 || format == GF_FORMAT_INT4 ? 4 : 8; }
  bool has_byte_scales() const { return recipe == GF_RECIPE_MX || recipe == GF_RECIPE_NVFP4; }

  const char* name;
  gf_recipe recipe;
  gf_format format;
  int32_t block_columns = 0;
  DLDataType scale_dtype = gf::kF32;  // unless they are bytes
  ZeroPoints zero_points = ZeroPoints::kNone;
  int32_t block_rows = 0;
  bool shared = false;  // all experts have one table of scales, and one global scale
};

inline std::ostream& operator<<(std::ostream& stream, const Scheme& scheme) {
  return stream << scheme.name;
}

inline constexpr Scheme kTensorFp8{"FP8, tensor", GF_RECIPE_TENSOR, GF_FORMAT_E4M3};
inline constexpr Scheme kChannelFp8{"FP8, channel", GF_RECIPE_TOKEN, GF_FORMAT_E4M3, 0, gf::kBF16};
inline constexpr Scheme kBlockFp8{
    "FP8, 128x128", GF_RECIPE_BLOCK, GF_FORMAT_E4M3, 128, gf::kF32, ZeroPoints::kNone, 128};
inline constexpr Scheme kMxFp8{"MXFP8", GF_RECIPE_MX, GF_FORMAT_E4M3};
inline constexpr Scheme kE5M2{"E5M2, 64", GF_RECIPE_BLOCK, GF_FORMAT_E5M2, 64};
inline constexpr Scheme kInt8{"int8, channel", GF_RECIPE_TOKEN, GF_FORMAT_INT8, 0, gf::kF16};
inline constexpr Scheme kBlockInt8{"int8, 32", GF_RECIPE_BLOCK, GF_FORMAT_INT8, 32};
inline constexpr Scheme kMxFp4{"MXFP4", GF_RECIPE_MX, GF_FORMAT_E2M1};
inline constexpr Scheme kNvFp4{"NVFP4", GF_RECIPE_NVFP4, GF_FORMAT_E2M1};
inline constexpr Scheme kInt4{"int4, 32", GF_RECIPE_BLOCK, GF_FORMAT_INT4, 32, gf::kBF16};
inline constexpr Scheme kInt4Bytes{
    "int4, 32, zero points", GF_RECIPE_BLOCK, GF_FORMAT_INT4, 32, gf::kF32, ZeroPoints::kBytes};
inline constexpr Scheme kInt4Words{"int4, 128, packed zero points",
                                   GF_RECIPE_BLOCK,
                                   GF_FORMAT_INT4,
                                   128,
                                   gf::kF16,
                                   ZeroPoints::kWords};
inline constexpr Scheme kChannelInt4{
    "int4, channel, zero points", GF_RECIPE_TOKEN, GF_FORMAT_INT4, 0, gf::kF32, ZeroPoints::kBytes};
inline constexpr std::array kSchemes{kTensorFp8, kChannelFp8,  kBlockFp8, kMxFp8, kE5M2,
                                     kInt8,      kMxFp4,       kNvFp4,    kInt4,  kInt4Bytes,
                                     kInt4Words, kChannelInt4, kBlockInt8};

// [rows, columns], or a stack of them. A `row` counts through all experts.
class QuantizedWeights {
 public:
  // Random, with finite values near 1 / sqrt(columns), which FP32 holds exactly.
  QuantizedWeights(const Scheme& scheme, std::vector<int64_t> shape, DLDevice device,
                   unsigned seed = 0, Strides code_strides = Strides::kDense);
  QuantizedWeights(const QuantizedWeights&) = delete;

  int64_t rows() const { return experts_ * rows_; }
  int64_t columns() const { return shape.back(); }
  int64_t group_size() const;

  unsigned code(int64_t row, int64_t column) const;
  int zero_point_of(int64_t row, int64_t column) const;
  double scale_of(int64_t row, int64_t column) const;
  double value(int64_t row, int64_t column) const;

  // These take the place of a value. A scale of byte type is given as that byte.
  void set_code(int64_t row, int64_t column, unsigned code);
  void set_scale(int64_t row, int64_t column, double value);
  void set_zero_point(int64_t row, int64_t column, unsigned value);
  void fill(unsigned code, double scale_value);

  std::vector<std::vector<std::byte>> memory() const;

  const Scheme scheme;
  const std::vector<int64_t> shape;
  GuardedTensor codes;
  std::optional<GuardedTensor> scale;
  std::optional<GuardedTensor> global_scale;
  std::optional<GuardedTensor> zero_point;
  gf::Quant quant;
  gf_scales scales{sizeof(gf_scales)};

 private:
  std::vector<int64_t> table_shape(int64_t rows_per_line, bool shared) const;
  int64_t table_index(const GuardedTensor& table, int64_t rows_per_line, int64_t row,
                      int64_t column) const;
  int64_t rows_per_scale() const { return std::max(scheme.block_rows, 1); }
  int64_t rows_per_zero_point() const { return scheme.zero_points == ZeroPoints::kWords ? 8 : 1; }
  double unscaled(unsigned code) const;
  void randomize(unsigned seed);

  int64_t experts_;
  int64_t rows_;
};

// Weights in which row r has the code r % codes at one place and the code 0 at the others. Then
// r / codes is its scale byte or its zero point, if the scheme has such. Values that are beyond
// FP32 are left out.
std::unique_ptr<QuantizedWeights> every_code(const Scheme& scheme, DLDevice device);

// The same value, or both NaN.
inline bool is_same(double a, double b) { return a == b || (a != a && b != b); }
