#include "glu.hpp"

#include <algorithm>
#include <bit>
#include <string>
#include <string_view>
#include <thread>

namespace gatefuse::ggml {

// The words of a node's op_params.
enum { kVariantWord, kSwappedWord, kAlphaWord, kLimitWord };

enum class Clamp { kNone, kLimit, kGptOss };

struct Variant {
  std::string_view name;  // ggml's; an enumerator would not compile against a ggml that lacks it
  const char* activation;
  Clamp clamp;
  // What ggml takes for an element, from `python -m bench.ggml`, rounded down.
  double f32_ns;
  double f16_ns;
  double bf16_ns;
};

namespace {

using gf::ggml::detail::Form;
using gf::ggml::detail::Operands;

constexpr Variant kVariants[] = {
    {"REGLU", "relu", Clamp::kNone, 6, 6, 6},
    {"GEGLU", "gelu_tanh", Clamp::kNone, 1.5, 1.1, 20},
    {"SWIGLU", "silu", Clamp::kNone, 0.4, 4, 4},
    {"SWIGLU_OAI", "clamped_silu", Clamp::kGptOss, 4, 5, 5},
    {"GEGLU_ERF", "gelu_erf", Clamp::kNone, 9, 10, 10},
    {"GEGLU_QUICK", "gelu_quick", Clamp::kNone, 0.4, 1.1, 4},
    {"SWIGLU_CLAMP", "clamped_silu", Clamp::kLimit, 4, 5, 5},
};

// The same for gatefuse, rounded up.
constexpr double kOurNs = 0.7;
// What it costs to stop ggml's threads before a node and to start them after it, rounded up.
constexpr double kHandoverNs = 4000;

// gf_forward expects threads to be asleep, and keeps a call below this size on one of them.
constexpr int64_t kSmallElements = 32768;
// What is worth giving to a thread that spins.
constexpr int64_t kSliceElements = 4096;

int64_t rows_of(const ggml_tensor& node) { return node.ne[1] * node.ne[2] * node.ne[3]; }

// A packed input becomes two views, which leave out the last column of an odd width, as ggml does.
Operands split_operands(const ggml_tensor& node) {
  Operands operands(node);
  if (operands.up) return operands;
  const int64_t width = node.ne[0];
  const bool swapped = node.op_params[kSwappedWord] != 0;
  operands.up = operands.gate;
  (swapped ? *operands.up : operands.gate).narrow(0, 0, width);
  (swapped ? operands.gate : *operands.up).narrow(0, width, 2 * width);
  return operands;
}

}  // namespace

Glu::Glu(const Host& host) {
  for (int op = 0; op < GGML_GLU_OP_COUNT; ++op) {
    const std::string_view name = host.variant_name(static_cast<ggml_glu_op>(op));
    for (const Variant& variant : kVariants) {
      if (variant.name == name) known_[op] = {&variant, gf::Activation(variant.activation).id};
    }
  }
}

bool Glu::can_run(const ggml_tensor& node) const {
  try {
    const Form what = form(node);
    split_operands(node).validate(what);
    return true;
  } catch (const gf::Error&) {
    return false;
  }
}

// ggml asks before it gives a thread count, so this assumes every core, which favours ggml.
bool Glu::is_faster(const ggml_tensor& node) const {
  static const int64_t cores = std::max(std::thread::hardware_concurrency(), 1U);
  const Variant& variant = *find(node).variant;
  const double their_ns = node.type == GGML_TYPE_F32   ? variant.f32_ns
                          : node.type == GGML_TYPE_F16 ? variant.f16_ns
                                                       : variant.bf16_ns;
  const int64_t rows = rows_of(node);
  const int64_t their_rows = (rows + cores - 1) / cores;  // ggml never divides a row
  const int64_t elements = node.ne[0] * rows;
  const int64_t our_elements = std::max(elements / cores, std::min(elements, kSmallElements));
  return kHandoverNs + kOurNs * our_elements < their_ns * their_rows * node.ne[0];
}

void Glu::run(const ggml_tensor& node, Team& team) const {
  const Form what = form(node);
  Operands whole = split_operands(node);
  const int64_t elements = node.ne[0] * rows_of(node);
  const int64_t slices = std::min<int64_t>(team.ready_threads(), elements / kSliceElements);
  if (elements >= kSmallElements || slices <= 1) return whole.forward(what, team.context());

  const int axis = std::ranges::max_element(node.ne) - node.ne;
  team.for_each(slices, [&](int index) {
    Operands slice = whole;
    slice.narrow(axis, node.ne[axis] * index / slices, node.ne[axis] * (index + 1) / slices);
    slice.forward(what, {.struct_size = sizeof(gf_context), .threads = 1});
  });
}

const Glu::Known& Glu::find(const ggml_tensor& node) const {
  if (node.op != GGML_OP_GLU) throw gf::Error(GF_UNSUPPORTED, "it is not a GLU node.");
  const int32_t op = node.op_params[kVariantWord];
  if (op < 0 || op >= GGML_GLU_OP_COUNT || known_[op].variant == nullptr) {
    throw gf::Error(GF_UNSUPPORTED, "its ggml_glu_op, " + std::to_string(op) + ", is unknown.");
  }
  return known_[op];
}

Form Glu::form(const ggml_tensor& node) const {
  const auto [variant, id] = find(node);
  const auto alpha = std::bit_cast<float>(node.op_params[kAlphaWord]);
  const auto limit = std::bit_cast<float>(node.op_params[kLimitWord]);
  switch (variant->clamp) {
    case Clamp::kLimit: return {{id, 1, {limit}}, GF_LAYOUT_SPLIT};
    case Clamp::kGptOss: return {{id, 3, {limit, alpha, 1}}, GF_LAYOUT_SPLIT};
    case Clamp::kNone: break;
  }
  return {{id}, GF_LAYOUT_SPLIT};
}

}  // namespace gatefuse::ggml
