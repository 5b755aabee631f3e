// Walks the sweeps of a fused call, along rows or by tiles, and joins its stages.

#include "cpu/fused.hpp"

#include <algorithm>

#include "cpu/fused_sink.hpp"
#include "cpu/parallel.hpp"
#include "cpu/strip_io.hpp"

namespace gatefuse::cpu {
namespace {

// On each thread's stack: two tiles of FP32, or one row.
constexpr int kHeldBytes = 2 * kTile * kTile * sizeof(float);

class Worker {
 public:
  Worker(const FusedProblem& problem, const Sweep& sweep)
      : problem_(problem),
        sweep_(sweep),
        bytes_(size_of(problem.round_to)),
        source_(problem, sweep),
        sinks_{{problem, sweep, 0}, {problem, sweep, sweep.planes - 1}} {}

  void run_row(const RowTile& tile, uint32_t row) {
    const bool token = problem_.quant.recipe == Recipe::kToken;
    Amax amaxes[2] = {};
    for (uint32_t column = 0; column < sweep_.width; column += kStrip) {
      const Site site = site_at(tile, row, column, kStrip);
      const uint32_t offset = token ? column : 0;
      source_.run(site, {{held(0, offset), held(1, offset)}});
      if (column + kStrip < sweep_.width) {
        source_.prefetch(site_at(tile, row, column + kStrip, kStrip));
      } else if (row + 1 < tile.live) {
        source_.prefetch(site_at(tile, row + 1, 0, kStrip));
      }
      for (int plane = 0; plane < sweep_.planes && problem_.quant; ++plane) {
        if (token || sweep_.measure) {
          amaxes[plane] =
              larger(amaxes[plane], sinks_[plane].measure(held(plane, offset), site.count));
        } else {
          store_rowwise(plane, site, held(plane, 0), {});
        }
      }
    }
    if (problem_.packed_output()) amaxes[0] = amaxes[1] = larger(amaxes[0], amaxes[1]);
    for (int plane = 0; plane < sweep_.planes && token; ++plane) {
      for (uint32_t column = 0; column < sweep_.width; column += kStrip) {
        store_rowwise(plane, site_at(tile, row, column, kStrip), held(plane, column),
                      amaxes[plane]);
      }
    }
  }

  void run_tile(uint32_t row_tile, uint32_t column_tile) {
    const RowTile tile = problem_.rows.tile(row_tile);
    const uint32_t column = column_tile * kTile;
    if (tile.live == 0) return;
    activate_tile(tile, row_tile, column_tile);
    for (int plane = 0; plane < sweep_.planes && problem_.quant; ++plane) {
      std::optional<Amax> square;
      if (problem_.quant.square()) square = sinks_[plane].measure(held(plane, 0), kTile * kTile);
      if (sinks_[plane].output().rowwise) quantize_rows(plane, tile, column, square);
      if (sinks_[plane].output().columnwise) quantize_columns(plane, tile, column, square);
    }
  }

 private:
  std::byte* held(int plane, uint32_t index) {
    return held_.data() + (sweep_.planes == 2 ? plane * (kHeldBytes / 2) : 0) + index * bytes_;
  }

  [[nodiscard]] Site site_at(const RowTile& tile, uint32_t row, uint32_t column, int most) const {
    return problem_.rows.site(tile, row, column, sweep_.width, most);
  }

  // A plane's columns are adjacent in the output only up to the end of a block of the layout.
  void store_rowwise(int plane, const Site& site, const std::byte* values,
                     std::optional<Amax> shared) {
    const bool blocks = problem_.packed_output() && !sweep_.by_output;
    const uint32_t block = problem_.columns.block.value();
    for (int done = 0, count = 0; done < site.count; done += count) {
      const uint32_t column = site.column + done;
      count = blocks ? min_of<int>(site.count - done, block - column % block) : site.count;
      const uint32_t position = sweep_.output_column(problem_, plane, column);
      sinks_[plane].store(sinks_[plane].output().rowwise,
                          {values + done * bytes_, site.expert, site.line, position, count}, shared,
                          position == 0);
    }
  }

