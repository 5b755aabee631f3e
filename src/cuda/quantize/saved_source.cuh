// The load stage for an FP8 layer's backward pass, which goes by tiles from gate and up as it saved
// them: E4M3, with a float32 scale for each 128 of a row.
//
// VectorSource takes these too, but spends more instructions on telling the recipes apart than on
// the values. As in StagedSource, all loads are asked for at once, and land where the results will
// be held: gate and up in the first plane, and dy in the second.
#pragma once

#include "cuda/quantize/vector_source.cuh"

namespace gatefuse::cuda {

template <Direction kDirection>
class SavedSource {
  static constexpr bool kForward = kDirection == Direction::kForward;
  static constexpr int kSteps = kTile * kTile / kPiece / kQuantizeThreads;

  struct alignas(16) Factors {
    float halves[2];
    float row_scale;
  };

 public:
  using HeldType = Fixed<Dtype::kBF16>;
  static constexpr bool kGeneral = false;
  static constexpr bool kSides = true;
  static constexpr bool kBiases = false;
  static constexpr int kScratchBytes = kTile * sizeof(Factors);
  static constexpr int kRowBlocks = 0;  // it has no sweep along rows
  static constexpr int kTileBlocks = 3;

  static bool fits(const QuantizeProblem& problem) {
    const auto is_saved = [](const Input& x) {
      return x.dtype == Dtype::kE4M3 && x.quant.recipe == Recipe::kBlock &&
             x.quant.scale_dtype == Dtype::kF32 && 1U << x.quant.group_shift == kTile;
    };
    const Columns& columns = problem.columns;
    const bool biases =
        problem.bias[0] || problem.bias[1] || problem.outputs[0].dbias || problem.outputs[1].dbias;
    return problem.quant.recipe == Recipe::kBlock && needs_tiles(problem) && problem.gated &&
           !biases && is_saved(problem.x[0]) && is_saved(problem.x[1]) &&
           columns.block.value() == columns.count && columns.count % kTile == 0 &&
           VectorSource<kDirection, Dtype::kBF16, true>::fits(problem);
  }

  GF_DEVICE SavedSource(const QuantizeProblem& problem, const Walk& walk,
                        const HeldPieces<HeldType>& held) {
    Cursor<1> halves[] = {Cursor<1>::of_half(problem, kGateHalf, walk),
                          Cursor<1>::of_half(problem, kUpHalf, walk)};
    Cursor<> dy = Cursor<>::of_dy(problem, walk);
    GF_NO_UNROLLING
    for (int step = 0; step < walk.live_steps; ++step) {
      GF_UNROLL
      for (int half = 0; half < 2; ++half)
        ptx::copy_async<kPiece>(held.address(0, step) + half * kPiece, halves[half].next());
      if constexpr (!kForward) ptx::copy_async(held.address(1, step), dy.next());
    }
    ptx::commit_copies();
    // The lanes that share some rows fetch the factors of one each.
    if (const int step = lane_id() % (2 * kSteps); step < walk.live_steps)
      factors(step) = factors_at(problem, walk.at<true>(step, 0));
    ptx::wait_for_copies<0>();
    __syncwarp();
  }

  GF_DEVICE void read(const QuantizeProblem& /*problem*/, const Sweep& /*sweep*/,
                      const Walk& /*walk*/, const HeldPieces<HeldType>& held, int step,
                      Operands& operands) const {
    const Piece codes = *reinterpret_cast<const Piece*>(held.address(0, step));
    const Factors own = factors(step);
    GF_UNROLL
    for (int i = 0; i < 2 * kPiece; i += 2) {
      float* const pair = operands.x[i / kPiece] + i % kPiece;
      decode_fp8_pair<Dtype::kE4M3>(codes.word(i / 4) >> (i % 4 * 8), pair);
      pair[0] *= own.halves[i / kPiece];
      pair[1] *= own.halves[i / kPiece];
    }
    operands.row_scale = own.row_scale;
    if constexpr (!kForward) {
      const Piece dy = *reinterpret_cast<const Piece*>(held.address(1, step));
      dy.unpack(operands.dy, {});
    }
  }

  template <class ColumnOf>
  static GF_DEVICE void store(const QuantizeProblem& problem, const Matrix& matrix,
                              const Site& site, const float* values, ColumnOf column_of) {
    VectorSource<kDirection, Dtype::kBF16>::store(problem, matrix, site, values, column_of);
  }

 private:
  using Piece = Fragment<HeldType, kPiece>;

  static GF_DEVICE Factors& factors(int step) {
    const uint32_t row = threadIdx.x / (kTile / kPiece) + step * (kTile / kSteps);
    return reinterpret_cast<Factors*>(ptx::dynamic_shared_memory())[row];
  }

  static GF_DEVICE Factors factors_at(const QuantizeProblem& problem, const Site& site) {
    Factors result{};
    GF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Input& x = problem.x[half];
      result.halves[half] = *reinterpret_cast<const float*>(
          x.scales.address(x.quant, site.expert, site.line, problem.columns.of(half, site.column)));
    }
    if (const Matrix& scale = problem.row_scale)
      result.row_scale = load_float(scale.data + site.row * scale.row_strides[0], scale.dtype);
    return result;
  }
};

}  // namespace gatefuse::cuda
