#include "choose.hpp"

#include <algorithm>

#include "../core/stub_card.hpp"

namespace {

gf_activation choose_activation(Choices& choices) {
  gf_activation_info info{sizeof(info)};
  gf::check(gf_activation_describe(choices.below(gf_activation_count()), &info));
  gf_activation activation{info.id, info.param_count};
  for (int index = 0; index < info.param_count; ++index) {
    const gf_param_info& param = info.params[index];
    activation.params[index] =
        std::clamp(choices.among({1.0f, -1e38f, 1e38f}), param.lowest, param.highest);
  }
  return activation;
}

gf_quant choose_quant(Choices& choices) {
  gf::Quant quant(choices.among(
      {GF_RECIPE_BLOCK, GF_RECIPE_TENSOR, GF_RECIPE_TOKEN, GF_RECIPE_MX, GF_RECIPE_NVFP4}));
  if (choices.one_in(3)) quant.format = choices.below(GF_FORMAT_INT8 + 1);
  if (choices.one_in(4)) quant.scale_rounding = choices.below(GF_ROUND_OCP_FLOOR + 1);
  if (choices.one_in(3)) quant.scale_layout = choices.below(GF_SCALES_GROUPED_SWIZZLED + 1);
  if (choices.one_in(3)) quant.round_to = choices.among({gf::kBF16, gf::kF16, gf::kF32});
  if (quant.recipe == GF_RECIPE_BLOCK) {
    quant.block_rows = choices.among({0, 1, 128});
    quant.block_columns = choices.among({0, 128, 64});
  }
  return quant;
}

// Around the sizes of vectors, groups and tiles. The last is too large to be given memory.
int64_t choose_size(Choices& choices) {
  if (choices.one_in(32)) return int64_t{1} << (9 + choices.below(22));
  return choices.among({8, 0, 1, 2, 3, 5, 16, 17, 24, 31, 32, 33, 64, 65, 127, 128, 129, 256, 264});
}

void choose_multiplier(Choices& choices, Description& call, bool lends) {
  call.device = {kDLCUDA, choices.one_in(8) ? kAmpereCard : kHopperCard};
  if (choices.one_in(lends ? 2 : 64)) call.device = {kDLCPU, 0};
  if (lends) call.matmul_features = choices.below(kAllMatmulFeatures + 1);
  if (choices.one_in(4)) call.path = choices.among({GF_PATH_UNFUSED, GF_PATH_FUSED});
}

void choose_weights(Choices& choices, Description& call) {
  gf_quant& quant = call.weight_quant.emplace(choose_quant(choices));
  if (choices.one_in(2)) {
    quant = gf::Quant(GF_RECIPE_BLOCK, choices.among({GF_FORMAT_INT4, GF_FORMAT_CODEBOOK}));
    quant.block_columns = choices.among({32, 64, 0});
  }
  if (!choices.one_in(8)) quant.scale_layout = GF_SCALES_COMPACT, call.transposed = false;
  if (choices.one_in(2)) call.depth = call.width = 128;
  if (choices.one_in(2)) call.save = GF_SAVE_NOTHING, call.chunk_tokens = 0;
  call.further_tables = choices.one_in(2);
}

void choose_layer(Choices& choices, Description& call) {
  choose_multiplier(choices, call, !choices.one_in(16));
  if (call.layout == GF_LAYOUT_BLOCKS && !choices.one_in(16)) call.layout = GF_LAYOUT_SPLIT;
  call.depth = choose_size(choices);
  call.outputs = choose_size(choices);
  if (call.live_rows == LiveRows::kCounts ? !choices.one_in(16) : choices.one_in(8))
    call.outputs.reset();
  if (call.live_rows == LiveRows::kAll && choices.one_in(2))
    call.top_k = choices.one_in(8) ? choose_size(choices) : choices.among({2, 1, 3, 0});
  call.index_dtype = choices.among({gf::kInt32, gf::kInt64});
  call.transposed = choices.one_in(3);
  call.save = choices.among({GF_SAVE_PREACT, GF_SAVE_INPUT, GF_SAVE_FP8, GF_SAVE_NOTHING});
  if (call.save == GF_SAVE_INPUT && call.live_rows == LiveRows::kAll && !call.top_k)
    call.chunk_tokens = choices.among({0, 16, 3, 64});
  if (choices.one_in(2))
    call.frozen = choices.byte() << 10 | choices.byte() << 2 | choices.below(4);
  if (choices.one_in(3)) choose_weights(choices, call);
  if (call.live_rows == LiveRows::kAll && !call.top_k && choices.one_in(2)) {
    for (std::optional<int64_t>& rank : call.ranks) {
      if (!choices.one_in(3)) rank = choices.among({4, 0, 1, 17});
    }
    call.dropout = choices.one_in(2);
  }
  if (call.weight_quant || !choices.one_in(6)) return;
  call.fp8 = true;
  call.row_scale = false;
  if (call.save != GF_SAVE_NOTHING) call.save = GF_SAVE_FP8;
  call.chunk_tokens = 0;
  call.outputs = call.width = 128;
  call.depth = choices.among({128, 256});
}

void choose_product(Choices& choices, Description& call) {
  choose_multiplier(choices, call, choices.one_in(2));
  if (!choices.one_in(8)) call.width = (call.width / 8 + choices.below(2)) * 8;
  call.depth = choices.one_in(4) ? choose_size(choices) : choices.among({16, 128, 272, 2048});
  call.source = choices.one_in(2);
  if (!choices.one_in(2)) return;
  call.weight_quant =
      gf::Quant(choices.among({GF_RECIPE_BLOCK, GF_RECIPE_TENSOR, GF_RECIPE_TOKEN}));
  if (call.weight_quant->recipe == GF_RECIPE_BLOCK) call.weight_quant->block_rows = 128;
  if (choices.one_in(8)) call.weight_quant = choose_quant(choices);
  if (!call.input_quant && !choices.one_in(4)) call.input_quant = gf::Quant(GF_RECIPE_BLOCK);
  if (call.quant) call.quant->round_to = call.dtype;
}

void in_reverse(void* /*state*/, int32_t count, void (*task)(void*, int32_t), void* task_state) {
  while (count-- > 0) task(task_state, count);
}

}  // namespace

