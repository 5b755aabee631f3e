// Whether strided views share memory. Comparing address ranges is not enough: the two halves of a
// packed tensor interleave without touching.
#pragma once

#include <span>

#include "core/tensor.hpp"

namespace gatefuse {

struct Region {
  const std::byte* data;
  int element_bytes;
  std::span<const int64_t> sizes;  // none is zero
  std::span<const int64_t> stride_bytes;
};

// These refuse the call, and take the output first. They are exact, except that strides too tangled
// to settle quickly count as overlapping.
void require_apart(const Region& output, const char* output_name, const Region& other,
                   const char* other_name);
void require_distinct_elements(const Region& output, const char* name);

// The same for whole tensors, which may be absent or empty.
void require_apart(const Tensor& output, const Tensor& other);
void require_distinct_elements(const Tensor& output);

// Whether each element of one has the address and size of the other's element at the same index.
bool coincide(const Region& a, const Region& b);

}  // namespace gatefuse
