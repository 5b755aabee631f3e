#include "core/routing/steps.hpp"

#include <algorithm>

#include "core/gemm/planes.hpp"

namespace gatefuse {
namespace {

template <class T>
T* pointer_to(const Array& array) {
  return reinterpret_cast<T*>(array.data());
}

uint32_t narrow(int64_t size) { return static_cast<uint32_t>(size); }

void submit(Steps& steps, const RoutingProblem& problem) {
  steps.submit(&Backend::routing, problem);
}

}  // namespace

Grid grid_of(const Array& array) {
  if (!array || array.elements() == 0) return {};
  const int bytes = size_of(array.dtype());
  return {array.data(), array.rank() == 2 ? array.stride(0) * bytes : 0, array.stride(-1) * bytes,
          array.dtype()};
}

ChoiceValues choices_of(const Array& array) {
  if (!array || array.elements() == 0) return {};
  ChoiceValues values{array.data(), array.dtype()};
  std::array<int64_t, GF_MAX_RANK> sizes{};
  for (int axis = 0; axis < array.rank(); ++axis) {
    sizes[axis] = array.size(-1 - axis);
    values.strides[axis] = array.stride(-1 - axis) * size_of(array.dtype());
  }
  const std::array<int64_t*, 1> strides{values.strides};
  values.rank = merge_dims(std::span(sizes).first(array.rank()), strides);
  std::ranges::transform(sizes, values.sizes, narrow);
  return values;
}

Routing::Routing(const Array& table, int64_t tokens, int64_t top_k, int64_t experts)
    : routes_{narrow(tokens),
              narrow(top_k),
              narrow(experts),
              pointer_to<int32_t>(table),
              pointer_to<uint32_t>(table.slice(0, experts + 1, 0)),
              pointer_to<uint32_t>(table.slice(0, experts + 1 + tokens * top_k, 0))},
      live_{table.slice(0, 0, experts + 1), false, true, true} {}

void Routing::sort(Steps& steps, const Array& index) const {
  // Segments are short, for many warps, but few enough to scan, and with no more counts than
  // choices.
  constexpr uint32_t kLeastSize = 256;
  constexpr uint32_t kMostSegments = 512;
  const uint32_t choices = routes_.choices();
  const uint32_t size =
      round_up(std::max({kLeastSize, routes_.experts, ceil_div(choices, kMostSegments)}), 32U);
  const uint32_t segments = std::max(ceil_div(choices, size), 1U);
  const Stack::Scope scope(steps.workspace);
  const Array counts =
      steps.workspace.take(Dtype::kInt32, shape_of({segments + 1, routes_.experts}));
  submit(steps, Sort{choices_of(index), routes_, size, segments, pointer_to<uint32_t>(counts)});
}

void Routing::list_rows(Steps& steps, const Array& row_tokens, const Array& weights,
                        const Array& row_weights) const {
  if (routes_.choices() == 0 || (!row_tokens && !row_weights)) return;
  submit(steps, ListRows{routes_, choices_of(weights), pointer_to<uint32_t>(row_tokens),
                         pointer_to<float>(row_weights)});
}

void Routing::gather(Steps& steps, const Array& tokens, const Array& rows,
                     const Array& weights) const {
  if (routes_.choices() == 0) return;
  submit(steps, Gather{routes_, narrow(rows.size(1)), grid_of(tokens), grid_of(rows),
                       choices_of(weights)});
}

void Routing::combine(Steps& steps, const Array& rows, const Array& tokens, const Array& weights,
                      const Array& bias) const {
  if (tokens.elements() == 0) return;
  submit(steps, Combine{routes_, narrow(rows.size(1)), grid_of(rows), grid_of(tokens),
                        choices_of(weights), grid_of(bias)});
}

void Routing::weight_gradients(Steps& steps, const Array& row_gradients, const Array& dy,
                               const Array& bias, const Array& gradients) const {
  if (routes_.choices() == 0) return;
  submit(steps,
         WeightGradients{routes_, bias ? narrow(bias.size(1)) : 0, pointer_to<float>(row_gradients),
                         grid_of(dy), grid_of(bias), choices_of(gradients)});
}

LiveRows clamped(Steps& steps, const LiveRows& live, int64_t rows) {
  if (!live.by_offsets() || live.clamped) return live;
  const Array offsets = steps.workspace.take(Dtype::kInt32, live.list.shape());
  submit(steps, ClampOffsets{narrow(live.experts()), narrow(rows), pointer_to<int32_t>(live.list),
                             pointer_to<int32_t>(offsets)});
  return {offsets, false, true};
}

void column_sums(Steps& steps, const Array& rows, const Array& sums, const LiveRows& live,
                 const Array& row_weights, const Array& row_tokens) {
  constexpr uint32_t kSliceRows = 128;
  constexpr uint32_t kMostSlices = 64;
  if (sums.elements() == 0) return;
  const Stack::Scope scope(steps.workspace);
  const uint32_t count = narrow((row_tokens ? row_tokens : rows).size(0));
  const uint32_t width = narrow(rows.size(1));
  const uint32_t groups = live ? narrow(live.experts()) : 1;
  const uint32_t slices = std::clamp(count / groups / kSliceRows, 1U, kMostSlices);
  const auto* const offsets = pointer_to<int32_t>(clamped(steps, live, count).list);
  const Array parts =
      slices == 1 ? sums : steps.workspace.take(Dtype::kF32, shape_of({groups * slices, width}));
  submit(steps, ColumnSums{count, width, groups, slices, offsets, pointer_to<float>(row_weights),
                           row_tokens_of(row_tokens, rows.size(0)), grid_of(rows), grid_of(parts)});
  if (slices == 1) return;
  submit(
      steps,
      ColumnSums{
          groups * slices, width, groups, 1, nullptr, nullptr, {}, grid_of(parts), grid_of(sums)});
}

void clear(Steps& steps, const Array& target) {
  if (target.elements() == 0) return;
  if (target.rank() == 3) {
    for (int64_t index = 0; index < target.size(0); ++index) clear(steps, target.at(index));
    return;
  }
  submit(steps, ClearRows{.rows = narrow(target.size(0)),
                          .width = narrow(target.size(1)),
                          .target = grid_of(target)});
}

void clear_dead_rows(Steps& steps, const Array& matrix, const LiveRows& live) {
  if (!live || matrix.elements() == 0) return;
  const Stack::Scope scope(steps.workspace);
  const auto* const list = pointer_to<int32_t>(clamped(steps, live, matrix.size(0)).list);
  submit(steps, ClearRows{narrow(matrix.size(0)), narrow(matrix.size(1)), narrow(live.experts()),
                          live.by_counts ? list : nullptr, live.by_counts ? nullptr : list,
                          grid_of(matrix)});
}

void blend(Steps& steps, const Array& target, const BlendTerms& terms) {
  if (target.elements() == 0) return;
  submit(steps, Blend{narrow(target.elements() / target.size(-1)), narrow(target.size(-1)),
                      terms.alpha, terms.source ? terms.beta : Scalar{}, grid_of(terms.values),
                      grid_of(terms.mask), grid_of(terms.source), grid_of(target)});
}

}  // namespace gatefuse
