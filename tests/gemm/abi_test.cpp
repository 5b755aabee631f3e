// The GEMMs' checks that Python's callers never see.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

#include "../core/refusal_fixture.hpp"
#include "gatefuse/gatefuse.hpp"

namespace {

using testing::Each;

constexpr uint16_t kUnwritten = 0xAAAA;

// These calls are right, so on the CPU they get as far as finding that they need a matmul.
struct LinearAbi : RefusalFixture {
  gf_status forward() override {
    if (!backward) return gf_linear_forward(x.get(), w, nullptr, &y, &options, &linear, &context);
    return gf_linear_backward(x.get(), w, packed.get(), nullptr, &dx, dup, &options, &linear,
                              &context);
  }
  void expect_nothing_written() override { EXPECT_THAT(results, Each(kUnwritten)); }

  std::vector<uint16_t> inputs = std::vector<uint16_t>(256);
  std::vector<uint16_t> results = std::vector<uint16_t>(64, kUnwritten);
  float one = 1;
  gf::Tensor x{inputs.data(), gf::kBF16, {4, 8}};
  gf::Tensor w_packed{inputs.data(), gf::kBF16, {16, 8}};
  gf::Tensor w_down{inputs.data(), gf::kBF16, {8, 8}};
  gf::Tensor packed{inputs.data(), gf::kBF16, {4, 16}};
  gf::Tensor narrow{results.data(), gf::kBF16, {4, 8}};
  gf::Tensor wide{results.data(), gf::kBF16, {4, 16}};
  gf::Tensor scalar{&one, gf::kF32, {}};
  const DLTensor* w = w_packed.get();
  gf::Output y{narrow};
  gf::Output dx{wide};
  const gf_output* dup = nullptr;
  gf::Options options{"silu", GF_LAYOUT_HALVES};
  gf::LinearOptions linear;
  gf::Context context;
  gf::Quant quant{GF_RECIPE_TENSOR};
  gf_scales scales{sizeof(gf_scales), &quant};
  bool backward = false;
};

TEST_F(LinearAbi, ForwardNamesWhatIsWrong) {
  expect_failure(forward(), GF_UNSUPPORTED, "on the CPU");
  const gf::Tensor shallow{inputs.data(), gf::kBF16, {16, 4}};
  const gf::Tensor stacked{inputs.data(), gf::kBF16, {2, 16, 8}};
  expect_refused(w, nullptr, "w_gate is null");
  expect_refused(w, shallow.get(), "it must be [16, 8]");
  expect_refused(w, stacked.get(), "it must be [width, depth]");
  expect_refused(y.data, wide.get(), "it must be [4, 8]");
  expect_refused(y.scale, scalar.get(), "no quant");
  expect_refused(y.quant, &quant, "needs context.matmul", GF_UNSUPPORTED);
  expect_refused(options.layout, GF_LAYOUT_SPLIT, "up is null");
  expect_refused(options.gate_bias, x.get(), "it must be [16]");
  expect_refused(options.up_bias, x.get(), "does not take up_bias");
  expect_refused(options.gate_scales, &scales, "are in gf_linear_options");
  expect_refused(options.drow_scale, x.get(), "for gf_linear_backward");
  expect_refused(linear.alpha, &one, "for gf_linear_backward");
  expect_refused(linear.preact, &y, "it must be [4, 16]");
  expect_refused(linear.w_up_scales, &scales, "w_up is null");
  expect_refused(linear.x_scales, &scales, "float8_e4m3fn", GF_UNSUPPORTED);
  expect_refused(linear.zero_dead_rows, 1, "no row is dead");
  expect_refused(linear.kernel, 99, "GF_KERNEL_");
  expect_refused(linear.depth_slices, 33, "from 1 to 32");
  expect_refused(linear.struct_size, size_t{0}, "linear.struct_size");
}

TEST_F(LinearAbi, BackwardNamesWhatIsWrong) {
  backward = true;
  w = w_down.get();
  expect_failure(forward(), GF_UNSUPPORTED, "on the CPU");
  EXPECT_THROW(gf::linear_backward(x, w_down, packed, nullptr, dx, nullptr, options), gf::Error);
  expect_refused(w, w_packed.get(), "[depth, width]");
  expect_refused(dup, &dx, "dup without up");
  expect_refused(dx.data, narrow.get(), "it must be [4, 16]");
  expect_refused(options.gate_bias, x.get(), "include theirs");
  expect_refused(linear.preact, &dx, "for gf_linear_forward");
  expect_refused(linear.source, packed.get(), "GF_LAYOUT_UNGATED");
  expect_refused(linear.beta, &one, "no source");
  linear.alpha = &one;
  expect_refused(linear.device_alpha, scalar.get(), "both by value and on the device");
  // Addresses are looked at only in a call that could run.
  std::vector<std::byte> workspace(4096);
  context.workspace = workspace.data();
  context.workspace_bytes = workspace.size();
  context.matmul = [](void*, const gf_gemm*) { return 1; };
  const gf::Tensor shifted{inputs.data() + 8, gf::kBF16, {4, 16}};
  expect_refused(dx.data, shifted.get(), "overlap");
}

}  // namespace
