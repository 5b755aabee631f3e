// The copies and loads that stage weights, as the PTX manual defines them.
#pragma once

#include "cuda/ptx/memory.cuh"

namespace gatefuse::ptx {

inline uint32_t settled(uint32_t value) { return value; }

inline uint32_t first_place() { return 0; }

template <class T>
T* at_place(uint32_t place) {
  return reinterpret_cast<T*>(emulator::shared_memory + place);
}

template <bool kNeighbours>
void copy_or_clear(uint32_t place, const void* source, bool wanted) {
  alignas(16) static constexpr std::byte kZeros[16] = {};
  copy_async(at_place<void>(place), wanted ? source : kZeros);
}

// A GPU would forgive an address outside the tensor, but ASan does not.
inline void prefetch(const void* address) {
  [[maybe_unused]] const char byte = *static_cast<const volatile char*>(address);
}

template <int kBytes>
uint32_t load_with_neighbours(const void* address) {
  uint32_t value = 0;
  load_global<kBytes>(address, &value);
  return value;
}

template <bool kTransposed>
void load_squares(uint32_t own, uint32_t* words) {
  require_aligned(at_place<void>(own), 16);
  const unsigned lane = threadIdx.x % 32;
  for (unsigned square = 0; square < 4; ++square) {
    uint16_t pair[2];
    for (unsigned i = 0; i < 2; ++i) {
      const unsigned along = lane % 4 * 2 + i;
      const uint32_t start = emulator::shuffle(own, 8 * square + (kTransposed ? along : lane / 4));
      std::memcpy(pair + i, emulator::shared_memory + start + 2 * (kTransposed ? lane / 4 : along),
                  2);
    }
    std::memcpy(words + square, pair, 4);
  }
}

}  // namespace gatefuse::ptx
