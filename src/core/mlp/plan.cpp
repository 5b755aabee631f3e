#include "core/mlp/plan.hpp"

#include "core/gemm/plain.hpp"
#include "core/routing/steps.hpp"

namespace gatefuse::mlp {
namespace {

gf_buffer buffer_of(Dtype dtype, const Shape& shape) {
  gf_buffer buffer{dlpack_type(dtype), shape.rank};
  std::ranges::copy(shape.sizes, buffer.shape);
  return buffer;
}

// FNV-1a, by whole numbers. It is never zero, which is the signature of a state that is new.
uint64_t signature_of(const Layer& layer) {
  uint64_t hash = 0xCBF29CE484222325;
  const auto add = [&](auto... values) {
    ((hash = (hash ^ static_cast<uint64_t>(values)) * 0x100000001B3, hash ^= hash >> 32), ...);
  };
  add(layer.tokens, layer.hidden_size, layer.intermediate_size, layer.outputs, layer.experts,
      layer.top_k, layer.routed(), layer.sorted.by_counts, layer.dtype(), layer.save, layer.fp8,
      layer.layout, layer.preact_layout, layer.transposed, layer.activation.id);
  for (const float param : layer.activation.params) add(bits_of(param));
  for (const Slot weight : kWeightSlots) {
    if (!layer.is_adapted(weight)) continue;
    add(weight, layer.rank(weight), bits_of(layer.adapters[weight - kWGate].factor));
  }
  return hash | 1;
}

}  // namespace

Saved planned_saved(const Layer& layer, DLDevice device) {
  Saved saved;
  const Shape shape = shape_of({layer.rows(), layer.preact_size()});
  if (layer.save == GF_SAVE_PREACT) saved.preact = {layer.dtype(), shape, device};
  if (layer.save == GF_SAVE_FP8) {
    saved.preact = {Dtype::kE4M3, shape, device};
    saved.preact_scale = {Dtype::kF32, shape.with_width(ceil_div(shape.width(), kBlock)), device};
  }
  if (layer.save != GF_SAVE_NOTHING && layer.routed())
    saved.routing = {Dtype::kInt32, Routing::shape(layer.rows(), layer.experts), device};
  if (saved.preact && layer.has_adapters()) {
    const int64_t ranks = layer.rank(kWGate) + layer.rank(kWUp) + layer.rank(kWDown);
    saved.reduced = {layer.adapter_dtype, shape.with_width(ranks), device};
  }
  return saved;
}

void describe_buffers(const Layer& layer, const Saved& saved, gf_mlp_plan& plan) {
  plan.y = buffer_of(layer.dtype(), layer.y_shape());
  for (const auto member : Saved::kMembers) {
    if (const Array& array = saved.*member)
      plan.saved[plan.saved_count++] = buffer_of(array.dtype(), array.shape());
  }
  plan.signature = signature_of(layer);
}

bool matmul_allocates_gradients(const Steps& steps, const Layer& layer, const Gradients& wanted) {
  const bool grouped = !steps.on_cpu() && (layer.routed() || layer.sorted.by_offsets()) &&
                       std::ranges::none_of(kWeightSlots, [&](Slot slot) {
                         return owns_experts(steps, layer.dtype(), wanted[slot]);
                       });
  const bool native = layer.dtype() == Dtype::kF32 || steps.matmul_has(GF_MATMUL_HALF);
  const bool whole = layer.layout == GF_LAYOUT_SPLIT || layer.parts().size() == 1;
  const bool alike = std::ranges::all_of(kWeightSlots, [&](Slot slot) {
    const Array stored = layer.transposed ? wanted[slot].transposed() : wanted[slot];
    return !stored ||
           (stored.dtype() == layer.dtype() && stored.elements() > 0 && stored.is_dense());
  });
  return steps.matmul_has(GF_MATMUL_ALLOCATES) && grouped && native && whole && alike &&
         !layer.fp8 && layer.rows() > 0;
}

}  // namespace gatefuse::mlp
