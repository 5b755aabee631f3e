// Chooses a GEMM's kernel from its shape alone, so that no call waits for tuning and every run
// gives the same bits.
#pragma once

#include "core/gemm/call.hpp"
#include "core/steps.hpp"

namespace gatefuse {

// Sets the problem's kernel and schedule. If none applies, it returns the reason, and else null.
const char* choose_kernel(GemmCall& call, const Card& card);

// Some kernel takes every plain GEMM. The `wished` one gets it if it can.
void choose_plain_kernel(GemmProblem& problem, const Card& card, gf_kernel wished,
                         bool suits_tensor_cores);

// Gives a planned problem its workspace, and runs it.
void submit_gemm(Steps& steps, GemmProblem& problem);

}  // namespace gatefuse
