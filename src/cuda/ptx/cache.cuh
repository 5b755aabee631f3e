// Hints for the caches.
#pragma once

#include <cstdint>

namespace gatefuse::ptx {

// Stores the low kBytes of `value`, in a line that L2 evicts after the others.
template <int kBytes>
__device__ __forceinline__ void store_evict_last(void* address, uint32_t value) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  if constexpr (kBytes == 4) {
    asm volatile("st.global.L2::cache_hint.b32 [%0], %1, %2;" ::"l"(address), "r"(value),
                 "l"(policy)
                 : "memory");
  } else {
    static_assert(kBytes == 1);
    asm volatile("st.global.L2::cache_hint.b8 [%0], %1, %2;" ::"l"(address), "r"(value), "l"(policy)
                 : "memory");
  }
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Brings a line into L2. That is coherent, so another kernel may still be writing there.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace gatefuse::ptx
