// The helper for custom activations that no built-in one calls.

#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

#include "gatefuse/math/scalar.hpp"

TEST(Helpers, NormalCdfKeepsBothTails) {
  for (int step = -160; step <= 160; ++step) {
    const double x = step / 16.0;
    const double mass = std::erfc(-x / std::numbers::sqrt2) / 2;
    const double density = std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
    const double tolerance = std::abs(x) <= 4 ? 4e-6 : 1e-4;
    const auto [value, slope] = gatefuse::math::normal_cdf(static_cast<float>(x));
    EXPECT_NEAR(value, mass, tolerance * mass) << x;
    EXPECT_NEAR(slope, density, tolerance * density) << x;
  }
}
