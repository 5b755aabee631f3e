// From the sums, which are the gradient of y, to those of gate and up.
//
// Saved     The main loop fetches the saved gate and up into shared memory, in patches of 16 x 64.
//           The gradients replace them there, and leave from there. Its worker.saved has:
//             begin(tile), tile()  keep the tile, for which the sums leave no registers
//             wait(piece)          gives the addresses of that piece's two patches
//             release(piece)       hands them back
// Sums      Bias gradients are the sums of the rounded gradients, as autograd's would be. Each warp
//           leaves its own part of them and of the row scale's gradient, for finish_gemm.
#pragma once

#include "cuda/gemm/epilogues/patch.cuh"
#include "cuda/gemm/epilogues/pieces.cuh"

namespace gatefuse::cuda {

// The blocks vary fastest.
template <class T>
inline constexpr int kGradientPieces = T::kBlocks* T::kColumns / kGradientColumns;

// In the ungated form, the source stands in for the ups.
struct SavedPatches {
  uint32_t gates;
  uint32_t ups;
};

template <class T>
class GradientEpilogue {
  static constexpr int kPieces = kGradientPieces<T>;
  static constexpr int kPieceSums = kGradientColumns / 2;
  static constexpr int kGroups = kGradientColumns / 16;
  using Gradients = Patch<kGradientColumns, T::kHasStmatrix>;

 public:
  static constexpr int kScratchBytes = 0;

  GF_DEVICE explicit GradientEpilogue(const GemmProblem& problem) : problem_(problem) {}

  template <class Worker>
  GF_DEVICE void run(typename T::Sums& sums, const Tile& tile, const Worker& worker) const {
    worker.saved.begin(tile);
    float pieces[kPieces][kPieceSums];
    cut_into_pieces<T>(sums, pieces);
    // The widest tile leaves too few registers to work on several values at once. Its first piece
    // gets code of its own, so that the loop over the others can use that piece's registers.
    constexpr int kFirst = kPieces > 4 ? 1 : 0;
    if constexpr (kFirst > 0) run_piece(pieces[0], 0, worker);
    GF_NO_UNROLLING
    for (uint32_t piece = kFirst;;) {
      run_piece(pieces[kFirst], piece, worker);
      if (++piece == kPieces) break;
      fetch_piece<kFirst + 1>(pieces, piece, pieces[kFirst]);
    }
  }

 private:
  GF_DEVICE bool interleaved() const { return T::kGated && !T::kFp8 && problem_.interleaved; }

  template <class Worker>
  GF_DEVICE void run_piece(const float (&sums)[kPieceSums], uint32_t piece,
                           const Worker& worker) const {
    const Tile tile = worker.saved.tile();
    const uint32_t block = piece % T::kBlocks;
    const Spot spot =
        spot_of(problem_, tile, worker.first_row(block), piece / T::kBlocks * kGradientColumns);
    float factors[2];
    load_row_scales(problem_.row_scale, spot, factors);
    const SavedPatches patches = worker.saved.wait(piece);
    const Gradients gates(patches.gates);
    const Gradients ups(patches.ups);
    const auto add_up_columns = [&] {
      if (problem_.bias_parts == nullptr) return;
      store_column_sums(gates, ups, tile.row_tile * problem_.parts_per_tile + worker.part(), block,
                        spot);
    };

    if (spot.rows > 0 && spot.columns > 0) {
      if (interleaved()) rearrange<true>(gates, ups);
      uint32_t y[kPieceSums / 2];
      float row_sums[2] = {};
      differentiate(sums, gates, ups, factors, y, row_sums);
      if (problem_.drow_scale) store_row_sums(row_sums, spot);
      add_up_columns();
      if (interleaved()) rearrange<false>(gates, ups);
      const Spot own = interleaved() ? spot.interleaved() : spot;
      gates.store(problem_.results[kGateHalf], own);
      if constexpr (T::kGated)
        ups.store(problem_.results[kUpHalf], own.after(interleaved() ? kGradientColumns : 0));
      if (problem_.results[kActivated]) {
        GF_UNROLL
        for (int group = 0; group < kGroups; ++group) gates.put(group, y + 4 * group);
        gates.store(problem_.results[kActivated], spot);
      }
    } else {
      add_up_columns();
    }
    __syncwarp();
    worker.saved.release(piece);
  }

  // Where gates and ups alternate, each patch comes and goes with both halves of 32 features. In
  // between it has one half of all 64. A lane moves four features, and a warp two rows at a time.
  template <bool kSeparates>
  static GF_DEVICE void rearrange(Gradients gates, Gradients ups) {
    const uint32_t index = lane_id() % 16;
    __syncwarp();
    GF_NO_UNROLLING
    for (uint32_t first = 0; first < kWarpRows; first += 2) {
      const uint32_t row = first + lane_id() / 16;
      const uint32_t mixed = (index < 8 ? gates : ups).chunk(row, index % 8);
      const uint32_t own_gates = gates.chunk(row, index / 2) + index % 2 * 8;
      const uint32_t own_ups = ups.chunk(row, index / 2) + index % 2 * 8;
      uint32_t words[4];
      if constexpr (kSeparates) {
        ptx::load_shared_vector(mixed, words);
      } else {
        GF_UNROLL
        for (int i = 0; i < 4; ++i)
          words[i] = ptx::load_shared_word((i % 2 == 0 ? own_gates : own_ups) + i / 2 * 4);
      }
      __syncwarp();
      uint32_t traded[4];  // swapping the middle two of four values undoes itself
      GF_UNROLL
      for (int i = 0; i < 4; ++i)
        traded[i] = __byte_perm(words[i & 2], words[i | 1], i % 2 == 0 ? 0x5410 : 0x7632);
      if constexpr (kSeparates) {
        GF_UNROLL
        for (int i = 0; i < 4; ++i)
          ptx::store_shared_word((i % 2 == 0 ? own_gates : own_ups) + i / 2 * 4, traded[i]);
      } else {
        ptx::store_shared_vector(mixed, traded);
      }
    }
    __syncwarp();
  }

