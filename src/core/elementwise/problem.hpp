// A validated elementwise call, as back ends and kernels see it. Layouts are gone by now: they
// have become base addresses and strides.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/formats.hpp"
#include "core/integers.hpp"
#include "gatefuse/math/definition.hpp"

namespace gatefuse {

enum class Direction : uint8_t { kForward, kBackward };

// Inputs, then outputs.
enum Operand : uint8_t { kGate, kUp, kDy, kY, kDgate, kDup, kOperandCount };

// A block layout splits the last axis in two.
inline constexpr int kMaxDims = GF_MAX_RANK + 1;

// `data` is null for an operand that the call does not have.
struct View {
  std::byte* data = nullptr;
  Dtype dtype = Dtype::kF32;
  std::array<int64_t, kMaxDims> stride_bytes{};
};

// Dimension 0 varies fastest. No size is zero.
struct Problem {
  Direction direction = Direction::kForward;
  int activation = 0;
  Params params{};
  int dims = 1;
  std::array<int64_t, kMaxDims> sizes{};
  std::array<View, kOperandCount> views{};

  [[nodiscard]] bool gated() const { return views[kUp].data != nullptr; }

  [[nodiscard]] int64_t elements() const {
    int64_t count = 1;
    for (int dim = 0; dim < dims; ++dim) count *= sizes[dim];
    return count;
  }

  template <class Predicate>
  [[nodiscard]] bool all_views(Predicate holds) const {
    for (const View& view : views) {
      if (view.data != nullptr && !holds(view)) return false;
    }
    return true;
  }

  [[nodiscard]] bool has_one_dtype() const {
    return all_views([&](const View& view) { return view.dtype == views[kGate].dtype; });
  }

  [[nodiscard]] bool has_dense_rows() const {
    return all_views([](const View& view) { return view.stride_bytes[0] == size_of(view.dtype); });
  }
};

}  // namespace gatefuse
