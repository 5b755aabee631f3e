// Runs a GEMM with an activation: in our kernel where that is faster, and elsewhere unfused.
#pragma once

#include "core/gemm/call.hpp"
#include "core/steps.hpp"

namespace gatefuse {

// As a step. It tells any `plan` what it chose.
void run_gemm(Steps& steps, const GemmArguments& arguments, gf_plan* plan = nullptr);

// Whether our kernel would take it, or else fail because it was asked for.
bool would_fuse(const Steps& steps, const GemmArguments& arguments);

// gf_linear_forward and gf_linear_backward.
void run_single_gemm(const GemmArguments& arguments, const gf_context& context, gf_plan& plan);

}  // namespace gatefuse
