// Reads the C ABI's growable structs, from callers built against an older or a newer header.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/error.hpp"

namespace gatefuse {

template <class Struct>
size_t checked_size(const Struct* given, const char* name) {
  constexpr size_t kLargestPlausible = 4096;
  if (given == nullptr) refuse(name, " is null; pass the address of a struct.");
  const size_t size = given->struct_size;
  if (size == 0 || size > kLargestPlausible || size % alignof(Struct) != 0) {
    refuse(name, ".struct_size is ", size, "; set it to the struct's size, which is ",
           sizeof(Struct), " in this release.");
  }
  return size;
}

// Fields that the caller's header lacked are zero. Fields that ours lacks must be.
template <class Struct>
Struct read_struct(const Struct* given, const char* name) {
  const size_t size = checked_size(given, name);
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  for (size_t offset = sizeof(Struct); offset < size; ++offset) {
    if (bytes[offset] != 0) {
      fail(GF_UNSUPPORTED, name, " sets a field at byte ", offset, " that gatefuse ", gf_version(),
           " does not have. Leave it zero, or use a newer library.");
    }
  }
  Struct result{};
  std::memcpy(&result, given, std::min(size, sizeof(Struct)));
  return result;
}

template <class... Pointers>
bool any_given(const Pointers*... pointers) {
  return ((pointers != nullptr) || ...);
}

// For an output without a quant.
inline void refuse_stray_scales(const gf_output& output, const char* name) {
  if (any_given(output.scale, output.columnwise_data, output.columnwise_scale, output.global_scale,
                output.given_scale, output.amax, output.zero_point)) {
    refuse(name, " has scales, an amax or column-wise data, but no quant. Set ", name, ".quant.");
  }
}

inline bool has_further_gradients(const gf_options& options) {
  return any_given(options.dgate_bias, options.dup_bias, options.drow_scale, options.y);
}

template <class Struct>
void write_struct(Struct value, Struct* target, const char* name) {
  value.struct_size = checked_size(target, name);
  std::memcpy(target, &value, std::min(value.struct_size, sizeof(Struct)));
}

}  // namespace gatefuse
