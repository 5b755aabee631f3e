// Shapes follow the rules in gatefuse.h, and share no code with the library's checks.

#include "described_call.hpp"

#include "elements.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

namespace {

int64_t up(int64_t count, int64_t multiple) { return pieces(count, multiple) * multiple; }

bool has_global_scale(const gf_quant& recipe) {
  return recipe.recipe == GF_RECIPE_TENSOR || recipe.recipe == GF_RECIPE_NVFP4;
}

int64_t bytes_for(const gf_quant& recipe, int64_t values) {
  const bool four_bits = recipe.format == GF_FORMAT_E2M1 || recipe.format >= GF_FORMAT_INT4 ||
                         recipe.recipe == GF_RECIPE_NVFP4;
  return four_bits ? pieces(values, 2) : values;
}

int64_t group_size(const gf_quant& recipe) {
  if (recipe.recipe == GF_RECIPE_MX) return 32;
  if (recipe.recipe == GF_RECIPE_NVFP4) return 16;
  if (recipe.recipe == GF_RECIPE_TOKEN) return INT32_MAX;
  return recipe.block_columns != 0 ? recipe.block_columns : 128;
}

}  // namespace

void OwnedTensor::point_at_axes() {
  sizes.shrink_to_fit();
  steps.shrink_to_fit();
  ndim = static_cast<int32_t>(sizes.size());
  shape = sizes.data();
  strides = steps.empty() ? nullptr : steps.data();
}

template <class Struct>
Struct* DescribedCall::add_struct(const Struct& value) {
  auto* const added = new (structs.emplace_back(kStructRoom).data()) Struct(value);
  added->struct_size = sizeof(Struct);
  return added;
}

DescribedCall::DescribedCall(const Description& description)
    : entry(description.entry), wanted_(description) {
  if (wanted_.live_rows == LiveRows::kCounts)
    wanted_.rows.insert(wanted_.rows.begin(), wanted_.experts);
  context = add_struct<gf_context>();
  if (wanted_.matmul_features) matmul.lend(*context, *wanted_.matmul_features);
  if (entry < Entry::kMlpForward) options = add_struct<gf_options>();
  switch (entry) {
    case Entry::kForward:
    case Entry::kBackward: add_activation(); break;
    case Entry::kQuantize:
    case Entry::kDequantize:
    case Entry::kUpdateScale: add_quantization(); break;
    case Entry::kLinearForward:
    case Entry::kLinearBackward: add_product(); break;
    case Entry::kMlpForward:
    case Entry::kMlpBackward: add_layer(); break;
  }
}

gf_status DescribedCall::submit() const {
  const auto& in = tensor_arguments;
  switch (entry) {
    case Entry::kForward: return gf_forward(in[0], in[1], outputs[0], options, context);
    case Entry::kBackward:
      return gf_backward(in[0], in[1], in[2], outputs[0], outputs[1], options, context);
    case Entry::kQuantize: return gf_quantize(in[0], outputs[0], options, context);
    case Entry::kDequantize: return gf_dequantize(in[0], scales, in[1], options, context);
    case Entry::kUpdateScale: return gf_update_scale(in[0], in[1], in[2], quant, margin, context);
    case Entry::kLinearForward:
      return gf_linear_forward(in[0], in[1], in[2], outputs[0], options, linear, context);
    case Entry::kMlpForward: return gf_mlp_forward(mlp, in[0], state, context);
    case Entry::kMlpBackward: return gf_mlp_backward(mlp, in[0], state, gradients, context);
    case Entry::kLinearBackward: break;
  }
  return gf_linear_backward(in[0], in[1], in[2], in[3], outputs[0], outputs[1], options, linear,
                            context);
}

gf_status DescribedCall::plan(gf_plan& answer) const {
  context->plan = &answer;
  const gf_status status = submit();
  context->plan = nullptr;
  return status;
}

Sizes DescribedCall::with_rows(int64_t width) const {
  Sizes sizes = wanted_.rows;
  sizes.push_back(width);
  return sizes;
}

int64_t DescribedCall::row_count() const {
  return std::reduce(wanted_.rows.begin(), wanted_.rows.end(), int64_t{1}, std::multiplies());
}

int64_t DescribedCall::gate_width() const {
  return wanted_.width * (split() || wanted_.layout == GF_LAYOUT_UNGATED ? 1 : 2);
}

