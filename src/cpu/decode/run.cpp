// The kernels on weights. A decoding task is a strip of one expert's outputs, for all its rows.

#include "cpu/decode/run.hpp"

#include <span>

#include "cpu/parallel.hpp"
#include "cpu/strip_io.hpp"

namespace gatefuse::cpu {
namespace {

// The rows that have an expert, by expert. Each is that expert and then the row, in one number.
class Batches {
 public:
  explicit Batches(const Decode& problem)
      : rows_(reinterpret_cast<uint64_t*>(problem.scratch + problem.cpu_input_bytes())),
        starts_(reinterpret_cast<uint32_t*>(rows_ + problem.rows)) {
    uint32_t count = 0;
    const auto add = [&](uint64_t expert, uint32_t row) { rows_[count++] = expert << 32 | row; };
    if (problem.index) {
      for (uint32_t row = 0; row < problem.rows; ++row) {
        const uint32_t expert = problem.expert_of(row);
        if (expert < problem.experts) add(expert, row);
        if (!problem.fills_routes()) continue;
        problem.routes.rows[row] = expert < problem.experts ? row : Routes::kNoRow;
        problem.routes.expert_ids[row] = expert;
      }
      std::sort(rows_, rows_ + count);
    } else if (problem.offsets != nullptr) {
      for (uint32_t expert = 0; expert < problem.experts; ++expert) {
        for (int32_t row = problem.offsets[expert]; row < problem.offsets[expert + 1]; ++row)
          add(expert, row);
      }
    } else {
      for (uint32_t row = 0; row < problem.rows; ++row) add(0, row);
    }
    for (uint32_t at = 0; at < count; ++at) {
      if (at == 0 || rows_[at] >> 32 != rows_[at - 1] >> 32) starts_[size_++] = at;
    }
    starts_[size_] = count;
  }

  [[nodiscard]] uint32_t size() const { return size_; }
  std::span<const uint64_t> operator[](uint32_t batch) const {
    return {rows_ + starts_[batch], rows_ + starts_[batch + 1]};
  }

 private:
  uint64_t* rows_;
  uint32_t* starts_;
  uint32_t size_ = 0;
};

class Decoding {
 public:
  explicit Decoding(const Decode& problem)
      : problem_(problem),
        loops_(loops().decode(problem.weights[0].format)),
        halves_(problem.weights[1] ? 2 : 1),
        by_columns_(!problem.weights[0].has_dense_rows() ||
                    (halves_ == 2 && !problem.weights[1].has_dense_rows())) {}

  void run(const gf_context& context) const {
    parallel_ranges(context, problem_.input_rows(), problem_.depth,
                    [&](int64_t first, int64_t end) {
                      for (int64_t row = first; row < end; ++row) widen_input(row);
                    });
    const Batches batches(problem_);
    const int outputs = outputs_of_task(context, batches.size());
    const int64_t strips = ceil_div<uint32_t>(problem_.width, outputs);
    const size_t tokens = std::min(WeightTile::kMostTokens, kSums / (2 * outputs));
    // A weight takes about a quarter of the time of an activation's element.
    const int64_t work =
        int64_t{min_of<uint32_t>(outputs, problem_.width)} * problem_.depth * halves_ / 4;
    parallel_ranges(context, batches.size() * strips, work, [&](int64_t first, int64_t end) {
      for (int64_t task = first; task < end; ++task) {
        const std::span<const uint64_t> rows = batches[task / strips];
        for (size_t at = 0; at < rows.size(); at += tokens) {
          run_tile(rows.subspan(at, std::min(tokens, rows.size() - at)),
                   strip_at(task % strips * outputs, problem_.width, outputs));
        }
      }
    });
  }

 private:
  static constexpr int kSums = 3 * WeightTile::kMostCount;  // of a tile, which stay in L1

