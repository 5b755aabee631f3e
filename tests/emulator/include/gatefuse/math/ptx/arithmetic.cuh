// The activations have host code of their own, so only what kernels call directly is here.
#pragma once

#include <algorithm>
#include <cmath>

namespace gatefuse::ptx {

inline float max_nan(float a, float b) {
  return std::isnan(a) || std::isnan(b) ? NAN : std::max(a, b);
}

}  // namespace gatefuse::ptx
