#include "core/mlp/forward.hpp"

#include <tuple>

#include "core/mlp/adapter.hpp"
#include "core/mlp/decoding.hpp"

namespace gatefuse::mlp {
namespace {

// The activation's result, on its way to the down GEMM.
struct Hidden {
  Hidden(Pass& pass, Stack& stack) {
    const Layer& layer = pass.layer;
    if (layer.fp8) {
      quantized = Fp8::take(stack, layer, layer.intermediate_size, false);
    } else {
      plain = pass.take_rows(stack, layer.intermediate_size, layer.dtype());
    }
  }

  [[nodiscard]] gf_output output() const {
    return plain ? plain_output(plain) : quantized.output();
  }

  Array plain;
  Fp8 quantized;
};

void activate(Pass& pass, const gf_output& hidden, bool zero_dead_rows = false) {
  const Layer& layer = pass.layer;
  if (layer.decodes) {
    const Array rows(hidden.data);
    decode_hidden(pass, rows);
    return zero_dead_rows ? clear_dead_rows(pass.steps, rows, pass.live) : void();
  }
  if (pass.routing) pass.routing->sort(pass.steps, layer.top_k_index);
  const Saved saved{pass.live.shaped(pass.saved.preact), pass.saved.preact_scale};
  const Fp8 quantized = Fp8::saved(layer, saved);
  const gf_output preact = saved.preact_scale ? quantized.output() : plain_output(saved.preact);
  pass.project(hidden, saved.preact ? &preact : nullptr, zero_dead_rows);
  // All that is saved must be complete before the down GEMM.
  if (layer.is_adapted(kWDown) && pass.saved.reduced)
    std::ignore = Adapters(pass, kWDown).reduce(Array(hidden.data));
}

void project_down(Pass& pass, const Hidden& hidden, const Array& y) {
  if (pass.layer.decodes) return decode_down(pass, hidden.plain, y);
  const Multiplicand rows = hidden.plain
                                ? Multiplicand{hidden.plain}
                                : hidden.quantized.operand(pass.steps, pass.layer, pass.live);
  if (!pass.layer.is_adapted(kWDown))
    return pass.multiply_into_tokens(rows, y, Direction::kForward);
  pass.steps.write_matrix(y, [&](const Array& matrix) {
    const Adapters adapter(pass, kWDown);
    adapter.expand(adapter.saved_or_reduced(hidden.plain), matrix);
    pass.multiply_into_tokens(rows, matrix, Direction::kForward, true);
  });
}

void run_in_chunks(Pass& pass, const Array& y) {
  Steps& steps = pass.steps;
  steps.write_matrix(y, [&](const Array& matrix) {
    pass.for_each_chunk(true, [&](const Layer& chunk, int64_t first) {
      Pass own(steps, chunk, pass.saved, steps.workspace);
      const Hidden hidden(own, steps.workspace);
      activate(own, hidden.output());
      project_down(own, hidden, matrix.slice(0, first, chunk.tokens));
    });
  });
}

}  // namespace

void run_forward_stage(Pass& pass, int stage, const Array& y) {
  if (!pass.layer[kWDown]) {
    return pass.steps.write_matrix(y, [&](const Array& matrix) {
      const Array hidden = pass.live.shaped(matrix);
      activate(pass, plain_output(hidden), true);
    });
  }
  // Nothing is saved, so all the work waits for the stage that checkpointing can leave out.
  if (pass.layer.chunk_tokens > 0) return stage == 0 ? void() : run_in_chunks(pass, y);
  const Hidden hidden(pass, pass.carry);
  stage == 0 ? activate(pass, hidden.output()) : project_down(pass, hidden, y);
}

}  // namespace gatefuse::mlp
