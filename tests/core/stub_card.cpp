// Stands in for libgatefuse_cuda.so, so that products get past their checks without a GPU. It
// computes nothing, but touches the ends of all that the kernels would, for a sanitizer to judge.

#include "stub_card.hpp"

#include "core/backend.hpp"

namespace gatefuse {
namespace {

void read(const void* start, int64_t bytes) {
  if (start == nullptr || bytes == 0) return;
  const auto* const memory = static_cast<const volatile char*>(start);
  [[maybe_unused]] const int ends = memory[0] + memory[bytes - 1];
}

void write(void* start, int64_t bytes) {
  if (start == nullptr || bytes == 0) return;
  auto* const memory = static_cast<volatile char*>(start);
  memory[0] = memory[bytes - 1] ^ 1;
  memory[bytes - 1] = memory[0] ^ 2;
}

void read_factor(const GemmProblem& problem, const Factor& factor, uint32_t expert,
                 const std::byte* row, uint32_t length, uint32_t line) {
  read(row, int64_t{length} * size_of(factor.dtype));
  const Factors& scales = factor.scales;
  if (scales.data == nullptr) return;
  const uint32_t last_step = (problem.depth - 1) / kScaleDepth;
  read(scales.data + scales.index(expert, line) + last_step * scales.depth_stride, sizeof(float));
}

void write_result(const GemmProblem& problem, const Result& result, uint32_t token, uint32_t expert,
                  uint32_t line) {
  if (!result) return;
  write(result.row(token), int64_t{problem.width} * (result.quant ? 1 : 2));
  if (result.scales.data != nullptr) {
    const uint32_t last = result.first_column + problem.width - 1;
    write(result.scales.address(result.quant, expert, line, last),
          size_of(result.quant.scale_dtype));
  }
  read(result.given_scale, sizeof(float));
  write(result.global_scale, sizeof(float));
  write(result.amax, sizeof(float));
}

void touch_token(const GemmProblem& problem, uint32_t token) {
  const Experts& experts = problem.experts;
  const uint32_t expert = experts.counts != nullptr ? token / experts.capacity : 0;
  const uint32_t line = experts.line_of(expert, token);
  read_factor(problem, problem.x, expert, problem.x.row(token), problem.depth, line);
  for (const Plane& saved : problem.saved) {
    if (saved) read(saved.row(token), int64_t{problem.width} * 2);
  }
  for (const Result& result : problem.results) write_result(problem, result, token, expert, line);
  if (problem.row_scale) read(problem.row_scale.at(token), size_of(problem.row_scale.dtype));
  if (problem.drow_scale) write(problem.drow_scale.at(token), size_of(problem.drow_scale.dtype));
}

void touch_expert(const GemmProblem& problem, uint32_t expert) {
  const bool depth_major = problem.weights[0].transposed;
  const uint32_t width = problem.width << (problem.interleaved && !problem.backward() ? 1 : 0);
  const uint32_t rows = depth_major ? problem.depth : width;
  for (const Factor& weights : problem.weights) {
    for (const uint32_t row : {0U, rows - 1}) {
      read_factor(problem, weights, expert, weights.row(row) + expert * weights.expert_stride,
                  depth_major ? width : problem.depth, row);
    }
  }
  for (const Bias& bias : problem.bias) {
    if (!bias) continue;
    for (const int64_t column : {0U, problem.width - 1}) {
      std::byte* const value = bias.row(expert) + column * bias.column_stride;
      problem.backward() ? write(value, size_of(bias.dtype)) : read(value, size_of(bias.dtype));
    }
  }
}

Outcome multiply(const GemmProblem& problem, int device_id, const gf_context& /*context*/) {
  if (device_id == kIdleCard) return {};
  const Experts& experts = problem.experts;
  read(experts.counts, experts.count * sizeof(int32_t));
  read(experts.offsets, (experts.count + 1) * sizeof(int32_t));
  read(problem.alpha.on_device, sizeof(float));
  read(problem.beta.on_device, sizeof(float));
  // A layer's steps are of no use without those that fill their tables. The emulator runs them.
  if (problem.kind > GemmKind::kBackward || problem.gathers()) return {};
  write(experts.tiles, sizeof(Tile) * 2 * problem.pairs);
  write(problem.row_parts,
        sizeof(float) * ceil_div(problem.width, kGradientColumns) * problem.tokens);
  for (uint32_t token = 0; token < problem.tokens; ++token) touch_token(problem, token);
  for (uint32_t expert = 0; expert < experts.count; ++expert) touch_expert(problem, expert);
  return {};
}

template <class Work>
Outcome ignore(const Work& /*work*/, int /*device_id*/, const gf_context& /*context*/) {
  return {};
}

Outcome inspect(int device_id, Card& card) {
  card = {9, 132};
  for (const OtherCard& other : kOtherCards) {
    if (other.id == device_id) card = {other.major, other.multiprocessors};
  }
  return {};
}

Outcome describe() { return {GF_OK, "stub"}; }

}  // namespace

extern "C" GF_API const Backend gf_cuda_backend{.describe = describe,
                                                .elementwise = ignore<Problem>,
                                                .quantize = ignore<QuantizeProblem>,
                                                .update_scales = ignore<ScaleUpdate>,
                                                .inspect = inspect,
                                                .gemm = multiply,
                                                .lora = ignore<LoraProblem>,
                                                .routing = ignore<RoutingProblem>,
                                                .weights = ignore<WeightProblem>};

}  // namespace gatefuse
