// Checks a call's arguments against each other, and builds the problem that a back end runs.
#pragma once

#include "core/problem.hpp"

namespace gatefuse {

// The arguments of gf_forward or gf_backward, not yet trusted.
struct Arguments {
  Direction direction = Direction::kForward;
  const DLTensor* dy = nullptr;
  const DLTensor* gate = nullptr;
  const DLTensor* up = nullptr;
  const gf_output* y = nullptr;
  const gf_output* dgate = nullptr;
  const gf_output* dup = nullptr;
  const gf_options* options = nullptr;
};

struct Call {
  DLDevice device{};
  bool empty = true;  // and then `problem` is not filled in
  Problem problem;
};

Call validate(const Arguments& arguments);

gf_context validate(const gf_context* context);

}  // namespace gatefuse
