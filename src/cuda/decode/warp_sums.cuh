// The sums of one warp of the decoding GEMM: its rows of weights, times a batch of tokens.
#pragma once

#include "cuda/decode/group_scales.cuh"
#include "cuda/ptx/mma.cuh"

namespace gatefuse::cuda {

template <Dtype kDtype, class Source, int kTokenTiles>
class WarpSums {
  using Scales = GroupScales<kDtype, Source>;
  static constexpr int kTiles = Source::kTiles;

 public:
  using Tokens = StagedRows<16, Source::kChunks>;

  // The tokens of the warp's slice begin at `start` in each stage.
  GF_DEVICE WarpSums(uint32_t start, uint32_t count)
      : tokens_(ptx::moved(
            start + Tokens::offset(min_of(quad_id(), count - 1), place_in_quad() * kPieceBytes))) {}

  // A loop from a settled zero is not peeled, which would double the code.
  GF_DEVICE void add_step(const Source& source, const Scales& scales, uint32_t stage,
                          uint32_t count, bool scales_sums) {
    if (Scales::kMayScaleSums && scales_sums) {
      GF_NO_UNROLLING
      for (uint32_t chunk = ptx::moved(0U); chunk < Source::kChunks; chunk += kChunksAtOnce)
        add_chunks<kTokenTiles, Scales::kMayScaleSums>(source, scales, stage, chunk, count);
    } else {
      add_tiles<1, kTokenTiles>(source, scales, stage, count);
    }
  }

  template <class Line>
  GF_DEVICE void store(const DecodePlan& plan, uint32_t count, Line* lines) const {
    GF_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      if (tile > 0 && tile * kTileTokens >= static_cast<int>(count)) break;
      GF_UNROLL
      for (int i = 0; i < kTiles * 4; ++i) {
        const uint32_t token = tile * kTileTokens + 2 * place_in_quad() + i % 2;
        if (token < count)
          lines[token][Source::place(plan, i / 4, i / 2 % 2)] = sums_[tile][i / 4][i % 4];
      }
    }
  }

 private:
  // The chunks whose sums are scaled together. Two tiles have the registers for that only where
  // decoding is the most work.
  static constexpr bool kHasRoom =
      kTiles == 1 || (Source::Decoder::kBits == 8 && kDtype == Dtype::kBF16);
  static constexpr int kRun = Source::kGroupChunks > 1 && kHasRoom ? 2 : 1;
  static constexpr int kChunksAtOnce = std::max(kRun, Source::kChunksAtOnce);

  // In an unrolled step, ptxas starts all loads at once. Fine int4 has too many for the registers.
  static constexpr int kUnrolledTiles =
      Scales::kMayScaleSums                                             ? 2
      : sizeof(typename Scales::Group) <= 8 || Source::kGroupChunks > 1 ? 1
                                                                        : 0;

  // A branch between the multiplies would keep them from overlapping, so each number of tiles has
  // its own code. Columns past the last token multiply whatever the stage holds.
  template <int kLeast, int kMost>
  GF_DEVICE void add_tiles(const Source& source, const Scales& scales, uint32_t stage,
                           uint32_t count) {
    constexpr bool kScaled = Scales::kScalesSums;
    if constexpr (kLeast < kMost) {
      constexpr int kMiddle = (kLeast + kMost) / 2;
      count <= kMiddle* kTileTokens ? add_tiles<kLeast, kMiddle>(source, scales, stage, count)
                                    : add_tiles<kMiddle + 1, kMost>(source, scales, stage, count);
    } else if constexpr (kTiles == 1 && kLeast <= kUnrolledTiles) {
      GF_UNROLL
      for (int chunk = 0; chunk < Source::kChunks; chunk += kChunksAtOnce)
        add_chunks<kLeast, kScaled>(source, scales, stage, chunk, count);
    } else {
      GF_NO_UNROLLING
      for (uint32_t chunk = ptx::moved(0U); chunk < Source::kChunks; chunk += kChunksAtOnce)
        add_chunks<kLeast, kScaled>(source, scales, stage, chunk, count);
    }
  }

  template <int kLive, bool kScaled>
  GF_DEVICE void add_chunks(const Source& source, const Scales& all_scales, uint32_t stage,
                            uint32_t first, uint32_t count) {
    using Decoder = typename Source::Decoder;
    constexpr int kRead = Source::kChunksAtOnce;
    typename Source::Words words[kChunksAtOnce / kRead];
    GF_UNROLL
    for (int i = 0; i < kChunksAtOnce / kRead; ++i) source.read(stage, first + i * kRead, words[i]);
    GF_UNROLL
    for (int run = 0; run < kChunksAtOnce; run += kRun) {
      const auto scales = all_scales.of_chunk(first + run);
      Pairs rows[kRun][2 * kTiles];
      GF_UNROLL
      for (int i = 0; i < kRun * 2 * kTiles; ++i) {
        const int chunk = run + i / (2 * kTiles);
        const int row = i % (2 * kTiles);
        const bool unscaled = kScaled && std::is_same_v<Decoder, E2M1<kDtype>>;
        Decoder::widen(words[chunk / kRead][chunk % kRead][row % 2][row / 2],
                       unscaled ? E2M1<kDtype>::kUnscaled : scales.key(row),
                       rows[chunk - run][row]);
      }
      GF_UNROLL
      for (uint32_t tile = 0; tile < kLive; ++tile) {
        // ptxas would start on all tiles at once, and then lack the registers. A branch stops it.
        constexpr int kTogether = kScaled != Scales::kScalesSums
                                      ? 1
                                      : ceil_div(kLive, ceil_div(kLive, kScaled ? 4 - kRun : 5));
        if (tile > 0 && tile % kTogether == 0 && tile * kTileTokens >= ptx::moved(count)) break;
        add_run<kScaled>(rows, scales, stage + tokens_, tile, first + run);
      }
    }
  }

  template <bool kScaled>
  GF_DEVICE void add_run(const Pairs (&rows)[kRun][2 * kTiles],
                         const typename Scales::Group& scales, uint32_t tokens, uint32_t tile,
                         uint32_t first) {
    float parts[kTiles][4] = {};
    GF_UNROLL
    for (int chunk = 0; chunk < kRun; ++chunk) {
      const auto x = *ptx::at_place<Vector<uint32_t, 4>>(Tokens::in_chunk(tokens, first + chunk) +
                                                         tile * kTileTokens * Tokens::kRowBytes);
      GF_UNROLL
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int pair = i / kTiles * 2;
        const Pairs& top = rows[chunk][i % kTiles * 2];
        const Pairs& bottom = rows[chunk][i % kTiles * 2 + 1];
        const uint32_t square[] = {top[pair], bottom[pair], top[pair + 1], bottom[pair + 1]};
        ptx::mma<kDtype == Dtype::kBF16>((kScaled ? parts : sums_[tile])[i % kTiles], square,
                                         x.at + pair);
      }
    }
    if constexpr (kScaled) {
      GF_UNROLL
      for (int i = 0; i < 4 * kTiles; ++i) {
        float& sum = sums_[tile][i / 4][i % 4];
        sum = fmaf(parts[i / 4][i % 4], scales.scale(i / 2), sum);
      }
    }
  }

  uint32_t tokens_;
  float sums_[kTokenTiles][kTiles][4] = {};  // the last axis is [half, token]
};

}  // namespace gatefuse::cuda
