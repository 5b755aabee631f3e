// Checks the tensors of quantized weights, and makes Weights of them. Only shapes, types and
// strides count here: the caller checks the addresses of those that it will use.
#pragma once

#include "core/array.hpp"
#include "core/decode/weights.hpp"

namespace gatefuse {

// What messages call those tensors.
struct WeightNames {
  const char *codes, *quant, *scale, *global_scale, *zero_point, *codebook, *values, *scale_values,
      *scale_factors, *scale_offset;
};

#define GF_WEIGHT_NAMES(name)                                                     \
  {                                                                               \
    name, name ".quant", name ".scale", name ".global_scale", name ".zero_point", \
        name ".codebook", name ".codebook.values", name ".codebook.scale_values", \
        name ".codebook.scale_factors", name ".codebook.scale_offset"             \
  }

struct NamedTensor {
  const DLTensor* tensor;
  const char* name;
};

// All of a weight's tensors but its codes. Those that it lacks are null.
using WeightTables = std::array<NamedTensor, 7>;
WeightTables tables_of(const gf_scales& scales, const WeightNames& names);

class WeightReader {
 public:
  WeightReader(TensorReader& reader, const DLTensor* codes, const gf_scales& scales,
               const WeightNames& names);

  // In bytes.
  [[nodiscard]] const Tensor& codes() const { return codes_; }

  [[nodiscard]] int64_t bytes_of(int64_t columns) const {
    return ceil_div<int64_t>(columns * bits_per_value(weights_.format), 8);
  }

  // Once the codes are known to be one matrix or a stack, with that many values in a row.
  Weights read(int64_t columns);

 private:
  void read_format();
  GroupTable read_table(const Tensor& tensor, const DLTensor* given, int line_shift, bool may_span,
                        const char* rule) const;
  void read_global_scale();
  void read_zero_points();
  void read_codebook(int64_t columns);
  const std::byte* read_vector(const DLTensor* given, const char* name, Dtype dtype, int64_t size,
                               const char* rule) const;

  TensorReader& reader_;
  const DLTensor* given_codes_;
  const gf_scales& given_;
  const WeightNames& names_;
  Quant quant_;
  Tensor codes_;
  Weights weights_;
  int64_t groups_ = 0;
};

// As nn.Linear holds them.
Weights plain_weights(const Array& array);

}  // namespace gatefuse
