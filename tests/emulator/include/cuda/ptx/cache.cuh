// There is no cache to give hints to.
#pragma once

#include <cstdint>
#include <type_traits>

namespace gatefuse::ptx {

template <int kBytes>
void store_evict_last(void* address, uint32_t value) {
  using Word = std::conditional_t<kBytes == 4, uint32_t, uint8_t>;
  *static_cast<Word*>(address) = static_cast<Word>(value);  // UBSan checks the alignment
}

// A GPU would forgive an address outside the tensor, but ASan does not.
inline void prefetch(const void* address) {
  [[maybe_unused]] const char byte = *static_cast<const volatile char*>(address);
}

}  // namespace gatefuse::ptx
