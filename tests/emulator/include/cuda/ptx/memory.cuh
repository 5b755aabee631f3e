// ASan checks these accesses' bounds. A misaligned one is fatal here, as it is on a GPU.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace gatefuse::ptx {

inline void require_aligned(const void* address, int bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes == 0) return;
  std::fprintf(stderr, "misaligned access of %d bytes at %p\n", bytes, address);
  std::abort();
}

inline std::byte* dynamic_shared_memory() { return emulator::shared_memory; }

template <class T>
void materialize(T& /*value*/) {}

template <int kBytes>
void load_global(const void* address, uint32_t* words) {
  require_aligned(address, kBytes);
  words[0] = 0;
  std::memcpy(words, address, kBytes);
}

template <int kBytes>
void store_global(void* address, const uint32_t* words) {
  require_aligned(address, kBytes);
  std::memcpy(address, words, kBytes);
}

}  // namespace gatefuse::ptx
