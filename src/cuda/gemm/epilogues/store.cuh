// From the sums to the result of a plain GEMM: add the bias, apply the row scale, and round once.
#pragma once

#include "cuda/gemm/epilogues/patch.cuh"
#include "cuda/gemm/epilogues/pieces.cuh"

namespace gatefuse::cuda {

template <class T>
class StoreEpilogue {
  static constexpr int kPatches = T::kColumns == 192 ? 3 : 1;  // of a piece
  static constexpr int kPieceColumns = kPatches * T::kPatchColumns;
  static constexpr int kPieceSums = kPieceColumns / 2;
  static constexpr int kPieces = T::kBlocks * T::kColumns / kPieceColumns;
  using Results = Patch<T::kPatchColumns, T::kHasStmatrix>;

 public:
  static constexpr int kScratchBytes = T::kAnyLayout ? 0 : kPatches * Results::kBytes;

  GF_DEVICE explicit StoreEpilogue(const GemmProblem& problem)
      : problem_(problem), result_(problem.results[kActivated]) {}

  template <class Worker>
  GF_DEVICE void run(typename T::Sums& sums, const Tile& tile, const Worker& worker) const {
    add_biases<T>(sums, problem_, tile);
    if (problem_.row_scale) scale_rows(sums, tile, worker);
    float pieces[kPieces][kPieceSums];
    cut_into_pieces<T>(sums, pieces);
    const auto spot = [&](uint32_t piece) {
      return spot_of(problem_, tile, worker.first_row(piece % T::kBlocks),
                     piece / T::kBlocks * kPieceColumns);
    };
    if constexpr (!T::kAnyLayout) {
      if (problem_.stores_vectors) {
        GF_UNROLL
        for (int piece = 0; piece < kPieces; ++piece) send(pieces[piece], spot(piece), worker);
        return;
      }
    }
    Plane plane = result_;
    if constexpr (T::kOverRows) plane.data += tile.expert * plane.expert_stride;
    GF_NO_UNROLLING
    for (uint32_t piece = 0;;) {
      store_each(pieces[0], plane, spot(piece));
      if (++piece == kPieces) break;
      fetch_piece<1>(pieces, piece, pieces[0]);
    }
  }

 private:
  template <class Worker>
  GF_DEVICE void scale_rows(typename T::Sums& sums, const Tile& tile, const Worker& worker) const {
    float factors[T::kBlocks][2];
    GF_UNROLL
    for (int block = 0; block < T::kBlocks; ++block) {
      load_row_scales(problem_.row_scale, spot_of(problem_, tile, worker.first_row(block), 0),
                      factors[block]);
    }
    GF_UNROLL
    for (int i = 0; i < T::kBlocks * T::kSums; ++i)
      sums[i / T::kSums][i % T::kSums] *= factors[i / T::kSums][i / 2 % 2];
  }

  template <class Worker>
  static GF_DEVICE void send(const float (&sums)[kPieceSums], Spot spot, const Worker& worker) {
    if (spot.rows <= 0 || spot.columns <= 0) return;
    uint32_t words[kPieceSums / 2];
    GF_UNROLL
    for (int i = 0; i < kPieceSums / 2; ++i)
      words[i] = pack_pair<T::kDtype>(sums[2 * i], sums[2 * i + 1]);
    send_piece<T, kPatches>(words, kActivated, spot, worker);
  }

  // In any type and with any strides.
  GF_DEVICE void store_each(const float (&sums)[kPieceSums], const Plane& plane, Spot spot) const {
    GF_UNROLL
    for (int i = 0; i < kPieceSums; ++i) {
      const int row = lane_id() / 4 + i / 2 % 2 * 8;
      const int column = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
      if (row >= spot.rows || column >= spot.columns) continue;
      std::byte* const address =
          plane.row(spot.first_row + row) + (spot.first_column + column) * plane.column_stride;
      const float sum =
          problem_.accumulate ? sums[i] + load_float(address, result_.dtype) : sums[i];
      Fragment<Mixed, 1>::store(address, &sum, result_.dtype);
    }
  }

  const GemmProblem& problem_;
  const Result& result_;
};

}  // namespace gatefuse::cuda
