// Epilogues are loops over pieces of the sums, which keeps their code small enough for one copy for
// each activation.
#pragma once

#include <type_traits>

#include "cuda/gemm/warp_tile.cuh"
#include "cuda/ptx/registers.cuh"
#include "gatefuse/math/scalar.hpp"

namespace gatefuse::cuda {

// Registers cannot be indexed, so each turn's piece is moved to a fixed place first.
template <int kFirst, class Value, int kPieces, int kCount>
GF_DEVICE void fetch_piece(const Value (&pieces)[kPieces][kCount], uint32_t index,
                           Value (&target)[kCount]) {
  if (kFirst + 1 == kPieces || index == kFirst) {
    GF_UNROLL
    for (int i = 0; i < kCount; ++i) target[i] = ptx::moved(pieces[kFirst][i]);
  } else if constexpr (kFirst + 1 < kPieces) {
    fetch_piece<kFirst + 1>(pieces, index, target);
  }
}

// The same registers, in pieces of one block and a few columns. The blocks vary fastest.
template <class T, int kPieces, int kCount>
GF_DEVICE void cut_into_pieces(const typename T::Sums& sums, float (&pieces)[kPieces][kCount]) {
  GF_UNROLL
  for (int i = 0; i < kPieces * kCount; ++i) {
    const int piece = i / kCount;
    pieces[piece][i % kCount] = sums[piece % T::kBlocks][piece / T::kBlocks * kCount + i % kCount];
  }
}

// visit_activation, with no code for those that have no ungated form where they cannot come.
template <bool kGated, class Visitor>
GF_DEVICE void visit_usable(int activation, Visitor visit) {
  math::visit_activation(activation, [&]<class Definition>(Definition definition) {
    if constexpr (kGated || std::is_base_of_v<math::LinearUp, Definition>) visit(definition);
  });
}

}  // namespace gatefuse::cuda
