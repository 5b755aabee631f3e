// The decoding GEMM's instances for each format.
//
// A narrow shape gives a warp 16 rows, and is for up to 16 tokens. A wide one gives it 32 rows,
// which share each load of tokens. The last two numbers of a shape are its tiles of tokens, and
// the warps on an SM that it leaves registers for.
#pragma once

#include "cuda/decode/dense_rows.cuh"
#include "cuda/decode/layer_geometry.cuh"
#include "cuda/decode/steps.cuh"
#include "cuda/decode/transposed_rows.cuh"

namespace gatefuse::cuda {

template <Dtype kDtype>
class LayerShapes {
  using Shapes = std::span<const LayerShape>;

  template <class Source, int kTokenTiles, int kResidentWarps>
  static constexpr LayerShape kShape =
      LayerShape::of<kDtype, Source, kTokenTiles, kResidentWarps>();

  // With groups of any size.
  template <class Decoder, int kNarrowWarps = 20>
  static constexpr LayerShape kFine[2] = {
      kShape<DenseRows<Decoder, 1, 32 / Decoder::kBits>, 2, kNarrowWarps>,
      kShape<DenseRows<Decoder, 2, 4>, 6, 12>};

  // With groups of 128 values or more.
  static constexpr LayerShape kCoarseE4M3[3] = {
      kShape<DenseRows<SummedE4M3<kDtype>, 1, 4, 4>, 2, 24>,
      kShape<DenseRows<SummedE4M3<kDtype>, 1, 8, 4>, 2, 20>,
      kShape<DenseRows<SummedE4M3<kDtype>, 2, 4, 4>, 6, 16>};
  static constexpr LayerShape kCoarseInt4[2] = {kShape<DenseRows<Int4<kDtype>, 1, 8, 4>, 2, 20>,
                                                kShape<DenseRows<Int4<kDtype>, 2, 4, 4>, 6, 16>};

  static constexpr LayerShape kPlain[2] = {kShape<DenseRows<Plain, 1, 4>, 2, 24>,
                                           kShape<DenseRows<Plain, 2, 2>, 6, 16>};
  static constexpr LayerShape kTransposed[2] = {kShape<TransposedRows<2, 1>, 2, 24>,
                                                kShape<TransposedRows<2, 2>, 10, 12>};

  // In BF16 the scales enter the weights, which leaves registers for more tokens.
  static Shapes mxfp4() {
    using Decoder = E2M1<kDtype>;
    if constexpr (kDtype == Dtype::kBF16) {
      static constexpr LayerShape kShapes[] = {kShape<DenseRows<Decoder, 1, 8>, 2, 20>,
                                               kShape<DenseRows<Decoder, 2, 4>, 6, 16>,
                                               kShape<DenseRows<Decoder, 2, 4>, 10, 12>};
      return kShapes;
    } else {
      return kFine<Decoder>;
    }
  }

 public:
  static Shapes of(const Weights& weights) {
    const bool coarse = !weights.scales || weights.group_shift >= 7;
    switch (weights.format) {
      case Format::kE4M3: return coarse ? Shapes(kCoarseE4M3) : kFine<SummedE4M3<kDtype>>;
      case Format::kE5M2: return kFine<E5M2<kDtype>>;
      case Format::kInt8: return kFine<Int8<kDtype>>;
      case Format::kInt4: return coarse ? kCoarseInt4 : kFine<Int4<kDtype>, 16>;
      case Format::kE2M1:
        return weights.scales.dtype == Dtype::kE4M3 ? Shapes(kFine<Nvfp4<kDtype>>) : mxfp4();
      case Format::kCodebook: return {};  // no plan sends it here
      case Format::kF32:
      case Format::kF16:
      case Format::kBF16: break;
    }
    return weights.has_dense_rows() ? kPlain : kTransposed;
  }
};

template <Dtype kDtype>
cudaError_t launch_layer_decode(const Decode& problem, const Queue& queue) {
  const auto shapes = LayerShapes<kDtype>::of(problem.weights[0]);
  return shapes.empty() ? cudaErrorInvalidConfiguration : LayerLaunch(problem, shapes, queue).run();
}

}  // namespace gatefuse::cuda
