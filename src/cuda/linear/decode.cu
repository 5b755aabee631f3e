// The forward product for a few tokens, from sm_80 on: each weight is read once, and that is all.
//
// Block     The weights are the multiply's 16 rows: 8 gates and their 8 ups, or 16 ungated
//           features. The tokens are its columns, in tiles of 8.
// Warps     They take turns along the depth, 256 bytes of each row at a time. Their sums meet in
//           shared memory and are added in a fixed order, before the activation.
// Depth     A lane loads 16 adjacent bytes, which is not the order that the instruction names. That
//           is harmless, since the tokens are loaded in the same order.
// FP8       E4M3 weights are widened, which is exact. Their scale is applied to the sums.
// Limit     Memory bandwidth. The next launch fills L2 with its weights while this one drains.

#include "cuda/fused/site.cuh"
#include "cuda/linear/pair.cuh"
#include "cuda/linear/steps.cuh"
#include "cuda/ptx/mma.cuh"

namespace gatefuse::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLoadBytes = 64;  // of one row, by four lanes
constexpr int kLoads = 4;       // of each row, in flight together
constexpr int kTurnBytes = kLoads * kLoadBytes;

template <Dtype kDtype>
GF_DEVICE uint32_t widen(uint32_t bytes) {
  float low = 0;
  float high = 0;
#if __CUDA_ARCH__ >= 890
  const uint32_t halves = ptx::e4m3x2_to_f16x2(bytes);
  if constexpr (kDtype == Dtype::kF16) return halves;
  ptx::from_f16x2(halves, low, high);
#else
  low = gatefuse::decode(bytes & 0xFF, format_of(Dtype::kE4M3));
  high = gatefuse::decode(bytes >> 8 & 0xFF, format_of(Dtype::kE4M3));
#endif
  return pack_pair<kDtype>(low, high);
}

GF_DEVICE uint32_t feature_of(const LinearProblem& problem, int half, uint32_t row) {
  return problem.gated ? blockIdx.x * 8 + row : (blockIdx.x * 2 + half) * 8 + row;
}

// One warp's sums: [tile of tokens][half, token].
template <Dtype kDtype, bool kFp8, int kTiles>
class WarpSums {
 public:
  GF_DEVICE explicit WarpSums(const LinearProblem& problem) : problem_(problem) {
    GF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t feature = min_of(feature_of(problem, half, lane_id() / 4), problem.width - 1);
      rows_[half] = problem.weights[half].row(feature);
      scales_[half] = problem.weights[half].scales.index(0, feature);
    }
  }

  // This may run before the kernel's turn: L2 is coherent, so it cannot make a later read stale.
  GF_DEVICE void prefetch() const {
    constexpr int kLineBytes = 128;
    const uint32_t line = threadIdx.x / kWarpSize * 4 + lane_id() % 4;
    for (uint32_t at = line * kLineBytes; at < min_of(row_bytes(), 4096U);
         at += kWarps * 4 * kLineBytes) {
      ptx::prefetch_to_l2(rows_[0] + at);
      ptx::prefetch_to_l2(rows_[1] + at);
    }
  }

  GF_DEVICE void multiply() {
    GF_NO_UNROLLING
    for (uint32_t first = threadIdx.x / kWarpSize * kTurnBytes; first < row_bytes();
         first += kWarps * kTurnBytes) {
      const uint32_t own = first + lane_id() % 4 * 16;
      uint32_t words[kLoads][2][4] = {};
      GF_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        if (own + load * kLoadBytes >= row_bytes()) continue;
        ptx::load_once(rows_[0] + own + load * kLoadBytes, words[load][0]);
        ptx::load_once(rows_[1] + own + load * kLoadBytes, words[load][1]);
      }
      if constexpr (kFp8) {
        add_scaled(words[0], words[1], own);
        if (first + kScaleDepth < row_bytes()) add_scaled(words[2], words[3], own + kScaleDepth);
      } else {
        GF_UNROLL
        for (int load = 0; load < kLoads; ++load)
          add(sums, words[load][0], words[load][1], (own + load * kLoadBytes) / 2);
      }
    }
  }

  float sums[kTiles][4] = {};

 private:
  using Load = uint32_t[2][4];

  GF_DEVICE uint32_t row_bytes() const { return problem_.depth * (kFp8 ? 1 : 2); }

  // The lane has the 8 weights from `depth` on, of each half.
  GF_DEVICE void add(float (&target)[kTiles][4], const uint32_t* gate, const uint32_t* up,
                     uint32_t depth) const {
    GF_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      if (tile * 8 >= problem_.tokens) break;
      const uint32_t token = tile * 8 + lane_id() / 4;
      uint32_t x[4] = {};
      if (token < problem_.tokens && depth < problem_.depth)
        ptx::load_global<16>(problem_.x.row(token) + 2 * depth, x);
      ptx::mma<kDtype == Dtype::kBF16>(target[tile], {gate[0], up[0], gate[1], up[1]}, x);
      ptx::mma<kDtype == Dtype::kBF16>(target[tile], {gate[2], up[2], gate[3], up[3]}, x + 2);
    }
  }

  GF_DEVICE void add_widened(float (&target)[kTiles][4], const Load& bytes, uint32_t depth) const {
    uint32_t wide[2][8];
    GF_UNROLL
    for (int i = 0; i < 16; ++i)
      wide[i / 8][i % 8] = widen<kDtype>(bytes[i / 8][i % 8 / 2] >> (i % 2 * 16));
    add(target, wide[0], wide[1], depth);
    add(target, wide[0] + 4, wide[1] + 4, depth + 8);
  }

  // Two loads of FP8 are the depth of one scale.
  GF_DEVICE void add_scaled(const Load& first, const Load& second, uint32_t depth) {
    float factors[2];
    GF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Factors& scales = problem_.weights[half].scales;
      factors[half] = scales.data[scales_[half] + depth / kScaleDepth * scales.depth_stride];
    }
    float part[kTiles][4] = {};
    add_widened(part, first, depth);
    add_widened(part, second, depth + kLoadBytes);
    GF_UNROLL
    for (int i = 0; i < kTiles * 4; ++i)
      sums[i / 4][i % 4] = fmaf(part[i / 4][i % 4], factors[i % 4 / 2], sums[i / 4][i % 4]);
  }

  const LinearProblem& problem_;
  const std::byte* rows_[2];
  uint32_t scales_[2];
};

