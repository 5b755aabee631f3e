// The routing kernels as steps. Their matrices have been checked, and have at most 2^28 rows and
// columns.
#pragma once

#include "core/steps.hpp"

namespace gatefuse {

// Both are absent for an array that is absent or empty. A vector is one row of a grid.
Grid grid_of(const Array& array);
ChoiceValues choices_of(const Array& array);

// Where the choices of routed tokens go.
class Routing {
 public:
  static Shape shape(int64_t choices, int64_t experts) {
    return shape_of({experts + 1 + 2 * choices});
  }

  // `table` is dense int32, of that shape.
  Routing(const Array& table, int64_t tokens, int64_t top_k, int64_t experts);

  [[nodiscard]] const LiveRows& live() const { return live_; }
  [[nodiscard]] const Routes& routes() const { return routes_; }

  void sort(Steps& steps, const Array& index) const;

  // Writes each row's token as int32, and its weight as float32. Either may be absent.
  void list_rows(Steps& steps, const Array& row_tokens, const Array& weights,
                 const Array& row_weights) const;

  // Any weights multiply the rows.
  void gather(Steps& steps, const Array& tokens, const Array& rows,
              const Array& weights = {}) const;

  void combine(Steps& steps, const Array& rows, const Array& tokens, const Array& weights = {},
               const Array& bias = {}) const;

  // `dy` is read only with a bias.
  void weight_gradients(Steps& steps, const Array& row_gradients, const Array& dy,
                        const Array& bias, const Array& gradients) const;

 private:
  Routes routes_;
  LiveRows live_;
};

// With offsets that are in order and in range, which may lie in the workspace.
LiveRows clamped(Steps& steps, const LiveRows& live, int64_t rows);

// `sums` is a vector, or with offsets a row for each expert. Any weights are dense float32. With
// `row_tokens`, the matrix holds tokens, and those say which one each row is.
void column_sums(Steps& steps, const Array& rows, const Array& sums, const LiveRows& live = {},
                 const Array& row_weights = {}, const Array& row_tokens = {});

// Of a matrix, or of a stack of them.
void clear(Steps& steps, const Array& target);

void clear_dead_rows(Steps& steps, const Array& matrix, const LiveRows& live);

// See Blend. All are matrices, or all vectors.
struct BlendTerms {
  Array values;
  Scalar alpha{1};
  Array mask;
  Array source;
  Scalar beta{1};
};

void blend(Steps& steps, const Array& target, const BlendTerms& terms);

}  // namespace gatefuse