  // A task takes as many as leave work for every thread, since each run of adjacent weights starts
  // with a wait for memory. In transposed weights, a run is one value for each output.
  [[nodiscard]] int outputs_of_task(const gf_context& context, uint32_t batches) const {
    const uint32_t threads = context.threads > 0 ? context.threads : available_cores();
    const uint32_t most =
        by_columns_ ? WeightTile::kMostCount / 2 : kSums / (2 * WeightTile::kMostTokens);
    const uint32_t shares = ceil_div(threads, std::max(batches, 1U));
    const uint32_t strips = round_up(ceil_div(problem_.width, most), shares);
    return static_cast<int>(round_up<uint32_t>(ceil_div(problem_.width, strips), kStep));
  }

  [[nodiscard]] float* input(uint32_t row) const {
    return reinterpret_cast<float*>(problem_.scratch) +
           size_t{row} * round_up(problem_.depth, Decode::kCpuStep);
  }

  void widen_input(uint32_t row) const {
    const Grid& inputs = problem_.inputs;
    for (uint32_t first = 0; first < problem_.depth; first += kStrip) {
      const ColumnList columns = strip_at(first, problem_.depth);
      Values values;
      load_plain(inputs.at(row), inputs.column_stride, inputs.dtype, columns, values);
      const int count = round_up<int>(columns.count, Decode::kCpuStep);
      std::fill(values.at + columns.count, values.at + count, 0.0f);
      by_columns_ ? void(std::copy_n(values.at, count, input(row) + first))
                  : loops_.arrange(values.at, input(row) + first, count);
    }
  }

  void run_tile(std::span<const uint64_t> rows, const ColumnList& columns) const {
    const auto expert = static_cast<uint32_t>(rows[0] >> 32);
    const int tokens = static_cast<int>(rows.size());
    const int room = padded(columns.count);
    alignas(kVectorAlignment) float sums[kSums];  // [token, half, room]
    const float* inputs[WeightTile::kMostTokens];
    for (int token = 0; token < tokens; ++token)
      inputs[token] = input(problem_.input_of(static_cast<uint32_t>(rows[token])));
    const auto multiply = [&](const Weights& weights, uint32_t first, int count, int half) {
      float* targets[WeightTile::kMostTokens];
      for (int token = 0; token < tokens; ++token)
        targets[token] = sums + (2 * token + half) * room;
      (by_columns_ ? loops_.multiply_columns : loops_.multiply_rows)(
          {weights, expert, first, count, problem_.depth, tokens, inputs, targets});
    };
    const bool interleaved = by_columns_ && problem_.weights[0].row_step == 2;
    if (interleaved) {
      Weights both = problem_.weights[0];
      both.row_step = 1;
      multiply(both, 2 * columns.first, 2 * columns.count, 0);
    }
    for (int half = 0; half < halves_ && !interleaved; ++half)
      multiply(problem_.weights[half], columns.first, columns.count, half);

    for (int token = 0; token < tokens; ++token) {
      for (int at = 0; at < columns.count; at += kStrip) {
        const ColumnList strip{columns.first + at, std::min(columns.count - at, kStrip)};
        Values halves[2];
        for (int half = 0; half < halves_; ++half) {
          const float* const own = sums + 2 * token * room + half * (interleaved ? 1 : room);
          for (int i = 0; i < padded(strip.count); ++i)
            halves[half].at[i] = i < strip.count ? own[(at + i) * (interleaved ? 2 : 1)] : 0;
          add_bias(problem_.bias[half], expert, strip, halves[half]);
        }
        finish(static_cast<uint32_t>(rows[token]), strip, halves);
      }
    }
  }

  static void add_bias(const Grid& bias, uint32_t expert, const ColumnList& columns, Values& sums) {
    if (!bias) return;
    Values terms;
    load_plain(bias.at(expert), bias.column_stride, bias.dtype, columns, terms);
    for (int i = 0; i < columns.count; ++i) sums.at[i] += terms.at[i];
  }