  void activate_tile(const RowTile& tile, uint32_t row_tile, uint32_t column_tile) {
    const uint32_t column = column_tile * kTile;
    const bool summing = problem_.has_sums() && !sweep_.measure;
    if (problem_.quant && (tile.live < kTile || column + kTile > sweep_.width)) {
      for (int plane = 0; plane < sweep_.planes; ++plane)
        std::memset(held(plane, 0), 0, kTile * kTile * bytes_);
    }
    float sums[2][kTile] = {};
    for (uint32_t row = 0; row < tile.live; ++row) {
      constexpr uint32_t kRowsAhead = 4;  // the hardware does not follow a tile's short rows
      if (row + kRowsAhead < tile.live)
        source_.prefetch(site_at(tile, row + kRowsAhead, column, kTile));
      Destination destination{{held(0, row * kTile), held(1, row * kTile)}};
      if (summing) destination.column_sums[0] = sums[0], destination.column_sums[1] = sums[1];
      if (summing && problem_.drow_scale) {
        destination.row_sum =
            &problem_.drow_parts[size_t{column_tile} * problem_.rows.count + tile.first_row + row];
      }
      source_.run(site_at(tile, row, column, kTile), destination);
    }
    for (int plane = 0; plane < sweep_.planes && summing; ++plane) {
      float* const parts = sinks_[plane].output().dbias_parts;
      for (uint32_t i = 0; parts != nullptr && i < min_of(kTile, sweep_.width - column); ++i) {
        parts[size_t{row_tile} * problem_.output_width +
              sweep_.output_column(problem_, plane, column + i)] = sums[plane][i];
      }
    }
  }

  void quantize_rows(int plane, const RowTile& tile, uint32_t column, std::optional<Amax> square) {
    Amax* const measured = sinks_[plane].output().rowwise.measured;
    for (uint32_t row = 0; row < tile.live; ++row) {
      const Site site = site_at(tile, row, column, kTile);
      if (sweep_.measure) {
        raise(measured + site.row, sinks_[plane].measure(held(plane, row * kTile), site.count));
      } else {
        store_rowwise(plane, site, held(plane, row * kTile),
                      measured != nullptr ? measured[site.row] : square);
      }
    }
  }

  // An expert's last tile stores its dead rows too, as zeros.
  void quantize_columns(int plane, const RowTile& tile, uint32_t first_column,
                        std::optional<Amax> square) {
    const Lines& lines = sinks_[plane].output().columnwise;
    const int count = min_of(problem_.rows.positions() - tile.position, kTile);
    alignas(kVectorAlignment) std::array<std::byte, 16 * kTile * sizeof(float)> transposed;
    for (uint32_t column = 0; column < min_of(kTile, sweep_.width - first_column); ++column) {
      if (column % 16 == 0)
        loops().transpose(held(plane, column), problem_.round_to, transposed.data());
      const std::byte* const values = transposed.data() + column % 16 * kTile * bytes_;
      const uint32_t line = sweep_.output_column(problem_, plane, first_column + column);
      const size_t slot = size_t{tile.expert} * problem_.output_width + line;
      if (sweep_.measure) {
        raise(lines.measured + slot, sinks_[plane].measure(values, count));
      } else {
        sinks_[plane].store(lines, {values, tile.expert, line, tile.position, count},
                            lines.measured != nullptr ? lines.measured[slot] : square,
                            tile.opens_expert);
      }
    }
  }

