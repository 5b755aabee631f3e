// A DLTensor that has been checked on its own.
#pragma once

#include <array>
#include <iosfwd>

#include "core/problem.hpp"

namespace gatefuse {

// With these limits, no size, offset or sum of offsets can overflow 64 bits.
inline constexpr int64_t kMaxElements = int64_t{1} << 48;
inline constexpr int64_t kMaxSpanBytes = int64_t{1} << 56;

struct Shape {
  int rank = 0;
  std::array<int64_t, GF_MAX_RANK> sizes{};  // zero past the rank

  bool operator==(const Shape&) const = default;

  // A tensor of rank 0 counts as one row of one element.
  [[nodiscard]] int64_t width() const { return rank == 0 ? 1 : sizes[rank - 1]; }
};

struct Tensor {
  const char* name = nullptr;  // null if the call has no such tensor
  std::byte* data = nullptr;
  DLDevice device{};
  Dtype dtype = Dtype::kF32;
  int64_t elements = 0;
  Shape shape;
  std::array<int64_t, GF_MAX_RANK> stride_bytes{};  // zero along an axis of one element
  // The bytes that it may touch, relative to `data`.
  int64_t first_byte = 0;
  int64_t end_byte = 0;

  explicit operator bool() const { return name != nullptr; }
};

Tensor read_tensor(const DLTensor* given, const char* name);

// `shape` follows from that of `source`, and `rule` says how.
void require_shape(const Tensor& tensor, const Shape& shape, const Tensor& source,
                   const char* rule);
void require_same_device(const Tensor& tensor, const Tensor& other);

std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace gatefuse
