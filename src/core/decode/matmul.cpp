#include "core/decode/matmul.hpp"

#include "core/gemm/matmul.hpp"
#include "core/routing/steps.hpp"

namespace gatefuse {
namespace {

// On the CPU a piece should still be in the cache when it is multiplied. On a GPU each piece reads
// all of `a` again, so they are few.
constexpr int64_t kCpuPieceBytes = int64_t{4} << 20;
constexpr int64_t kGpuPieceBytes = int64_t{256} << 20;
constexpr int64_t kLeastPieces = 4;
constexpr int64_t kPieceStep = 128;

// Float16 lacks the range of the scales of MX and NVFP4.
Dtype piece_dtype(const Steps& steps, const Weights& weights, Dtype dtype) {
  const bool too_narrow = dtype == Dtype::kF16 && !is_plain(weights.scales.dtype);
  return too_narrow || !steps.matmul_has(GF_MATMUL_HALF) ? Dtype::kF32 : dtype;
}

// A piece makes some of the columns of d, so no sum is ever split. With experts it has those
// columns of each of them, which is what a grouped GEMM takes.
struct Pieces {
  void run(const Array& a, const Array& d, const LiveRows& live, const Array& bias,
           int64_t first_expert) const {
    const int64_t experts = live ? live.experts() : 1;
    const int64_t depth = a.size(1);
    const int64_t width = d.size(1);
    const int64_t fitting = (steps.on_cpu() ? kCpuPieceBytes : kGpuPieceBytes) /
                            (experts * std::max<int64_t>(depth, 1) * size_of(a.dtype()));
    const int64_t step =
        std::max(std::min(fitting, width / kLeastPieces) / kPieceStep * kPieceStep, kPieceStep);
    for (int64_t first = 0; first < width; first += step) {
      if (steps.planning() && first > 0) first = (width - 1) / step * step;  // the rest are alike
      const Stack::Scope scope(steps.workspace);
      const int64_t count = std::min(step, width - first);
      const Array piece = dequantize(first_expert, experts, first, count, depth, a.dtype());
      Array columns = d.slice(1, first, count);
      multiply(steps, {a}, {live ? piece : piece.at(0)}, columns, live,
               bias.slice(-1, first, count), accumulate);
    }
  }

  // [experts, depth, count]
  [[nodiscard]] Array dequantize(int64_t first_expert, int64_t experts, int64_t first,
                                 int64_t count, int64_t depth, Dtype dtype) const {
    const Array piece = steps.workspace.take(
        dtype, forward ? shape_of({experts, count, depth}) : shape_of({experts, depth, count}));
    Dequantize problem{.weights = weights,
                       .first_expert = static_cast<uint32_t>(first_expert),
                       .experts = static_cast<uint32_t>(experts),
                       .rows = static_cast<uint32_t>(piece.size(1)),
                       .first_column = static_cast<uint32_t>(forward ? 0 : first),
                       .columns = static_cast<uint32_t>(piece.size(2)),
                       .values = grid_of(piece.at(0)),
                       .expert_stride = piece.stride(0) * size_of(dtype)};
    if (forward) problem.weights.first_row = weights.row_of(first);
    if (piece.elements() > 0) steps.submit(&Backend::weights, WeightProblem(problem));
    return forward ? piece.transposed() : piece;
  }

  Steps& steps;
  const Weights& weights;
  bool forward;
  bool accumulate;
};

}  // namespace

void multiply(Steps& steps, const Array& a, const Weights& weights, Direction direction, Array& d,
              const LiveRows& given_live, const Array& bias, bool accumulate) {
  steps.workspace.place(d);
  if (d.elements() == 0) return;
  const Stack::Scope scope(steps.workspace);
  const LiveRows live = clamped(steps, given_live, a.size(0));
  Array rows = a;
  if (const Dtype dtype = piece_dtype(steps, weights, a.dtype()); dtype != a.dtype()) {
    rows = steps.workspace.take(dtype, a.shape());
    steps.copy(a, rows, {}, live);
  }
  const Pieces pieces{steps, weights, direction == Direction::kForward, accumulate};
  if (!live || !steps.on_cpu()) return pieces.run(rows, d, live, bias, 0);
  steps.for_each_expert(live, a.size(0), [&](int64_t expert, int64_t first, int64_t count) {
    if (count == 0) return;
    pieces.run(rows.slice(0, first, count), d.slice(0, first, count), {},
               bias.rank() == 2 ? bias.at(expert) : bias, expert);
  });
}

bool dequantizes_to(const Steps& steps, const Weights& weights, Dtype dtype) {
  return piece_dtype(steps, weights, dtype) == dtype;
}

Array dequantize(Steps& steps, const Weights& weights, int64_t outputs, int64_t inputs,
                 Dtype dtype) {
  const Pieces whole{steps, weights, true, false};
  return whole.dequantize(0, 1, 0, outputs, inputs, dtype).at(0).transposed();
}

}  // namespace gatefuse
