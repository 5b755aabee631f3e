// Makes the arguments of a call from a short description. The tensors get no memory here.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "gatefuse/gatefuse.hpp"
#include "naive_matmul.hpp"

enum class Entry : uint8_t {
  kForward,
  kBackward,
  kQuantize,
  kDequantize,
  kUpdateScale,
  kLinearForward,
  kLinearBackward,
  kMlpForward,
  kMlpBackward
};
inline constexpr std::array kEntryNames{
    "gf_forward",         "gf_backward",     "gf_quantize",
    "gf_dequantize",      "gf_update_scale", "gf_linear_forward",
    "gf_linear_backward", "gf_mlp_forward",  "gf_mlp_backward"};

enum class LiveRows : uint8_t { kAll, kCounts, kOffsets };

using Sizes = std::vector<int64_t>;

// An entry leaves out whatever it does not take.
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the order is for the reader
struct Description {
  Entry entry = Entry::kForward;
  Sizes rows{64};  // all axes but the last; counts put one for the experts before them
  int64_t width = 256;
  int64_t depth = 128;
  DLDataType dtype = gf::kBF16;
  DLDevice device{kDLCPU, 0};
  gf_activation activation = gf::Activation("silu");
  gf_layout layout = GF_LAYOUT_SPLIT;
  int64_t block_size = 0;
  std::optional<gf_quant> quant;
  std::optional<gf_quant> input_quant;
  std::optional<gf_quant> weight_quant;
  bool rowwise = true;
  bool columnwise = false;
  bool given_scale = false;
  bool amax = false;
  LiveRows live_rows = LiveRows::kAll;
  int64_t experts = 3;
  bool bias = false;
  bool bias_per_expert = false;
  bool row_scale = false;
  bool sums = false;           // the gradients of the biases and the row scale
  bool second_result = false;  // y in a backward call, and preact in a forward product
  bool source = false;
  std::optional<int64_t> matmul_features;  // without them, no matmul is lent
  gf_path path = GF_PATH_AUTO;

  // For a layer, whose hidden size is `depth` and whose intermediate size is `width`.
  std::optional<int64_t> outputs = 128;  // without them there is no w_down
  std::optional<int64_t> top_k;          // routes the tokens, in place of `live_rows`
  DLDataType index_dtype = gf::kInt32;
  bool transposed = false;
  gf_save save = GF_SAVE_PREACT;
  int64_t chunk_tokens = 0;
  bool fp8 = false;
  std::array<std::optional<int64_t>, 3> ranks;  // of the adapters
  bool dropout = false;
  bool further_tables = false;  // with weight_quant: zero points, or double quantization
  unsigned frozen = 0;          // a bit for each field of gf_mlp_gradients that is not wanted
};

// It has its own sizes and strides, and null strides while those are empty.
struct OwnedTensor : DLTensor {
  void point_at_axes();

  Sizes sizes;
  Sizes steps;
};

// A layer's tensors that have gradients, and those gradients.
inline constexpr std::array kLayerInputs{
    &gf_mlp::x,         &gf_mlp::w_gate,    &gf_mlp::w_up,
    &gf_mlp::w_down,    &gf_mlp::gate_bias, &gf_mlp::up_bias,
    &gf_mlp::down_bias, &gf_mlp::row_scale, &gf_mlp::top_k_weights};
inline constexpr std::array kLayerGradients{
    &gf_mlp_gradients::x,         &gf_mlp_gradients::w_gate,    &gf_mlp_gradients::w_up,
    &gf_mlp_gradients::w_down,    &gf_mlp_gradients::gate_bias, &gf_mlp_gradients::up_bias,
    &gf_mlp_gradients::down_bias, &gf_mlp_gradients::row_scale, &gf_mlp_gradients::top_k_weights};

inline constexpr std::array kLayerScales{&gf_mlp::w_gate_scales, &gf_mlp::w_up_scales,
                                         &gf_mlp::w_down_scales};
inline constexpr std::array kLayerAdapters{&gf_mlp::gate_adapter, &gf_mlp::up_adapter,
                                           &gf_mlp::down_adapter};
inline constexpr std::array kAdapterGradients{&gf_mlp_gradients::gate_adapter,
                                              &gf_mlp_gradients::up_adapter,
                                              &gf_mlp_gradients::down_adapter};

class DescribedCall {
 public:
  // Each struct is followed by zeros up to this size, as one of a later release would be.
  static constexpr size_t kStructRoom = 4096;

  explicit DescribedCall(const Description& description);

  gf_status submit() const;
  gf_status plan(gf_plan& answer) const;

  // The arguments. Outputs and tensors are in the order of the entry's parameters.
  Entry entry;
  std::vector<const DLTensor*> tensor_arguments;
  std::vector<const gf_output*> outputs;
  const gf_scales* scales = nullptr;
  const gf_quant* quant = nullptr;
  int32_t margin = 0;
  gf_options* options = nullptr;
  gf_linear_options* linear = nullptr;
  gf_mlp* mlp = nullptr;
  gf_mlp_state* state = nullptr;
  gf_mlp_gradients* gradients = nullptr;
  gf_context* context = nullptr;
  NaiveMatmul matmul;

  std::deque<OwnedTensor> tensors;
  std::deque<std::vector<std::byte>> structs;

 private:
  struct Operand {
    const DLTensor* data = nullptr;
    const gf_scales* scales = nullptr;
  };
  struct Quantized {
    const DLTensor* data;
    const DLTensor* scale;
  };

  template <class Struct>
  Struct* add_struct(const Struct& value = {});
  DLTensor* add_tensor(const Sizes& sizes, DLDataType dtype);
  const DLTensor* add_scale(const gf_quant& recipe, int64_t grids, int64_t lines, int64_t length,
                            bool columnwise = false);
  Quantized add_quantized(int64_t width, const gf_quant& recipe, bool columnwise);
  const gf_scales* add_scales(const gf_quant& recipe, const DLTensor* scale, bool columnwise);
  Operand add_input(int64_t width, const std::optional<gf_quant>& recipe, bool columnwise = false);
  Operand add_weights(int64_t lines, int64_t length);
  const gf_output* add_output(int64_t width, const std::optional<gf_quant>& recipe);
  const DLTensor* add_bias(bool wanted);

  void add_live_rows();
  void add_side_tensors();
  void add_gate_and_up(const std::optional<gf_quant>& recipe);
  void add_gradients();
  void add_activation();
  void add_quantization();
  void add_product();
  void add_layer_inputs();
  void adapt_and_quantize(size_t projection);
  Operand add_layer_weights(Sizes sizes);
  void add_layer();

  Sizes with_rows(int64_t width) const;
  int64_t row_count() const;
  int64_t gate_width() const;
  bool split() const { return wanted_.layout == GF_LAYOUT_SPLIT; }
  bool backward() const { return entry == Entry::kBackward || entry == Entry::kLinearBackward; }

  Description wanted_;
};
