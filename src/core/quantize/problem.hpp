// A validated call that has more than an activation: scales, biases, experts or sums. Unlike a
// Problem, it keeps rows and columns apart.
//
// Every back end runs it in the same steps: prepare (clear what needs clearing, and tile the
// experts), one or two sweeps over the inputs (plan.hpp), and finish (add up partial sums).
#pragma once

#include "core/quantize/quant.hpp"
#include "core/quantize/rows.hpp"

namespace gatefuse {

inline constexpr int kMaxRowDims = GF_MAX_RANK - 1;

// Things that exist for both gate and up, or for both gradients, are indexed by half.
inline constexpr int kGateHalf = 0;
inline constexpr int kUpHalf = 1;

// A tensor as rows and columns, with strides in bytes. `data` is null if the call has none.
struct Matrix {
  std::byte* data = nullptr;
  int64_t column_stride = 0;
  Dtype dtype = Dtype::kF32;
  int64_t row_strides[kMaxRowDims] = {};  // the fastest first

  GF_INLINE explicit operator bool() const { return data != nullptr; }
};

// One row for all, or one for each expert.
struct Bias {
  std::byte* data = nullptr;
  int64_t column_stride = 0;
  int64_t expert_stride = 0;
  Dtype dtype = Dtype::kF32;
  bool per_expert = false;

  GF_INLINE explicit operator bool() const { return data != nullptr; }
  GF_INLINE std::byte* row(uint32_t expert) const { return data + expert * expert_stride; }
};

// A grid that may be grouped. Then each expert's part starts where its tiles do, which only the
// device knows.
struct ExpertScales : ScaleGrid {
  const int32_t* starts = nullptr;  // Rows::padded_offsets
  const RowTile* tiles = nullptr;   // Rows::table
  uint32_t padded_lines = 0;        // of a transpose; zero for row-wise scales

  GF_INLINE std::byte* address(const Quant& quant, uint32_t expert, uint32_t line,
                               uint32_t position) const {
    int64_t skipped = 0;
    if (quant.grouped) {
      const uint32_t start = starts[expert];
      if (padded_lines == 0) {
        line += start - tiles[start / kTile].first_row;
      } else {
        const uint32_t groups = (starts[expert + 1] - start) >> quant.group_shift;
        skipped = int64_t{start >> quant.group_shift} * padded_lines +
                  int64_t{line - line % kTile} * groups;
        position -= start;
      }
    }
    return ScaleGrid::address(quant, expert, line, position) + skipped;
  }
};

struct Input : Matrix {
  Quant quant;
  ExpertScales scales;
  const float* global_scale = nullptr;
  // Column-wise data, which only dequantize takes. Then a column's stride is that of a line.
  bool transposed = false;
  int64_t expert_stride = 0;

  GF_INLINE float transposed_value(const Site& site, uint32_t column) const {
    const uint32_t in_line = dtype == Dtype::kE2M1 ? site.position / 2 : site.position;
    const auto byte =
        static_cast<uint32_t>(data[site.expert * expert_stride + column * column_stride + in_line]);
    return decode_quantized(byte, site.position, dtype, format_of(dtype)) *
           factor(site.expert, column, site.position);
  }

  // What a quantized value is multiplied by.
  GF_INLINE float factor(uint32_t expert, uint32_t line, uint32_t position) const {
    const float local = scales.data != nullptr
                            ? load_scale(quant, scales.address(quant, expert, line, position))
                            : 1;
    return global_scale != nullptr ? local * *global_scale : local;
  }
};

// Where column j of y finds its gate and up, and where their gradients go.
struct Columns {
  uint32_t count = 0;
  Divisor block;
  bool packed = false;
  bool swapped = false;

  // In a packed tensor: the other half's blocks that come before it.
  GF_INLINE uint32_t blocks_skipped(int half, uint32_t j) const {
    return block.divide(j) + (half ^ int{swapped});
  }

  GF_INLINE uint32_t of(int half, uint32_t j) const {
    return packed ? j + blocks_skipped(half, j) * block.value() : j;
  }

  // The reverse, for a packed tensor: returns j, and sets `half`.
  GF_INLINE uint32_t source_of(uint32_t column, int& half) const {
    const uint32_t in_block = block.split(column);
    half = static_cast<int>(column % 2) ^ int { swapped };
    return column / 2 * block.value() + in_block;
  }
};

// Quantized lines: the rows of an output, or of its transpose.
struct Lines {
  std::byte* data = nullptr;
  int64_t line_stride = 0;
  int64_t expert_stride = 0;
  ExpertScales scales;
  Amax* measured = nullptr;  // workspace: each line's largest magnitude, for two-pass token scales

  GF_INLINE explicit operator bool() const { return data != nullptr; }

  GF_INLINE std::byte* address(Dtype format, uint32_t expert, uint32_t line,
                               uint32_t position) const {
    return data + expert * expert_stride + line * line_stride + bytes_of(format, position);
  }
};

// y, dgate or dup.
struct Output {
  Matrix plain;
  Lines rowwise;
  Lines columnwise;
  const float* given_scale = nullptr;
  float* global_scale = nullptr;
  Amax* amax = nullptr;
  Amax* measured = nullptr;  // workspace: the largest magnitude, when the global scale is found
  Bias dbias;
  float* dbias_parts = nullptr;  // workspace: [row tiles, width]

  GF_INLINE GlobalScale global(const Quant& quant) const {
    if (!quant.has_global_scale()) return {};
    const float scale = given_scale != nullptr ? *given_scale : fp32_scale(quant, *measured);
    return {scale, 1 / scale};
  }
};

struct ByteRange {
  std::byte* data = nullptr;
  int64_t bytes = 0;
};

inline constexpr int kMaxClears = 5;  // the start of the workspace, and two grids for each output

struct QuantizeProblem {
  Direction direction = Direction::kForward;
  bool gated = false;
  Dtype round_to = Dtype::kF32;
  int activation = 0;  // zero to quantize or dequantize alone
  Params params{};
  Quant quant;
  Rows rows;
  Columns columns;
  int output_count = 1;
  uint32_t output_width = 0;
  int row_dims = 1;

  // A packed tensor stands in both halves.
  Input x[2];
  RowTokens gathered;  // if set, x holds tokens, and these pick each row's. Only on a GPU
  Input dy;
  Bias bias[2];
  Matrix row_scale;
  Output outputs[2];

  Matrix y;  // computed again in the backward pass
  Matrix drow_scale;
  float* drow_parts = nullptr;  // workspace: [column tiles, rows]

  Divisor row_sizes[kMaxRowDims];
  ByteRange clears[kMaxClears];
  size_t workspace_bytes = 0;

  GF_INLINE bool backward() const { return direction == Direction::kBackward; }
  GF_INLINE bool has_sums() const { return outputs[0].dbias || outputs[1].dbias || drow_scale; }

  // Whether both gradients go to one tensor, and so share its scales.
  GF_INLINE bool packed_output() const { return backward() && columns.packed; }

  GF_INLINE float row_sum(uint32_t row, uint32_t column_tiles) const {
    float sum = 0;
    for (uint32_t tile = 0; tile < column_tiles; ++tile)
      sum += drow_parts[size_t{tile} * rows.count + row];
    return sum;
  }

  GF_INLINE std::byte* row_of(const Matrix& matrix, uint32_t row) const {
    std::byte* address = matrix.data;
    for (int dim = 0; dim + 1 < row_dims; ++dim)
      address += row_sizes[dim].split(row) * matrix.row_strides[dim];
    return address + row * matrix.row_strides[row_dims - 1];
  }
};

}  // namespace gatefuse
