// What keeps the compiler from moving a value's register, or its use.
#pragma once

#include <cstdint>

namespace gatefuse::ptx {

// A copy that the compiler must make here. It cannot turn that into a choice among many values, nor
// keep the value's terms, in more registers, and add them up again at each use.
__device__ __forceinline__ float moved(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

__device__ __forceinline__ uint32_t moved(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace gatefuse::ptx
