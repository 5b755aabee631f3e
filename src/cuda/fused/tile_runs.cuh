// The rows and the columns of a held tile, as the store stage takes them. Eight lanes share a line.
#pragma once

#include "cuda/fused/quantize.cuh"

namespace gatefuse::cuda {

template <class Type>
struct TilePlane {
  static constexpr int kLineLanes = kTile / kRun;
  static constexpr int kLinesAtOnce = kFusedThreads / kLineLanes;

  const FusedProblem& problem;
  const Sweep& sweep;
  const RowTile& tile;
  Held<Type> held;
  uint32_t first_column;
  int plane;

  static GF_DEVICE uint32_t turns() { return kTile / kLinesAtOnce; }
  static GF_DEVICE uint32_t line_of(uint32_t lane) {
    return (threadIdx.x - lane_id() + lane) / kLineLanes;
  }
  static GF_DEVICE uint32_t start_of(uint32_t lane) { return lane % kLineLanes * kRun; }
};

template <class Type>
struct TileRows : TilePlane<Type> {
  using Base = TilePlane<Type>;
  using Base::held, Base::plane, Base::problem, Base::start_of, Base::sweep, Base::tile;
  static constexpr int kTurnsAtOnce = 1;

  static GF_DEVICE uint32_t row_of(uint32_t turn, uint32_t lane) {
    return Base::line_of(lane) + turn * Base::kLinesAtOnce;
  }

  GF_DEVICE Place place(uint32_t turn, uint32_t lane) const {
    const Site site = problem.rows.site(tile, row_of(turn, lane),
                                        this->first_column + start_of(lane), sweep.width, kRun);
    return {site.expert, site.line, sweep.output_column(problem, plane, site.column), site.count};
  }

  // For token scales: the line's place among those measured, and whether this run is its first.
  GF_DEVICE size_t slot(const Place& place) const {
    return place.line + (problem.rows.counts != nullptr ? place.expert * problem.rows.capacity : 0);
  }
  static GF_DEVICE bool opens_line(const Place& place) { return place.position == 0; }

  template <class Visitor>
  GF_DEVICE void for_each_amax(Visitor visit) const {
    GF_UNROLL
    for (uint32_t turn = 0; turn < Base::turns(); ++turn)
      visit(turn, held.row_amax(plane, row_of(turn, lane_id()), start_of(lane_id())));
  }

  template <class Visitor>
  GF_DEVICE void for_each_values(Visitor visit) const {
    GF_NO_UNROLLING
    for (uint32_t turn = 0; turn < Base::turns(); ++turn) {
      float values[kRun];
      held.read_row(plane, row_of(turn, lane_id()), start_of(lane_id()), values);
      visit(turn, values);
    }
  }
};

// A 32-bit word of shared memory holds two columns, so they are taken in pairs.
template <class Type>
struct TileColumns : TilePlane<Type> {
  using Base = TilePlane<Type>;
  using Base::held, Base::plane, Base::problem, Base::start_of, Base::sweep, Base::tile;
  static constexpr int kTurnsAtOnce = 2;

  static GF_DEVICE uint32_t column_of(uint32_t turn, uint32_t lane) {
    return (Base::line_of(lane) + turn / 2 * Base::kLinesAtOnce) * 2 + turn % 2;
  }

  GF_DEVICE Place place(uint32_t turn, uint32_t lane) const {
    const uint32_t column = this->first_column + column_of(turn, lane);
    const uint32_t position = tile.position + start_of(lane);
    return {tile.expert, sweep.output_column(problem, plane, column), position,
            column < sweep.width ? count_within(position, problem.rows.positions(), kRun) : 0};
  }

  GF_DEVICE size_t slot(const Place& place) const {
    return size_t{place.expert} * problem.output_width + place.line;
  }
  GF_DEVICE bool opens_line(const Place& /*place*/) const { return tile.opens_expert; }

  template <class Visitor>
  GF_DEVICE void for_each_amax(Visitor visit) const {
    GF_NO_UNROLLING
    for (uint32_t pair = 0; pair < 2; ++pair) {
      Amax amaxes[2];
      read(pair).find_amaxes(amaxes);
      visit(2 * pair, amaxes[0]);
      visit(2 * pair + 1, amaxes[1]);
    }
  }

  template <class Visitor>
  GF_DEVICE void for_each_values(Visitor visit) const {
    GF_NO_UNROLLING
    for (uint32_t pair = 0; pair < 2; ++pair) {
      const auto columns = read(pair);
      GF_UNROLL
      for (int i = 0; i < 2; ++i) {
        float values[kRun];
        columns.unpack(i, values);
        visit(2 * pair + i, values);
      }
    }
  }

 private:
  GF_DEVICE auto read(uint32_t pair) const {
    return held.read_columns(plane, start_of(lane_id()), column_of(2 * pair, lane_id()));
  }
};

}  // namespace gatefuse::cuda
