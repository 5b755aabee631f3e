// Rough times of a product, in microseconds on an H100, which are only compared with each other.
#pragma once

#include "core/linear/problem.hpp"

namespace gatefuse {

// With the problem's kernel, slices and schedule.
double fused_time(const LinearProblem& problem, const Card& card);

// Whether that should beat cuBLAS and then the streaming kernel.
bool beats_unfused(const LinearProblem& problem, const Card& card);

}  // namespace gatefuse
