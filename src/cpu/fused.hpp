#pragma once

#include "core/fused_problem.hpp"

namespace gatefuse::cpu {

void run_fused(const FusedProblem& problem, const gf_context& context);

}  // namespace gatefuse::cpu
