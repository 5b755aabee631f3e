// Brings weights that are read once into shared memory, and from there into a multiply's registers.
#pragma once

#include <cstdint>

namespace gatefuse::ptx {

// A value that the compiler must keep whole. Otherwise it keeps its terms, in more registers, and
// adds them up again at each use.
__device__ __forceinline__ uint32_t settled(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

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

// As copy_async. Unless `wanted`, it reads nothing and writes zeros. With kNeighbours, all the 256
// bytes around the source come into L2.
template <bool kNeighbours>
__device__ __forceinline__ void copy_or_clear(uint32_t place, const void* source, bool wanted) {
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

// Brings a line into L2. That is coherent, so another kernel may still be writing there.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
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

// Four 8 x 8 matrices of 16-bit values, a word of each for every lane. Lane 8m + r points to row r
// of matrix m, in shared memory.
template <bool kTransposed>
__device__ __forceinline__ void load_squares(uint32_t shared, uint32_t* words) {
#define GF_LDMATRIX(option)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])             \
               : "r"(shared)                                                                \
               : "memory")
  if constexpr (kTransposed) {
    GF_LDMATRIX(".trans");
  } else {
    GF_LDMATRIX("");
  }
#undef GF_LDMATRIX
}

}  // namespace gatefuse::ptx
