// Checks the scales, biases, experts and sums of a call, and builds its FusedProblem.
#pragma once

#include "core/call.hpp"
#include "core/fused_problem.hpp"

namespace gatefuse {

FusedProblem fused_problem(const Call& call, TensorReader& reader, const gf_context& context);

}  // namespace gatefuse
