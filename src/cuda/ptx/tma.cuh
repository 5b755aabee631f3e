// Hopper's TMA: boxes of a four-axis tensor, from global to shared memory. A copy
// counts its bytes at `barrier`, and fills what lies past an edge with zeros.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace gatefuse::ptx {

struct Corner {
  uint32_t column;
  uint32_t row;
  uint32_t outer[2];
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
      "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.outer[0]), "r"(corner.outer[1]),
      "r"(barrier)
      : "memory");
}

// The same, to those addresses in both blocks of a cluster of two.
__device__ __forceinline__ void copy_box_to_pair(uint32_t target, const CUtensorMap& map,
                                                 Corner corner, uint32_t barrier) {
  constexpr uint16_t kBothBlocks = 3;
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.outer[0]), "r"(corner.outer[1]),
      "r"(barrier), "h"(kBothBlocks)
      : "memory");
}

// A run of bytes. Its addresses and its length are multiples of 16.
__device__ __forceinline__ void copy_run(uint32_t target, const void* source, uint32_t bytes,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

}  // namespace gatefuse::ptx
