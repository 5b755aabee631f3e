// The load and activate stages of a fused call: one strip of one row at a time, in L1.
#pragma once

#include "core/fused_plan.hpp"
#include "cpu/loops.hpp"

namespace gatefuse::cpu {

inline constexpr int kStrip = 512;  // the most columns in a Site

// Where a strip's results go. Each buffer has room for its count, rounded up to kStep.
struct Destination {
  std::byte* held[2] = {};     // results to be quantized: in round_to, and zero past the count
  float* column_sums[2] = {};  // the unrounded results are added to these, if set
  float* row_sum = nullptr;    // set to the strip's share of the row scale's gradient, if set
};

class Source {
 public:
  Source(const FusedProblem& problem, const Sweep& sweep);

  // Also stores the results that are not quantized.
  void run(const Site& site, const Destination& destination) const;

  // Starts fetching a later strip, so that memory is busy while this one is quantized.
  void prefetch(const Site& site) const;

 private:
  [[nodiscard]] bool adjacent(const Site& site) const;
  [[nodiscard]] std::array<std::byte*, kY> inputs_at(const Site& site) const;
  void run_direct(const Site& site, const Destination& destination) const;
  void run_in_f32(const Site& site, const Destination& destination) const;

  const FusedProblem& problem_;
  const Sweep& sweep_;
  bool direct_;
  ActivateLoop direct_loop_ = nullptr;
  ActivateLoop forward_loop_ = nullptr;
  ActivateLoop backward_loop_ = nullptr;
};

}  // namespace gatefuse::cpu