  GF_DEVICE void differentiate(const float (&sums)[kPieceSums], Gradients gates, Gradients ups,
                               const float (&factors)[2], uint32_t* y, float (&row_sums)[2]) const {
    // Shared memory is slow to answer while the tensor cores read it, so each group is asked for
    // while the one before it is worked on.
    uint32_t words[2][2][4];
    const auto ask_for = [&](int group) {
      gates.get(group, words[group % 2][kGateHalf]);
      if constexpr (T::kGated) ups.get(group, words[group % 2][kUpHalf]);
    };
    ask_for(0);
    const float alpha = problem_.alpha.get();
    const float beta = T::kGated ? 0 : problem_.beta.get();
    const float both[2] = {alpha * factors[0], alpha * factors[1]};
    visit_usable<T::kGated>(problem_.activation, [&]<class Definition>(Definition) {
      GF_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        auto& [gate_words, up_words] = words[group % 2];
        if (group + 1 < kGroups) ask_for(group + 1);
        uint32_t source_words[4] = {};
        if (beta != 0) ups.get(group, source_words);
        GF_UNROLL
        for (int word = 0; word < 4; ++word) {
          const int row = word % 2;
          float gate[2];
          float up[2] = {1, 1};
          float activated[2];
          unpack_pair<T::kDtype>(gate_words[word], gate);
          if constexpr (T::kGated) unpack_pair<T::kDtype>(up_words[word], up);
          float source[2];
          unpack_pair<T::kDtype>(source_words[word], source);
          GF_UNROLL
          for (int i = 0; i < 2; ++i) {
            float sum = sums[8 * group + 2 * word + i];
            if constexpr (!T::kGated) sum = fmaf(beta, source[i], alpha * sum);
            const float unscaled = math::forward<Definition>(gate[i], up[i], problem_.params);
            const auto gradients = math::backward<Definition>(
                sum * (T::kGated ? both : factors)[row], gate[i], up[i], problem_.params);
            row_sums[row] = fmaf(sum, unscaled, row_sums[row]);
            activated[i] = unscaled * factors[row];
            gate[i] = gradients.dgate;
            up[i] = gradients.dup;
          }
          gate_words[word] = pack_pair<T::kDtype>(gate[0], gate[1]);
          up_words[word] = pack_pair<T::kDtype>(up[0], up[1]);
          y[4 * group + word] = pack_pair<T::kDtype>(activated[0], activated[1]);
        }
        gates.put(group, gate_words);
        if constexpr (T::kGated) ups.put(group, up_words);
      }
    });
    if constexpr (T::kGated) row_sums[0] *= alpha, row_sums[1] *= alpha;
  }

  // Columns past the edge have sums of zero, so they add nothing.
  GF_DEVICE void store_row_sums(const float (&row_sums)[2], Spot spot) const {
    GF_UNROLL
    for (int i = 0; i < 2; ++i) {
      float sum = row_sums[i] + __shfl_xor_sync(kAllLanes, row_sums[i], 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      const int row = lane_id() / 4 + 8 * i;
      if (lane_id() % 4 == 0 && row < spot.rows)
        problem_.row_parts[size_t{spot.first_column / kGradientColumns} * problem_.tokens +
                           spot.first_row + row] = sum;
    }
  }

  // A lane has two columns. Its later blocks add to its first, which makes fewer parts.
  GF_DEVICE void store_column_sums(Gradients gates, Gradients ups, size_t part, uint32_t block,
                                   Spot spot) const {
    __syncwarp();
    GF_NO_UNROLLING
    for (int half = 0; half < (T::kGated ? 2 : 1); ++half) {
      const Gradients patch = half == kGateHalf ? gates : ups;
      float totals[2] = {};
      GF_UNROLL
      for (int row = 0; row < kWarpRows; ++row) {
        float values[2];
        unpack_pair<T::kDtype>(row < spot.rows ? patch.pair(row) : 0, values);
        totals[0] += values[0];
        totals[1] += values[1];
      }
      if (2 * static_cast<int>(lane_id()) >= spot.columns) continue;
      float* const target = problem_.bias_parts + (part * 2 + half) * problem_.width +
                            spot.first_column + 2 * lane_id();
      if (block > 0) totals[0] += target[0], totals[1] += target[1];
      Fragment<Fixed<Dtype::kF32>, 2>::store(reinterpret_cast<std::byte*>(target), totals,
                                             Dtype::kF32);
    }
    __syncwarp();
  }

  const GemmProblem& problem_;
};

}  // namespace gatefuse::cuda
