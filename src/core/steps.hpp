// A call of several steps is written once and run twice. A rehearsal checks every step and measures
// the workspace, so a refusal comes before anything is written. Then the same code runs for real.
#pragma once

#include "core/array.hpp"
#include "core/backend.hpp"
#include "core/elementwise/call.hpp"

namespace gatefuse {

// Which of a matrix's rows each expert has. Absent, all are live and there are no experts.
struct LiveRows {
  static LiveRows of(const DLTensor* counts, const DLTensor* offsets) {
    return {Array(counts != nullptr ? counts : offsets), counts != nullptr};
  }

  explicit operator bool() const { return static_cast<bool>(list); }
  [[nodiscard]] bool by_offsets() const { return list && !by_counts; }
  [[nodiscard]] int64_t experts() const { return list.size(0) - (by_counts ? 0 : 1); }

  // A matrix, or a value for each row, as a call with these rows takes it.
  [[nodiscard]] Array shaped(const Array& rows) const {
    return by_counts ? rows.split_rows(experts()) : rows;
  }

  // The options point into this object.
  [[nodiscard]] gf_options options() const {
    gf_options result{sizeof(gf_options)};
    (by_counts ? result.row_counts : result.row_offsets) = list.get();
    return result;
  }

  Array list;
  bool by_counts = false;
  bool clamped = false;  // the offsets are in order and in range
  bool from_row_zero = false;
};

class Steps {
 public:
  // A rehearsal.
  Steps(const gf_context& context, DLDevice device)
      : workspace(device), context_(context), planning_(true) {}

  // The real run, in that many bytes of the context's workspace.
  Steps(const gf_context& context, DLDevice device, size_t workspace_bytes);

  [[nodiscard]] bool planning() const { return planning_; }
  [[nodiscard]] bool on_cpu() const { return workspace.device.device_type == kDLCPU; }
  [[nodiscard]] const gf_context& context() const { return context_; }

  // Of a device that is not the CPU.
  [[nodiscard]] Card card() const;

  [[nodiscard]] bool matmul_has(gf_matmul_feature feature) const {
    return (context_.matmul_features & feature) != 0;
  }

  // Dense, and not placed yet.
  [[nodiscard]] Array array(Dtype dtype, const Shape& shape) const {
    return {dtype, shape, workspace.device};
  }

  // gf_forward, gf_backward, gf_quantize or gf_dequantize.
  void run(const Arguments& arguments);

  // target = source + bias in the live rows, rounded once. The two may be the same.
  void copy(const Array& source, const Array& target, const Array& bias = {},
            const LiveRows& live = {});

  void dequantize(const Array& data, const gf_scales& scales, const Array& values,
                  const LiveRows& live);

  // A view if the rows are evenly spaced, and with `dense_rows` each is dense too. Else a copy.
  Array matrix_of(const Array& tensor, bool dense_rows = false);

  // Calls write(matrix), and sees to it that the result is in `output`.
  template <class Write>
  void write_matrix(const Array& output, Write write) {
    if (std::optional<Array> matrix = output.as_matrix()) return write(*matrix);
    const Stack::Scope scope(workspace);
    const Shape shape = output.shape();
    Array matrix = workspace.take(output.dtype(), shape_of({shape.rows(), shape.width()}));
    write(matrix);
    copy(matrix.with_rows_of(shape), output);
  }

  // Calls visit(expert, first row, count) on the CPU, where the list can be read at once.
  template <class Visitor>
  void for_each_expert(const LiveRows& live, int64_t rows, Visitor visit) const {
    const int64_t capacity = live.by_counts ? rows / live.experts() : rows;
    if (planning_) return visit(0, 0, capacity);  // no expert needs more

    const auto* const list = reinterpret_cast<const int32_t*>(live.list.data());
    int64_t first = live.by_counts ? 0 : std::clamp<int64_t>(list[0], 0, rows);
    for (int64_t expert = 0; expert < live.experts(); ++expert) {
      const int64_t count = live.by_counts
                                ? std::clamp<int64_t>(list[expert], 0, capacity)
                                : std::clamp<int64_t>(list[expert + 1], first, rows) - first;
      visit(expert, first, count);
      first += live.by_counts ? capacity : count;
    }
  }

  template <class Work>
  void submit(Run<Work> Backend::*entry, const Work& work) const {
    if (!planning_) gatefuse::submit(entry, work, workspace.device, context_);
  }

  Stack workspace;
  gf_linear_options wishes{sizeof(gf_linear_options)};  // the caller's path, kernel and slices
  bool has_decoded = false;                             // see Decode::chained

 private:
  const gf_context& context_;
  bool planning_;
};

inline gf_output plain_output(const Array& array) { return {sizeof(gf_output), array.get()}; }

}  // namespace gatefuse
