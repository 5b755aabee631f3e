// What an activation's definition declares about itself, on every back end.
#pragma once

#include <cfloat>
#include <limits>

#include "gatefuse/gatefuse.h"

#ifdef __CUDACC__
#define GF_INLINE __host__ __device__ __forceinline__
#else
#define GF_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__)
#define GF_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__) || defined(GF_NO_UNROLL)
#define GF_UNROLL
#else
#define GF_UNROLL _Pragma("GCC unroll 32")
#endif

namespace gatefuse {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kRequired = kNan;

constexpr gf_param_info finite(const char* name, float default_value = kRequired) {
  return {name, "finite", -FLT_MAX, FLT_MAX, default_value};
}

// The range keeps both the value and its reciprocal far from overflow.
constexpr gf_param_info positive(const char* name, float default_value = kRequired) {
  return {name, "between 1e-30 and 1e30", 1e-30f, 1e30f, default_value};
}

constexpr gf_param_info bound(const char* name, float default_value = kRequired) {
  return {name, "positive (infinity means no bound)", FLT_MIN, kInfinity, default_value};
}

struct Info {
  const char* name = nullptr;
  const char* aliases = "";
  const char* gate = nullptr;
  const char* up = nullptr;  // left out where v(x) = x
  gf_param_info params[GF_MAX_PARAMS] = {};
};

// Run-time values, in the order of Info::params.
struct Params {
  float values[GF_MAX_PARAMS];

  GF_INLINE float operator[](int index) const { return values[index]; }
};

// Built-in ids count from 1, and 0 is never valid. Ids from outside the library start here, so
// that a new built-in never renumbers them.
inline constexpr int kFirstCustomId = 1000;

}  // namespace gatefuse
