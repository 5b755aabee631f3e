// The vector loops, compiled for each instruction set, as plain function pointers.
#pragma once

#include <array>

#include "core/elementwise/problem.hpp"
#include "cpu/decode/loops.hpp"
#include "cpu/quantize/loops.hpp"

namespace gatefuse::cpu {

// Adjacent elements of one type. Absent operands are null.
struct Strip {
  std::array<std::byte*, kOperandCount> data;
  int64_t count;
  Params params;
  bool bypass_caches;                   // needs outputs on a multiple of kVectorAlignment
  std::array<int64_t, kY> ahead_bytes;  // how far on to prefetch each input
};

inline constexpr int kVectorAlignment = 64;

// How far to prefetch along a row; the `cpu` benchmark chose it.
inline constexpr int kAheadBytes = 512;

// Loops take counts that are multiples of this.
inline constexpr int kStep = 64;

using ActivateLoop = void (*)(const Strip& strip);
using ConvertLoop = void (*)(const std::byte* source, std::byte* target, int64_t count);

struct Loops {
  const char* target;
  ActivateLoop (*activate)(int activation, Direction direction, Dtype dtype);
  ConvertLoop (*to_f32)(Dtype dtype);
  ConvertLoop (*from_f32)(Dtype dtype);
  const QuantizeLoops& (*quantize)(Dtype dtype, Dtype format);
  const DecodeLoops& (*decode)(Format format);
};

// The loops of the best instruction set that this CPU has, or of $GATEFUSE_CPU_TARGET. Fails if
// that names none of them.
const Loops& loops();

}  // namespace gatefuse::cpu
