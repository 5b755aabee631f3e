// What is planned for each card but Hopper. Their kernels all ask for at most 96 KiB of shared
// memory, which the emulator enforces, while Hopper's tiles take more than twice that.

#include <gmock/gmock.h>

#include "sample_calls.hpp"
#include "stub_card.hpp"

namespace {

using testing::AnyOf;
using testing::HasSubstr;

struct OtherCards : testing::TestWithParam<OtherCard> {
  static Description gemm(Entry entry, int64_t tokens, gf_path path) {
    return {.entry = entry,
            .rows = {tokens},
            .width = 14336,
            .depth = 4096,
            .device = {kDLCUDA, GetParam().id},
            .matmul_features = kAllMatmulFeatures,
            .path = path};
  }

  // How often a step of routed experts calls a matmul like PyTorch's on this card.
  static int lent_gemms(DLDataType dtype, int64_t size, int64_t experts, int32_t slices = 0) {
    const int64_t lacking = GetParam().major == 10 ? 0 : GF_MATMUL_ALLOCATES;
    int calls = 0;
    for (const Entry entry : {Entry::kMlpForward, Entry::kMlpBackward}) {
      ReadyCall call({.entry = entry,
                      .rows = {300},
                      .width = size,
                      .depth = size,
                      .dtype = dtype,
                      .device = {kDLCUDA, GetParam().id},
                      .experts = experts,
                      .matmul_features = kAllMatmulFeatures - GF_MATMUL_FP8 - lacking,
                      .outputs = size,
                      .top_k = 2});
      call.mlp->depth_slices = slices;
      EXPECT_EQ(call.plan_workspace(), GF_OK) << gf_last_error();
      call.matmul.effort = NaiveMatmul::Effort::kTouchNothing;
      EXPECT_EQ(call.run(), GF_OK) << gf_last_error();
      calls += call.matmul.calls;
    }
    return calls;
  }

  gf_plan plan_{sizeof(plan_)};
};

TEST_P(OtherCards, AForcedGemmGetsAKernelThatFits) {
  for (const Entry entry : {Entry::kLinearForward, Entry::kLinearBackward}) {
    for (const int64_t tokens : {1, 17, 300, 8192}) {
      ASSERT_EQ(DescribedCall(gemm(entry, tokens, GF_PATH_FUSED)).plan(plan_), GF_OK);
      EXPECT_THAT(plan_.kernel, AnyOf(GF_KERNEL_DECODE, GF_KERNEL_MMA_SYNC));
    }
  }
}

TEST_P(OtherCards, HoppersTilesAreRefusedWithTheReason) {
  for (const gf_kernel kernel :
       {GF_KERNEL_64X128, GF_KERNEL_128X128, GF_KERNEL_128X192, GF_KERNEL_128X256}) {
    const DescribedCall call(gemm(Entry::kLinearForward, 300, GF_PATH_FUSED));
    call.linear->kernel = kernel;
    EXPECT_EQ(call.plan(plan_), GF_UNSUPPORTED);
    EXPECT_THAT(gf_last_error(), HasSubstr("needs a Hopper GPU"));
  }
}

TEST_P(OtherCards, ADenseGemmIsLeftToTheMatmul) {
  ASSERT_EQ(DescribedCall(gemm(Entry::kLinearForward, 8192, GF_PATH_AUTO)).plan(plan_), GF_OK);
  EXPECT_EQ(plan_.kernel, GF_KERNEL_AUTO);
  EXPECT_THAT(plan_.reason, HasSubstr("GATEFUSE_MMA_SYNC=1"));
}

TEST_P(OtherCards, ExpertsNeverGoToAMatmulThatWouldLoopOverThem) {
  EXPECT_EQ(lent_gemms(gf::kF16, 16, 4), 0);
  EXPECT_EQ(lent_gemms(gf::kF32, 16, 4), 0);
  EXPECT_EQ(lent_gemms(gf::kBF16, 15, 4), 0);
  EXPECT_EQ(lent_gemms(gf::kBF16, 16, 1023), 0);
  EXPECT_EQ(lent_gemms(gf::kBF16, 16, 4) > 0, GetParam().major == 10);
}

// Slices force our kernel, and must do so for the whole pass: only that one gathers.
TEST_P(OtherCards, SlicesOfTheDepthKeepEveryGemmOfTheExperts) {
  EXPECT_EQ(lent_gemms(gf::kBF16, 64, 4, 1), 0);
}

INSTANTIATE_TEST_SUITE_P(, OtherCards, testing::ValuesIn(kOtherCards),
                         [](const auto& info) { return std::string(info.param.name); });

}  // namespace