  const FusedProblem& problem_;
  const Sweep& sweep_;
  int bytes_;  // of a held value
  Source source_;
  Sink sinks_[2];
  alignas(kVectorAlignment) std::array<std::byte, kHeldBytes> held_;
};

void prepare(const FusedProblem& problem) {
  for (const ByteRange& range : problem.clears) std::fill_n(range.data, range.bytes, std::byte{});
  const Rows& rows = problem.rows;
  if (rows.offsets == nullptr) return;
  uint32_t begin = rows.clamp_offset(rows.offsets[0], 0);
  uint32_t tiles = 0;
  rows.padded_offsets[0] = 0;
  for (uint32_t expert = 0; expert < rows.experts; ++expert) {
    const uint32_t end = rows.clamp_offset(rows.offsets[expert + 1], begin);
    rows.enter_tiles(expert, begin, end, tiles);
    tiles += ceil_div(end - begin, kTile);
    rows.padded_offsets[expert + 1] = static_cast<int32_t>(tiles * kTile);
    begin = end;
  }
  std::fill(rows.table + tiles, rows.table + rows.tiles, RowTile{});
}

void run_sweep(const FusedProblem& problem, const Sweep& sweep, const gf_context& context) {
  const Rows& rows = problem.rows;
  const int64_t tile_rows = min_of(rows.capacity, kTile);
  const int64_t per_tile = sweep.tiles ? sweep.column_tiles() : tile_rows;
  const int64_t unit_elements = sweep.tiles ? tile_rows * kTile : sweep.width;
  // With offsets the tiles in use come first, and threads should share only those.
  parallel_ranges(context, rows.first_tile(rows.experts) * per_tile, unit_elements,
                  [&](int64_t begin, int64_t end) {
                    Worker worker(problem, sweep);
                    for (int64_t unit = begin; unit < end; ++unit) {
                      if (sweep.tiles) {
                        worker.run_tile(unit / per_tile, unit % per_tile);
                      } else if (const RowTile tile = rows.tile(unit / per_tile);
                                 unit % per_tile < tile.live) {
                        worker.run_row(tile, unit % per_tile);
                      }
                    }
                  });
}

void finish_bias_sums(const FusedProblem& problem, const Output& output) {
  const Rows& rows = problem.rows;
  const Bias& dbias = output.dbias;
  for (uint32_t expert = 0; expert < (dbias.per_expert ? rows.experts : 1); ++expert) {
    const uint32_t end = rows.first_tile(dbias.per_expert ? expert + 1 : rows.experts);
    for (uint32_t first = 0; first < problem.output_width; first += kStrip) {
      const int count = min_of<int>(problem.output_width - first, kStrip);
      Values sums{};
      for (uint32_t tile = rows.first_tile(expert); tile < end; ++tile) {
        if (rows.tile(tile).live == 0) continue;
        const float* const parts = output.dbias_parts + size_t{tile} * problem.output_width + first;
        for (int i = 0; i < count; ++i) sums.at[i] += parts[i];
      }
      store_plain(dbias.row(expert), dbias.column_stride, dbias.dtype, {first, count}, sums);
    }
  }
}

void finish(const FusedProblem& problem, const Sweep& last) {
  for (int index = 0; index < problem.output_count; ++index) {
    const Output& output = problem.outputs[index];
    if (output.global_scale != nullptr) *output.global_scale = output.global(problem.quant).scale;
    if (output.dbias) finish_bias_sums(problem, output);
  }
  Values sum{};
  for (uint32_t row = 0; problem.drow_scale && row < problem.rows.count; ++row) {
    sum.at[0] = problem.row_sum(row, last.column_tiles());
    store_plain(problem.row_of(problem.drow_scale, row), 0, problem.drow_scale.dtype, {0, 1}, sum);
  }
}

}  // namespace

void run_fused(const FusedProblem& problem, const gf_context& context) {
  loops();  // may fail, which it must do before anything is written and on this thread
  prepare(problem);
  static_assert(kHeldBytes / sizeof(float) >= kMinHeldValues);
  const Sweep last =
      for_each_sweep(problem, true, kHeldBytes / size_of(problem.round_to),
                     [&](const Sweep& sweep) { run_sweep(problem, sweep, context); });
  finish(problem, last);
}

}  // namespace gatefuse::cpu
