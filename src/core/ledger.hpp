// The tensors of a fused call, kept so that each output can be checked against all the others.
#pragma once

#include "core/overlap.hpp"

namespace gatefuse {

class Ledger {
 public:
  // `checked` marks main tensors whose overlap with each other has been judged already, by the
  // finer rule that allows an output in place.
  const Tensor& add_input(const Tensor& tensor, bool checked = false) {
    return add({tensor, false, checked});
  }
  const Tensor& add_output(const Tensor& tensor, bool checked = false) {
    return add({tensor, true, checked});
  }

  void check_overlap() const {
    for (const Entry& output : entries()) {
      if (!output.written) continue;
      if (!output.checked) require_distinct_elements(output.tensor);
      for (const Entry& other : entries()) {
        if (&other == &output || (other.checked && output.checked)) continue;
        require_apart(output.tensor, other.tensor);
      }
    }
  }

 private:
  struct Entry {
    Tensor tensor;
    bool written = false;
    bool checked = false;
  };

  const Tensor& add(const Entry& entry) { return (entries_.at(count_++) = entry).tensor; }
  [[nodiscard]] std::span<const Entry> entries() const { return {entries_.data(), count_}; }

  std::array<Entry, 40> entries_;  // more than all the tensors that a call can have
  size_t count_ = 0;
};

}  // namespace gatefuse
