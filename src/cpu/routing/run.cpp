// The routing kernels. Rows go through FP32 a strip at a time.

#include "cpu/routing/run.hpp"

#include <numeric>

#include "cpu/parallel.hpp"
#include "cpu/strip_io.hpp"

namespace gatefuse::cpu {
namespace {

void load(const Grid& grid, uint32_t row, const ColumnList& columns, Values& values) {
  load_plain(grid.at(row), grid.column_stride, grid.dtype, columns, values);
}

void store(const Grid& grid, uint32_t row, const ColumnList& columns, Values& values) {
  store_plain(grid.at(row), grid.column_stride, grid.dtype, columns, values);
}

float weight_of(const ChoiceValues& weights, uint32_t choice) {
  return weights ? load_float(weights.at(choice), weights.dtype) : 1;
}

void zero(Values& values, const ColumnList& columns) {
  std::fill_n(values.at, padded(columns.count), 0.0f);
}

void add_scaled(Values& sums, float factor, const Values& terms, const ColumnList& columns) {
  for (int i = 0; i < columns.count; ++i) sums.at[i] += factor * terms.at[i];
}

// Calls visit(item, columns) for each strip of each item, which costs `depth` rows of work.
template <class Visitor>
void for_each_strip(const gf_context& context, uint32_t items, uint32_t width, uint32_t depth,
                    Visitor visit) {
  const int64_t strips = ceil_div<uint32_t>(width, kStrip);
  const int64_t work = int64_t{min_of<uint32_t>(width, kStrip)} * depth;
  parallel_ranges(context, items * strips, work, [&](int64_t first, int64_t end) {
    for (int64_t at = first; at < end; ++at)
      visit(static_cast<uint32_t>(at / strips), strip_at(at % strips * kStrip, width));
  });
}

void run(const Sort& sort, const gf_context& /*context*/) {
  const Routes& routes = sort.routes;
  std::fill_n(sort.counts, routes.experts, 0);
  for (uint32_t choice = 0; choice < routes.choices(); ++choice) {
    const uint32_t expert = routes.expert_ids[choice] = sort.expert_of(choice);
    routes.rows[choice] = expert < routes.experts ? sort.counts[expert]++ : Routes::kNoRow;
  }
  routes.offsets[0] = 0;
  std::inclusive_scan(sort.counts, sort.counts + routes.experts, routes.offsets + 1);
  for (uint32_t choice = 0; choice < routes.choices(); ++choice) {
    if (routes.rows[choice] != Routes::kNoRow)
      routes.rows[choice] += routes.offsets[routes.expert_ids[choice]];
  }
}

void run(const ListRows& list, const gf_context& /*context*/) {
  const Routes& routes = list.routes;
  for (uint32_t choice = 0; choice < routes.choices(); ++choice) {
    const uint32_t row = routes.row_of(choice);
    if (row == Routes::kNoRow) continue;
    if (list.row_tokens != nullptr) list.row_tokens[row] = choice / routes.top_k;
    if (list.row_weights != nullptr) list.row_weights[row] = weight_of(list.weights, choice);
  }
}

void run(const Gather& gather, const gf_context& context) {
  const Routes& routes = gather.routes;
  const bool weighted = static_cast<bool>(gather.weights);
  const auto visit = [&](uint32_t token, const ColumnList& columns) {
    Values values;
    Values scaled;
    load(gather.tokens, token, columns, values);
    for (uint32_t choice = token * routes.top_k; choice < (token + 1) * routes.top_k; ++choice) {
      const uint32_t row = routes.row_of(choice);
      if (row == Routes::kNoRow) continue;
      if (weighted) {
        zero(scaled, columns);
        add_scaled(scaled, weight_of(gather.weights, choice), values, columns);
      }
      store(gather.rows, row, columns, weighted ? scaled : values);
    }
  };
  for_each_strip(context, routes.tokens, gather.width, routes.top_k, visit);
}

void run(const Combine& combine, const gf_context& context) {
  const Routes& routes = combine.routes;
  const auto visit = [&](uint32_t token, const ColumnList& columns) {
    Values sums;
    Values terms;
    Values bias;
    zero(sums, columns);
    for (uint32_t choice = token * routes.top_k; choice < (token + 1) * routes.top_k; ++choice) {
      const uint32_t row = routes.row_of(choice);
      if (row == Routes::kNoRow) continue;
      load(combine.rows, row, columns, terms);
      if (combine.bias) {
        load(combine.bias, routes.expert_of(choice), columns, bias);
        add_scaled(terms, 1, bias, columns);
      }
      add_scaled(sums, weight_of(combine.weights, choice), terms, columns);
    }
    store(combine.tokens, token, columns, sums);
  };
  for_each_strip(context, routes.tokens, combine.width, routes.top_k, visit);
}

float gradient_of(const WeightGradients& problem, uint32_t choice) {
  const Routes& routes = problem.routes;
  const uint32_t row = routes.row_of(choice);
  if (row == Routes::kNoRow) return 0;
  std::array<float, kStep> sums{};
  for (uint32_t first = 0; first < problem.width; first += kStrip) {
    const ColumnList columns = strip_at(first, problem.width);
    Values dy;
    Values bias;
    load(problem.dy, choice / routes.top_k, columns, dy);
    load(problem.bias, routes.expert_of(choice), columns, bias);
    for (int step = 0; step < columns.count; step += kStep) {
      for (int i = 0; i < kStep; ++i) sums[i] += dy.at[step + i] * bias.at[step + i];
    }
  }
  return problem.row_gradients[row] + std::reduce(sums.begin(), sums.end());
}

void run(const WeightGradients& problem, const gf_context& context) {
  const ChoiceValues& gradients = problem.gradients;
  const auto share = [&](int64_t first, int64_t end) {
    Values value{};
    for (int64_t choice = first; choice < end; ++choice) {
      value.at[0] = gradient_of(problem, choice);
      store_plain(gradients.at(choice), 0, gradients.dtype, {0, 1}, value);
    }
  };
  parallel_ranges(context, problem.routes.choices(), problem.width + kStep, share);
}

void run(const ColumnSums& problem, const gf_context& context) {
  const uint32_t parts = problem.groups * problem.slices;
  const auto visit = [&](uint32_t part, const ColumnList& columns) {
    const auto [first, end] = problem.span_of(part / problem.slices, part % problem.slices);
    Values sums;
    Values terms;
    zero(sums, columns);
    for (uint32_t row = first; row < end; ++row) {
      load(problem.source, problem.gathered.of(row), columns, terms);
      add_scaled(sums, problem.row_weights != nullptr ? problem.row_weights[row] : 1, terms,
                 columns);
    }
    store(problem.sums, part, columns, sums);
  };
  for_each_strip(context, parts, problem.width, problem.rows / parts, visit);
}

void run(const ClampOffsets& problem, const gf_context& /*context*/) {
  const Rows rows{.count = problem.rows};
  uint32_t previous = 0;
  for (uint32_t index = 0; index <= problem.experts; ++index)
    problem.clamped[index] = previous = rows.clamp_offset(problem.given[index], previous);
}

void run(const ClearRows& problem, const gf_context& context) {
  const auto visit = [&](uint32_t row, const ColumnList& columns) {
    if (problem.is_live(row)) return;
    Values zeros;
    zero(zeros, columns);
    store(problem.target, row, columns, zeros);
  };
  for_each_strip(context, problem.rows, problem.width, 1, visit);
}

void run(const Blend& blend, const gf_context& context) {
  const float alpha = blend.alpha.get();
  const float beta = blend.beta.get();
  const auto visit = [&](uint32_t row, const ColumnList& columns) {
    Values values;
    Values source;
    load(blend.values, row, columns, values);
    if (blend.mask) {
      const auto* const mask = reinterpret_cast<const uint8_t*>(blend.mask.at(row, columns.first));
      for (int i = 0; i < columns.count; ++i) values.at[i] *= std::min<uint8_t>(mask[i], 1);
    }
    for (int i = 0; i < columns.count; ++i) values.at[i] *= alpha;
    if (beta != 0) {
      load(blend.source, row, columns, source);
      add_scaled(values, beta, source, columns);
    }
    store(blend.target, row, columns, values);
  };
  for_each_strip(context, blend.rows, blend.width, 1, visit);
}

}  // namespace

void run_routing(const RoutingProblem& problem, const gf_context& context) {
  std::visit([&](const auto& each) { run(each, context); }, problem);
}

}  // namespace gatefuse::cpu
