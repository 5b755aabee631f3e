// From the sums, which are the gradient of y, to those of gate and up.
//
// Saved     The main loop fetches the saved gate and up into shared memory, in patches of 16 x 64.
//           The gradients replace them there, and leave from there. Its worker.saved has:
//             wait(piece)     gives all about a piece, since the sums leave no registers for that
//             release(piece)  hands its patches back
// Sums      Bias gradients are the sums of the rounded gradients, as autograd's would be. Each warp
//           leaves its own part of them and of the row scale's gradient, for finish_gemm.
#pragma once

#include "cuda/gemm/epilogues/patch.cuh"
#include "cuda/gemm/epilogues/pieces.cuh"

namespace gatefuse::cuda {

// The blocks vary fastest.
template <class T>
inline constexpr int kGradientPieces = T::kBlocks* T::kColumns / kGradientColumns;

struct SavedPiece {
  Spot spot;
  uint32_t part;     // of the biases' gradients: one for each warp that shares a tile's columns
  float factors[2];  // the scales of the thread's rows
  uint32_t gates;
  uint32_t ups;  // in the ungated form, the source
  uint32_t y;    // a spare patch
};

template <class T>
class GradientEpilogue {
  static constexpr int kPieces = kGradientPieces<T>;
  static constexpr int kPieceSums = kGradientColumns / 2;
  static constexpr int kGroups = kGradientColumns / 16;
  static constexpr int kHalves = T::kGated ? 2 : 1;
  using Gradients = Patch<kGradientColumns, T::kHasStmatrix>;

 public:
  static constexpr int kScratchBytes = 0;

  GF_DEVICE explicit GradientEpilogue(const GemmProblem& problem) : problem_(problem) {}

  template <class Worker>
  GF_DEVICE void run(typename T::Sums& sums, const Tile& /*tile*/, const Worker& worker) const {
    float pieces[kPieces][kPieceSums];
    cut_into_pieces<T>(sums, pieces);
    // The widest tile leaves registers for only one group at a time. Its first piece gets code of
    // its own, so that the loop over the others can use that piece's registers. With more than two
    // groups, the compiler would spill in any tile.
    constexpr int kFirst = kPieces > 4 ? 1 : 0;
    static_assert(kFirst == 0 || T::kSendsLate);
    if constexpr (kFirst > 0) run_piece<1>(pieces[0], 0, worker);
    GF_NO_UNROLLING
    for (uint32_t piece = kFirst;;) {
      run_piece<2>(pieces[kFirst], piece, worker);
      if constexpr (!T::kSendsLate) worker.saved.release(piece);
      if (++piece == kPieces) break;
      fetch_piece<kFirst + 1>(pieces, piece, pieces[kFirst]);
    }
    release_before(kPieces, worker);
  }

 private:
  GF_DEVICE bool interleaved() const { return T::kGated && !T::kFp8 && problem_.interleaved; }

  // A piece that has been sent may still be read, so its patches are handed back during the next.
  template <class Worker>
  static GF_DEVICE void release_before(uint32_t piece, const Worker& worker) {
    if (piece == 0 || !T::kSendsLate) return;
    worker.sender.wait();
    worker.saved.release(piece - 1);
  }

  // Some groups of a thread's gates and ups, or of their gradients, as Patch::get() gives them.
  template <int kCount>
  using Words = uint32_t[2][4 * kCount];

