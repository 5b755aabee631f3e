// The thin GEMMs of LoRA as steps. Our kernels take those of a small rank on a GPU, where they save
// reads, masked copies and launches. The lent matmul takes the rest.
#pragma once

#include <span>

#include "core/steps.hpp"

namespace gatefuse {

// Up to two products of a wide matrix [rows, width], which any mask thins out first.
struct WideProducts {
  Array wide;
  Array mask;

  // reduced [rows, rank] = factor * wide right
  Array right;
  Array reduced;
  float factor = 1;
  bool continues = false;  // the sum of the products before these, whose `reduced` is the same

  // gradient [rank, width] = left^T wide
  Array left;
  Array gradient;
  bool accumulate = false;
};

// Of one or two matrices with the same rows. They multiply in `dtype`.
void reduce(Steps& steps, Dtype dtype, std::span<const WideProducts> products);

// mask * (left [rows, rank] right [rank, width])
struct ThinTerm {
  Array left;
  Array right;
  Array mask;
};

// target = the sum of one or two terms, and any bias, which does not go with masks.
void expand(Steps& steps, Dtype dtype, std::span<const ThinTerm> terms, const Array& bias,
            const Array& target);

}  // namespace gatefuse
