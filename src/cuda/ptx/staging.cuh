// Brings weights that are read once into shared memory.
#pragma once

#include <cstdint>

namespace gatefuse::ptx {

// A place is an address in shared memory. It takes one register, and its low bits can be permuted.
__device__ __forceinline__ unsigned char* shared_lines() {
  extern __shared__ __align__(128) unsigned char lines[];
  return lines;
}

__device__ __forceinline__ uint32_t first_place() {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_lines()));
}

template <class T>
__device__ __forceinline__ T* at_place(uint32_t place) {
  return reinterpret_cast<T*>(shared_lines() + (place - first_place()));
}

// As copy_if, but with kNeighbours all the 256 bytes around the source come into L2, and without
// it no others do.
template <bool kNeighbours>
__device__ __forceinline__ void stage_if(uint32_t place, const void* source, bool wanted) {
#define GF_COPY(hint)                                                                         \
  asm volatile("{ .reg .pred clear; setp.eq.u32 clear, %2, 0; cp.async.cg.shared.global" hint \
               " [%0], [%1], 16, clear; }" ::"r"(place),                                      \
               "l"(source), "r"(static_cast<uint32_t>(wanted))                                \
               : "memory")
  if constexpr (kNeighbours) {
    GF_COPY(".L2::256B");
  } else {
    GF_COPY("");
  }
#undef GF_COPY
}

// One value of up to four bytes, whose neighbours come into L2 with it.
template <int kBytes>
__device__ __forceinline__ uint32_t load_with_neighbours(const void* address) {
  uint32_t value;
  if constexpr (kBytes == 4) {
    asm volatile("ld.global.L2::256B.b32 %0, [%1];" : "=r"(value) : "l"(address));
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.global.L2::256B.u16 %0, [%1];" : "=r"(value) : "l"(address));
  } else {
    static_assert(kBytes == 1);
    asm volatile("ld.global.L2::256B.u8 %0, [%1];" : "=r"(value) : "l"(address));
  }
  return value;
}

}  // namespace gatefuse::ptx
