// Turns the fuzzer's bytes into decisions. Zero, and the end of the bytes, give the plainest one.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

class Choices {
 public:
  explicit Choices(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  uint8_t byte() { return next_ < bytes_.size() ? bytes_[next_++] : 0; }
  int below(size_t count) { return static_cast<int>(byte() % count); }
  bool one_in(int count) { return below(count) == count - 1; }

  template <class T>
  T among(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  }

  // Small, near a power of two, or near `current`: where limits and overflows lie.
  int64_t edge_value(int64_t current) {
    const uint64_t nudge = among({0, 1, -1});
    const auto near = static_cast<uint64_t>(current);
    switch (below(6)) {
      case 0: return below(9);
      case 1: return static_cast<int64_t>(near + nudge);
      case 2: return static_cast<int64_t>(near * among({2, -1, 8, 3}) + nudge);
      case 3: return static_cast<int64_t>(nudge - (uint64_t{1} << below(64)));
      default: return static_cast<int64_t>(nudge + (uint64_t{1} << below(64)));
    }
  }

 private:
  std::span<const uint8_t> bytes_;
  size_t next_ = 0;
};
