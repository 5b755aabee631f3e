// How a quantizing problem becomes sweeps over its inputs, and the workspace that they need.
#pragma once

#include "core/quantize/problem.hpp"

namespace gatefuse {

// Every back end can hold a row of this many values between finding its scale and using it.
inline constexpr uint32_t kMinHeldValues = 20480;

// One pass over the inputs: load, activate, store.
struct Sweep {
  bool tiles = false;    // by tiles of 128 x 128, and not along rows
  bool measure = false;  // only finds the largest magnitudes, for the sweep after it
  // Usually a sweep walks y's columns, and the backward pass gets two planes from each: dgate and
  // dup. Where a group of scales would hold parts of both, it walks the columns of one output.
  bool by_output = false;
  int output = 0;
  int planes = 1;
  uint32_t width = 0;
  uint32_t plane_block = 0;  // the columns after which two planes alternate, if they share a tensor

  GF_INLINE const Output& output_of(const QuantizeProblem& problem, int plane) const {
    return problem.outputs[output + plane];
  }

  GF_INLINE uint32_t output_column(const QuantizeProblem& problem, int plane,
                                   uint32_t column) const {
    return column + problem.columns.blocks_skipped(plane, column) * plane_block;
  }

  // The column of y behind one of the sweep's. Sets `half` to the gradient that goes there.
  GF_INLINE uint32_t source_column(const QuantizeProblem& problem, uint32_t column,
                                   int& half) const {
    half = output;
    return by_output && problem.columns.packed ? problem.columns.source_of(column, half) : column;
  }

  GF_INLINE uint32_t column_tiles() const { return ceil_div(width, kTile); }
};

inline bool needs_tiles(const QuantizeProblem& problem) {
  return problem.outputs[0].columnwise || problem.quant.square() || problem.has_sums() ||
         problem.gathered;
}

// Whether each group of scales, and each run of 16 values, lies within one of the two planes.
inline bool planes_are_separable(const QuantizeProblem& problem) {
  if (!problem.quant || !problem.packed_output()) return true;
  const bool row_groups =
      problem.quant.has_groups() && (problem.outputs[0].rowwise || problem.quant.square());
  return problem.columns.block.value() % (row_groups ? 1U << problem.quant.group_shift : 16) == 0;
}

// Calls run(sweep) for each sweep in turn, and returns the last one. A back end says whether it can
// quantize two planes at once, and how many values of a row it can hold.
template <class Runner>
Sweep for_each_sweep(const QuantizeProblem& problem, bool two_planes, uint32_t held_values,
                     Runner run) {
  Sweep sweep;
  if (problem.backward() && problem.gated) {
    sweep.by_output = problem.quant && !(two_planes && planes_are_separable(problem));
    sweep.planes = sweep.by_output ? 1 : 2;
    if (!sweep.by_output && problem.columns.packed)
      sweep.plane_block = problem.columns.block.value();
  }
  sweep.width = sweep.by_output ? problem.output_width : problem.columns.count;

  const bool token = problem.quant.recipe == Recipe::kToken;
  const bool tiles = needs_tiles(problem) || (token && sweep.width * sweep.planes > held_values);
  const bool two_passes = token ? tiles : problem.outputs[0].measured != nullptr;
  for (const bool measure : {true, false}) {
    if (measure && !two_passes) continue;
    sweep.measure = measure;
    sweep.tiles = measure ? token : tiles;
    for (int output = 0; output < (sweep.by_output ? problem.output_count : 1); ++output) {
      sweep.output = output;
      run(sweep);
    }
  }
  return sweep;
}

// Points the problem into `workspace`, lists what must start as zero, and returns the bytes used.
// They depend only on shapes and options. With a null workspace the pointers are null, and it
// can be called again once there is one.
size_t assign_workspace(QuantizeProblem& problem, std::byte* workspace);

}  // namespace gatefuse
