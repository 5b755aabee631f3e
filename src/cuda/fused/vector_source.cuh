// The load stage for the usual case: one 16-bit type, in dense rows aligned to 16 bytes.
#pragma once

#include "cuda/fused/site.cuh"

namespace gatefuse::cuda {

// Without kSides it only feeds a quantizer: no biases, row scales, sums or plain outputs. That
// takes a third fewer instructions and registers, which is the margin that keeps memory busy.
template <Direction kDirection, Dtype kDtype, bool kWithSides>
class VectorSource {
 public:
  using HeldType = Fixed<kDtype>;  // the type that holds a rounded result exactly
  static constexpr bool kGeneral = false;
  static constexpr bool kSides = kWithSides;
  // The blocks that should share a multiprocessor, which caps a kernel's registers.
  static constexpr bool kForward = kDirection == Direction::kForward;
  static constexpr int kRowBlocks = kSides ? (kForward ? 3 : 2) : (kForward ? GF_BLOCKS : 4);
  static constexpr int kTileBlocks = kSides ? (kForward ? 3 : 2) : (kForward ? GF_TB : 3);

  static bool fits(const FusedProblem& problem) {
    const auto aligned = [](const std::byte* data, int64_t stride, int bytes) {
      return (reinterpret_cast<uintptr_t>(data) | stride) % bytes == 0;
    };
    for (const Matrix* matrix : std::initializer_list<const Matrix*>{
             &problem.x[0], &problem.x[1], &problem.dy, &problem.y, &problem.outputs[0].plain,
             &problem.outputs[1].plain}) {
      if (*matrix && !(matrix->dtype == kDtype && matrix->column_stride == 2 &&
                       aligned(matrix->data, matrix->row_strides[0], 16))) {
        return false;
      }
    }
    for (const Bias& bias : problem.bias) {
      const int bytes = size_of(bias.dtype);
      if (bias &&
          !(bias.column_stride == bytes && aligned(bias.data, bias.expert_stride, 4 * bytes)))
        return false;
    }
    const bool sides = !problem.quant || problem.bias[0] || problem.bias[1] || problem.row_scale ||
                       problem.y || problem.has_sums();
    // A step along a row is a multiple of 128 columns, and must move each address equally far.
    const uint32_t block = problem.columns.block.value();
    const bool even_steps = block == problem.columns.count || kTile % block == 0;
    return sides == kSides && problem.row_dims == 1 && problem.round_to == kDtype &&
           block % kPiece == 0 && even_steps && planes_are_separable(problem);
  }

  GF_DEVICE VectorSource(const FusedProblem& problem, const Walk& walk) {
    const Site& site = walk.first;
    const uint32_t packed_step = walk.column_step
                                 << (problem.columns.block.value() < problem.columns.count ? 1 : 0);
    GF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Input& x = problem.x[half];
      x_cursors_[half] = {address(x, site.row, problem.columns.of(half, site.column)),
                          offset(x, walk.row_step, packed_step)};
    }
    dy_cursor_ = {address(problem.dy, site.row, site.column),
                  offset(problem.dy, walk.row_step, walk.column_step)};
    for (Cursor& cursor : x_cursors_) ptx::materialize(cursor.step_bytes);
    constexpr float kOnes[kPiece] = {1, 1, 1, 1, 1, 1, 1, 1};
    x_[kUpHalf].pack(kOnes, kDtype);  // and so it stays, if ungated
  }

  // Starts the loads of the next piece, which `read` waits for.
  GF_DEVICE void load(const FusedProblem& problem) {
    x_[kGateHalf].load(x_cursors_[kGateHalf].next(), kDtype);
    if (problem.gated) x_[kUpHalf].load(x_cursors_[kUpHalf].next(), kDtype);
    if constexpr (kDirection == Direction::kBackward) dy_.load(dy_cursor_.next(), kDtype);
  }

  GF_DEVICE void read(const FusedProblem& problem, const Sweep& /*sweep*/, const Site& site,
                      Operands& operands) const {
    x_[kGateHalf].unpack(operands.x[kGateHalf], kDtype);
    x_[kUpHalf].unpack(operands.x[kUpHalf], kDtype);
    if constexpr (kDirection == Direction::kBackward) dy_.unpack(operands.dy, kDtype);
    if constexpr (!kSides) return;
    GF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Bias& bias = problem.bias[half];
      if (bias)
        add_bias(bias, site.expert, problem.columns.of(half, site.column), operands.x[half]);
    }
    const Matrix& scale = problem.row_scale;
    if (scale)
      operands.row_scale = load_float(scale.data + site.row * scale.row_strides[0], scale.dtype);
  }

  // Stores values[i] in the column column_of(i).
  template <class ColumnOf>
  static GF_DEVICE void store(const FusedProblem& /*problem*/, const Matrix& matrix,
                              const Site& site, const float* values, ColumnOf column_of) {
    Piece::store(address(matrix, site.row, column_of(0)), values, kDtype);
  }

 private:
  using Piece = Fragment<HeldType, kPiece>;

  struct Cursor {
    const std::byte* address;
    int64_t step_bytes;

    GF_DEVICE const std::byte* next() {
      const std::byte* const current = address;
      address += step_bytes;
      return current;
    }
  };

  static GF_DEVICE int64_t offset(const Matrix& matrix, uint32_t rows, uint32_t columns) {
    return rows * matrix.row_strides[0] + columns * 2;
  }

  static GF_DEVICE std::byte* address(const Matrix& matrix, uint32_t row, uint32_t column) {
    return matrix.data + offset(matrix, row, column);
  }

  static GF_DEVICE void add_bias(const Bias& bias, uint32_t expert, uint32_t column,
                                 float* values) {
    GF_UNROLL
    for (int first = 0; first < kPiece; first += 4) {
      Fragment<Mixed, 4> fragment;
      fragment.load(bias.row(expert) + (column + first) * bias.column_stride, bias.dtype);
      float terms[4];
      fragment.unpack(terms, bias.dtype);
      GF_UNROLL
      for (int i = 0; i < 4; ++i) values[first + i] += terms[i];
    }
  }

  Cursor x_cursors_[2];
  Cursor dy_cursor_;
  Piece x_[2];
  Piece dy_;
};

}  // namespace gatefuse::cuda
