// Gives a call exactly the workspace that its plan names, and a layer its stage and its carry.
#pragma once

#include "choices.hpp"
#include "fields.hpp"

class Scratch {
 public:
  // Chooses for a call that has been planned, or with a blank plan for one that was refused.
  Scratch(Choices& choices, DescribedCall& call, const gf_plan& plan);

  // More would slow the fuzzer down.
  bool is_too_large() const;

  // Unless it is `real`, the memory is a bare address. Now and then it is short or misaligned.
  void give(Choices& choices, bool real);

  bool is_wrong() const { return wrong_; }
  bool unchanged() const;

  // Says of each tensor whether this stage, with this carry, may write it.
  void mark_written(Fields& fields) const;

 private:
  DescribedCall& call_;
  const gf_plan& plan_;
  int64_t stage_ = 0;
  bool has_carry_ = false;
  bool overwrites_saved_ = false;
  bool wrong_ = false;
  size_t workspace_bytes_;
  size_t carry_bytes_ = 0;
  std::vector<uint8_t> workspace_;
  std::vector<uint8_t> carry_;
};
