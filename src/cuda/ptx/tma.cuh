// Hopper's TMA: boxes of a four-axis tensor, between global and shared memory. A copy to shared
// memory counts its bytes at `barrier`, and fills what lies past an edge with zeros.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace gatefuse::ptx {

inline constexpr uint16_t kBothBlocks = 3;

// Not an array: in a conditional, nvcc 13 leaves what an initializer omits of one undefined.
struct Corner {
  uint32_t column;
  uint32_t row;
  uint32_t third = 0;
  uint32_t fourth = 0;
};

// True in one lane of the warp, which all must call it.
__device__ __forceinline__ bool is_elected() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected != 0;
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ __forceinline__ void copy_box(uint32_t target, const CUtensorMap& map, Corner corner,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target),
      "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.third), "r"(corner.fourth),
      "r"(barrier)
      : "memory");
}

// The same, to those addresses in both blocks of a cluster of two.
__device__ __forceinline__ void copy_box_to_pair(uint32_t target, const CUtensorMap& map,
                                                 Corner corner, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.third), "r"(corner.fourth),
      "r"(barrier), "h"(kBothBlocks)
      : "memory");
}

// Starts a copy to global memory, which leaves out what lies past an edge.
__device__ __forceinline__ void store_box(uint32_t source, const CUtensorMap& map, Corner corner) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
          source),
      "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.third), "r"(corner.fourth)
      : "memory");
}

// Makes a group of this thread's stores since the last one.
__device__ __forceinline__ void commit_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns once all of its groups have read their shared memory.
__device__ __forceinline__ void wait_for_stores_to_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// A run of bytes, to those addresses in both blocks of a cluster of two. Its addresses and its
// length are multiples of 16.
__device__ __forceinline__ void copy_run_to_pair(uint32_t target, const void* source,
                                                 uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier), "h"(kBothBlocks)
      : "memory");
}

}  // namespace gatefuse::ptx
