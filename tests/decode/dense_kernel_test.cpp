// gf_linear_forward's decoding kernel on the emulator, where ASan watches every access.

#include <bit>
#include <random>

#include "../core/test_devices.hpp"
#include "gatefuse/gatefuse.hpp"

namespace {

uint16_t bf16_of(float value) { return std::bit_cast<uint32_t>(value) >> 16; }

// Tokens, depth, width, and whether the weights are FP8.
struct DenseKernel : testing::TestWithParam<std::tuple<int, int, int, bool>> {
  void SetUp() override {
    if (host_devices().back() != kDLCUDA) GTEST_SKIP() << "no emulator";
  }
};

// Weights of 0, 1 and -1 on sparse tokens keep every result a small integer.
TEST_P(DenseKernel, IsExactOnIntegers) {
  const auto [tokens, depth, width, fp8] = GetParam();
  std::mt19937 random(1);  // NOLINT(cert-*): the same data on every run
  std::vector<int> x(size_t{1} * tokens * depth);
  std::vector<int> w(size_t{2} * width * depth);
  for (int i = 0; i < tokens * 12; ++i)
    x[i / 12 * depth + (i % 12 == 0 ? depth - 1 : random() % depth)] = 1;
  for (int& value : w) value = static_cast<int>(random() % 3) - 1;
  std::vector<uint16_t> x_bits(x.size());
  std::vector<uint16_t> w_bits(w.size());
  std::vector<uint8_t> w_bytes(w.size());
  std::ranges::transform(x, x_bits.begin(), bf16_of);
  std::ranges::transform(w, w_bits.begin(), bf16_of);
  std::ranges::transform(w, w_bytes.begin(), [](int value) {
    return value == 0 ? 0 : value > 0 ? 0x40 : 0xC0;
  });

  constexpr DLDevice kGpu{kDLCUDA, 0};
  const float half = 0.5f;  // the bytes are twice the weights
  const gf::Tensor scale{&half, gf::kF32, {}, kGpu};
  const gf::Quant quant{GF_RECIPE_TENSOR};
  const gf_scales scales{sizeof(gf_scales), &quant, nullptr, scale.get()};
  gf::LinearOptions linear;
  linear.kernel = GF_KERNEL_DECODE;
  linear.w_scales = fp8 ? &scales : nullptr;
  std::vector<uint16_t> y(size_t{1} * tokens * width, 0xFFFF);
  gf::linear_forward(gf::Tensor(x_bits.data(), gf::kBF16, {tokens, depth}, kGpu),
                     fp8 ? gf::Tensor(w_bytes.data(), gf::kBytes, {2 * width, depth}, kGpu)
                         : gf::Tensor(w_bits.data(), gf::kBF16, {2 * width, depth}, kGpu),
                     nullptr, gf::Tensor(y.data(), gf::kBF16, {tokens, width}, kGpu),
                     {"relu", GF_LAYOUT_HALVES}, linear);

  for (int i = 0; i < tokens * width; ++i) {
    int sums[2] = {};
    for (int k = 0; k < 2 * depth; ++k)
      sums[k / depth] +=
          x[i / width * depth + k % depth] * w[(k / depth * width + i % width) * depth + k % depth];
    ASSERT_EQ(std::bit_cast<float>(uint32_t{y[i]} << 16), std::max(sums[0], 0) * sums[1])
        << "at " << i;
  }
}

INSTANTIATE_TEST_SUITE_P(Edges, DenseKernel,
                         testing::Values(std::tuple(1, 8, 1, false), std::tuple(9, 2120, 11, false),
                                         std::tuple(33, 72, 35, false),
                                         std::tuple(3, 2192, 17, true),
                                         std::tuple(20, 16, 8, true)));

}  // namespace
