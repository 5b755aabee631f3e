// A GEMM on quantized weights, for many rows: a bounded piece of them at a time is dequantized into
// the workspace, and goes to the lent matmul.
#pragma once

#include "core/steps.hpp"

namespace gatefuse {

// Forward, d = a weights^T + bias; backward, d = a weights. The rest is as for the plain
// `multiply`.
void multiply(Steps& steps, const Array& a, const Weights& weights, Direction direction, Array& d,
              const LiveRows& live, const Array& bias = {}, bool accumulate = false);

// Whether that multiplies in `dtype`, which then holds every weight.
bool dequantizes_to(const Steps& steps, const Weights& weights, Dtype dtype);

// All of one matrix, in the workspace.
Array dequantize(Steps& steps, const Weights& weights, int64_t outputs, int64_t inputs,
                 Dtype dtype);

}  // namespace gatefuse
