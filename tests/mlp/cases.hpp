// The values that the layer's tests go through.
#pragma once

#include "../core/elements.hpp"
#include "../core/test_devices.hpp"
#include "layer.hpp"

inline constexpr std::array kTrainingSaves{GF_SAVE_PREACT, GF_SAVE_FP8, GF_SAVE_INPUT};
inline constexpr std::array kLayouts{GF_LAYOUT_SPLIT, GF_LAYOUT_HALVES, GF_LAYOUT_SWAPPED,
                                     GF_LAYOUT_PAIRS, GF_LAYOUT_UNGATED};

// With every tensor that its form can have.
inline LayerCase full_case(Form form, DLDevice device, DLDataType dtype = gf::kF32) {
  return {.form = form, .dtype = dtype, .biases = true, .row_scale = true, .device = device};
}

// Its sums are short, which keeps the oracle's bounds narrow through the many roundings.
inline LayerCase adapted_case(DLDevice device, DLDataType dtype = gf::kF32) {
  return {.hidden_size = 12,
          .intermediate_size = 8,
          .outputs = 6,
          .dtype = dtype,
          .biases = true,
          .ranks = {3, 8, 5},
          .device = device};
}

// The smallest sizes that FP8 takes.
inline LayerCase fp8_case(DLDevice device, DLDataType dtype = gf::kBF16) {
  return {.hidden_size = 128,
          .intermediate_size = 128,
          .outputs = 128,
          .dtype = dtype,
          .save = GF_SAVE_FP8,
          .fp8 = true,
          .device = device};
}
