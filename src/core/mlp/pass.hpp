// What the two directions share: from tokens to rows and back, and the GEMMs between them.
#pragma once

#include "core/gemm/call.hpp"
#include "core/mlp/fp8.hpp"
#include "core/routing/steps.hpp"

namespace gatefuse::mlp {

class Pass {
 public:
  // `carry` is what one stage leaves for the next. Each stage takes the same pieces of it.
  Pass(Steps& steps, const Layer& layer, const Saved& saved, Stack& carry);

  // For x and dy. Routed tokens are left where they are if the GEMMs or the quantizer gather them.
  // Any `row_weights` gets the routing weight of each row.
  Multiplicand rows_of(const Array& tokens, bool dense_rows = false, const Array& row_weights = {});

  // Whether the GEMM with the activation gets plain weights: kWGate stands for gate and up. If so,
  // plain_weights() gives them, perhaps as a copy in the workspace.
  [[nodiscard]] bool has_plain_weights(Slot weight) const;
  Array plain_weights(Slot weight);

  // Forward, d = rows weights^T + bias; backward, d = rows weights. The weights may be quantized.
  void multiply_weights(const Array& rows, int slot, const Part& part, Direction direction,
                        Array& d, const Array& bias = {}, bool accumulate = false);

  // The last GEMM of a direction, which makes y or the gradient of x. With `accumulate`, `tokens`
  // is a matrix that holds the adapters' terms and any bias.
  void multiply_into_tokens(const Multiplicand& rows, const Array& tokens, Direction direction,
                            bool accumulate = false);

  // Quantized, in an FP8 layer. A weight's gradient sums over the rows, and takes the columns.
  Multiplicand operand(const Multiplicand& rows, bool columnwise);

  // Those of a call of the activation, on these rows and with this layout.
  [[nodiscard]] gf_options options(gf_layout layout, const Array& shaped_row_scale = {}) const;

  // The gate and up GEMM with the activation. It writes gate and up only if there is a `preact`.
  void project(const gf_output& hidden, const gf_output* preact, bool zero_dead_rows = false);

  // Calls visit(chunk, first token) for each chunk of a dense layer, as a layer of its own.
  // An x that nothing reads may have no memory.
  template <class Visitor>
  void for_each_chunk(bool reads_x, Visitor visit) {
    const Array x = reads_x
                        ? steps.matrix_of(layer[kX])
                        : steps.array(layer.dtype(), shape_of({layer.tokens, layer.hidden_size}));
    const Array row_scale = steps.matrix_of(layer[kRowScale]);
    Layer chunk = layer;
    for (int64_t first = 0; first < layer.tokens; first += layer.chunk_tokens) {
      // Chunks differ only in their alignment, which repeats, and in the size of the last.
      constexpr int64_t kAlignments = 16;
      if (steps.planning() && first == kAlignments * layer.chunk_tokens)
        first = (layer.tokens - 1) / layer.chunk_tokens * layer.chunk_tokens;
      const Stack::Scope scope(steps.workspace);
      chunk.tokens = std::min(layer.chunk_tokens, layer.tokens - first);
      chunk.tensors[kX] = x.slice(0, first, chunk.tokens);
      chunk.tensors[kRowScale] = row_scale.slice(0, first, chunk.tokens);
      for (size_t index = 0; index < chunk.adapters.size(); ++index)
        chunk.adapters[index].mask = layer.adapters[index].mask.slice(0, first, chunk.tokens);
      visit(chunk, first);
    }
  }

  [[nodiscard]] Array take_rows(Stack& stack, int64_t width, Dtype dtype) const {
    return stack.take(dtype, shape_of({layer.rows(), width}));
  }

  Steps& steps;
  const Layer& layer;
  const Saved& saved;
  Stack& carry;
  std::optional<Routing> routing;
  LiveRows live;

 private:
  [[nodiscard]] bool gathers_in_loads() const;
  void multiply_last(const Multiplicand& rows, Direction direction, Array& result,
                     const Array& bias, bool accumulate = false, const Array& row_scale = {});
  bool project_at_once(GemmArguments arguments);
  void project_in_steps(const GemmArguments& arguments, const Array& preact);
  // Inlined, their arrays would lie on the stack under every layer.
  [[gnu::noinline]] void project_with_extras(GemmArguments arguments);
  [[gnu::noinline]] void project_in_fp8(GemmArguments arguments);
};

}  // namespace gatefuse::mlp
