// Reads Python's dictionaries of tensors and quants.
#pragma once

#include <deque>

#include "../named/structs.hpp"
#include "arguments.hpp"

namespace gatefuse::python {

class Dictionaries : public named::Structs {
 public:
  Dictionaries(const nb::dict& tensors, const nb::dict& quants) {
    for (const auto [name, description] : tensors)
      add_tensor(nb::cast<const char*>(name), held_.emplace_back(description));
    for (const auto [name, given] : quants) {
      std::array<double, named::kQuantFields> fields{};
      for (size_t i = 0; i < fields.size(); ++i) fields[i] = nb::cast<double>(given[i]);
      add_quant(nb::cast<const char*>(name), fields);
    }
  }

 private:
  std::deque<Tensor> held_;
};

}  // namespace gatefuse::python
