#include "core/mlp/adapter.hpp"

#include "core/gemm/run.hpp"
#include "core/routing/steps.hpp"

namespace gatefuse::mlp {
namespace {

int b_slot(Slot weight) { return a_slot(weight) + 1; }
int bias_slot(Slot weight) { return a_slot(weight) + 2; }

// Of b or of a bias.
Array rows_in(const Part& part, const Array& array) {
  return array.slice(0, part.first_row, part.count, part.row_step);
}

// Each row starts on a multiple of 16 bytes, as TMA needs.
Array take_thin(Pass& pass, int64_t rows, int64_t rank) {
  const Shape padded = shape_of({rows, round_up<int64_t>(rank, 8)});
  return pass.steps.workspace.take(pass.layer.adapter_dtype, padded).slice(1, 0, rank);
}

}  // namespace

Adapters::Adapters(Pass& pass, Slot first) : pass_(pass), steps_(pass.steps), layer_(pass.layer) {
  for (const Slot weight : kWeightSlots) {
    if (!layer_.is_adapted(weight) || (weight == kWDown) != (first == kWDown)) continue;
    weights_[count_++] = weight;
    ranks_ += layer_.rank(weight);
  }
}

template <class Visitor>
void Adapters::for_each_part(Visitor visit) const {
  if (weights_[0] == kWDown) return visit(kWDown, Part{.count = layer_.outputs});
  for (const Part& part : layer_.parts()) {
    const auto weight = static_cast<Slot>(kWGate + part.tensor);
    if (layer_.is_adapted(weight)) visit(weight, part);
  }
}

Array Adapters::own_columns(const Array& thin, Slot weight) const {
  return thin.slice(1, weight == kWUp ? layer_.rank(kWGate) : 0, layer_.rank(weight));
}

Array Adapters::saved() const {
  const int64_t first = weights_[0] == kWDown ? layer_.rank(kWGate) + layer_.rank(kWUp) : 0;
  return pass_.saved.reduced.slice(1, first, ranks_);
}

Array Adapters::take_reduced() const { return take_thin(pass_, layer_.rows(), ranks_); }

// The projection's, with the adapter's.
Array Adapters::total_bias(Slot weight) const {
  const Array& base = layer_[kGateBias + weight - kWGate];
  const Array& own = layer_[bias_slot(weight)];
  if (!own) return base;
  const Array total = steps_.workspace.take(layer_.adapter_dtype, own.shape());
  blend(steps_, total, {.values = own, .alpha = {options(weight).scaling}, .source = base});
  return total;
}

Array Adapters::reduce(const Array& inputs) const {
  const Array reduced = pass_.saved.reduced ? saved() : take_reduced();
  reduce(inputs, reduced);
  return reduced;
}

void Adapters::reduce(const Array& inputs, const Array& reduced) const {
  std::array<WideProducts, 2> products;
  std::ranges::transform(weights(), products.begin(), [&](Slot weight) {
    return WideProducts{.wide = inputs,
                        .mask = options(weight).mask,
                        .right = layer_[a_slot(weight)].transposed(),
                        .reduced = own_columns(reduced, weight),
                        .factor = options(weight).factor};
  });
  gatefuse::reduce(steps_, layer_.adapter_dtype, std::span(products).first(count_));
}

Array Adapters::saved_or_reduced(const Array& inputs) const {
  return pass_.saved.reduced ? saved() : reduce(inputs);
}

void Adapters::expand(const Array& reduced, const Array& outputs) const {
  for_each_part([&](Slot weight, const Part& part) {
    const Stack::Scope scope(steps_.workspace);
    const ThinTerm term{own_columns(reduced, weight),
                        rows_in(part, layer_[b_slot(weight)]).transposed()};
    gatefuse::expand(steps_, layer_.adapter_dtype, {&term, 1}, rows_in(part, total_bias(weight)),
                     part.of_preact(outputs));
  });
}

bool Adapters::join(GemmArguments arguments) const {
  if (layer_.intermediate_size == 0) return false;
  gf_options call = *arguments.options;
  arguments.options = &call;
  const Stack::Scope scope(steps_.workspace);
  const Array kept = saved();
  const bool in_place = kept && kept.stride(0) % 8 == 0;
  arguments.more_x = in_place ? kept : take_reduced();
  // Each half has zeros for the other's rank.
  const Array b = take_thin(pass_, layer_.preact_size(), ranks_);
  for (int64_t half = 0; half * layer_.intermediate_size < b.size(0); ++half)
    arguments.more_weights[half] =
        b.slice(0, half * layer_.intermediate_size, layer_.intermediate_size);
  if (!would_fuse(steps_, arguments)) return false;

  if (layer_[kWUp]) clear(steps_, b);
  for_each_part([&](Slot weight, const Part& part) {
    steps_.copy(rows_in(part, layer_[b_slot(weight)]),
                own_columns(b, weight).slice(0, part.column, part.count));
  });
  reduce(Array(arguments.x), arguments.more_x);
  if (kept && !in_place) steps_.copy(arguments.more_x, kept);
  std::array<Array, 2> biases;
  for (const Slot weight : weights()) {
    const Array& bias = biases[weight - kWGate] = total_bias(weight);
    (weight == kWUp ? call.up_bias : call.gate_bias) = bias.get();
  }
  run_gemm(steps_, arguments);
  return true;
}

void Adapters::differentiate_b(const Array& doutputs, const Array& dreduced, const Array& reduced,
                               const Gradients& gradients, bool accumulate) const {
  std::array<WideProducts, 2> products;
  size_t count = 0;
  for_each_part([&](Slot weight, const Part& part) {
    const Array db = reduced ? rows_in(part, gradients[b_slot(weight)]) : Array{};
    if (!dreduced && !db) return;
    products[count] = {.wide = part.of_preact(doutputs),
                       .right = rows_in(part, layer_[b_slot(weight)]),
                       .reduced = own_columns(dreduced, weight),
                       .factor = options(weight).factor,
                       .continues = count > 0 && count_ == 1,
                       .left = own_columns(reduced, weight),
                       .gradient = db.transposed(),
                       .accumulate = accumulate};
    ++count;
  });
  gatefuse::reduce(steps_, layer_.adapter_dtype, std::span(products).first(count));
}

void Adapters::differentiate_a(const Array& inputs, const Array& dreduced,
                               const Gradients& gradients, bool accumulate) const {
  std::array<WideProducts, 2> products;
  size_t count = 0;
  for (const Slot weight : weights()) {
    if (!gradients[a_slot(weight)]) continue;
    products[count++] = {.wide = inputs,
                         .mask = options(weight).mask,
                         .left = own_columns(dreduced, weight),
                         .gradient = gradients[a_slot(weight)],
                         .accumulate = accumulate};
  }
  gatefuse::reduce(steps_, layer_.adapter_dtype, std::span(products).first(count));
}

void Adapters::differentiate_biases(const Array& doutputs, const Gradients& gradients,
                                    bool accumulate) const {
  for_each_part([&](Slot weight, const Part& part) {
    const Array dbias = rows_in(part, gradients[bias_slot(weight)]);
    if (!dbias) return;
    const Stack::Scope scope(steps_.workspace);
    const Array sums = steps_.workspace.take(Dtype::kF32, dbias.shape());
    column_sums(steps_, part.of_preact(doutputs), sums);
    blend(steps_, dbias,
          {.values = sums,
           .alpha = {options(weight).scaling},
           .source = accumulate ? dbias : Array{}});
  });
}

void Adapters::expand_gradient(const Array& dreduced, const Array& dinputs) const {
  std::array<ThinTerm, 2> terms;
  std::ranges::transform(weights(), terms.begin(), [&](Slot weight) {
    return ThinTerm{own_columns(dreduced, weight), layer_[a_slot(weight)], options(weight).mask};
  });
  gatefuse::expand(steps_, layer_.adapter_dtype, std::span(terms).first(count_), {}, dinputs);
}

}  // namespace gatefuse::mlp