  // It works on kAtOnce groups at a time.
  template <int kAtOnce, class Worker>
  GF_DEVICE void run_piece(const float (&sums)[kPieceSums], uint32_t piece,
                           const Worker& worker) const {
    const uint32_t block = piece % T::kBlocks;
    const SavedPiece saved = worker.saved.wait(piece);
    const Spot spot = saved.spot;
    const Gradients patches[] = {Gradients(saved.gates), Gradients(saved.ups)};
    if (spot.rows <= 0 || spot.columns <= 0) {
      release_before(piece, worker);
      if (problem_.bias_parts == nullptr || block > 0) return;
      for (int half = 0; half < kHalves; ++half) store_column_sums({}, half, saved.part, 0, spot);
      return;
    }

    const bool writes_y = static_cast<bool>(problem_.results[kActivated]);
    const Gradients y_patch(saved.y);
    float row_sums[2] = {};
    GF_UNROLL
    for (int first = 0; first < kGroups; first += kAtOnce) {
      Words<kAtOnce> words;
      uint32_t y[4 * kAtOnce];
      get<kAtOnce>(patches, first, words);
      differentiate<kAtOnce>(sums + 8 * first, words, saved.factors, y, row_sums);
      if (first == 0) release_before(piece, worker);
      put<kAtOnce>(patches, first, words);
      GF_UNROLL
      for (int group = 0; group < kAtOnce; ++group) {
        // In the first piece, a branch would cost a register.
        if (kAtOnce == 1 || writes_y) y_patch.put(first + group, y + 4 * group);
      }
    }
    worker.sender.send([&](auto store) {
      GF_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        store(patches[half], half,
              interleaved() ? spot.interleaved().after(half * kGradientColumns) : spot);
      }
      if (writes_y) store(y_patch, kActivated, spot);
    });
    if (problem_.drow_scale) store_row_sums(row_sums, spot);
    GF_NO_UNROLLING
    for (int half = 0; half < kHalves && problem_.bias_parts != nullptr; ++half)
      store_column_sums(Gradients(saved.gates + half * (saved.ups - saved.gates)).read(), half,
                        saved.part, block, spot);
  }

  // Where gates and ups alternate, each patch has both of 32 features.
  template <int kCount>
  GF_DEVICE void get(const Gradients (&patches)[2], int first, Words<kCount>& words) const {
    if (interleaved()) {
      GF_UNROLL
      for (int i = 0; i < 4 * kCount; ++i) {
        const int word = 4 * first + i;
        ptx::load_shared_pair(patches[word / 8].alternating(word % 8), words[0][i], words[1][i]);
      }
      return trade<kCount>(words);
    }
    GF_UNROLL
    for (int group = 0; group < kCount; ++group) {
      patches[kGateHalf].get(first + group, words[kGateHalf] + 4 * group);
      if (T::kGated || problem_.beta.get() != 0) {
        patches[kUpHalf].get(first + group, words[kUpHalf] + 4 * group);
      } else {
        GF_UNROLL
        for (int i = 0; i < 4; ++i) words[kUpHalf][4 * group + i] = 0;
      }
    }
  }

  template <int kCount>
  GF_DEVICE void put(const Gradients (&patches)[2], int first, Words<kCount>& words) const {
    if (interleaved()) {
      trade<kCount>(words);
      GF_UNROLL
      for (int i = 0; i < 4 * kCount; ++i) {
        const int word = 4 * first + i;
        ptx::store_shared_pair(patches[word / 8].alternating(word % 8), words[0][i], words[1][i]);
      }
      return;
    }
    GF_UNROLL
    for (int i = 0; i < kHalves * kCount; ++i)
      patches[i % kHalves].put(first + i / kHalves, words[i % kHalves] + i / kHalves * 4);
  }

