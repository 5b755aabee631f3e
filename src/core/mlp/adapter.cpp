#include "core/mlp/adapter.hpp"

#include "core/gemm/run.hpp"
#include "core/routing/steps.hpp"

namespace gatefuse::mlp {
namespace {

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

Adapter::Adapter(Pass& pass, int weight)
    : pass_(pass),
      steps_(pass.steps),
      layer_(pass.layer),
      options_(pass.layer.adapters[weight - kWGate]),
      weight_(weight),
      a_(a_slot(weight)),
      b_(a_ + 1),
      bias_(a_ + 2) {}

template <class Visitor>
void Adapter::for_each_part(Visitor visit) const {
  if (weight_ == kWDown) return visit(Part{.count = layer_.outputs});
  for (const Part& part : layer_.parts()) {
    if (kWGate + part.tensor == weight_) visit(part);
  }
}

Array Adapter::saved() const {
  int64_t first = 0;
  for (int weight = kWGate; weight < weight_; ++weight) first += layer_.rank(weight);
  return pass_.saved.reduced.slice(1, first, layer_.rank(weight_));
}

Array Adapter::take_reduced() const {
  return take_thin(pass_, layer_.rows(), layer_.rank(weight_));
}

Array Adapter::operand(int slot) const {
  const Array& given = layer_[slot];
  if (given.dtype() == layer_.adapter_dtype) return given;
  const Array converted = steps_.workspace.take(layer_.adapter_dtype, given.shape());
  steps_.copy(given, converted);
  return converted;
}

Array Adapter::masked(const Array& inputs) const {
  if (!options_.mask) return inputs;
  const Array result = steps_.workspace.take(layer_.adapter_dtype, inputs.shape());
  blend(steps_, result, {.values = inputs, .mask = options_.mask});
  return result;
}

Array Adapter::total_bias() const {
  const Array& base = layer_[kGateBias + weight_ - kWGate];
  if (!layer_[bias_]) return base;
  const Array total = steps_.workspace.take(layer_.adapter_dtype, layer_[bias_].shape());
  blend(steps_, total, {.values = layer_[bias_], .alpha = {options_.scaling}, .source = base});
  return total;
}

void Adapter::apply_factor(const Array& reduced) const {
  if (options_.factor != 1) blend(steps_, reduced, {.values = reduced, .alpha = {options_.factor}});
}

Array Adapter::reduce(const Array& inputs) const {
  const Array reduced = pass_.saved.reduced ? saved() : take_reduced();
  reduce(inputs, reduced);
  return reduced;
}

void Adapter::reduce(const Array& inputs, Array reduced) const {
  const Stack::Scope scope(steps_.workspace);
  const Array a = operand(a_);
  multiply(steps_, {masked(inputs)}, {a.transposed()}, reduced, {});
  apply_factor(reduced);
}

Array Adapter::saved_or_reduced(const Array& inputs) const {
  return pass_.saved.reduced ? saved() : reduce(inputs);
}

void Adapter::expand(const Array& reduced, const Array& outputs) const {
  const Stack::Scope scope(steps_.workspace);
  const Array b = operand(b_);
  const Array bias = total_bias();
  for_each_part([&](const Part& part) {
    Array columns = part.of_preact(outputs);
    multiply(steps_, {reduced}, {rows_in(part, b).transposed()}, columns, {}, rows_in(part, bias));
  });
}

void Adapter::copy_b(const Array& target) const {
  for_each_part([&](const Part& part) {
    steps_.copy(rows_in(part, layer_[b_]), target.slice(0, part.column, part.count));
  });
}

Array Adapter::reduce_gradient(const Array& doutputs) const {
  Array dreduced = take_reduced();
  const Stack::Scope scope(steps_.workspace);
  const Array b = operand(b_);
  bool accumulate = false;
  for_each_part([&](const Part& part) {
    multiply(steps_, {part.of_preact(doutputs)}, {rows_in(part, b)}, dreduced, {}, {}, accumulate);
    accumulate = true;
  });
  apply_factor(dreduced);
  return dreduced;
}

void Adapter::expand_gradient(const Array& dreduced, Array dinputs, bool accumulate) const {
  const Stack::Scope scope(steps_.workspace);
  const Array a = operand(a_);
  if (!options_.mask) return multiply(steps_, {dreduced}, {a}, dinputs, {}, {}, accumulate);
  Array term = accumulate ? steps_.workspace.take(dinputs.dtype(), dinputs.shape()) : dinputs;
  multiply(steps_, {dreduced}, {a}, term, {});
  blend(steps_, dinputs,
        {.values = term, .mask = options_.mask, .source = accumulate ? dinputs : Array{}});
}

void Adapter::write_gradients(const Array& inputs, const Array& doutputs, const Array& dreduced,
                              Gradients& gradients, bool accumulate) const {
  if (gradients[a_]) {
    const Stack::Scope scope(steps_.workspace);
    multiply_over_rows(steps_, {dreduced}, {masked(inputs)}, gradients[a_], {}, accumulate);
  }
  const Stack::Scope scope(steps_.workspace);
  const Array reduced = gradients[b_] ? saved_or_reduced(inputs) : Array{};
  for_each_part([&](const Part& part) {
    const Array columns = part.of_preact(doutputs);
    if (Array db = rows_in(part, gradients[b_]))
      multiply_over_rows(steps_, {columns}, {reduced}, db, {}, accumulate);
    if (const Array dbias = rows_in(part, gradients[bias_])) {
      const Array sums = steps_.workspace.take(Dtype::kF32, dbias.shape());
      column_sums(steps_, columns, sums);
      blend(steps_, dbias,
            {.values = sums, .alpha = {options_.scaling}, .source = accumulate ? dbias : Array{}});
    }
  });
}

bool project_with_adapters(Pass& pass, GemmArguments arguments) {
  gf_options options = *arguments.options;
  arguments.options = &options;
  const Layer& layer = pass.layer;
  Steps& steps = pass.steps;
  if (!layer.adapter_joins(kWGate)) return false;
  const Stack::Scope scope(steps.workspace);
  const int64_t ranks = layer.rank(kWGate) + layer.rank(kWUp);
  const Array saved = pass.saved.reduced.slice(1, 0, ranks);
  const bool in_place = saved && saved.stride(0) % 8 == 0;
  const Array reduced = arguments.more_x = in_place ? saved : take_thin(pass, layer.rows(), ranks);
  // Each half has zeros for the other's rank.
  const Array b = take_thin(pass, layer.preact_size(), ranks);
  for (int64_t half = 0; half * layer.intermediate_size < b.size(0); ++half)
    arguments.more_weights[half] =
        b.slice(0, half * layer.intermediate_size, layer.intermediate_size);
  if (layer.intermediate_size == 0 || !would_fuse(steps, arguments)) return false;

  if (layer[kWUp]) clear(steps, b);
  std::array<Array, 2> biases;
  for (const Slot weight : {kWGate, kWUp}) {
    if (!layer.is_adapted(weight)) continue;
    const Adapter adapter(pass, weight);
    const int64_t first = weight == kWUp ? layer.rank(kWGate) : 0;
    adapter.reduce(Array(arguments.x), reduced.slice(1, first, layer.rank(weight)));
    adapter.copy_b(b.slice(1, first, layer.rank(weight)));
    Array& bias = biases[weight - kWGate] = adapter.total_bias();
    (weight == kWUp ? options.up_bias : options.gate_bias) = bias.get();
  }
  if (saved && !in_place) steps.copy(reduced, saved);
  run_gemm(steps, arguments);
  return true;
}

}  // namespace gatefuse::mlp