// Adds the bias, rounds, and saves the result if that is wanted.
template <Dtype kDtype>
GF_DEVICE float settle(const LinearProblem& problem, int half, uint32_t token, uint32_t feature,
                       float sum) {
  const Bias& bias = problem.bias[half];
  if (bias) sum += load_float(bias.data + feature * bias.column_stride, bias.dtype);
  Fragment<Fixed<kDtype>, 1>::round(&sum, kDtype);
  if (problem.results[half])
    Fragment<Fixed<kDtype>, 1>::store(problem.results[half].row(token) + 2 * feature, &sum, kDtype);
  return sum;
}

template <Dtype kDtype>
GF_DEVICE void store_activated(const LinearProblem& problem, uint32_t token, uint32_t feature,
                               float gate, float up) {
  float y = 0;
  math::visit_activation(problem.activation, [&]<class Definition>(Definition) {
    y = math::forward<Definition>(gate, up, problem.params);
  });
  if (problem.row_scale) y *= load_float(problem.row_scale.at(token), problem.row_scale.dtype);
  Fragment<Fixed<kDtype>, 1>::store(problem.results[kActivated].row(token) + 2 * feature, &y,
                                    kDtype);
}

template <Dtype kDtype, bool kFp8, int kTiles>
__global__ void __launch_bounds__(kThreads, (kTiles <= 2 ? 3 : 2) - kFp8)
    decode_kernel(const __grid_constant__ LinearProblem problem) {
  __shared__ float parts[kWarps][kTiles * 8][2][8];  // [warp, token, half, row]
  WarpSums<kDtype, kFp8, kTiles> warp(problem);
  warp.prefetch();
  take_turn();
  warp.multiply();
  GF_UNROLL
  for (int i = 0; i < kTiles * 4; ++i) {
    parts[threadIdx.x / kWarpSize][i / 4 * 8 + lane_id() % 4 * 2 + i % 2][i % 4 / 2]
         [lane_id() / 4] = warp.sums[i / 4][i % 4];
  }
  __syncthreads();

  const uint32_t features = problem.gated ? 8 : 16;
  for (uint32_t index = threadIdx.x; index < problem.tokens * features; index += kThreads) {
    const uint32_t token = problem.gated ? index / 8 : index / 16;
    const int first_half = problem.gated ? 0 : index / 8 % 2;
    const uint32_t feature = feature_of(problem, first_half, index % 8);
    if (feature >= problem.width) continue;
    const auto total = [&](int half) {
      float sum = 0;
      GF_UNROLL
      for (const auto& part : parts) sum += part[token][half][index % 8];
      return sum;
    };
    const float gate = settle<kDtype>(problem, kGateHalf, token, feature, total(first_half));
    const float up =
        problem.gated ? settle<kDtype>(problem, kUpHalf, token, feature, total(kUpHalf)) : 1;
    store_activated<kDtype>(problem, token, feature, gate, up);
  }
}

template <Dtype kDtype, bool kFp8>
cudaError_t launch_decode(const LinearProblem& problem, const Queue& queue) {
  return launch(
      problem.tokens <= 16 ? decode_kernel<kDtype, kFp8, 2> : decode_kernel<kDtype, kFp8, 8>,
      problem, dim3(ceil_div(problem.width, problem.gated ? 8U : 16U)), kThreads, queue);
}

}  // namespace

cudaError_t decode(const LinearProblem& problem, const Queue& queue) {
  const bool fp8 = !is_plain(problem.weights[0].dtype);
  if (problem.dtype == Dtype::kF16)
    return (fp8 ? launch_decode<Dtype::kF16, true> : launch_decode<Dtype::kF16, false>)(problem,
                                                                                        queue);
  return (fp8 ? launch_decode<Dtype::kBF16, true> : launch_decode<Dtype::kBF16, false>)(problem,
                                                                                        queue);
}

}  // namespace gatefuse::cuda
