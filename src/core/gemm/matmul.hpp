// Plain GEMMs. Those that our own kernel does not multiply go to the matmul that the caller lends,
// and whatever that cannot take is converted first.
#pragma once

#include "core/gemm/plain.hpp"

namespace gatefuse {

// d = a b + bias, or d += a b. With experts, each has its own b for its rows of a and d, and dead
// rows of d get any value. A `d` without memory gets some, until the enclosing scope ends.
void multiply(Steps& steps, const Multiplicand& a, const Multiplicand& b, Array& d,
              const LiveRows& live, const Array& bias = {}, bool accumulate = false);

// The same, with all that a plain GEMM can have.
void multiply(Steps& steps, const PlainGemm& gemm, Array& d);

// d = a^T b, or d += a^T b, summed over the rows. With experts, each has its own d.
void multiply_over_rows(Steps& steps, const Multiplicand& a, const Multiplicand& b, Array& d,
                        const LiveRows& live, bool accumulate = false);

// The operand itself if it has that type and suits a BLAS, and otherwise a copy in the workspace.
Array converted(Steps& steps, const Array& operand, Dtype dtype);

}  // namespace gatefuse
