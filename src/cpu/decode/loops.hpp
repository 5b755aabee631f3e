// The vector loops that read weights, for one format.
#pragma once

#include "core/decode/weights.hpp"

namespace gatefuse::cpu {

// Some outputs of one expert, for some tokens.
struct WeightTile {
  static constexpr int kMostTokens = 12;
  static constexpr int kMostCount = 2048;

  const Weights& weights;
  uint32_t expert;
  uint32_t first;
  int count;
  uint32_t depth;
  int tokens;
  const float* const* inputs;  // each zero from `depth` up to a multiple of Decode::kCpuStep
  float* const* sums;          // each with room for the count, rounded up to kStep
};

struct DecodeLoops {
  // Gives inputs the order and the factor in which `multiply_rows` takes them.
  void (*arrange)(const float* values, float* arranged, int count);
  void (*multiply_rows)(const WeightTile& tile);

  // For plain formats: weights whose outputs are adjacent, and inputs as they are.
  void (*multiply_columns)(const WeightTile& tile);

  // For the others: up to kStrip values of a row, from a multiple of 128.
  void (*dequantize)(const Weights& weights, uint32_t expert, uint32_t row, uint32_t first,
                     int count, float* values);
};

}  // namespace gatefuse::cpu
