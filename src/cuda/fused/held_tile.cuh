// A tile of rounded results in shared memory, which can be read along rows and down columns.
#pragma once

#include "cuda/fused/site.cuh"

namespace gatefuse::cuda {

// The values of one line that a thread takes from the tile at a time.
inline constexpr int kRun = 16;

// Each band of 16 rows permutes its 16-byte chunks in its own way, so that the eight lanes which
// share a column read from different banks.
template <class Held>
class HeldTile {
 public:
  static constexpr int kBytes = kTile * kTile * Held::kMaxBytes;

  // Whether it keeps all of FP32. Otherwise writing rounds.
  static constexpr bool kWide = Held::kMaxBytes == 4;

  GF_DEVICE explicit HeldTile(int plane) : base_(ptx::dynamic_shared_memory() + plane * kBytes) {}

  GF_DEVICE void write_piece(uint32_t row, uint32_t column, const float* values) const {
    GF_UNROLL
    for (int i = 0; i < kPiece; i += kChunk) {
      Fragment<Held, kChunk> chunk;
      chunk.pack(values + i, {});
      at<kChunk>(row, column + i) = chunk;
    }
  }

  GF_DEVICE void read_row(uint32_t row, uint32_t column, float* values) const {
    GF_UNROLL
    for (int i = 0; i < kRun; i += kChunk)
      Fragment<Held, kChunk>(at<kChunk>(row, column + i)).unpack(values + i, {});
  }

  // Two adjacent columns of one band.
  struct ColumnPair {
    Fragment<Held, 2> rows[kRun];

    GF_DEVICE void unpack(int column, float* values) const {
      GF_UNROLL
      for (int i = 0; i < kRun; ++i) {
        float both[2];
        rows[i].unpack(both, {});
        values[i] = both[column];
      }
    }
  };

  GF_DEVICE ColumnPair read_columns(uint32_t first_row, uint32_t column) const {
    const auto* const first = &at<2>(first_row, column);
    ColumnPair pair;
    GF_UNROLL
    for (int i = 0; i < kRun; ++i) pair.rows[i] = first[i * kTile / 2];
    return pair;
  }

 private:
  static constexpr int kChunk = 16 / Held::kMaxBytes;

  template <int kCount>
  GF_DEVICE Fragment<Held, kCount>& at(uint32_t row, uint32_t column) const {
    const uint32_t permuted = column ^ (row / kRun * kChunk);
    return *reinterpret_cast<Fragment<Held, kCount>*>(base_ +
                                                      (row * kTile + permuted) * Held::kMaxBytes);
  }

  std::byte* base_;
};

}  // namespace gatefuse::cuda
