// LoRA's part of a layer, in both directions.
//
// Where it can, an adapter's term is more depth of the GEMM that holds the activation, since
// x W^T + (x A^T) B^T = [x | x A^T] [W | B]^T. Elsewhere the term is written first, and the
// projection's GEMM adds to it. That GEMM hides the extra read, where a thin one that came
// afterwards would have to read and write every output.
#pragma once

#include "core/gemm/call.hpp"
#include "core/lora/steps.hpp"
#include "core/mlp/pass.hpp"

namespace gatefuse::mlp {

// The adapters that share their inputs: those of gate and up, or that of down. Thin matrices have
// their ranks side by side, and the `outputs` of gate and up are a whole preact. Results that are
// returned lie in the workspace, until the enclosing scope ends.
class Adapters {
 public:
  // `first` is kWGate or kWDown.
  Adapters(Pass& pass, Slot first);

  explicit operator bool() const { return !weights().empty(); }

  // scaling * dropout(inputs) a^T. It goes into the saved tensor if there is one.
  [[nodiscard]] Array reduce(const Array& inputs) const;

  // Absent if the layer keeps none.
  [[nodiscard]] Array saved() const;

  // As reduce(), once the forward pass has saved what it saves.
  [[nodiscard]] Array saved_or_reduced(const Array& inputs) const;

  // outputs = reduced b^T, with the adapter's bias and the projection's.
  void expand(const Array& reduced, const Array& outputs) const;

  // Runs the gate and up GEMM with these as more depth, unless no fused kernel would. The layer
  // must let them join, and the arguments have plain weights and results.
  [[nodiscard]] bool join(GemmArguments arguments) const;

  [[nodiscard]] Array take_reduced() const;

  // One read of `doutputs` serves both: `dreduced` gets the gradient of dropout(inputs) a^T, with
  // the factor of dropout; and with `reduced`, those of b are written. Either may be absent.
  void differentiate_b(const Array& doutputs, const Array& dreduced, const Array& reduced,
                       const Gradients& gradients, bool accumulate) const;

  // Each of these writes those that are wanted.
  void differentiate_a(const Array& inputs, const Array& dreduced, const Gradients& gradients,
                       bool accumulate) const;
  void differentiate_biases(const Array& doutputs, const Gradients& gradients,
                            bool accumulate) const;

  // Their term of the inputs' gradient.
  void expand_gradient(const Array& dreduced, const Array& dinputs) const;

 private:
  [[nodiscard]] std::span<const Slot> weights() const { return std::span(weights_).first(count_); }
  [[nodiscard]] const AdapterOptions& options(Slot weight) const {
    return layer_.adapters[weight - kWGate];
  }
  [[nodiscard]] Array own_columns(const Array& thin, Slot weight) const;
  [[nodiscard]] Array total_bias(Slot weight) const;
  // Inlined, its arrays would lie on the stack under the GEMM that follows.
  [[gnu::noinline]] void reduce(const Array& inputs, const Array& reduced) const;

  // Calls visit(weight, part) for each run of the rows of a b that makes adjacent outputs. There
  // are at most two.
  template <class Visitor>
  void for_each_part(Visitor visit) const;

  Pass& pass_;
  Steps& steps_;
  const Layer& layer_;
  std::array<Slot, 2> weights_{};
  size_t count_ = 0;
  int64_t ranks_ = 0;
};

}  // namespace gatefuse::mlp