DLTensor* DescribedCall::add_tensor(const Sizes& sizes, DLDataType dtype) {
  OwnedTensor& tensor = tensors.emplace_back();
  tensor.device = wanted_.device;
  tensor.dtype = dtype;
  tensor.sizes = sizes;
  tensor.point_at_axes();
  return &tensor;
}

const DLTensor* DescribedCall::add_scale(const gf_quant& recipe, int64_t grids, int64_t lines,
                                         int64_t length, bool columnwise) {
  if (recipe.recipe == GF_RECIPE_TENSOR) return nullptr;
  if (recipe.block_rows != 0) lines = pieces(lines, recipe.block_rows);
  const int64_t groups = pieces(length, group_size(recipe));
  const DLDataType dtype = recipe.recipe >= GF_RECIPE_MX ? gf::kBytes : gf::kF32;
  switch (recipe.scale_layout) {
    case GF_SCALES_MN_MAJOR: return add_tensor({grids, groups, up(lines, 4)}, dtype);
    case GF_SCALES_PACKED_UE8M0:
      return add_tensor({grids, pieces(groups, 4), up(lines, 4)}, gf::kInt32);
    case GF_SCALES_SWIZZLED: return add_tensor({grids, up(lines, 128), up(groups, 4)}, dtype);
    case GF_SCALES_PADDED: return add_tensor({grids, lines, up(groups, 4)}, dtype);
    case GF_SCALES_GROUPED_SWIZZLED:
      return add_tensor(columnwise ? Sizes{up(lines, 128), groups + 4 * wanted_.experts}
                                   : Sizes{lines + 128 * wanted_.experts, up(groups, 4)},
                        dtype);
    default: return add_tensor({grids, lines, groups}, dtype);
  }
}

DescribedCall::Quantized DescribedCall::add_quantized(int64_t width, const gf_quant& recipe,
                                                      bool columnwise) {
  const bool stacked = wanted_.live_rows == LiveRows::kCounts;
  const bool offsets = wanted_.live_rows == LiveRows::kOffsets;
  const int64_t stacks = stacked ? wanted_.experts : 1;
  const int64_t lines = row_count() / stacks;
  if (!columnwise) {
    return {add_tensor(with_rows(bytes_for(recipe, width)), gf::kBytes),
            add_scale(recipe, stacks, lines, width)};
  }
  const int64_t length = offsets ? (lines / 128 + wanted_.experts) * 128 : lines;
  Sizes sizes{width, bytes_for(recipe, length)};
  if (stacked) sizes.insert(sizes.begin(), stacks);
  const int64_t grids = offsets && recipe.recipe == GF_RECIPE_TOKEN ? wanted_.experts : stacks;
  return {add_tensor(sizes, gf::kBytes), add_scale(recipe, grids, width, length, true)};
}

const gf_scales* DescribedCall::add_scales(const gf_quant& recipe, const DLTensor* scale,
                                           bool columnwise) {
  return add_struct<gf_scales>(
      {.quant = add_struct(recipe),
       .scale = scale,
       .global_scale = has_global_scale(recipe) ? add_tensor({}, gf::kF32) : nullptr,
       .columnwise = columnwise});
}

DescribedCall::Operand DescribedCall::add_input(int64_t width,
                                                const std::optional<gf_quant>& recipe,
                                                bool columnwise) {
  if (!recipe) return {add_tensor(with_rows(width), wanted_.dtype)};
  const auto [data, scale] = add_quantized(width, *recipe, columnwise);
  return {data, add_scales(*recipe, scale, columnwise)};
}

DescribedCall::Operand DescribedCall::add_weights(int64_t lines, int64_t length) {
  const bool stacked = wanted_.live_rows != LiveRows::kAll;
  const Sizes sizes = stacked ? Sizes{wanted_.experts, lines, length} : Sizes{lines, length};
  if (!wanted_.weight_quant) return {add_tensor(sizes, wanted_.dtype)};
  const gf_quant& recipe = *wanted_.weight_quant;
  const DLTensor* const scale = add_scale(recipe, 1, lines * (stacked ? sizes[0] : 1), length);
  return {add_tensor(sizes, gf::kBytes), add_scales(recipe, scale, false)};
}