Description choose_description(Choices& choices) {
  Description call{.entry = static_cast<Entry>(choices.below(kEntryNames.size()))};
  call.live_rows =
      choices.among({LiveRows::kAll, LiveRows::kAll, LiveRows::kCounts, LiveRows::kOffsets});
  call.experts = 1 + choices.below(4);
  call.rows = {choose_size(choices)};
  if (call.live_rows != LiveRows::kCounts && choices.one_in(3)) {
    call.rows.resize(choices.among({2, 0, 3, GF_MAX_RANK - 1}), 1);
    for (size_t axis = 1; axis < call.rows.size(); axis += 5) call.rows[axis] += choices.below(3);
  }
  call.width = choose_size(choices);
  call.dtype = choices.among({gf::kBF16, gf::kF16, gf::kF32});
  call.activation = choose_activation(choices);
  call.layout = static_cast<gf_layout>(choices.below(GF_LAYOUT_UNGATED + 1));
  if (call.layout == GF_LAYOUT_BLOCKS)
    call.block_size =
        choices.one_in(2) ? choices.edge_value(call.width) : choices.among({8, 1, 32});
  if (choices.one_in(2)) call.quant = choose_quant(choices);
  if (choices.one_in(5)) call.input_quant = choose_quant(choices);
  call.columnwise = choices.one_in(3);
  call.rowwise = !call.columnwise || choices.one_in(2);
  for (bool* const flag : {&call.given_scale, &call.amax, &call.bias, &call.bias_per_expert,
                           &call.row_scale, &call.sums, &call.second_result}) {
    *flag = choices.one_in(3);
  }
  if (call.entry >= Entry::kMlpForward) {
    choose_layer(choices, call);
  } else if (call.entry >= Entry::kLinearForward) {
    choose_product(choices, call);
  }
  return call;
}

void choose_settings(Choices& choices, DescribedCall& call) {
  // Work is shared out as for threads, but runs on this one, so that a run can be repeated.
  call.context->parallel_for = in_reverse;
  call.context->threads = 1 + choices.below(4);
  if (call.context->matmul != nullptr && choices.one_in(16))
    call.matmul.failing_call = choices.below(6);
  if (call.mlp != nullptr && choices.one_in(8)) {
    call.mlp->kernel = choices.below(GF_KERNEL_MMA_SYNC + 1);
    call.mlp->depth_slices = choices.among({0, 1, 2, 32});
  }
  if (call.linear == nullptr || !choices.one_in(3)) return;
  static constexpr float kFactor = 0.5f;
  call.linear->kernel = choices.below(GF_KERNEL_MMA_SYNC + 1);
  call.linear->depth_slices = choices.among({0, 1, 2, 32});
  call.linear->zero_dead_rows = choices.one_in(4);
  if (choices.one_in(4)) call.linear->alpha = &kFactor;
  if (choices.one_in(8)) call.linear->beta = &kFactor;
}
