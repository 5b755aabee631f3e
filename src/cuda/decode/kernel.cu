// The forward GEMM for a few tokens, from sm_80 on: each weight is read once, and that is all.
//
// Block     8 gates and their 8 ups, or 16 ungated features. The weights are the multiply's rows,
//           and the tokens its columns, in tiles of 8.
// Warps     They take turns along the depth. Their sums meet in shared memory and are added in a
//           fixed order, before the activation.
// Loads     Eight lanes load a whole line of 128 bytes, which is 3% faster than half lines. The
//           instruction takes them for two rows, so it runs once with the tokens of each half line,
//           and a lane keeps the result that was meant for it. Within a half line the depth is not
//           in the instruction's order, which is harmless: the tokens are in the same order.
// FP8       E4M3 weights are widened, which is exact. A line is the depth of one scale.
// Limit     Memory bandwidth.

#include "cuda/decode_fp8.cuh"
#include "cuda/fragment.cuh"
#include "cuda/gemm/steps.cuh"
#include "cuda/pair.cuh"
#include "cuda/ptx/mma.cuh"
#include "gatefuse/math/scalar.hpp"

namespace gatefuse::cuda {
namespace {

constexpr int kMostWarps = 8;
constexpr int kLineBytes = 128;
constexpr int kGroups = 2;  // of 4 rows in each half

template <Dtype kDtype>
GF_DEVICE uint32_t widen(uint32_t bytes) {
#if __CUDA_ARCH__ >= 890
  if constexpr (kDtype == Dtype::kF16) return ptx::e4m3x2_to_f16x2(bytes);
#endif
  float values[2];
  decode_fp8_pair<Dtype::kE4M3>(bytes, values);
  return pack_pair<kDtype>(values[0], values[1]);
}

GF_DEVICE uint32_t feature_of(const GemmProblem& problem, int half, uint32_t row) {
  return problem.gated ? blockIdx.x * 8 + row : (blockIdx.x * 2 + half) * 8 + row;
}

template <Dtype kDtype, bool kFp8, int kTiles>
class WarpSums {
  static constexpr int kWidening = kFp8 ? 2 : 1;
  static constexpr int kLines = 2 / kWidening;  // of each row, in flight together
  static constexpr int kTilesAtOnce = 2 / kWidening;
  using Weights = uint32_t[kLines][kGroups][2][4];    // [line, group, half, word]
  using Tokens = uint32_t[kLines][2][4 * kWidening];  // [line, half line, word]

 public:
  GF_DEVICE explicit WarpSums(const GemmProblem& problem) : problem_(problem) {
    GF_UNROLL
    for (int i = 0; i < 2 * kGroups; ++i) {
      const Factor& weights = problem.weights[i % 2];
      const uint32_t feature = min_of(feature_of(problem, i % 2, row_of(i / 2)), problem.width - 1);
      rows_[i / 2][i % 2] = weights.row(feature) + lane_id() % 8 * 16;
      scales_[i / 2][i % 2] = weights.scales.index(0, feature);
    }
  }

  GF_DEVICE void multiply() {
    GF_NO_UNROLLING
    for (uint32_t first = threadIdx.x / kWarpSize * kLines * kLineBytes; first < row_bytes();
         first += blockDim.x / kWarpSize * kLines * kLineBytes) {
      Weights weights = {};
      float factors[kGroups][2];
      GF_UNROLL
      for (int i = 0; i < kLines * kGroups * 2; ++i) {
        const int line = i % kLines;
        const int half = i / kLines % 2;
        const int group = i / kLines / 2;
        const uint32_t at = first + line * kLineBytes;
        if (at + lane_id() % 8 * 16 < row_bytes())
          ptx::load_once(rows_[group][half] + at, weights[line][group][half]);
        const Factors& scales = problem_.weights[half].scales;
        factors[group][half] =
            kFp8 ? scales.data[scales_[group][half] + at / kLineBytes * scales.depth_stride] : 1;
      }
      GF_UNROLL
      for (int tile = 0; tile < kTiles; tile += kTilesAtOnce) {
        if (tile > 0 && tile * 8 >= static_cast<int>(problem_.tokens)) break;
        Tokens x[kTilesAtOnce] = {};
        GF_UNROLL
        for (int i = 0; i < kTilesAtOnce; ++i) load_tokens(tile + i, first, x[i]);
        GF_UNROLL
        for (int i = 0; i < kTilesAtOnce * kGroups; ++i)
          add(sums_[tile + i / kGroups][i % kGroups], weights, i % kGroups, x[i / kGroups],
              factors[i % kGroups]);
      }
    }
  }

  // [token, half, row]
  GF_DEVICE void store(float (&target)[kTiles * 8][2][8]) const {
    GF_UNROLL
    for (int i = 0; i < kTiles * kGroups * 4; ++i) {
      const float own = sums_[i / 4 / kGroups][i / 4 % kGroups][i % 4];
      const float sum = own + __shfl_xor_sync(kAllLanes, own, 4);
      if (!has_second_half())
        target[i / 4 / kGroups * 8 + lane_id() % 4 * 2 + i % 2][i % 4 / 2]
              [row_of(i / 4 % kGroups)] = sum;
    }
  }

 private:
  static GF_DEVICE uint32_t row_of(int group) { return group * 4 + lane_id() / 8; }
  static GF_DEVICE bool has_second_half() { return lane_id() / 4 % 2 == 1; }
  GF_DEVICE uint32_t row_bytes() const { return problem_.depth * (2 / kWidening); }