const gf_output* DescribedCall::add_output(int64_t width, const std::optional<gf_quant>& recipe) {
  if (!recipe) return add_struct<gf_output>({.data = add_tensor(with_rows(width), wanted_.dtype)});
  auto* const output = add_struct<gf_output>({.quant = add_struct(*recipe)});
  if (wanted_.rowwise) {
    const auto [data, scale] = add_quantized(width, *recipe, false);
    output->data = data;
    output->scale = scale;
  }
  if (wanted_.columnwise) {
    const auto [data, scale] = add_quantized(width, *recipe, true);
    output->columnwise_data = data;
    output->columnwise_scale = scale;
    if (wanted_.live_rows == LiveRows::kOffsets && options->columnwise_offsets == nullptr)
      options->columnwise_offsets = add_tensor({wanted_.experts + 1}, gf::kInt32);
  }
  if (has_global_scale(*recipe)) {
    output->global_scale = add_tensor({}, gf::kF32);
    if (wanted_.given_scale) output->given_scale = add_tensor({}, gf::kF32);
  }
  if (wanted_.amax) output->amax = add_tensor({}, gf::kF32);
  return output;
}

const DLTensor* DescribedCall::add_bias(bool wanted) {
  if (!wanted) return nullptr;
  const bool per_expert = wanted_.bias_per_expert && wanted_.live_rows != LiveRows::kAll;
  return add_tensor(per_expert ? Sizes{wanted_.experts, gate_width()} : Sizes{gate_width()},
                    wanted_.dtype);
}

void DescribedCall::add_live_rows() {
  if (wanted_.live_rows == LiveRows::kCounts)
    options->row_counts = add_tensor({wanted_.experts}, gf::kInt32);
  if (wanted_.live_rows == LiveRows::kOffsets)
    options->row_offsets = add_tensor({wanted_.experts + 1}, gf::kInt32);
}

void DescribedCall::add_side_tensors() {
  options->activation = wanted_.activation;
  options->layout = wanted_.layout;
  options->block_size = wanted_.block_size;
  add_live_rows();
  const bool bias = wanted_.bias && entry != Entry::kLinearBackward;
  options->gate_bias = add_bias(bias);
  options->up_bias = add_bias(bias && split());
  if (wanted_.row_scale) options->row_scale = add_tensor(wanted_.rows, gf::kF32);
}

void DescribedCall::add_gate_and_up(const std::optional<gf_quant>& recipe) {
  const Operand gate = add_input(gate_width(), recipe);
  const Operand up = split() ? add_input(gate_width(), recipe) : Operand{};
  tensor_arguments.push_back(gate.data);
  tensor_arguments.push_back(up.data);
  options->gate_scales = gate.scales;
  options->up_scales = up.scales;
}

void DescribedCall::add_gradients() {
  outputs = {add_output(gate_width(), wanted_.quant),
             split() ? add_output(gate_width(), wanted_.quant) : nullptr};
  options->dgate_bias = add_bias(wanted_.sums);
  options->dup_bias = add_bias(wanted_.sums && split());
  if (wanted_.sums && wanted_.row_scale) options->drow_scale = add_tensor(wanted_.rows, gf::kF32);
  if (wanted_.second_result) options->y = add_output(wanted_.width, {});
}

void DescribedCall::add_activation() {
  add_side_tensors();
  if (backward()) {
    const Operand dy = add_input(wanted_.width, wanted_.input_quant);
    tensor_arguments = {dy.data};
    options->dy_scales = dy.scales;
    add_gradients();
  } else {
    outputs = {add_output(wanted_.width, wanted_.quant)};
  }
  add_gate_and_up(wanted_.input_quant);
}

void DescribedCall::add_quantization() {
  const gf_quant recipe = wanted_.quant.value_or(gf::Quant(GF_RECIPE_TENSOR));
  if (entry == Entry::kUpdateScale) {
    tensor_arguments = {add_tensor(wanted_.rows, gf::kF32), add_tensor(wanted_.rows, gf::kF32),
                        add_tensor(with_rows(wanted_.width), gf::kF32)};
    quant = add_struct(recipe);
    return;
  }
  add_live_rows();
  if (entry == Entry::kQuantize) {
    const Operand x = add_input(wanted_.width, wanted_.input_quant);
    tensor_arguments = {x.data};
    options->gate_scales = x.scales;
    outputs = {add_output(wanted_.width, recipe)};
  } else {
    const Operand x = add_input(wanted_.width, recipe, wanted_.columnwise);
    tensor_arguments = {x.data, add_tensor(with_rows(wanted_.width), wanted_.dtype)};
    scales = x.scales;
  }
}

