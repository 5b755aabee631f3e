// The vector loops, compiled for each instruction set, as plain function pointers.
#pragma once

#include "core/quant.hpp"

namespace gatefuse::cpu {

// Adjacent elements of one type. Absent operands are null.
struct Strip {
  std::array<std::byte*, kOperandCount> data;
  int64_t count;
  Params params;
  bool bypass_caches;  // needs outputs on a multiple of kVectorAlignment
};

inline constexpr int kVectorAlignment = 64;

// Loops take counts that are multiples of this.
inline constexpr int kStep = 64;

using ActivateLoop = void (*)(const Strip& strip);
using ConvertLoop = void (*)(const std::byte* source, std::byte* target, int64_t count);

struct Loops {
  const char* target;
  ActivateLoop (*activate)(int activation, Direction direction, Dtype dtype);
  ConvertLoop (*to_f32)(Dtype dtype);
  ConvertLoop (*from_f32)(Dtype dtype);

  // The quantizer's loops read F32, F16 or BF16 values. Counts and groups are multiples of 16.

  // The largest magnitude in each group.
  void (*group_amaxes)(const std::byte* values, Dtype dtype, int count, int group, Amax* amaxes);
  // cast(value * its group's multiplier), one code in each byte. Without NaN, FP4 and int8 give 0.
  void (*encode)(const std::byte* values, Dtype dtype, int count, int group,
                 const float* multipliers, Dtype format, std::byte* codes);
  // Turns 16 columns of a tile of 128 x 128 values into 16 rows of 128.
  void (*transpose)(const std::byte* first_column, Dtype dtype, std::byte* rows);
};

// The loops of the best instruction set that this CPU has, or of $GATEFUSE_CPU_TARGET. Fails if
// that names none of them.
const Loops& loops();

}  // namespace gatefuse::cpu
