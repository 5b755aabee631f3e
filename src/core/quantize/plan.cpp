#include "core/quantize/plan.hpp"

#include <span>

#include "core/workspace.hpp"

namespace gatefuse {
namespace {

void take_measurements(const QuantizeProblem& problem, Output& output, Arena& arena) {
  if (problem.quant.has_global_scale() && output.given_scale == nullptr)
    arena.take(output.measured, 1);
  if (problem.quant.recipe != Recipe::kToken) return;
  if (!needs_tiles(problem) && problem.output_width * problem.output_count <= kMinHeldValues)
    return;
  if (output.rowwise) arena.take(output.rowwise.measured, problem.rows.count);
  if (output.columnwise) {
    arena.take(output.columnwise.measured, size_t{problem.rows.experts} * problem.output_width);
  }
}

void take_row_sums(QuantizeProblem& problem, Arena& arena) {
  if (!problem.drow_scale) return;
  arena.take(problem.drow_parts,
             size_t{ceil_div(problem.output_width, kTile)} * problem.rows.count);
}

}  // namespace

size_t assign_workspace(QuantizeProblem& problem, std::byte* workspace) {
  const std::span outputs(problem.outputs, problem.output_count);
  Rows& rows = problem.rows;
  Arena arena(workspace);
  for (Output& output : outputs) take_measurements(problem, output, arena);
  if (rows.ragged()) take_row_sums(problem, arena);  // cleared too, as dead rows sum to zero

  ByteRange* clear = problem.clears;
  if (arena.used() > 0) *clear++ = {workspace, static_cast<int64_t>(arena.used())};
  for (Output& output : outputs) {
    // Scales are a few percent of the data at most, so a grid with padding is cleared whole. Along
    // a column, what lies between experts counts as padding.
    const ScaleGrid& by_row = output.rowwise.scales;
    const ScaleGrid& by_column = output.columnwise.scales;
    if (by_row.has_padding) *clear++ = {by_row.data, by_row.bytes};
    if (by_column.has_padding || rows.ragged()) *clear++ = {by_column.data, by_column.bytes};
    if (output.dbias) arena.take(output.dbias_parts, size_t{rows.tiles} * problem.output_width);
  }
  if (!rows.ragged()) take_row_sums(problem, arena);
  if (rows.offsets != nullptr) {
    arena.take(rows.table, rows.tiles);
    if (rows.padded_offsets == nullptr) arena.take(rows.padded_offsets, rows.experts + 1);
    const auto attach = [&](ExpertScales& scales) {
      scales.starts = rows.padded_offsets;
      scales.tiles = rows.table;
    };
    for (Input* input : {&problem.x[kGateHalf], &problem.x[kUpHalf], &problem.dy})
      attach(input->scales);
    for (Output& output : outputs) attach(output.rowwise.scales), attach(output.columnwise.scales);
  }
  return arena.used();
}

}  // namespace gatefuse
