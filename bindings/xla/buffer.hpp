// One of XLA's buffers, as a DLTensor for each example of a batch.
#pragma once

#include <xla/ffi/api/ffi.h>

#include "gatefuse/gatefuse.h"

namespace gatefuse::xla {

namespace ffi = ::xla::ffi;

// Quantized data travels as bytes. The library refuses the empty type that any other gets.
inline DLDataType dtype_of(ffi::DataType dtype) {
  switch (dtype) {
    case ffi::F32: return {kDLFloat, 32, 1};
    case ffi::F16: return {kDLFloat, 16, 1};
    case ffi::BF16: return {kDLBfloat, 16, 1};
    case ffi::S32: return {kDLInt, 32, 1};
    case ffi::U8: return {kDLUInt, 8, 1};
    default: return {};
  }
}

// The first `batch_rank` axes are the batch's. Along one of size 1, the examples share a tensor.
class Buffer {
 public:
  Buffer(const ffi::AnyBuffer& buffer, size_t batch_rank, DLDevice device)
      : batch_(buffer.dimensions().first(batch_rank)),
        example_bytes_(ffi::ByteWidth(buffer.element_type())) {
    const auto shape = buffer.dimensions().last(buffer.dimensions().size() - batch_rank);
    for (const int64_t size : shape) example_bytes_ *= size;
    tensor_.data = buffer.untyped_data();
    tensor_.device = device;
    tensor_.ndim = static_cast<int32_t>(shape.size());
    tensor_.dtype = dtype_of(buffer.element_type());
    tensor_.shape = const_cast<int64_t*>(shape.begin());
  }

  const DLTensor* tensor() const { return &tensor_; }

  ffi::Span<const int64_t> batch() const { return batch_; }

  // Points the tensor at an example, counted through the whole `batch` in row-major order.
  void select(int64_t example, ffi::Span<const int64_t> batch) {
    uint64_t stride_bytes = example_bytes_;
    tensor_.byte_offset = 0;
    for (size_t axis = batch_.size(); axis-- > 0; example /= batch[axis]) {
      if (batch_[axis] > 1) tensor_.byte_offset += example % batch[axis] * stride_bytes;
      stride_bytes *= batch_[axis];
    }
  }

 private:
  ffi::Span<const int64_t> batch_;
  uint64_t example_bytes_;
  DLTensor tensor_{};
};

}  // namespace gatefuse::xla