void DescribedCall::add_product() {
  add_side_tensors();
  const int64_t width = wanted_.width;
  const int64_t depth = wanted_.depth;
  const Operand x = add_input(depth, wanted_.input_quant);
  const Operand w = !backward()            ? add_weights(gate_width(), depth)
                    : wanted_.weight_quant ? add_weights(width, depth)
                                           : add_weights(depth, width);
  tensor_arguments = {x.data, w.data};
  linear = add_struct<gf_linear_options>(
      {.x_scales = x.scales, .w_scales = w.scales, .path = wanted_.path});
  const bool gated = wanted_.layout != GF_LAYOUT_UNGATED;
  if (backward()) {
    add_gate_and_up({});
    add_gradients();
    if (!wanted_.source || gated) return;
    linear->source = add_input(width, {}).data;
    linear->device_beta = add_tensor({}, gf::kF32);
    return;
  }
  const Operand w_up = split() ? add_weights(width, depth) : Operand{};
  tensor_arguments.push_back(w_up.data);
  linear->w_up_scales = w_up.scales;
  outputs = {add_output(width, wanted_.quant)};
  if (wanted_.second_result) linear->preact = add_output(width * (gated ? 2 : 1), wanted_.quant);
}

void DescribedCall::add_layer_inputs() {
  const bool routed = wanted_.top_k.has_value();
  const bool stacked = routed || wanted_.live_rows != LiveRows::kAll;
  const auto add_parameter = [&](Sizes sizes, bool for_each_expert = true) {
    if (wanted_.transposed) std::ranges::reverse(sizes);
    if (stacked && for_each_expert) sizes.insert(sizes.begin(), wanted_.experts);
    return add_tensor(sizes, wanted_.dtype);
  };
  mlp->x = add_tensor(with_rows(wanted_.depth), wanted_.dtype);
  mlp->w_gate = add_parameter({gate_width(), wanted_.depth});
  if (split()) mlp->w_up = add_parameter({gate_width(), wanted_.depth});
  if (wanted_.outputs) mlp->w_down = add_parameter({*wanted_.outputs, wanted_.width});
  if (wanted_.bias) {
    mlp->gate_bias = add_parameter({gate_width()}, wanted_.bias_per_expert);
    if (split()) mlp->up_bias = add_parameter({gate_width()}, wanted_.bias_per_expert);
    if (wanted_.outputs) mlp->down_bias = add_parameter({*wanted_.outputs});
  }
  if (routed) {
    mlp->top_k_index = add_tensor(with_rows(*wanted_.top_k), wanted_.index_dtype);
    mlp->top_k_weights = add_tensor(with_rows(*wanted_.top_k), gf::kF32);
    return;
  }
  if (wanted_.row_scale) mlp->row_scale = add_tensor(wanted_.rows, gf::kF32);
  if (wanted_.live_rows == LiveRows::kCounts)
    mlp->row_counts = add_tensor({wanted_.experts}, gf::kInt32);
  if (wanted_.live_rows == LiveRows::kOffsets)
    mlp->row_offsets = add_tensor({wanted_.experts + 1}, gf::kInt32);
}

DescribedCall::Operand DescribedCall::add_layer_weights(Sizes sizes) {
  const gf_quant recipe = wanted_.weight_quant.value_or(gf_quant{});
  auto* const added = const_cast<gf_scales*>(add_scales(recipe, nullptr, false));
  const int64_t length = sizes.back();
  int64_t& rows = sizes[sizes.size() - 2];
  if (recipe.format == GF_FORMAT_CODEBOOK) {
    const int64_t blocks = pieces(rows * length, group_size(recipe));
    auto* const codebook = add_struct<gf_codebook>({.values = add_tensor({16}, gf::kF32)});
    added->codebook = codebook;
    added->scale = add_tensor({blocks}, wanted_.further_tables ? gf::kBytes : gf::kF32);
    if (wanted_.further_tables) {
      codebook->scale_values = add_tensor({256}, gf::kF32);
      codebook->scale_factors = add_tensor({pieces(blocks, 256)}, gf::kF32);
      codebook->scale_offset = add_tensor({}, gf::kF32);
    }
  } else if (recipe.recipe != GF_RECIPE_TENSOR) {
    const int64_t all_rows = std::exchange(rows, pieces(rows, std::max(recipe.block_rows, 1)));
    sizes.back() = pieces(length, group_size(recipe));
    added->scale = add_tensor(sizes, recipe.recipe >= GF_RECIPE_MX ? gf::kBytes : gf::kF32);
    if (wanted_.further_tables && recipe.format == GF_FORMAT_INT4)
      added->zero_point = add_tensor(sizes, gf::kBytes);
    rows = all_rows;
  }
  sizes.back() = bytes_for(recipe, length);
  return {add_tensor(sizes, gf::kBytes), added};
}

