#include "core/steps.hpp"

#include <cstdlib>
#include <string_view>

#include "core/quantize/call.hpp"
#include "core/workspace.hpp"

namespace gatefuse {

Steps::Steps(const gf_context& context, DLDevice device, size_t workspace_bytes)
    : workspace(device, checked_workspace(context, workspace_bytes).data, workspace_bytes),
      context_(context),
      planning_(false) {}

Card Steps::card() const {
  static const bool forces_mma_sync = [] {
    const char* const value = std::getenv("GATEFUSE_MMA_SYNC");
    return value != nullptr && std::string_view(value) == "1";
  }();
  Card card;
  succeed(backend_for(workspace.device.device_type).inspect(workspace.device.device_id, card));
  card.forces_mma_sync = forces_mma_sync;
  return card;
}

void Steps::run(const Arguments& arguments) {
  gf_context context = context_;
  std::tie(context.workspace, context.workspace_bytes) = workspace.rest();
  TensorReader reader(planning_);
  const Stack::Scope scope(workspace);
  workspace.take(run_call(arguments, reader, context));
}

void Steps::copy(const Array& source, const Array& target, const Array& bias,
                 const LiveRows& live) {
  const Array from = live.shaped(source);
  const Array to = live.shaped(target);
  gf_options options = live.options();
  options.gate_bias = bias.get();
  const gf_output output = plain_output(to);
  run({.function = Function::kCopy, .gate = from.get(), .y = &output, .options = &options});
}

void Steps::dequantize(const Array& data, const gf_scales& scales, const Array& values,
                       const LiveRows& live) {
  const gf_options options = live.options();
  const gf_output output = plain_output(values);
  run({.function = Function::kDequantize,
       .gate = data.get(),
       .scales = &scales,
       .y = &output,
       .options = &options});
}

Array Steps::matrix_of(const Array& tensor, bool dense_rows) {
  if (!tensor) return tensor;
  const std::optional<Array> view = tensor.as_matrix();
  if (view && (!dense_rows || view->has_dense_rows())) return *view;
  const Shape shape = tensor.shape();
  const Array matrix = workspace.take(tensor.dtype(), shape_of({shape.rows(), shape.width()}));
  copy(tensor, matrix.with_rows_of(shape));
  return matrix;
}

}  // namespace gatefuse
