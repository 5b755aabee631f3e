// A kernel that starts early must still see everything that the kernel before it writes.

#include <cuda_runtime.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

#include "cuda/launch.cuh"
#include "cuda/ptx/dependency.cuh"
#include "gatefuse/gatefuse.hpp"

namespace {

constexpr int kWidth = 256;

// Releases its dependents at once, and writes gate = 1, up = 2 about 100 microseconds later.
__global__ void slow_producer(float* x) {
  gatefuse::ptx::launch_dependents();
  __nanosleep(100000);
  x[threadIdx.x] = threadIdx.x < kWidth ? 1 : 2;
}

struct DependentLaunch : testing::TestWithParam<bool> {
  void SetUp() override {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess) GTEST_SKIP() << "no CUDA device";
    ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
    ASSERT_EQ(cudaMalloc(&x, 3 * kWidth * sizeof(float)), cudaSuccess);
    context.stream = stream;
    context.disable_pdl = GetParam() ? 0 : 1;
  }

  void TearDown() override {
    if (stream == nullptr) return;
    cudaFree(x);
    cudaStreamDestroy(stream);
  }

  void produce_and_activate() {
    ASSERT_EQ(gatefuse::cuda::launch(slow_producer, x, 1, 2 * kWidth, {stream}), cudaSuccess);
    gf::forward(gf::Tensor(x, gf::kF32, {2 * kWidth}, {kDLCUDA, 0}),
                gf::Tensor(x + 2 * kWidth, gf::kF32, {kWidth}, {kDLCUDA, 0}),
                {"silu", GF_LAYOUT_HALVES}, context);
  }

  cudaStream_t stream = nullptr;
  float* x = nullptr;  // gate, up, then y
  gf::Context context;
};

TEST_P(DependentLaunch, WaitsForASlowProducer) {
  for (int repeat = 0; repeat < 100; ++repeat) {
    ASSERT_EQ(cudaMemsetAsync(x, 0xFF, 3 * kWidth * sizeof(float), stream), cudaSuccess);
    produce_and_activate();
    std::vector<float> y(kWidth);
    ASSERT_EQ(cudaMemcpy(y.data(), x + 2 * kWidth, kWidth * sizeof(float), cudaMemcpyDefault),
              cudaSuccess);
    ASSERT_THAT(y, testing::Each(testing::FloatNear(1.4621172f, 5e-6f)));
  }
}

// A captured graph shows which kind of dependency a launch asked for.
TEST_P(DependentLaunch, IsUsedExactlyWhenOnAndCompiledIn) {
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  produce_and_activate();
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  cudaGraphNode_t from = nullptr;
  cudaGraphNode_t to = nullptr;
  cudaGraphEdgeData edge{};
  size_t edges = 1;
  ASSERT_EQ(cudaGraphGetEdges(graph, &from, &to, &edge, &edges), cudaSuccess);
  cudaFuncAttributes built{};
  ASSERT_EQ(cudaFuncGetAttributes(&built, slow_producer), cudaSuccess);
  EXPECT_EQ(edge.type == cudaGraphDependencyTypeProgrammatic, GetParam() && built.ptxVersion >= 90);
  cudaGraphDestroy(graph);
}

INSTANTIATE_TEST_SUITE_P(OnAndOff, DependentLaunch, testing::Bool());

}  // namespace
