#include "cpu/fused_source.hpp"

#include <algorithm>
#include <numeric>

#include "cpu/strip_io.hpp"

namespace gatefuse::cpu {
namespace {

// The columns of y, gate and up behind a strip, listed one by one where they are not adjacent.
class StripColumns {
 public:
  StripColumns(const FusedProblem& problem, const Sweep& sweep, const Site& site, bool adjacent) {
    int half = 0;
    const uint32_t first = sweep.source_column(problem, site.column, half);
    y = {first, site.count};
    for (int each = 0; each < 2; ++each) x[each] = {problem.columns.of(each, first), site.count};
    std::fill_n(halves.begin(), site.count, half);
    if (adjacent) return;
    y.list = y_list_.data();
    for (int each = 0; each < 2; ++each) x[each].list = x_lists_[each].data();
    for (int i = 0; i < site.count; ++i) {
      y_list_[i] = sweep.source_column(problem, site.column + i, half);
      halves[i] = half;
      for (int each = 0; each < 2; ++each) x_lists_[each][i] = problem.columns.of(each, y_list_[i]);
    }
  }

  ColumnList y{};
  ColumnList x[2]{};
  std::array<uint8_t, kStrip> halves;  // in a sweep by output, the gradient that each column takes

 private:
  std::array<uint32_t, kStrip> y_list_;
  std::array<uint32_t, kStrip> x_lists_[2];
};

void scale(Values& values, int count, float factor) {
  for (int i = 0; i < count; ++i) values.at[i] *= factor;
}

// Sixteen running sums, so that the compiler may vectorize it without reordering anything.
float dot(const Values& a, const Values& b, int count) {
  std::array<float, 16> sums{};
  for (int first = 0; first + 16 <= count; first += 16) {
    for (int i = 0; i < 16; ++i) sums[i] += a.at[first + i] * b.at[first + i];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0f);
}

// A strip's operands in FP32, with biases added and scales applied.
struct Operands {
  Operands(const FusedProblem& problem, const Site& site, const StripColumns& columns) {
    for (int half = 0; half < (problem.gated ? 2 : 1); ++half) {
      load_input(problem, problem.x[half], site, columns.x[half], x[half]);
      const Bias& bias = problem.bias[half];
      if (!bias) continue;
      Values terms;
      load_plain(bias.row(site.expert), bias.column_stride, bias.dtype, columns.x[half], terms);
      for (int i = 0; i < site.count; ++i) x[half].at[i] += terms.at[i];
    }
    if (problem.backward()) load_input(problem, problem.dy, site, columns.y, dy);
    const Matrix& factor = problem.row_scale;
    if (factor) row_scale = load_float(problem.row_of(factor, site.row), factor.dtype);
  }

  // The activation, with `y` as its output if given. Gradients replace x.
  void activate(const FusedProblem& problem, ActivateLoop loop, int count, Values* y) {
    std::byte* const up = problem.gated ? x[kUpHalf].bytes() : nullptr;
    std::byte* const gate = x[kGateHalf].bytes();
    loop({{gate, up, dy.bytes(), y != nullptr ? y->bytes() : nullptr, gate, up},
          padded(count),
          problem.params,
          false});
  }

