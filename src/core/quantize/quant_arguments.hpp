// Checks a gf_quant, and the tensors whose sizes follow from one.
#pragma once

#include "core/quantize/scale_update.hpp"
#include "core/tensor.hpp"

namespace gatefuse {

struct CheckedQuant {
  Quant quant;
  std::optional<Dtype> round_to;
};

CheckedQuant read_quant(const gf_quant* given, const char* name);

// Only weights have them. `name` is their tensor's.
void refuse_zero_points(const DLTensor* given, const char* name);
void refuse_weight_tables(const gf_scales& given, const char* name);

// For a scale that the caller gives.
void refuse_shaping(const Quant& quant, const char* name);

// The values that a grid of scales covers.
struct Extent {
  int64_t experts;  // each has a grid of its own
  int64_t lines;
  int64_t length;
  int64_t sorted_experts = 0;  // those of row_offsets, which share one grid
  bool columnwise = false;
};

// Sets `tensor`, which stays absent for a recipe that has only a global scale.
ScaleGrid read_scale_grid(TensorReader& reader, const DLTensor* given, const char* name,
                          const Quant& quant, Extent extent, Tensor& tensor);

struct ScaleUpdateArguments {
  const DLTensor* scale;
  const DLTensor* amax;
  const DLTensor* history;
  const gf_quant* quant;
  int32_t margin;
};

ScaleUpdate read_scale_update(const ScaleUpdateArguments& arguments, TensorReader& reader);

}  // namespace gatefuse
