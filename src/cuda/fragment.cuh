// A few adjacent elements on their way between memory and FP32 registers.
#pragma once

#include <cuda_runtime.h>

#include "core/elementwise/problem.hpp"
#include "cuda/launch.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/memory.cuh"

namespace gatefuse::cuda {

// A kernel's element type is either fixed when it is compiled, or read for each operand.
template <Dtype kDtype>
struct Fixed {
  static constexpr bool kFixed = true;
  static constexpr int kMaxBytes = size_of(kDtype);
  static GF_INLINE constexpr Dtype dtype(Dtype /*given*/) { return kDtype; }
};

struct Mixed {
  static constexpr bool kFixed = false;
  static constexpr int kMaxBytes = 4;
  static GF_INLINE constexpr Dtype dtype(Dtype given) { return given; }
};

// Loading is apart from unpacking, so that a thread has all its loads in flight before it waits.
template <class Type, int kCount>
class Fragment {
 public:
  GF_DEVICE void load(const std::byte* address, Dtype given) {
    if constexpr (Type::kMaxBytes == 4) {
      if (Type::dtype(given) == Dtype::kF32) return ptx::load_global<4 * kCount>(address, words_);
    }
    ptx::load_global<2 * kCount>(address, words_);
  }

  GF_DEVICE void unpack(float* values, Dtype given) const {
    const Dtype dtype = Type::dtype(given);
    if (Type::kMaxBytes == 4 && dtype == Dtype::kF32) {
      GF_UNROLL
      for (int i = 0; i < kWords; ++i) values[i] = __uint_as_float(words_[i]);
      return;
    }
    GF_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const uint32_t pair = words_[i / 2];
      float high = __uint_as_float(pair & 0xFFFF0000);
      values[i] = __uint_as_float(pair << 16);
      if (dtype == Dtype::kF16) ptx::from_f16x2(pair, values[i], high);
      if constexpr (kCount > 1) values[i + 1] = high;
    }
  }

  GF_DEVICE void pack(const float* values, Dtype given) {
    const Dtype dtype = Type::dtype(given);
    if (Type::kMaxBytes == 4 && dtype == Dtype::kF32) {
      GF_UNROLL
      for (int i = 0; i < kWords; ++i) words_[i] = __float_as_uint(values[i]);
      return;
    }
    GF_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const float high = kCount > 1 ? values[i + 1] : 0;
      words_[i / 2] =
          dtype == Dtype::kF16 ? ptx::to_f16x2(values[i], high) : ptx::to_bf16x2(values[i], high);
    }
  }

  static GF_DEVICE void store(std::byte* address, const float* values, Dtype given) {
    Fragment fragment;
    fragment.pack(values, given);
    if constexpr (Type::kMaxBytes == 4) {
      if (Type::dtype(given) == Dtype::kF32)
        return ptx::store_global<4 * kCount>(address, fragment.words_);
    }
    ptx::store_global<2 * kCount>(address, fragment.words_);
  }

  // For a fixed type: raises the magnitudes of a pair to those of this fragment's even and odd
  // elements. 16-bit ones take an instruction for two.
  GF_DEVICE void raise_magnitudes(Fragment<Type, 2>& pair) const {
    GF_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (Type::kMaxBytes == 4) {
        const uint32_t size = words_[i] & kMagnitudeBits;
        pair.words_[i % 2] = pair.words_[i % 2] < size ? size : pair.words_[i % 2];
      } else {
        pair.words_[0] =
            ptx::max_magnitude_x2<Type::dtype({}) == Dtype::kBF16>(pair.words_[0], words_[i]);
      }
    }
  }

  GF_DEVICE uint32_t word(int index) const { return words_[index]; }

  // Leaves what a store and a load would.
  static GF_DEVICE void round(float* values, Dtype given) {
    Fragment fragment;
    fragment.pack(values, given);
    fragment.unpack(values, given);
  }

 private:
  template <class, int>
  friend class Fragment;

  static constexpr int kWords = ceil_div(kCount * Type::kMaxBytes, 4);
  // Aligned, so that a copy to or from shared memory is one instruction.
  alignas(kWords < 4 ? 4 * kWords : 16) uint32_t words_[kWords];
};

GF_DEVICE float load_float(const std::byte* address, Dtype dtype) {
  Fragment<Mixed, 1> fragment;
  fragment.load(address, dtype);
  float value = 0;
  fragment.unpack(&value, dtype);
  return value;
}

}  // namespace gatefuse::cuda
