// Makes the decoding GEMM's outputs of its sums.
#pragma once

#include "cuda/decode/block_rows.cuh"
#include "cuda/fragment.cuh"
#include "gatefuse/math/scalar.hpp"

namespace gatefuse::cuda {

// What turns the sum of one row of weights into its value.
struct alignas(8) Terms {
  GF_DEVICE float apply(float sum) const { return sum * scale + bias; }

  float scale = 1;
  float bias = 0;
};

// Terms on their way from memory. They travel beside the first weights, so that a block does not
// end by waiting for them.
struct LoadedTerms {
  Fragment<Mixed, 1> scale;
  Fragment<Mixed, 1> bias;
  Fragment<Mixed, 1> choice_weight;
};

// The warps of a group have left their sums in shared memory, and now share its outputs.
template <Dtype kDtype, class Source>
class DecodeEpilogue {
  static constexpr uint32_t kRows = 16 * Source::kTiles;
  using Group = typename Source::Group;

 public:
  using Line = float[kRows + 4];  // a token's sums by place, padded against bank conflicts

  // `member` is the warp's index in its group.
  GF_DEVICE DecodeEpilogue(const Group& group, uint32_t warp, uint32_t member)
      : plan_(group.plan), first_(group.first), warp_(warp), member_(member) {}

  GF_DEVICE Line* own_lines() const { return lines_of(warp_); }

  GF_DEVICE LoadedTerms load_terms(uint32_t expert, uint32_t choice) const {
    LoadedTerms loaded = {};
    if (!has_own_terms()) return loaded;
    const uint32_t place = own_lane() & (Group::features(plan_.gated) - 1);
    const GroupTable& scales = plan_.weights[own_half()].global_scales;
    const Grid& biases = plan_.bias[own_half()];
    const ChoiceValues& weights = plan_.choice_weights;
    if (scales) loaded.scale.load(scales.data + expert * scales.expert_stride, scales.dtype);
    if (biases)
      loaded.bias.load(biases.at(expert, min_of(first_ + place, plan_.width - 1)), biases.dtype);
    if (weights) loaded.choice_weight.load(weights.at(choice), weights.dtype);
    return loaded;
  }

  // The weight of a choice enters its terms, and only its first slice has the bias.
  GF_DEVICE void keep_terms(const LoadedTerms& loaded, bool has_expert, bool is_first_slice) const {
    if (!has_own_terms()) return;
    const GroupTable& scales = plan_.weights[own_half()].global_scales;
    const Grid& biases = plan_.bias[own_half()];
    Terms terms;
    float weight = 1;
    if (scales) loaded.scale.unpack(&terms.scale, scales.dtype);
    if (biases) loaded.bias.unpack(&terms.bias, biases.dtype);
    if (plan_.choice_weights) loaded.choice_weight.unpack(&weight, plan_.choice_weights.dtype);
    terms_of(warp_)[own_lane()] = {has_expert ? terms.scale * weight : 0,
                                   has_expert && is_first_slice ? terms.bias * weight : 0};
  }

  GF_DEVICE void finish(const Batch& batch) const {
    const uint32_t features = Group::features(plan_.gated);
    const uint32_t place = own_lane() & (features - 1);
    if (first_ + place >= plan_.width) return;
    std::byte* const column = plan_.outputs.at(0, first_ + place);
    const Dtype dtype = plan_.outputs.dtype == Dtype::kF32 ? Dtype::kF32 : kDtype;
    if (plan_.combining) return combine(column + blockIdx.y * plan_.outputs.row_stride, dtype);

    const Terms* const all_terms = terms_of(warp_ - member_);
    const Terms gates = plan_.has_terms ? all_terms[place] : Terms{};
    const Terms ups = plan_.has_terms ? all_terms[place | kRows / 2] : Terms{};
    if (plan_.activation == 0) {
      return for_each_token(batch, place, [&](uint32_t row, float sum, float /*up*/) {
        const float y = gates.apply(sum);
        Fragment<Mixed, 1>::store(column + row * plan_.outputs.row_stride, &y, dtype);
      });
    }
    // Each activation has a loop of its own, since choosing one takes longer than most of them do.
    math::visit_activation(plan_.activation, [&]<class Definition>(Definition) {
      for_each_token(batch, place, [&](uint32_t row, float gate, float up) {
        float halves[] = {gates.apply(gate), plan_.gated ? ups.apply(up) : 1};
        Fragment<Fixed<kDtype>, 2>::round(halves, kDtype);
        float y = math::forward<Definition>(halves[0], halves[1], plan_.params);
        const Grid& row_scale = plan_.row_scale;
        if (row_scale) y *= load_float(row_scale.at(row), row_scale.dtype);
        Fragment<Fixed<kDtype>, 1>::store(column + row * plan_.outputs.row_stride, &y, kDtype);
      });
    });
  }

 private:
  static constexpr float kUnit = Source::Decoder::kUnit;

  GF_DEVICE bool has_own_terms() const {
    return plan_.has_terms && own_lane() < kRows && (member_ == 0 || plan_.combining);
  }
  GF_DEVICE int own_half() const { return own_lane() < Group::features(plan_.gated) ? 0 : 1; }

  GF_DEVICE Line* lines_of(uint32_t warp) const {
    return ptx::at_place<Line>(ptx::first_place()) + warp * plan_.geometry.batch;
  }
  GF_DEVICE Terms* terms_of(uint32_t warp) const {
    return ptx::at_place<Terms>(ptx::first_place() + plan_.terms_start) + warp * kRows;
  }

  // Calls visit(row, the gate's sum, the up's) for this lane's share of the batch.
  template <class Visitor>
  GF_DEVICE void for_each_token(const Batch& batch, uint32_t place, Visitor visit) const {
    const uint32_t slices = plan_.slices.value();
    const uint32_t at_once = (plan_.gated ? 2 : 1) * kWarpSize / kRows;
    GF_NO_UNROLLING
    for (uint32_t token = member_ * at_once + own_lane() * at_once / kWarpSize; token < batch.count;
         token += slices * at_once) {
      const uint32_t row = batch.row(plan_, token);
      const Line* line = lines_of(warp_ - member_) + token;
      float gate = (*line)[place];
      float up = (*line)[place | kRows / 2];
      GF_NO_UNROLLING
      for (uint32_t slice = 1; slice < slices; ++slice) {
        line += plan_.geometry.batch;
        gate += (*line)[place];
        up += (*line)[place | kRows / 2];
      }
      visit(row, gate * kUnit, up * kUnit);
    }
  }

  GF_DEVICE void combine(std::byte* target, Dtype dtype) const {
    if (member_ != 0 || own_lane() >= kRows) return;
    float y = 0;
    for (uint32_t warp = warp_; warp < warp_ + plan_.team.value(); ++warp)
      y += terms_of(warp)[own_lane()].apply((*lines_of(warp))[own_lane()] * kUnit);
    Fragment<Mixed, 1>::store(target, &y, dtype);
  }

  const DecodePlan& plan_;
  uint32_t first_;
  uint32_t warp_;
  uint32_t member_;
};

}  // namespace gatefuse::cuda
