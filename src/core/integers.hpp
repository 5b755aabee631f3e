// Arithmetic on sizes, for the host and the device.
#pragma once

#include "gatefuse/math/definition.hpp"

namespace gatefuse {

template <class Integer>
GF_INLINE constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
GF_INLINE constexpr Integer round_up(Integer value, Integer multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::min takes references, which device code cannot have to a host constant.
template <class Number>
GF_INLINE constexpr Number min_of(Number a, Number b) {
  return b < a ? b : a;
}

}  // namespace gatefuse
