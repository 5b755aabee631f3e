// The copies and loads that stage weights, as the PTX manual defines them.
#pragma once

#include "cuda/ptx/memory.cuh"

namespace gatefuse::ptx {

inline uint32_t first_place() { return 0; }

template <class T>
T* at_place(uint32_t place) {
  return reinterpret_cast<T*>(emulator::shared_memory + place);
}

template <bool kNeighbours>
void stage_if(uint32_t place, const void* source, bool wanted) {
  alignas(16) static constexpr std::byte kZeros[16] = {};
  copy_async(at_place<void>(place), wanted ? source : kZeros);
}

template <int kBytes>
uint32_t load_with_neighbours(const void* address) {
  uint32_t value = 0;
  load_global<kBytes>(address, &value);
  return value;
}

}  // namespace gatefuse::ptx