  // Swaps the middle two of four values, which undoes itself.
  template <int kCount>
  static GF_DEVICE void trade(Words<kCount>& words) {
    GF_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) {
      const uint32_t low = __byte_perm(words[0][i], words[1][i], 0x5410);
      words[1][i] = __byte_perm(words[0][i], words[1][i], 0x7632);
      words[0][i] = low;
    }
  }

  template <int kCount>
  GF_DEVICE void differentiate(const float* sums, Words<kCount>& words, const float (&factors)[2],
                               uint32_t* y, float (&row_sums)[2]) const {
    const float alpha = problem_.alpha.get();
    const float beta = T::kGated ? 0 : problem_.beta.get();
    const float both[2] = {alpha * factors[0], alpha * factors[1]};
    visit_usable<T::kGated>(problem_.activation, [&]<class Definition>(Definition) {
      GF_UNROLL
      for (int word = 0; word < 4 * kCount; ++word) {
        const int row = word % 2;
        float gate[2];
        float up[2];
        float activated[2];
        unpack_pair<T::kDtype>(words[kGateHalf][word], gate);
        unpack_pair<T::kDtype>(words[kUpHalf][word], up);
        GF_UNROLL
        for (int i = 0; i < 2; ++i) {
          float sum = sums[2 * word + i];
          if constexpr (!T::kGated) sum = fmaf(beta, up[i], alpha * sum), up[i] = 1;
          const float unscaled = math::forward<Definition>(gate[i], up[i], problem_.params);
          const auto gradients = math::backward<Definition>(sum * (T::kGated ? both : factors)[row],
                                                            gate[i], up[i], problem_.params);
          row_sums[row] = fmaf(sum, unscaled, row_sums[row]);
          activated[i] = unscaled * factors[row];
          gate[i] = gradients.dgate;
          up[i] = gradients.dup;
        }
        words[kGateHalf][word] = pack_pair<T::kDtype>(gate[0], gate[1]);
        words[kUpHalf][word] = pack_pair<T::kDtype>(up[0], up[1]);
        y[word] = pack_pair<T::kDtype>(activated[0], activated[1]);
      }
    });
  }

  // A lane keeps one of two sums, and gets its partner's share of that one.
  static GF_DEVICE float fold(float low, float high, uint32_t distance) {
    const bool keeps_high = (lane_id() & distance) != 0;
    return (keeps_high ? high : low) +
           __shfl_xor_sync(kAllLanes, keeps_high ? low : high, distance);
  }

  // Columns past the edge have sums of zero, so they add nothing.
  GF_DEVICE void store_row_sums(const float (&row_sums)[2], Spot spot) const {
    const float alpha = T::kGated ? problem_.alpha.get() : 1;
    float sum = fold(row_sums[0] * alpha, row_sums[1] * alpha, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    const int row = lane_id() / 4 + lane_id() % 2 * 8;
    if (lane_id() % 4 < 2 && row < spot.rows)
      problem_.row_parts[size_t{spot.first_column / kGradientColumns} * problem_.tokens +
                         spot.first_row + row] = sum;
  }

  // Of one patch. A lane ends with two columns. Its later blocks add to its first, which makes
  // fewer parts; no other thread adds there, so the order is fixed.
  GF_DEVICE void store_column_sums(const typename Gradients::Rows& rows, int patch, uint32_t part,
                                   uint32_t block, Spot spot) const {
    float sums[8] = {};
    GF_UNROLL
    for (int i = 0; i < 16; ++i) {
      const bool live = static_cast<int>(i / 4 * 4 + lane_id() / 8) < spot.rows;
      float values[2];
      unpack_pair<T::kDtype>(live ? rows.words[i / 4][i % 4] : 0, values);
      sums[i % 4 * 2] += values[0];
      sums[i % 4 * 2 + 1] += values[1];
    }
    GF_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = fold(sums[i], sums[4 + i], 16);
    GF_UNROLL
    for (int i = 0; i < 2; ++i) sums[i] = fold(sums[i], sums[2 + i], 8);
    const int pair = lane_id() % 8 * 4 + lane_id() / 8;
    GF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int feature = interleaved() ? patch * 32 + pair : 2 * pair + i;
      if (feature >= spot.columns) continue;
      float* const target = problem_.bias_parts +
                            (size_t{part} * 2 + (interleaved() ? i : patch)) * problem_.width +
                            spot.first_column + feature;
      if (block == 0) {
        *target = sums[i];
      } else {
        atomicAdd(target, sums[i]);
      }
    }
  }

  const GemmProblem& problem_;
};

}  // namespace gatefuse::cuda
