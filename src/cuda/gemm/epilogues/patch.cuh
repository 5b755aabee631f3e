// A warp's 16 rows of results in shared memory, where they change from the order of the tensor
// cores to that of memory. No other warp touches them, so epilogues need no barrier.
#pragma once

#include "cuda/gemm/epilogues/columns.cuh"
#include "cuda/gemm/pair.cuh"
#include "cuda/ptx/shared.cuh"

namespace gatefuse::cuda {

// Rows of kColumns 16-bit values, in chunks of 16 bytes. They are swizzled as TMA
// would, which also keeps every access here free of bank conflicts.
template <int kColumns, bool kHasStmatrix>
class Patch {
 public:
  static constexpr int kBytes = kWarpRows * kColumns * 2;

  // `address` is a multiple of 1024.
  GF_DEVICE explicit Patch(uint32_t address) : address_(address) {}

  GF_DEVICE uint32_t chunk(uint32_t row, uint32_t index) const {
    return address_ + row * (2 * kColumns) + (index ^ twist(row)) * 16;
  }

  // The 16 columns from 16 * group on, as four words in the order of a thread's sums.
  GF_DEVICE void get(uint32_t group, uint32_t* words) const {
    ptx::load_matrices(matrices(group), words);
  }
  GF_DEVICE void put(uint32_t group, const uint32_t* words) const {
    if constexpr (kHasStmatrix) {
      ptx::store_matrices(matrices(group), words);
    } else {
      __syncwarp();  // other lanes may have read these words
      const uint32_t own = chunk(lane_id() / 4, 0) + lane_id() % 4 * 4;
      GF_UNROLL
      for (int i = 0; i < 4; ++i)
        ptx::store_shared_word(below(own ^ (2 * group + i / 2) * 16, i % 2 * 8), words[i]);
    }
  }

  GF_DEVICE void store(const Plane& plane, Spot spot) const {
    constexpr int kLanes = kColumns / 8;  // for each row
    constexpr int kRowsAtOnce = kWarpSize / kLanes;
    const int row = lane_id() / kLanes;
    const int index = lane_id() % kLanes;
    uint32_t words[kWarpRows / kRowsAtOnce][4];
    __syncwarp();
    GF_UNROLL
    for (int i = 0; i < kWarpRows / kRowsAtOnce; ++i)
      ptx::load_shared_vector(below(chunk(row, index), i * kRowsAtOnce), words[i]);
    __syncwarp();
    const int rows = index * 8 < spot.columns ? spot.rows - row : 0;
    std::byte* target = plane.row(spot.first_row + row) + 2 * (spot.first_column + index * 8);
    GF_UNROLL
    for (int i = 0; i < kWarpRows / kRowsAtOnce; ++i, target += kRowsAtOnce * plane.row_stride) {
      if (i * kRowsAtOnce < rows) ptx::store_global<16>(target, words[i]);
    }
  }

  // The lane's two columns of a row.
  GF_DEVICE uint32_t pair(uint32_t row) const {
    static_assert(kColumns == 64);
    return ptx::load_shared_word(below(address_ + lane_id() * 4, row));
  }

 private:
  GF_DEVICE uint32_t matrices(uint32_t group) const {
    return chunk(lane_id() % kWarpRows, 2 * group + lane_id() / kWarpRows);
  }

  static GF_DEVICE uint32_t twist(uint32_t row) { return kColumns == 32 ? row / 2 % 4 : row % 8; }

  // `rows` has no bit in common with the address's own row. Written so, the compiler does not keep
  // a register for each row's offset all through the kernel.
  static GF_DEVICE uint32_t below(uint32_t address, uint32_t rows) {
    return (address ^ twist(rows) * 16) + rows * (2 * kColumns);
  }

  uint32_t address_;
};

}  // namespace gatefuse::cuda
