// Chooses a product's kernel from its shape alone, so that no call waits for tuning and every run
// gives the same bits.
#pragma once

#include "core/linear/call.hpp"

namespace gatefuse {

// Sets the problem's kernel and schedule, or fails with the reason why none applies.
gf_plan plan_linear(LinearCall& call, const Card& card);

// Returns the bytes that the problem needs. With a null `workspace`, it only counts them.
size_t assign_workspace(LinearProblem& problem, std::byte* workspace);

}  // namespace gatefuse
