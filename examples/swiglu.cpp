// SwiGLU on one packed row, through the C++ layer.

#include <array>
#include <cstdio>
#include <gatefuse/gatefuse.hpp>

int main() try {
  std::array<float, 4> x{1, 2, 3, 4};  // two gates, then two ups
  std::array<float, 2> y{};
  gf::forward(gf::Tensor(x.data(), gf::kF32, {4}), gf::Tensor(y.data(), gf::kF32, {2}),
              {"swiglu", GF_LAYOUT_HALVES});
  std::printf("%g %g\n", y[0], y[1]);
} catch (const gf::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
