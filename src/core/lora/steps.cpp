#include "core/lora/steps.hpp"

#include <algorithm>

#include "core/gemm/matmul.hpp"
#include "core/gemm/planes.hpp"
#include "core/routing/steps.hpp"

namespace gatefuse {
namespace {

bool suits_kernels(const Array& wide, const Array& mask, int64_t rank, Dtype dtype) {
  return dtype != Dtype::kF32 && wide.dtype() == dtype && rank > 0 && rank <= kMostThinRank &&
         wide.elements() > 0 && wide.size(1) % 8 == 0 &&
         has_vector_rows(plane_of(wide), wide.size(1), dtype) && mask.address() % 8 == 0;
}

Plane mask_of(const Array& mask) { return mask ? plane_of(mask) : Plane{}; }

int64_t rank_of(const WideProducts& products) {
  return products.reduced ? products.reduced.size(1) : products.gradient.size(0);
}

void reduce_with_matmul(Steps& steps, Dtype dtype, const WideProducts& products, bool is_whole) {
  const Stack::Scope scope(steps.workspace);
  Array wide = products.wide;
  if (products.mask) {
    wide = steps.workspace.take(dtype, wide.shape());
    blend(steps, wide, {.values = products.wide, .mask = products.mask});
  }
  if (Array reduced = products.reduced) {
    multiply(steps, {wide}, {converted(steps, products.right, dtype)}, reduced, {}, {},
             products.continues);
    if (is_whole && products.factor != 1)
      blend(steps, reduced, {.values = reduced, .alpha = {products.factor}});
  }
  if (!products.gradient) return;
  // In the order in which the gradient is stored, so that the result is dense.
  const bool by_column = products.gradient.stride(1) != 1;
  Array gradient = by_column ? products.gradient.transposed() : products.gradient;
  multiply_over_rows(steps, {by_column ? wide : products.left}, {by_column ? products.left : wide},
                     gradient, {}, products.accumulate);
}

// As many blocks as a card holds at once, since each leaves a part of every gradient.
uint32_t rows_of_block(const Steps& steps, std::span<const WideProducts> all) {
  int64_t across = 0;
  for (const WideProducts& products : all) {
    across += ceil_div<int64_t>(products.wide.size(1), kReduceColumns) *
              ceil_div<int64_t>(rank_of(products), kRankStep);
  }
  const int64_t down = std::max<int64_t>(2 * steps.card().multiprocessors / across, 1);
  return round_up<int64_t>(ceil_div(all[0].wide.size(0), down), 4 * kReduceRows);
}

void reduce_with_kernels(Steps& steps, Dtype dtype, std::span<const WideProducts> all) {
  const Stack::Scope scope(steps.workspace);
  const auto rows = static_cast<uint32_t>(all[0].wide.size(0));
  Reduce problem{.dtype = dtype, .rows = rows, .block_rows = rows_of_block(steps, all)};
  AddParts finish{};
  const auto take_parts = [&](const Array& target, uint32_t count, float factor, bool accumulate) {
    const Array parts = steps.workspace.take(Dtype::kF32, shape_of({count, target.elements()}));
    auto* const data = reinterpret_cast<float*>(parts.data());
    finish.sums[finish.count++] = {data,
                                   count,
                                   static_cast<uint32_t>(target.size(0)),
                                   static_cast<uint32_t>(target.size(1)),
                                   factor,
                                   accumulate,
                                   grid_of(target)};
    return data;
  };
  const bool joined = all.back().continues;
  for (const WideProducts& products : all) {
    const auto width = static_cast<uint32_t>(products.wide.size(1));
    Reduce::Input& input =
        problem.inputs[problem.count++] = {.wide = plane_of(products.wide),
                                           .mask = mask_of(products.mask),
                                           .width = width,
                                           .rank = static_cast<uint32_t>(rank_of(products))};
    if (products.reduced) {
      const uint32_t count = ceil_div(width, kReduceColumns);
      input.right = grid_of(products.right);
      // Matrices that share a sum are equally wide. A plan has no addresses to move.
      if (!products.continues) {
        input.row_parts =
            take_parts(products.reduced, joined ? 2 * count : count, products.factor, false);
      } else if (!steps.planning()) {
        input.row_parts = problem.inputs[0].row_parts + count * products.reduced.elements();
      }
    }
    if (!products.gradient) continue;
    input.left = grid_of(products.left);
    input.column_parts =
        take_parts(products.gradient, ceil_div(rows, problem.block_rows), 1, products.accumulate);
  }
  steps.submit(&Backend::lora, LoraProblem(problem));
  steps.submit(&Backend::lora, LoraProblem(finish));
}

void expand_with_matmul(Steps& steps, Dtype dtype, const ThinTerm& term, const Array& bias,
                        Array target, bool accumulate) {
  const Stack::Scope scope(steps.workspace);
  const Array right = converted(steps, term.right, dtype);
  if (!term.mask) return multiply(steps, {term.left}, {right}, target, {}, bias, accumulate);
  Array own = accumulate ? steps.workspace.take(target.dtype(), target.shape()) : target;
  multiply(steps, {term.left}, {right}, own, {});
  blend(steps, target, {.values = own, .mask = term.mask, .source = accumulate ? target : Array{}});
}

}  // namespace

void reduce(Steps& steps, Dtype dtype, std::span<const WideProducts> products) {
  if (products.empty()) return;
  const bool suits = std::ranges::all_of(products, [&](const WideProducts& each) {
    return suits_kernels(each.wide, each.mask, rank_of(each), dtype);
  });
  if (suits && prefers_own_kernels(steps)) return reduce_with_kernels(steps, dtype, products);
  for (const WideProducts& each : products)
    reduce_with_matmul(steps, dtype, each, each.continues || !products.back().continues);
}

void expand(Steps& steps, Dtype dtype, std::span<const ThinTerm> terms, const Array& bias,
            const Array& target) {
  const bool suits = std::ranges::all_of(terms, [&](const ThinTerm& term) {
    return suits_kernels(target, term.mask, term.left.size(1), dtype);
  });
  if (!suits || !prefers_own_kernels(steps)) {
    for (const ThinTerm& term : terms) {
      const bool is_first = &term == terms.data();
      expand_with_matmul(steps, dtype, term, is_first ? bias : Array{}, target, !is_first);
    }
    return;
  }
  Expand problem{dtype, static_cast<uint32_t>(target.size(0)),
                 static_cast<uint32_t>(target.size(1)), plane_of(target), grid_of(bias)};
  std::ranges::transform(terms, problem.terms, [](const ThinTerm& term) {
    return Expand::Term{grid_of(term.left), grid_of(term.right.transposed()), mask_of(term.mask),
                        static_cast<uint32_t>(term.left.size(1))};
  });
  steps.submit(&Backend::lora, LoraProblem(problem));
}

}  // namespace gatefuse
