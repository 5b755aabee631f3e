// Asking memory early for what a loop will need.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gatefuse/math/definition.hpp"

namespace gatefuse::cpu {

inline constexpr int kLineBytes = 64;  // of a cache line
inline constexpr int kPageBytes = 4096;

// As __builtin_prefetch numbers them.
enum class Cache : uint8_t { kL2 = 2, kL1 = 3 };

// Any address will do: a prefetch never faults.
template <int kBytes, Cache kCache = Cache::kL2>
GF_INLINE void prefetch(const std::byte* address) {
  GF_UNROLL
  for (int at = 0; at < kBytes; at += kLineBytes)
    __builtin_prefetch(address + at, 0, static_cast<int>(kCache));
}

}  // namespace gatefuse::cpu
