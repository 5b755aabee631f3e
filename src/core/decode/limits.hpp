// Which GEMMs each back end's decoding kernel takes, and for which it is the faster way.
#pragma once

#include "core/decode/problem.hpp"

namespace gatefuse {

// No back end decodes more rows than this for each expert, unless it is told to.
inline constexpr int64_t kMostDecodedRows = 384;

struct DecodeLimits {
  const char* obstacle = nullptr;  // why the kernel cannot run, as a sentence
  // A GEMM through the matmul is faster once the experts that have rows have more than this many.
  uint32_t rows_per_expert = 0;
};

// Addresses count only for their alignment, and may be null. Tables are there or not, as in a call.
DecodeLimits cpu_limits(const Decode& problem);
DecodeLimits gpu_limits(const Decode& problem);

// Whether both GEMMs of a routed layer should set Decode::apart, judged by its down GEMM.
bool gpu_keeps_rows_apart(const Decode& down);

}  // namespace gatefuse
