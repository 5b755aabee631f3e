// The load stage for the usual case: one 16-bit type, in dense rows aligned to 16 bytes.
#pragma once

#include "cuda/fused/site.cuh"

namespace gatefuse::cuda {

template <Direction kDirection, Dtype kDtype>
class VectorSource {
 public:
  using Held = Fixed<kDtype>;  // the type that holds a rounded result exactly
  static constexpr bool kByOutput = false;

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
    return problem.row_dims == 1 && problem.round_to == kDtype &&
           problem.columns.block.value() % kPiece == 0 && planes_are_separable(problem);
  }

  // Starts the loads, which `read` waits for.
  GF_DEVICE void load(const FusedProblem& problem, const Site& site) {
    if (site.count == 0) return;
    x_[kGateHalf].load(address(problem, kGateHalf, site), kDtype);
    if (problem.gated) x_[kUpHalf].load(address(problem, kUpHalf, site), kDtype);
    if constexpr (kDirection == Direction::kBackward)
      dy_.load(address(problem.dy, site.row, site.column), kDtype);
  }

  static GF_DEVICE void prefetch(const FusedProblem& problem, const Site& site) {
    if (site.count == 0) return;
    ptx::prefetch_to_l2(address(problem, kGateHalf, site));
    if (problem.gated) ptx::prefetch_to_l2(address(problem, kUpHalf, site));
    if constexpr (kDirection == Direction::kBackward)
      ptx::prefetch_to_l2(address(problem.dy, site.row, site.column));
  }

  GF_DEVICE void read(const FusedProblem& problem, const Sweep& /*sweep*/, const Site& site,
                      Operands& operands) const {
    x_[kGateHalf].unpack(operands.x[kGateHalf], kDtype);
    x_[kUpHalf].unpack(operands.x[kUpHalf], kDtype);
    if constexpr (kDirection == Direction::kBackward) dy_.unpack(operands.dy, kDtype);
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

  static GF_DEVICE void round(const FusedProblem& /*problem*/, float* values) {
    Piece::round(values, kDtype);
  }

  // Stores values[i] in the column column_of(i).
  template <class ColumnOf>
  static GF_DEVICE void store(const FusedProblem& /*problem*/, const Matrix& matrix,
                              const Site& site, const float* values, ColumnOf column_of) {
    Piece::store(address(matrix, site.row, column_of(0)), values, kDtype);
  }

 private:
  using Piece = Fragment<Held, kPiece>;

  static GF_DEVICE std::byte* address(const Matrix& matrix, uint32_t row, uint32_t column) {
    return matrix.data + row * matrix.row_strides[0] + column * 2;
  }

  static GF_DEVICE std::byte* address(const FusedProblem& problem, int half, const Site& site) {
    return address(problem.x[half], site.row, problem.columns.of(half, site.column));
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

  Piece x_[2];
  Piece dy_;
};

}  // namespace gatefuse::cuda
