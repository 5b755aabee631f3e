#include "core/array.hpp"

#include <algorithm>

namespace gatefuse {

Array::Array(const DLTensor* given) {
  if (given == nullptr) return;
  head_ = {
      true,        true,          storage_dtype(given->dtype),
      given->ndim, given->device, reinterpret_cast<uintptr_t>(given->data) + given->byte_offset};
  for (int axis = 0; axis < rank(); ++axis) sizes_[axis] = given->shape[axis];
  set_dense_strides();
  // Nothing has checked a stride that no element uses.
  if (given->strides == nullptr || elements() == 0) return;
  for (int axis = 0; axis < rank(); ++axis) {
    if (size(axis) > 1) strides_[axis] = given->strides[axis];
  }
}

Array::Array(Dtype dtype, const Shape& shape, DLDevice device)
    : head_{true, false, dtype, shape.rank, device} {
  for (int axis = 0; axis < rank(); ++axis) sizes_[axis] = shape.sizes[axis];
  set_dense_strides();
}

Shape Array::shape() const {
  Shape shape{rank()};
  for (int axis = 0; axis < rank(); ++axis) shape.sizes[axis] = sizes_[axis];
  return shape;
}

void Array::set_dense_strides() {
  int64_t stride = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    strides_[axis] = stride;
    stride *= std::max<int64_t>(size(axis), 1);
  }
}

const DLTensor* Array::get() const {
  if (!head_.present) return nullptr;
  described_ = {data(),
                head_.device,
                rank(),
                dlpack_type(head_.dtype),
                const_cast<int64_t*>(sizes_),
                const_cast<int64_t*>(strides_),
                0};
  return &described_;
}

Array Array::slice(int axis, int64_t first, int64_t count, int64_t step) const {
  Array result = *this;
  if (!head_.present) return result;
  result.head_.address += first * stride(axis) * size_of(head_.dtype);
  result.sizes_[index(axis)] = count;
  result.strides_[index(axis)] *= step;
  return result;
}

Array Array::at(int64_t index) const {
  Array result = slice(0, index, 1);
  if (!head_.present) return result;
  std::shift_left(result.sizes_, result.sizes_ + rank(), 1);
  std::shift_left(result.strides_, result.strides_ + rank(), 1);
  --result.head_.rank;
  return result;
}

Array Array::transposed() const {
  Array result = *this;
  if (!head_.present) return result;
  std::swap(result.sizes_[rank() - 1], result.sizes_[rank() - 2]);
  std::swap(result.strides_[rank() - 1], result.strides_[rank() - 2]);
  return result;
}

Array Array::with_last_axis() const {
  Array result = *this;
  if (!head_.present) return result;
  result.strides_[rank()] = result.sizes_[rank()] = 1;
  ++result.head_.rank;
  return result;
}

Array Array::split_rows(int64_t groups) const {
  Array result = *this;
  if (!head_.present) return result;
  std::shift_right(result.sizes_, result.sizes_ + rank() + 1, 1);
  std::shift_right(result.strides_, result.strides_ + rank() + 1, 1);
  ++result.head_.rank;
  result.sizes_[0] = groups;
  result.sizes_[1] = size(0) / groups;
  result.strides_[0] = stride(0) * result.size(1);
  return result;
}

std::optional<Array> Array::as_matrix() const {
  if (!head_.present || rank() == 2) return *this;
  Array result = *this;
  const Shape whole = shape();
  result.head_.rank = 2;
  result.sizes_[0] = whole.rows();
  result.sizes_[1] = result.strides_[0] = whole.width();
  result.strides_[1] = rank() > 0 ? stride(-1) : 1;
  int64_t rows_inside = 1;
  for (int axis = rank() - 2; axis >= 0 && elements() > 0; --axis) {
    if (size(axis) == 1) continue;
    if (rows_inside == 1) result.strides_[0] = stride(axis);
    if (stride(axis) % rows_inside != 0 || stride(axis) / rows_inside != result.strides_[0])
      return {};
    rows_inside *= size(axis);
  }
  return result;
}

Array Array::with_rows_of(const Shape& shape) const {
  Array result = *this;
  if (!head_.present) return result;
  result.head_.rank = shape.rank;
  result.sizes_[shape.rank - 1] = size(-1);
  result.strides_[shape.rank - 1] = stride(-1);
  int64_t step = stride(0);
  for (int axis = shape.rank - 2; axis >= 0; --axis) {
    result.sizes_[axis] = shape.sizes[axis];
    result.strides_[axis] = step;
    step *= shape.sizes[axis];
  }
  return result;
}

std::optional<Array> Array::for_blas() const {
  // A single column is one line. As many lines of one, it takes PyTorch's CPU ten times as long.
  const int first = size(-1) == 1 && size(-2) > 1 ? -2 : -1;
  for (const int fast : {first, -3 - first}) {
    const int slow = -3 - fast;
    if ((size(fast) > 1 && stride(fast) != 1) || (size(slow) > 1 && stride(slow) < size(fast)))
      continue;
    Array result = *this;
    result.strides_[index(fast)] = 1;
    if (size(slow) == 1) result.strides_[index(slow)] = size(fast);
    return result;
  }
  return {};
}

bool Array::is_dense() const {
  int64_t dense = 1;
  for (int axis = rank() - 1; axis >= 0; dense *= size(axis--)) {
    if (size(axis) > 1 && stride(axis) != dense) return elements() == 0;
  }
  return true;
}

uintptr_t Stack::take(size_t bytes) {
  const size_t start = round_up(top_, kAlignment);
  if (bytes == 0) return base_;
  // A real call has been planned first, so only a fault of ours could lead here.
  if (start + bytes > capacity_) fail(GF_INTERNAL_ERROR, "a step needs more than was planned.");
  top_ = start + bytes;
  peak_ = std::max(peak_, top_);
  return base_ + start;
}

std::pair<void*, size_t> Stack::rest() const {
  const size_t start = std::min(round_up(top_, kAlignment), capacity_);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<void*>(base_ + start), capacity_ - start};
}

std::byte* address_of(const Array& array) {
  alignas(Stack::kAlignment) static std::byte placeholder[Stack::kAlignment];
  return array.data() != nullptr ? array.data() : placeholder;
}

}  // namespace gatefuse
