// From the sums to y: add the biases, round, save gate and up if that is wanted, and activate.
#pragma once

#include "cuda/gemm/epilogues/pieces.cuh"
#include "cuda/gemm/epilogues/quantized_store.cuh"

namespace gatefuse::cuda {

template <class T>
class ActivationEpilogue {
  // A piece is what a warp activates and stores at a time: with FP8, the values of one scale.
  static constexpr int kPieceColumns = T::kFp8 ? kScaleDepth : T::kColumns / 2;
  static constexpr int kSentColumns = T::kFp8 ? T::kPatchColumns : kPieceColumns;  // at a time
  static constexpr int kPieceWords = kPieceColumns / 4;  // of a thread, for each half
  static constexpr int kPiecesAcross = T::kFeatures / kPieceColumns;
  static constexpr int kPieces = T::kBlocks * kPiecesAcross;
  static constexpr int kHalves = T::kGated ? 2 : 1;
  using Piece = uint32_t[kHalves * kPieceWords];

 public:
  static constexpr int kScratchBytes = kWarpRows * kSentColumns * 2;

  GF_DEVICE explicit ActivationEpilogue(const GemmProblem& problem) : problem_(problem) {}

  template <class Worker>
  GF_DEVICE void run(typename T::Sums& sums, const Tile& tile, const Worker& worker) const {
    add_biases<T>(sums, problem_, tile);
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
    for (int half = 0; half < kHalves && problem_.results[kGateHalf]; ++half) {
      store(half, pieces, tile, worker, [&](Piece& words, Spot& spot) {
        if (interleaved()) spot = spot.interleaved().after(half * kPieceColumns);
        GF_UNROLL
        for (int word = 0; word < kPieceWords; ++word)
          words[word] = half == kGateHalf ? words[word] : words[(kHalves - 1) * kPieceWords + word];
      });
    }
    store(kActivated, pieces, tile, worker, [&](Piece& words, Spot spot) {
      if constexpr (T::kGated) {
        if (interleaved()) separate(words);
      }
      activate(words, spot);
    });
  }

 private:
  GF_DEVICE bool interleaved() const { return T::kGated && !T::kFp8 && problem_.interleaved; }

  // Where gates and ups alternate, lane t of a quad has the gate and up of features t and 4 + t of
  // each eight. It trades them for those of 2t and 2t + 1, and puts the gates first.
  static GF_DEVICE void separate(Piece& words) {
    const bool odd = lane_id() % 2 != 0;
    const bool high = lane_id() % 4 >= 2;
    const uint32_t source = lane_id() / 4 * 4 + (odd ? 2 : 0) + (high ? 1 : 0);
    Piece halves;
    GF_UNROLL
    for (int word = 0; word < kPieceWords; ++word) {
      const uint32_t first = words[word / 2 * 4 + word % 2];
      const uint32_t second = words[word / 2 * 4 + word % 2 + 2];
      const uint32_t one = __shfl_sync(kAllLanes, odd ? second : first, source);
      const uint32_t other = __shfl_sync(kAllLanes, odd ? first : second, source ^ 1);
      halves[word] = __byte_perm(one, other, high ? 0x1054 : 0x5410);
      halves[kPieceWords + word] = __byte_perm(one, other, high ? 0x3276 : 0x7632);
    }
    GF_UNROLL
    for (int word = 0; word < 2 * kPieceWords; ++word) words[word] = halves[word];
  }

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

  // prepare(words, spot) leaves what is to be stored in place of a piece's gates.
  template <class Worker, class Prepare>
  GF_DEVICE void store(int index, const Piece (&pieces)[kPieces], const Tile& tile,
                       const Worker& worker, Prepare prepare) const {
    GF_NO_UNROLLING
    for (uint32_t piece = 0; piece < kPieces; ++piece) {
      Spot spot = spot_of(problem_, tile, worker.first_row(piece / kPiecesAcross),
                          piece % kPiecesAcross * kPieceColumns);
      if (spot.rows <= 0) break;
      Piece words;
      fetch_piece<0>(pieces, piece, words);
      prepare(words, spot);
      if constexpr (T::kFp8) {
        if (const Result& result = problem_.results[index]; result.quant) {
          using Store = QuantizedStore<T::kDtype>;
          worker.sender.wait();
          Store(words, spot)
              .run(typename Store::Bytes(worker.scratch()), result, problem_.experts, tile.expert);
          continue;
        }
      }
      GF_UNROLL
      for (int first = 0; first < kPieceColumns; first += kSentColumns)
        send_piece<T, kSentColumns / T::kPatchColumns>(words + first / 4, index, spot.after(first),
                                                       worker);
    }
  }

  const GemmProblem& problem_;
};

}  // namespace gatefuse::cuda
