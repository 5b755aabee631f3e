// Division by a number that is known at launch, as a multiplication and a shift.
#pragma once

#include <bit>
#include <cstdint>

#include "gatefuse/math/definition.hpp"

namespace gatefuse {

// Exact for dividends below 2^31 (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;

  explicit Divisor(uint32_t value)
      : value_(value),
        shift_(31 + std::bit_width(value - 1)),
        multiplier_(static_cast<uint32_t>(((uint64_t{1} << shift_) + value - 1) / value)) {}

  [[nodiscard]] GF_INLINE uint32_t value() const { return value_; }

  [[nodiscard]] GF_INLINE uint32_t divide(uint32_t dividend) const {
    return static_cast<uint32_t>(uint64_t{dividend} * multiplier_ >> shift_);
  }

  // Replaces `dividend` with the quotient, and returns the remainder.
  GF_INLINE uint32_t split(uint32_t& dividend) const {
    const uint32_t quotient = divide(dividend);
    const uint32_t remainder = dividend - quotient * value_;
    dividend = quotient;
    return remainder;
  }

 private:
  uint32_t value_ = 1;
  uint32_t shift_ = 31;
  uint32_t multiplier_ = uint32_t{1} << 31;
};

}  // namespace gatefuse
