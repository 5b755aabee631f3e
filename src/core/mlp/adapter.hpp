// A LoRA adapter's thin GEMMs, in both directions.
//
// Where it can, its term is more depth of the GEMM that holds the activation, since
// x W^T + (x A^T) B^T = [x | x A^T] [W | B]^T. Elsewhere the term is written first, and the
// projection's GEMM adds to it. That GEMM hides the extra read, where a thin one that came
// afterwards would have to read and write every output.
#pragma once

#include "core/gemm/call.hpp"
#include "core/mlp/pass.hpp"

namespace gatefuse::mlp {

// The `outputs` of gate and up are a whole preact, of which an adapter takes its own columns.
// Results that are returned lie in the workspace, until the enclosing scope ends.
class Adapter {
 public:
  // The layer has an adapter for the weights in that slot.
  Adapter(Pass& pass, int weight);

  // [rows, rank]: scaling * dropout(inputs) a^T. It goes into the saved tensor if there is one.
  [[nodiscard]] Array reduce(const Array& inputs) const;

  void reduce(const Array& inputs, Array reduced) const;

  // The same, once the forward pass has saved what it saves.
  [[nodiscard]] Array saved_or_reduced(const Array& inputs) const;

  // outputs = reduced b^T, with the adapter's bias and the projection's.
  void expand(const Array& reduced, const Array& outputs) const;

  // Copies b to its rows of a matrix with a row for each column of the outputs.
  void copy_b(const Array& target) const;

  // The projection's, with the adapter's.
  [[nodiscard]] Array total_bias() const;

  // In the type in which it multiplies.
  [[nodiscard]] Array a() const { return operand(a_); }

  // The gradient of dropout(inputs) a^T, with the factor of dropout.
  [[nodiscard]] Array reduce_gradient(const Array& doutputs) const;

  // Its term of the inputs' gradient.
  void expand_gradient(const Array& dreduced, Array dinputs, bool accumulate) const;

  // Those that are wanted. The inputs and `dreduced` may be absent if none of them reads those.
  void write_gradients(const Array& inputs, const Array& doutputs, const Array& dreduced,
                       Gradients& gradients, bool accumulate) const;

 private:
  [[nodiscard]] Array saved() const;
  [[nodiscard]] Array take_reduced() const;
  [[nodiscard]] Array operand(int slot) const;
  [[nodiscard]] Array masked(const Array& inputs) const;
  void apply_factor(const Array& reduced) const;

  // Calls visit(part) for each run of the rows of b that makes adjacent columns of the outputs.
  template <class Visitor>
  void for_each_part(Visitor visit) const;

  Pass& pass_;
  Steps& steps_;
  const Layer& layer_;
  const AdapterOptions& options_;
  int weight_;
  int a_;
  int b_;
  int bias_;
};

// Runs the gate and up GEMM with their adapters as more depth, unless no fused kernel would. The
// arguments have plain results.
bool project_with_adapters(Pass& pass, GemmArguments arguments);

}  // namespace gatefuse::mlp
