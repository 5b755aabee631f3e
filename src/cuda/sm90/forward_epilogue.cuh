// From the sums to y: add the biases, round, save gate and up if that is wanted, and activate.
#pragma once

#include "cuda/sm90/columns.cuh"
#include "cuda/sm90/quantized_store.cuh"

namespace gatefuse::cuda::sm90 {

template <class T>
class ForwardEpilogue {
  // A piece is what a warp activates at a time. An FP8 scale covers several.
  static constexpr int kPieceColumns = 32;
  static constexpr int kPieceWords = kPieceColumns / 4;  // of a thread, for each half
  static constexpr int kPiecesAcross = T::kFeatures / kPieceColumns;
  static constexpr int kPieces = T::kBlocks * kPiecesAcross;
  static constexpr int kHalves = T::kGated ? 2 : 1;
  static constexpr int kPatchColumns = T::kFp8 ? kScaleDepth : kPieceColumns;
  static constexpr int kPiecesInPatch = kPatchColumns / kPieceColumns;
  using Piece = uint32_t[kHalves * kPieceWords];

 public:
  static constexpr int kSharedBytes = kConsumers * 4 * Patch<kPatchColumns>::kBytes;
  static constexpr int kBarriers = 0;

  GF_DEVICE ForwardEpilogue(const Arguments& arguments, uint32_t memory, uint32_t /*barriers*/)
      : problem_(arguments.problem), memory_(memory) {}

  // It loads nothing ahead.
  GF_DEVICE void init() const {}
  GF_DEVICE void produce(const Jobs<T>& /*jobs*/) const {}

  GF_DEVICE void run(typename T::Sums& sums, uint32_t /*job*/, const Tile& tile,
                     Worker<T> worker) const {
    if (problem_.bias[kGateHalf] || problem_.bias[kUpHalf]) add_biases(sums, tile);
    Piece pieces[kPieces];
    GF_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      GF_UNROLL
      for (int word = 0; word < kHalves * kPieceWords; ++word) {
        const float* const pair = sums[piece / kPiecesAcross] +
                                  word / kPieceWords * (T::kSums / 2) +
                                  2 * (piece % kPiecesAcross * kPieceWords + word % kPieceWords);
        pieces[piece][word] = pack_pair<T::kDtype>(pair[0], pair[1]);
      }
    }
    GF_NO_UNROLLING
    for (int result = problem_.results[kGateHalf] ? 0 : kActivated; result <= kActivated;
         result += 3 - kHalves)
      store(result, pieces, tile, worker);
  }

 private:
  GF_DEVICE void add_biases(typename T::Sums& sums, const Tile& tile) const {
    combine_columns<T>(
        sums, tile, [](float sum, float bias) { return sum + bias; },
        [&](Column column) {
          const Bias& bias = problem_.bias[column.half];
          return bias && column.feature < problem_.width
                     ? load_float(bias.row(tile.rows.expert) + column.feature * bias.column_stride,
                                  bias.dtype)
                     : 0;
        });
  }

  // Leaves y in place of the gates.
  GF_DEVICE void activate(Piece& words, Spot spot) const {
    float factors[2];
    load_row_scales(problem_.row_scale, spot, factors);
    visit_usable<T::kGated>(problem_.activation, [&]<class Definition>(Definition) {
      GF_UNROLL
      for (int word = 0; word < kPieceWords; ++word) {
        float gate[2];
        float up[2] = {1, 1};
        unpack_pair<T::kDtype>(words[word], gate);
        if constexpr (T::kGated) unpack_pair<T::kDtype>(words[kPieceWords + word], up);
        words[word] = pack_pair<T::kDtype>(
            math::forward<Definition>(gate[0], up[0], problem_.params) * factors[word % 2],
            math::forward<Definition>(gate[1], up[1], problem_.params) * factors[word % 2]);
      }
    });
  }

  GF_DEVICE void store(int index, const Piece (&pieces)[kPieces], const Tile& tile,
                       Worker<T> worker) const {
    const Result& result = problem_.results[index];
    const Patch<kPatchColumns> patch(memory_ + (worker.consumer * 4 + worker.warp) *
                                                   Patch<kPatchColumns>::kBytes);
    GF_NO_UNROLLING
    for (uint32_t piece = 0; piece < kPieces; ++piece) {
      const Spot spot = spot_of(problem_, tile, worker, piece / kPiecesAcross,
                                piece % kPiecesAcross / kPiecesInPatch * kPatchColumns);
      if (spot.rows <= 0) break;
      Piece words;
      fetch_piece<0>(pieces, piece, words);
      if (index == kActivated) {
        activate(words, spot);
      } else if (T::kGated && index == kUpHalf) {
        GF_UNROLL
        for (int word = 0; word < kPieceWords; ++word)
          words[word] = words[(kHalves - 1) * kPieceWords + word];
      }
      patch.put(piece % kPiecesInPatch * 2, words);
      patch.put(piece % kPiecesInPatch * 2 + 1, words + 4);
      if (piece % kPiecesInPatch != kPiecesInPatch - 1) continue;
      if constexpr (T::kFp8) {
        if (result.quant) {
          store_quantized<T::kDtype>(patch, problem_, result, tile.rows.expert, spot);
          continue;
        }
      }
      patch.store(result, spot);
    }
  }

  const LinearProblem& problem_;
  uint32_t memory_;
};

}  // namespace gatefuse::cuda::sm90