  Values x[2];
  Values dy;
  float row_scale = 1;
};

// Computes y again, for its own sake or for the row scale's gradient, whose share it returns. That
// uses the unscaled y: dividing the scaled one would fail where the scale is zero.
float recompute(const FusedProblem& problem, ActivateLoop forward, const Site& site,
                const StripColumns& columns, Operands& in) {
  Values y;
  in.activate(problem, forward, site.count, &y);
  // A sweep by output meets each column of y twice; the gate's turn counts.
  std::array<uint32_t, kStrip> targets;
  Values dy{};
  for (int i = 0; i < padded(site.count); ++i) {
    const bool counts = i < site.count && columns.halves[i] == kGateHalf;
    targets[i] = counts ? columns.y[i] : kNoColumn;
    dy.at[i] = counts ? in.dy.at[i] : 0;
    y.at[i] = counts ? y.at[i] : 0;
  }
  const float sum = dot(dy, y, padded(site.count));
  if (problem.y) {
    if (problem.row_scale) scale(y, site.count, in.row_scale);
    const bool all = columns.y.list == nullptr && columns.halves[0] == kGateHalf;
    store_plain(problem.row_of(problem.y, site.row), problem.y.column_stride, problem.y.dtype,
                all ? columns.y : ColumnList{0, site.count, targets.data()}, y);
  }
  return sum;
}

}  // namespace

Source::Source(const FusedProblem& problem, const Sweep& sweep) : problem_(problem), sweep_(sweep) {
  const auto dense = [&](const Input& input) {
    return !input ||
           (input.dtype == problem.round_to && input.column_stride == size_of(input.dtype));
  };
  direct_ = problem.quant && dense(problem.x[0]) && dense(problem.x[1]) && dense(problem.dy) &&
            !problem.bias[0] && !problem.bias[1] && !problem.row_scale && !problem.has_sums() &&
            !problem.y;
  if (problem.activation == 0) return;
  direct_loop_ = loops().activate(problem.activation, problem.direction, problem.round_to);
  forward_loop_ = loops().activate(problem.activation, Direction::kForward, Dtype::kF32);
  backward_loop_ = loops().activate(problem.activation, Direction::kBackward, Dtype::kF32);
}

bool Source::adjacent(const Site& site) const {
  const Divisor& block = problem_.columns.block;
  return !problem_.columns.packed ||
         block.divide(site.column) == block.divide(site.column + site.count - 1);
}

void Source::run(const Site& site, const Destination& destination) const {
  if (direct_ && site.count % kStep == 0 && adjacent(site)) {
    run_direct(site, destination);
  } else {
    run_in_f32(site, destination);
  }
}

void Source::prefetch(const Site& site) const {
  constexpr int kLineBytes = 64;
  if (!direct_ || !adjacent(site)) return;
  for (const std::byte* input : inputs_at(site)) {
    for (int at = 0; input != nullptr && at < site.count * size_of(problem_.round_to);
         at += kLineBytes) {
      __builtin_prefetch(input + at, 0, 2);
    }
  }
}

std::array<std::byte*, kY> Source::inputs_at(const Site& site) const {
  int half = 0;
  const uint32_t column = sweep_.source_column(problem_, site.column, half);
  const auto address = [&](const Input& input, uint32_t at) {
    return input ? problem_.row_of(input, site.row) + at * input.column_stride : nullptr;
  };
  return {address(problem_.x[kGateHalf], problem_.columns.of(kGateHalf, column)),
          address(problem_.x[kUpHalf], problem_.columns.of(kUpHalf, column)),
          address(problem_.dy, column)};
}

// The plain loop reads the tensors themselves, and rounds as it writes the held values.
void Source::run_direct(const Site& site, const Destination& destination) const {
  const auto [gate, up, dy] = inputs_at(site);
  if (direct_loop_ == nullptr) {
    std::memcpy(destination.held[0], gate, site.count * size_of(problem_.round_to));
    return;
  }
  Strip strip{{gate, up, dy, destination.held[0], destination.held[0], destination.held[1]},
              site.count,
              problem_.params,
              false};
  Values unwanted;
  if (sweep_.by_output) {
    int half = 0;
    sweep_.source_column(problem_, site.column, half);
    strip.data[kDgate + half] = destination.held[0];
    strip.data[kDup - half] = unwanted.bytes();
  }
  direct_loop_(strip);
}

void Source::run_in_f32(const Site& site, const Destination& destination) const {
  const StripColumns columns(problem_, sweep_, site, adjacent(site));
  Operands in(problem_, site, columns);
  if (!problem_.backward()) {
    if (forward_loop_ != nullptr) in.activate(problem_, forward_loop_, site.count, &in.x[0]);
    if (problem_.row_scale) scale(in.x[0], site.count, in.row_scale);
  } else {
    if ((problem_.y || problem_.drow_scale) && !sweep_.measure && sweep_.output == 0) {
      const float sum = recompute(problem_, forward_loop_, site, columns, in);
      if (destination.row_sum != nullptr) *destination.row_sum = sum;
    }
    if (problem_.row_scale) scale(in.dy, site.count, in.row_scale);
    in.activate(problem_, backward_loop_, site.count, nullptr);
    for (int i = 0; sweep_.by_output && i < site.count; ++i)
      in.x[0].at[i] = in.x[columns.halves[i]].at[i];
  }

  for (int plane = 0; plane < sweep_.planes; ++plane) {
    Values& values = in.x[plane];
    std::fill(values.at + site.count, values.at + padded(site.count), 0.0f);
    if (float* const sums = destination.column_sums[plane]) {
      for (int i = 0; i < site.count; ++i) sums[i] += values.at[i];
    }
    if (problem_.quant) {
      loops().from_f32(problem_.round_to)(values.bytes(), destination.held[plane],
                                          padded(site.count));
      continue;
    }
    const Matrix& plain = problem_.outputs[plane].plain;
    store_plain(problem_.row_of(plain, site.row), plain.column_stride, plain.dtype,
                problem_.backward() ? columns.x[plane] : ColumnList{site.column, site.count},
                values);
  }
}

}  // namespace gatefuse::cpu
