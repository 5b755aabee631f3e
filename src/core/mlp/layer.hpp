// A feed-forward layer that has been checked.
//
// Its GEMMs work on rows. Those of a dense layer, and of experts that are sorted already, are its
// tokens. Routed experts have a row for each choice of each token.
#pragma once

#include "core/decode/weight_tensors.hpp"
#include "core/gemm/halves.hpp"
#include "core/steps.hpp"

namespace gatefuse::mlp {

// The tensors that can have a gradient, in the order of gf_mlp_gradients.
enum Slot : uint8_t {
  kX,
  kWGate,
  kWUp,
  kWDown,
  kGateBias,
  kUpBias,
  kDownBias,
  kRowScale,
  kTopKWeights,
  kGateA,
  kGateB,
  kGateAdapterBias,
  kUpA,
  kUpB,
  kUpAdapterBias,
  kDownA,
  kDownB,
  kDownAdapterBias,
  kSlotCount
};

inline constexpr std::array kWeightSlots{kWGate, kWUp, kWDown};

// Of the adapter of the weights in that slot. B and the bias follow it.
inline int a_slot(int weight) { return kGateA + 3 * (weight - kWGate); }

// Weights are as nn.Linear holds them, however they were given, and row_scale has a last axis.
struct Tensors : std::array<Array, kSlotCount> {
  [[nodiscard]] std::span<const Array, 2> weights() const {
    return std::span(*this).subspan<kWGate, 2>();
  }
  [[nodiscard]] std::span<const Array, 2> biases() const {
    return std::span(*this).subspan<kGateBias, 2>();
  }
};

inline bool is_weight(int slot) { return slot >= kWGate && slot <= kWDown; }

// FP8 blocks have this side.
inline constexpr int64_t kBlock = 128;

// All of an adapter but its a, b and bias.
struct AdapterOptions {
  Array mask;  // a matrix
  float scaling = 1;
  float factor = 1;  // the scaling, and that of dropout
};

struct Layer {
  gf_activation activation{};
  gf_layout layout = GF_LAYOUT_SPLIT;
  gf_layout preact_layout = GF_LAYOUT_HALVES;
  gf_save save = GF_SAVE_NOTHING;
  bool fp8 = false;
  bool transposed = false;
  gf_linear_options wishes{sizeof(gf_linear_options)};  // the path, the kernel and the slices
  int64_t chunk_tokens = 0;                             // zero if all tokens go at once

  bool decodes = false;

  Tensors tensors;
  std::array<Weights, 3> quantized_weights;  // of gate, up and down. Their tensors are then bytes
  std::array<AdapterOptions, 3> adapters;
  Dtype adapter_dtype = Dtype::kF32;  // in which they multiply
  Array top_k_index;
  LiveRows sorted;

  int64_t tokens = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t outputs = 0;
  int64_t experts = 0;  // zero in a dense layer
  int64_t top_k = 0;

  const Array& operator[](int slot) const { return tensors[slot]; }

  [[nodiscard]] Dtype dtype() const { return tensors[kX].dtype(); }
  [[nodiscard]] bool is_quantized(int slot) const {
    return is_weight(slot) && quantized_weights[slot - kWGate];
  }
  [[nodiscard]] bool has_quantized_weights() const {
    return is_quantized(kWGate) || is_quantized(kWUp) || is_quantized(kWDown);
  }
  [[nodiscard]] Weights weights(int slot, const Part& part = {}) const {
    Weights result =
        is_quantized(slot) ? quantized_weights[slot - kWGate] : plain_weights(tensors[slot]);
    result.first_row = part.first_row;
    result.row_step = part.row_step;
    return result;
  }

  [[nodiscard]] bool is_adapted(int weight) const {
    return static_cast<bool>(tensors[a_slot(weight)]);
  }
  [[nodiscard]] bool has_adapters() const {
    return is_adapted(kWGate) || is_adapted(kWUp) || is_adapted(kWDown);
  }
  // Of the GEMM that holds the activation in one direction: kWGate stands for gate and up.
  [[nodiscard]] bool fuses_quantized(int weight) const {
    return weight == kWDown ? is_quantized(kWDown) : is_quantized(kWGate) || is_quantized(kWUp);
  }
  // Whether that GEMM can take this adapter as more depth, given plain weights. The down one's term
  // would have to be masked by itself.
  [[nodiscard]] bool adapter_joins(int weight) const {
    return adapter_dtype == dtype() && !transposed &&
           !(weight == kWDown && adapters[weight - kWGate].mask);
  }
  [[nodiscard]] int64_t rank(int weight) const {
    return is_adapted(weight) ? tensors[a_slot(weight)].size(0) : 0;
  }

  [[nodiscard]] bool routed() const { return static_cast<bool>(tensors[kTopKWeights]); }

  // In a weight's gradient the rows are the depth, of which an FP8 GEMM takes whole blocks.
  [[nodiscard]] int64_t rows() const {
    return routed() ? tokens * top_k : fp8 && experts == 0 ? round_up(tokens, kBlock) : tokens;
  }

  [[nodiscard]] int64_t preact_size() const {
    return (layout == GF_LAYOUT_UNGATED ? 1 : 2) * intermediate_size;
  }

  [[nodiscard]] Parts parts() const { return {layout, preact_layout, intermediate_size}; }
  [[nodiscard]] Shape y_shape() const { return tensors[kX].shape().with_width(outputs); }
};

// What the forward pass keeps. Each is absent where the layer has no need of it.
struct Saved {
  Array preact;
  Array preact_scale;
  Array routing;
  Array reduced;  // what Adapters::reduce gives, side by side

  static constexpr std::array kMembers{&Saved::preact, &Saved::preact_scale, &Saved::routing,
                                       &Saved::reduced};
};

// The gradients that are asked for; the others are absent.
struct Gradients : Tensors {
  [[nodiscard]] bool has(std::initializer_list<Slot> slots) const {
    return std::ranges::any_of(slots, [&](Slot slot) { return static_cast<bool>((*this)[slot]); });
  }

  // Whether any needs the gradient of gate and up.
  [[nodiscard]] bool pass_the_activation() const {
    return has({kX, kWGate, kWUp, kGateBias, kUpBias, kRowScale, kTopKWeights}) ||
           train_first_adapters();
  }

  [[nodiscard]] bool train_first_adapters() const {
    return has({kGateA, kGateB, kGateAdapterBias, kUpA, kUpB, kUpAdapterBias});
  }

  // Whether any needs the activation's result again.
  [[nodiscard]] bool read_hidden(const Layer& layer) const {
    return has({kWDown, kDownA}) || (has({kDownB}) && layer.save == GF_SAVE_INPUT);
  }
};

}  // namespace gatefuse::mlp