  GF_DEVICE void load_tokens(int tile, uint32_t first, Tokens& x) const {
    const uint32_t token = tile * 8 + lane_id() / 4;
    const uint32_t own = first + lane_id() % 4 * 16;
    const std::byte* const start = problem_.x.row(token) + own * kWidening;
    GF_UNROLL
    for (int i = 0; i < kLines * 2 * kWidening; ++i) {
      const int part = i / kWidening;
      const int offset = part * (kLineBytes / 2);
      if (token < problem_.tokens && own + offset < row_bytes())
        ptx::load_global<16>(start + offset * kWidening + i % kWidening * 16,
                             x[part / 2][part % 2] + i % kWidening * 4);
    }
  }

  GF_DEVICE void add(float (&sums)[4], const Weights& weights, int group, const Tokens& x,
                     const float (&factors)[2]) const {
    float parts[2][4] = {};
    GF_UNROLL
    for (int i = 0; i < kLines * 2 * kWidening; ++i) {
      const int line = i / (2 * kWidening);
      const int word = i % (2 * kWidening) * 2;  // of 16-bit values
      const auto weight = [&](int half, int index) {
        const uint32_t loaded = weights[line][group][half][index / kWidening];
        return kFp8 ? widen<kDtype>(loaded >> (index % 2 * 16)) : loaded;
      };
      const uint32_t rows[] = {weight(0, word), weight(1, word), weight(0, word + 1),
                               weight(1, word + 1)};
      ptx::mma<kDtype == Dtype::kBF16>(parts[0], rows, x[line][0] + word);
      ptx::mma<kDtype == Dtype::kBF16>(parts[1], rows, x[line][1] + word);
    }
    GF_UNROLL
    for (int i = 0; i < 4; ++i)
      sums[i] = fmaf(has_second_half() ? parts[1][i] : parts[0][i], factors[i / 2], sums[i]);
  }

  const GemmProblem& problem_;
  const std::byte* rows_[kGroups][2];
  uint32_t scales_[kGroups][2];
  float sums_[kTiles][kGroups][4] = {};  // the last axis is [half, token]
};

// Adds the bias, rounds, and saves the result if that is wanted.
template <Dtype kDtype>
GF_DEVICE float settle(const GemmProblem& problem, int half, uint32_t token, uint32_t feature,
                       float sum) {
  const Bias& bias = problem.bias[half];
  if (bias) sum += load_float(bias.data + feature * bias.column_stride, bias.dtype);
  Fragment<Fixed<kDtype>, 1>::round(&sum, kDtype);
  if (problem.results[half])
    Fragment<Fixed<kDtype>, 1>::store(problem.results[half].row(token) + 2 * feature, &sum, kDtype);
  return sum;
}

template <Dtype kDtype>
GF_DEVICE void store_activated(const GemmProblem& problem, uint32_t token, uint32_t feature,
                               float gate, float up) {
  float y = 0;
  math::visit_activation(problem.activation, [&]<class Definition>(Definition) {
    y = math::forward<Definition>(gate, up, problem.params);
  });
  if (problem.row_scale) y *= load_float(problem.row_scale.at(token), problem.row_scale.dtype);
  Fragment<Fixed<kDtype>, 1>::store(problem.results[kActivated].row(token) + 2 * feature, &y,
                                    kDtype);
}

// With more blocks than these, a thread has too few registers to keep all its loads in flight.
template <Dtype kDtype, bool kFp8, int kTiles>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, kTiles <= 2 ? 2 : 1)
    decode_kernel(const __grid_constant__ GemmProblem problem) {
  __shared__ float parts[kMostWarps][kTiles * 8][2][8];  // [warp, token, half, row]
  WarpSums<kDtype, kFp8, kTiles> warp(problem);
  take_turn();
  warp.multiply();
  warp.store(parts[threadIdx.x / kWarpSize]);
  __syncthreads();

  const uint32_t features = problem.gated ? 8 : 16;
  for (uint32_t index = threadIdx.x; index < problem.tokens * features; index += blockDim.x) {
    const uint32_t token = problem.gated ? index / 8 : index / 16;
    const int first_half = problem.gated ? 0 : index / 8 % 2;
    const uint32_t feature = feature_of(problem, first_half, index % 8);
    if (feature >= problem.width) continue;
    const auto total = [&](int half) {
      float sum = 0;
      GF_UNROLL
      for (uint32_t each = 0; each < kMostWarps; ++each)
        sum += each * kWarpSize < blockDim.x ? parts[each][token][half][index % 8] : 0;
      return sum;
    };
    const float gate = settle<kDtype>(problem, kGateHalf, token, feature, total(first_half));
    const float up =
        problem.gated ? settle<kDtype>(problem, kUpHalf, token, feature, total(kUpHalf)) : 1;
    store_activated<kDtype>(problem, token, feature, gate, up);
  }
}

template <Dtype kDtype, bool kFp8>
cudaError_t launch_decode(const GemmProblem& problem, const Queue& queue) {
  // Short rows are over so soon that more, smaller blocks hide each other's ends better.
  const int warps = problem.depth * (kFp8 ? 1 : 2) <= 4096 ? kMostWarps / 2 : kMostWarps;
  return launch(
      problem.tokens <= 16 ? decode_kernel<kDtype, kFp8, 2> : decode_kernel<kDtype, kFp8, 8>,
      problem, dim3(ceil_div(problem.width, problem.gated ? 8U : 16U)), warps * kWarpSize, queue);
}

}  // namespace

cudaError_t decode(const GemmProblem& problem, const Queue& queue) {
  const bool fp8 = !is_plain(problem.weights[0].dtype);
  if (problem.dtype == Dtype::kF16)
    return (fp8 ? launch_decode<Dtype::kF16, true> : launch_decode<Dtype::kF16, false>)(problem,
                                                                                        queue);
  return (fp8 ? launch_decode<Dtype::kBF16, true> : launch_decode<Dtype::kBF16, false>)(problem,
                                                                                        queue);
}

}  // namespace gatefuse::cuda
