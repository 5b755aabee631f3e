// The activations on plain floats, for CUDA kernels and for host code.
//
// Compile without contraction (nvcc --fmad=false, -ffp-contract=off). Otherwise the compiler fuses
// differently in each kernel, and a result's last bit depends on the layout.
#pragma once

#include <cmath>

#include "gatefuse/math/definition.hpp"

#ifdef __CUDACC__
#include "gatefuse/math/ptx/arithmetic.cuh"
#endif

namespace gatefuse::math {

using Real = float;

GF_INLINE Real fma(Real a, Real b, Real c) { return fmaf(a, b, c); }
GF_INLINE Real abs(Real x) { return fabsf(x); }
GF_INLINE Real select(bool condition, Real yes, Real no) { return condition ? yes : no; }
GF_INLINE bool is_nan(Real x) { return x != x; }

#ifdef __CUDA_ARCH__
#define GF_DEVICE_OR_HOST(device, host) (device)
#else
#define GF_DEVICE_OR_HOST(device, host) (host)
#endif

// These two keep a NaN in x.
GF_INLINE Real at_least(Real x, Real floor) {
  return GF_DEVICE_OR_HOST(ptx::max_nan(x, floor), x < floor ? floor : x);
}
GF_INLINE Real at_most(Real x, Real cap) {
  return GF_DEVICE_OR_HOST(ptx::min_nan(x, cap), x > cap ? cap : x);
}

// Leaves [0, 1] alone, and brings larger values and NaN into it.
GF_INLINE Real saturate(Real x) { return GF_DEVICE_OR_HOST(__saturatef(x), x < 1 ? x : 1); }

// Within 2 ulp. Subnormal results may be zero.
GF_INLINE Real exp2(Real x) {
  return GF_DEVICE_OR_HOST(ptx::ex2_approx(x), x < -126 ? 0 : exp2f(x));
}
GF_INLINE Real exp2_in_range(Real x) { return exp2(x); }
GF_INLINE Real reciprocal(Real x) { return GF_DEVICE_OR_HOST(ptx::rcp_approx(x), 1 / x); }
GF_INLINE Real divide(Real a, Real b) { return a * reciprocal(b); }

#undef GF_DEVICE_OR_HOST

#include "gatefuse/math/registry.inc"

}  // namespace gatefuse::math
