// Whether strided views share memory. Comparing address ranges is not enough: the two halves of a
// packed tensor interleave without touching.
#pragma once

#include <span>

#include "core/problem.hpp"

namespace gatefuse {

struct Region {
  const std::byte* data;
  int element_bytes;
  std::span<const int64_t> sizes;  // none is zero
  std::span<const int64_t> stride_bytes;
};

// Both answers are exact, except that strides too tangled to settle quickly count as overlapping.
bool overlap(const Region& a, const Region& b);
bool overlaps_itself(const Region& region);

// Whether each element of one has the address and size of the other's element at the same index.
bool coincide(const Region& a, const Region& b);

}  // namespace gatefuse
