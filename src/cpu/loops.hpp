// The vector loops, compiled for each instruction set, as plain function pointers.
#pragma once

#include "core/problem.hpp"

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
};

// The loops of the best instruction set that this CPU has, or of $GATEFUSE_CPU_TARGET. Fails if
// that names none of them.
const Loops& loops();

}  // namespace gatefuse::cpu
