// What the lanes of a warp work out together.
#pragma once

#include "cuda/launch.cuh"
#include "gatefuse/math/definition.hpp"

namespace gatefuse::cuda {

// Each lane gets the combination of its own value and those of the lanes before it.
template <class Combine>
GF_DEVICE uint32_t scan(uint32_t value, Combine combine) {
  GF_UNROLL
  for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value = combine(earlier, value);
  }
  return value;
}

GF_DEVICE uint32_t running_sum(uint32_t value) {
  return scan(value, [](uint32_t a, uint32_t b) { return a + b; });
}

// Lane 0's value. Once the compiler knows that all lanes have it, it needs no register in each.
GF_DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

GF_DEVICE uint32_t from_last_lane(uint32_t value) {
  return __shfl_sync(kAllLanes, value, kWarpSize - 1);
}

}  // namespace gatefuse::cuda
