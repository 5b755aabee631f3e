// NVFP4's scales, for the usual thread. With one for every run, the general rule's divisions and
// addresses would take as many instructions as the values do.
#pragma once

#include "cuda/decode_fp8.cuh"
#include "cuda/quantize/amax.cuh"
#include "cuda/quantize/store_runs.cuh"

namespace gatefuse::cuda {

// Whether the scales' addresses are evenly spaced, and no step of `quotient` can leave the range.
GF_DEVICE bool has_usual_nvfp4(const Track& track, GlobalScale global) {
  return track.first.line % 32 + (kTurns - 1) * track.line_step < 32 &&
         track.position_step % 64 == 0 && global.scale >= 0x1p-64f && global.scale <= 0x1p64f;
}

// IEEE's, given the rounded inverse of b (Markstein's correction).
GF_DEVICE float quotient(float a, float b, float inverse) {
  const float guess = a * inverse;
  return fmaf(fmaf(-guess, b, a), inverse, guess);
}

// The same results as nvfp4_scale.
template <class Runs>
GF_DEVICE Multipliers usual_nvfp4_scales(Quant quant, const Lines& lines, const Track& track,
                                         const Runs& runs, GlobalScale global, TensorAmax& tensor) {
  quant.group_shift = 4;
  quant.line_shift = 0;
  const ExpertScales& grid = lines.scales;
  const Place& first = track.first;
  std::byte* address = grid.address(quant, first.expert, first.line, first.position);
  const int64_t step =
      track.line_step * (quant.scale_layout == GF_SCALES_SWIZZLED ? 16 : grid.line_stride) +
      track.position_step / 64 * grid.quad_stride;
  Multipliers multipliers{};
  GF_UNROLL
  for (int turn = 0; turn < kTurns; ++turn, address += step) {
    if (turn >= track.turns) break;
    const Amax amax = runs.amax(turn);
    tensor.add(amax);
    const float size = math::at_most(float_of(amax), 4096 * global.scale);  // saturates anyway
    const float exact = quotient(quotient(size, 6, 1.0f / 6), global.scale, global.inverse);
    const uint32_t byte = encode_fp8_pair<Dtype::kE4M3>(math::at_least(exact, 0x1p-9f), 0);
    if (track.place(turn).values_left > 0) *address = static_cast<std::byte>(byte);
    float scale[2];
    decode_fp8_pair<Dtype::kE4M3>(byte, scale);
    multipliers.of_turn[turn] = global.inverse / scale[0];
  }
  return multipliers;
}

}  // namespace gatefuse::cuda
