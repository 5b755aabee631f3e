// The warp's multiply, with each operand fetched from the lane that the PTX manual gives it to.
#pragma once

#include <cuda_runtime.h>

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/memory.cuh"

namespace gatefuse::ptx {

template <bool kBf16>
void mma(float* sums, const uint32_t (&a)[4], const uint32_t* b) {
  const unsigned lane = threadIdx.x % 32;
  const auto decode = kBf16 ? Bf16::decode : F16::decode;
  const auto& lanes = emulator::exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
  for (unsigned pair = 0; pair < 8; ++pair) {  // along the depth
    const unsigned holder = pair % 4;
    const uint32_t rows[] = {lanes[lane / 4 * 4 + holder][pair / 4 * 2],
                             lanes[lane / 4 * 4 + holder][pair / 4 * 2 + 1]};
    const uint32_t columns[] = {lanes[lane % 4 * 8 + holder][4 + pair / 4],
                                lanes[lane % 4 * 8 + 4 + holder][4 + pair / 4]};
    for (int i = 0; i < 4; ++i) {
      for (const int shift : {0, 16})
        sums[i] += decode(rows[i / 2] >> shift & 0xFFFF) * decode(columns[i % 2] >> shift & 0xFFFF);
    }
  }
}

inline uint32_t transposed(uint32_t pair) {
  const unsigned lane = threadIdx.x % 32;
  const auto& lanes = emulator::exchange({pair});
  const auto element = [&](unsigned row) {
    return lanes[4 * row + lane / 8][0] >> lane / 4 % 2 * 16 & 0xFFFF;
  };
  return element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
}

}  // namespace gatefuse::ptx