void DescribedCall::adapt_and_quantize(size_t projection) {
  const DLTensor*& weights = mlp->*kLayerInputs[1 + projection];
  if (weights == nullptr) return;
  if (const std::optional<int64_t> rank = wanted_.ranks[projection]) {
    const int64_t inputs = projection < 2 ? wanted_.depth : wanted_.width;
    const int64_t width = projection < 2 ? gate_width() : wanted_.outputs.value_or(0);
    mlp->*kLayerAdapters[projection] = add_struct<gf_adapter>(
        {.a = add_tensor({*rank, inputs}, wanted_.dtype),
         .b = add_tensor({width, *rank}, wanted_.amax ? gf::kF32 : wanted_.dtype),
         .bias = wanted_.bias ? add_tensor({width}, gf::kF32) : nullptr,
         .mask = wanted_.dropout ? add_tensor(with_rows(inputs), gf::kBytes) : nullptr,
         .dropout = wanted_.dropout ? 0.25 : 0});
  }
  if (!wanted_.weight_quant) return;
  const Operand quantized = add_layer_weights({weights->shape, weights->shape + weights->ndim});
  weights = quantized.data;
  mlp->*kLayerScales[projection] = quantized.scales;
}

void DescribedCall::add_layer() {
  mlp = add_struct<gf_mlp>({.activation = wanted_.activation,
                            .layout = wanted_.layout,
                            .transposed = wanted_.transposed,
                            .save = wanted_.save,
                            .chunk_tokens = wanted_.chunk_tokens,
                            .fp8 = wanted_.fp8,
                            .path = wanted_.path});
  add_layer_inputs();
  for (size_t projection = 0; projection < 3; ++projection) adapt_and_quantize(projection);
  tensor_arguments = {
      add_tensor(with_rows(wanted_.outputs.value_or(wanted_.width)), wanted_.dtype)};

  // Only a plan can say what is saved. One that is refused stays blank.
  gf_plan forward{sizeof(forward)};
  gf_context planning = *context;
  planning.plan = &forward;
  gf_mlp_forward(mlp, nullptr, nullptr, &planning);
  state = add_struct<gf_mlp_state>({.signature = forward.mlp.signature});
  for (int64_t i = 0; i < forward.mlp.saved_count; ++i) {
    const gf_buffer& saved = forward.mlp.saved[i];
    state->saved[i] = add_tensor({saved.shape, saved.shape + saved.ndim}, saved.dtype);
  }
  if (entry == Entry::kMlpForward) return;
  gradients = add_struct<gf_mlp_gradients>();
  unsigned bit = 0;
  const auto gradient_of = [&](const DLTensor* input) -> DLTensor* {
    const bool frozen = (wanted_.frozen >> bit++ & 1) != 0;
    if (input == nullptr || frozen || input->dtype.bits == 8) return nullptr;
    return add_tensor({input->shape, input->shape + input->ndim}, input->dtype);
  };
  for (size_t i = 0; i < kLayerInputs.size(); ++i)
    gradients->*kLayerGradients[i] = gradient_of(mlp->*kLayerInputs[i]);
  for (size_t i = 0; i < kLayerAdapters.size(); ++i) {
    const gf_adapter* const given = mlp->*kLayerAdapters[i];
    const gf_adapter adapter = given != nullptr ? *given : gf_adapter{};
    gradients->*kAdapterGradients[i] = {gradient_of(adapter.a), gradient_of(adapter.b),
                                        gradient_of(adapter.bias)};
  }
}
