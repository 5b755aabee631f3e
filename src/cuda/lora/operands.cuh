// How LoRA's kernels read their thin operands and their masks.
#pragma once

#include "core/lora/problem.hpp"
#include "cuda/fragment.cuh"
#include "cuda/pair.cuh"
#include "cuda/ptx/cache.cuh"
#include "cuda/ptx/mma.cuh"

namespace gatefuse::cuda {

inline constexpr int kLoraThreads = 256;
inline constexpr int kLoraWarps = kLoraThreads / kWarpSize;

// mma.sync gives a lane the rows quad() and quad() + 8, and the pair of columns in_quad().
GF_DEVICE uint32_t quad() { return lane_id() / 4; }
GF_DEVICE uint32_t in_quad() { return lane_id() % 4; }

struct ThinPlace {
  uint32_t row;
  uint32_t column;
  bool live;
};

// Rounds values of a thin matrix into pairs, with zeros for the dead. place_of(i) says where value
// i is. There is no branch between the loads, so all are in flight together.
template <Dtype kDtype, int kPairs, class PlaceOf>
GF_DEVICE void load_pairs(const Grid& grid, uint32_t* pairs, PlaceOf place_of) {
  const auto load = [&]<Dtype kStored>() {
    Fragment<Fixed<kStored>, 1> loaded[2 * kPairs];
    GF_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      const ThinPlace place = place_of(i);
      loaded[i].load(place.live ? grid.at(place.row, place.column) : grid.data, {});
    }
    GF_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      float values[2];
      GF_UNROLL
      for (int i = 0; i < 2; ++i) {
        loaded[2 * pair + i].unpack(values + i, {});
        if (!place_of(2 * pair + i).live) values[i] = 0;
      }
      pairs[pair] = pack_pair<kDtype>(values[0], values[1]);
    }
  };
  if (grid.dtype == Dtype::kF32) return load.template operator()<Dtype::kF32>();
  if (grid.dtype == Dtype::kF16) return load.template operator()<Dtype::kF16>();
  load.template operator()<Dtype::kBF16>();
}

// The bytes of eight values.
class MaskPiece {
 public:
  GF_DEVICE void load(const std::byte* bytes) { ptx::load_global<8>(bytes, words_); }

  GF_DEVICE bool keeps(int index) const {
    return (words_[index / 4] & 0xFFU << index % 4 * 8) != 0;
  }

 private:
  uint32_t words_[2] = {};
};

}  // namespace gatefuse::cuda
