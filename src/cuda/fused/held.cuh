// Rounded results in shared memory, between the activate stage and the quantizing one.
#pragma once

#include "cuda/fused/site.cuh"

namespace gatefuse::cuda {

// The values of one line that a thread quantizes at a time.
inline constexpr int kRun = 16;

// Shared memory starts with scratch space, which a source may use while it loads. Afterwards it has
// a word for each run that a warp quantizes (quantize.cuh). The held values follow.
inline constexpr int kMostTurns = 4;
inline constexpr int kRunTableBytes = kMostTurns * kFusedThreads * sizeof(uint32_t);

// Each band of 16 rows permutes its 16-byte chunks in its own way, so that the eight lanes which
// share a column of a tile read from different banks.
template <class Type>
class Held {
 public:
  GF_DEVICE Held(int scratch_bytes, uint32_t rows, uint32_t row_length)
      : base_(ptx::dynamic_shared_memory() + scratch_bytes), rows_(rows), row_length_(row_length) {}

  // Adjacent elements are adjacent in memory only within 16 bytes.
  GF_DEVICE std::byte* address(int plane, uint32_t row, uint32_t column) const {
    return base_ + ((plane * rows_ + row) * row_length_ + (column ^ (row / kRun * kChunk))) *
                       Type::kMaxBytes;
  }

  GF_DEVICE void write_piece(int plane, uint32_t row, uint32_t column, const float* values) const {
    GF_UNROLL
    for (int i = 0; i < kPiece; i += kChunk) {
      Fragment<Type, kChunk> chunk;
      chunk.pack(values + i, {});
      at<kChunk>(plane, row, column + i) = chunk;
    }
  }

  GF_DEVICE void read_row(int plane, uint32_t row, uint32_t column, float* values) const {
    GF_UNROLL
    for (int i = 0; i < kRun; i += kChunk) {
      const Fragment<Type, kChunk> chunk = at<kChunk>(plane, row, column + i);
      chunk.unpack(values + i, {});
    }
  }

  GF_DEVICE Amax row_amax(int plane, uint32_t row, uint32_t column) const {
    Fragment<Type, 2> pair{};
    GF_UNROLL
    for (int i = 0; i < kRun; i += kChunk) {
      const Fragment<Type, kChunk> chunk = at<kChunk>(plane, row, column + i);
      chunk.raise_magnitudes(pair);
    }
    return larger(magnitude(pair, 0), magnitude(pair, 1));
  }

  // Two adjacent columns of one band.
  struct ColumnPair {
    Fragment<Type, 2> rows[kRun];

    GF_DEVICE void unpack(int column, float* values) const {
      GF_UNROLL
      for (int i = 0; i < kRun; ++i) values[i] = element(rows[i], column);
    }

    GF_DEVICE void find_amaxes(Amax (&amaxes)[2]) const {
      Fragment<Type, 2> pair{};
      GF_UNROLL
      for (const auto& row : rows) row.raise_magnitudes(pair);
      amaxes[0] = magnitude(pair, 0);
      amaxes[1] = magnitude(pair, 1);
    }
  };

  GF_DEVICE ColumnPair read_columns(int plane, uint32_t first_row, uint32_t column) const {
    const auto* const first = &at<2>(plane, first_row, column);
    ColumnPair pair;
    GF_UNROLL
    for (int i = 0; i < kRun; ++i) pair.rows[i] = first[i * row_length_ / 2];
    return pair;
  }

 private:
  static constexpr int kChunk = 16 / Type::kMaxBytes;

  static GF_DEVICE float element(const Fragment<Type, 2>& pair, int index) {
    float both[2];
    pair.unpack(both, {});
    return both[index];
  }

  static GF_DEVICE Amax magnitude(const Fragment<Type, 2>& pair, int index) {
    return bits_of(element(pair, index)) & kMagnitudeBits;
  }

  template <int kCount>
  GF_DEVICE Fragment<Type, kCount>& at(int plane, uint32_t row, uint32_t column) const {
    return *reinterpret_cast<Fragment<Type, kCount>*>(address(plane, row, column));
  }

  std::byte* base_;
  uint32_t rows_;
  uint32_t row_length_;
};

// Where one thread's walk holds its pieces.
template <class Type>
struct HeldPieces {
  Held<Type> held;
  uint32_t row;
  uint32_t column;
  uint32_t row_step;
  uint32_t column_step;

  GF_DEVICE std::byte* address(int plane, uint32_t step) const {
    return held.address(plane, row + step * row_step, column + step * column_step);
  }

  GF_DEVICE void write(int plane, uint32_t step, const float* values) const {
    held.write_piece(plane, row + step * row_step, column + step * column_step, values);
  }
};

}  // namespace gatefuse::cuda