  void finish(uint32_t row, const ColumnList& columns, Values (&halves)[2]) const {
    Values& y = halves[0];
    if (problem_.activation != 0) {
      const Dtype dtype = problem_.inputs.dtype;
      Strip strip{.count = padded(columns.count), .params = problem_.params};
      for (int half = 0; half < halves_; ++half) {
        Values rounded;
        loops().from_f32(dtype)(halves[half].bytes(), rounded.bytes(), strip.count);
        loops().to_f32(dtype)(rounded.bytes(), halves[half].bytes(), strip.count);
        strip.data[kGate + half] = halves[half].bytes();
      }
      strip.data[kY] = y.bytes();
      loops().activate(problem_.activation, Direction::kForward, Dtype::kF32)(strip);
    }
    if (const Grid& scales = problem_.row_scale) {
      const float scale = load_float(scales.at(row), scales.dtype);
      for (int i = 0; i < columns.count; ++i) y.at[i] *= scale;
    }
    const Grid& outputs = problem_.outputs;
    store_plain(outputs.at(row), outputs.column_stride, outputs.dtype, columns, y);
  }

  const Decode& problem_;
  const DecodeLoops& loops_;
  int halves_;
  bool by_columns_;
};

void run(const Decode& problem, const gf_context& context) { Decoding(problem).run(context); }

// As DecodeLoops::dequantize. A block may end anywhere in a row, but never inside a byte.
void look_up(const Weights& weights, uint32_t /*expert*/, uint32_t row, uint32_t first, int count,
             float* values) {
  const Codebook& codebook = weights.codebook;
  const auto* const bytes = reinterpret_cast<const uint8_t*>(weights.codes(0, row)) + first / 2;
  const uint64_t start = uint64_t{row} * codebook.columns + first;
  for (int at = 0; at < count;) {
    const uint64_t block = (start + at) >> weights.group_shift;
    const auto end =
        static_cast<int>(std::min<uint64_t>(count, ((block + 1) << weights.group_shift) - start));
    const float scale = codebook.scale(block);
    float scaled[Codebook::kCodes];
    for (int code = 0; code < Codebook::kCodes; ++code)
      scaled[code] = codebook.values[code] * scale;
    for (; at < end; at += 2) {
      const uint8_t byte = bytes[at / 2];
      values[at] = scaled[byte >> 4];
      values[at + 1] = scaled[byte & 15];
    }
  }
}

void run(const Dequantize& problem, const gf_context& context) {
  const Weights& weights = problem.weights;
  const Grid& grid = problem.values;
  const auto dequantize =
      weights.format == Format::kCodebook ? look_up : loops().decode(weights.format).dequantize;
  const auto share = [&](int64_t first, int64_t end) {
    Values values{};
    for (int64_t at = first; at < end; ++at) {
      const auto expert = static_cast<uint32_t>(at / problem.rows);
      const auto row = static_cast<uint32_t>(at % problem.rows);
      for (uint32_t column = 0; column < problem.columns; column += kStrip) {
        const ColumnList columns = strip_at(column, problem.columns);
        dequantize(weights, problem.first_expert + expert, weights.row_of(row),
                   problem.first_column + column, columns.count, values.at);
        store_plain(grid.at(row) + expert * problem.expert_stride, grid.column_stride, grid.dtype,
                    columns, values);
      }
    }
  };
  parallel_ranges(context, int64_t{problem.experts} * problem.rows, problem.columns, share);
}

void run(const QuantizeInt4& problem, const gf_context& context) {
  const auto share = [&](int64_t first, int64_t end) {
    for (int64_t at = first; at < end; ++at) {
      for (uint32_t group = 0; group < problem.groups(); ++group)
        problem.run(at / problem.rows, at % problem.rows, group);
    }
  };
  parallel_ranges(context, int64_t{problem.experts} * problem.rows, problem.columns, share);
}

}  // namespace

void run_weights(const WeightProblem& problem, const gf_context& context) {
  std::visit([&](const auto& each) { run(each, context); }, problem);
}

}  // namespace gatefuse::cpu
