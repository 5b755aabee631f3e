// Any of gatefuse's activations as a node of a ggml graph, through ggml's public custom-op API. It
// runs on ggml's CPU back end and that back end's threads. Needs C++17.
#pragma once

#include <ggml.h>

#include <algorithm>
#include <array>
#include <new>
#include <optional>
#include <string>

#include "gatefuse/gatefuse.hpp"

namespace gf::ggml {
namespace detail {

// What a node computes, as in gf_options.
struct Form {
  gf_activation activation;
  gf_layout layout;
  int64_t block_size;
};

// A ggml tensor for DLPack, whose axes are in the opposite order. It calls no function of ggml,
// since the loadable back end uses it too and links to none.
class View {
 public:
  View(const ggml_tensor& tensor, const char* name)
      : dtype_(dtype_of(tensor, name)), data_(tensor.data) {
    const size_t element_bytes = dtype_.bits / 8;
    size_t remainders = tensor.view_offs % element_bytes;
    for (int axis = 0; axis < GGML_MAX_DIMS; ++axis) {
      shape_[flip(axis)] = tensor.ne[axis];
      strides_[flip(axis)] = static_cast<int64_t>(tensor.nb[axis] / element_bytes);
      if (tensor.ne[axis] > 1) remainders |= tensor.nb[axis] % element_bytes;
    }
    if (remainders == 0) return;
    throw Error(GF_INVALID_ARGUMENT,
                std::string("gf::ggml: ") + name + " is a view whose offset or strides are not " +
                    "multiples of its element size, " + std::to_string(element_bytes) +
                    ". ggml counts both in bytes.");
  }

  // Keeps [begin, end) of one of ggml's axes.
  void narrow(int axis, int64_t begin, int64_t end) {
    shape_[flip(axis)] = end - begin;
    offset_bytes_ += begin * strides_[flip(axis)] * (dtype_.bits / 8);
  }

  // The result points into this object.
  DLTensor tensor() {
    return {data_,         {kDLCPU, 0},     GGML_MAX_DIMS, dtype_,
            shape_.data(), strides_.data(), offset_bytes_};
  }

 private:
  static constexpr int flip(int axis) { return GGML_MAX_DIMS - 1 - axis; }

  static DLDataType dtype_of(const ggml_tensor& tensor, const char* name) {
    if (tensor.type == GGML_TYPE_F32) return kF32;
    if (tensor.type == GGML_TYPE_F16) return kF16;
    if (tensor.type == GGML_TYPE_BF16) return kBF16;
    throw Error(GF_UNSUPPORTED, std::string("gf::ggml: ") + name + " has the ggml_type " +
                                    std::to_string(tensor.type) +
                                    "; it must be F32, F16 or BF16. Use ggml_cast first.");
  }

  DLDataType dtype_;
  void* data_;
  uint64_t offset_bytes_ = 0;
  std::array<int64_t, GGML_MAX_DIMS> shape_{};
  std::array<int64_t, GGML_MAX_DIMS> strides_{};
};

// The tensors of a node: src[0] is the gate or a packed input, and src[1] any separate up.
struct Operands {
  explicit Operands(const ggml_tensor& node) : gate(*node.src[0], "gate"), y(node, "y") {
    if (node.src[1] != nullptr) up.emplace(*node.src[1], "up");
  }

  // Axis 0 may be narrowed only if gate and up are separate.
  void narrow(int axis, int64_t begin, int64_t end) {
    gate.narrow(axis, begin, end);
    if (up) up->narrow(axis, begin, end);
    y.narrow(axis, begin, end);
  }

  void forward(const Form& form, const gf_context& context) {
    gf_options options{};
    options.struct_size = sizeof(options);
    options.activation = form.activation;
    options.layout = form.layout;
    options.block_size = form.block_size;
    const DLTensor gate_tensor = gate.tensor();
    const DLTensor up_tensor = up ? up->tensor() : DLTensor{};
    const DLTensor y_tensor = y.tensor();
    const Output output(y_tensor);
    check(gf_forward(&gate_tensor, up ? &up_tensor : nullptr, &output, &options, &context));
  }

  // Throws what `forward` would, as far as that does not depend on addresses.
  void validate(const Form& form) {
    gf_plan plan{};
    plan.struct_size = sizeof(plan);
    Context context;
    context.plan = &plan;
    forward(form, context);
  }

  View gate;
  std::optional<View> up;
  View y;
};

// Each of ggml's threads takes a slice of the longest axis that counts rows.
inline void compute(ggml_tensor* node, int thread, int threads, void* form) {
  const auto axis = static_cast<int>(std::max_element(node->ne + 1, std::end(node->ne)) - node->ne);
  const int64_t begin = node->ne[axis] * thread / threads;
  const int64_t end = node->ne[axis] * (thread + 1) / threads;
  if (begin == end) return;
  try {
    Operands operands(*node);
    operands.narrow(axis, begin, end);
    Context context;
    context.threads = 1;
    operands.forward(*static_cast<const Form*>(form), context);
  } catch (const Error& error) {
    GGML_ABORT("%s", error.what());  // a custom op has no status to return
  }
}

inline ggml_tensor* add_node(ggml_context* context, ggml_tensor* gate, ggml_tensor* up,
                             const Form& form) {
  if (context == nullptr || gate == nullptr) {
    throw Error(GF_INVALID_ARGUMENT, "gf::ggml: the context or the input is null.");
  }
  const char* description = nullptr;
  check(gf_backend_info(kDLCPU, &description));

  // A stand-in is checked, so that a refusal leaves the context as it was.
  ggml_tensor y = *gate;
  if (form.layout != GF_LAYOUT_SPLIT && form.layout != GF_LAYOUT_UNGATED) y.ne[0] /= 2;
  y.src[0] = gate;
  y.src[1] = up;
  Operands(y).validate(form);

  auto* const kept = new (ggml_new_buffer(context, sizeof(Form))) Form(form);
  return ggml_custom_4d(context, y.type, y.ne[0], y.ne[1], y.ne[2], y.ne[3], y.src,
                        up != nullptr ? 2 : 1, compute, GGML_N_TASKS_MAX, kept);
}

}  // namespace detail

// Adds y = f(gate) * v(up), which is dense and has the type of `gate`. The inputs are F32, F16 or
// BF16, with any strides. The node takes at most 2 * ggml_tensor_overhead() of `context`, besides
// its data, and has no gradient. A bad argument throws gf::Error here, not when the graph runs.
inline ggml_tensor* glu(ggml_context* context, ggml_tensor* gate, ggml_tensor* up,
                        const Activation& activation) {
  return detail::add_node(context, gate, up, {activation, GF_LAYOUT_SPLIT, 0});
}

// The same for a packed or an ungated input; `layout` describes its axis 0.
inline ggml_tensor* glu(ggml_context* context, ggml_tensor* x, const Activation& activation,
                        gf_layout layout, int64_t block_size = 0) {
  return detail::add_node(context, x, nullptr, {activation, layout, block_size});
}

}  // namespace gf::ggml
