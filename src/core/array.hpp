// Views of tensors, which a call of several steps cuts up and hands to each step.
#pragma once

#include <cstring>
#include <optional>

#include "core/tensor.hpp"

namespace gatefuse {

// The address is a number, since a plan has none but still follows each view's alignment. A small
// layer makes hundreds of views, so only the axes in use are ever written or copied.
class Array {
 public:
  Array() {}  // NOLINT(modernize-use-equals-default): absent. `Array{}` must not clear the axes

  Array(const Array& other) : head_(other.head_) { copy_axes(other); }
  Array& operator=(const Array& other) {
    if (this != &other) head_ = other.head_, copy_axes(other);
    return *this;
  }
  ~Array() = default;

  // `given` is null, or has been checked.
  explicit Array(const DLTensor* given);

  // Dense, and without memory until it is placed.
  Array(Dtype dtype, const Shape& shape, DLDevice device);

  explicit operator bool() const { return head_.present; }

  // Null if it is absent. The result points into this object.
  [[nodiscard]] const DLTensor* get() const;

  [[nodiscard]] Dtype dtype() const { return head_.dtype; }
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] int rank() const { return head_.rank; }

  // A negative axis counts from the end.
  [[nodiscard]] int64_t size(int axis) const { return sizes_[index(axis)]; }
  [[nodiscard]] int64_t stride(int axis) const { return strides_[index(axis)]; }
  [[nodiscard]] int64_t elements() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank(); ++axis) count *= sizes_[axis];
    return count;
  }
  [[nodiscard]] size_t bytes() const { return elements() * size_of(head_.dtype); }

  [[nodiscard]] bool placed() const { return head_.placed; }
  [[nodiscard]] uintptr_t address() const { return head_.address; }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  [[nodiscard]] std::byte* data() const { return reinterpret_cast<std::byte*>(head_.address); }
  void place(uintptr_t address) { head_.address = address, head_.placed = true; }
  void unplace() { head_.address = 0, head_.placed = false; }

  // These leave an absent array absent.
  [[nodiscard]] Array slice(int axis, int64_t first, int64_t count, int64_t step = 1) const;
  [[nodiscard]] Array at(int64_t index) const;           // along the first axis, which it drops
  [[nodiscard]] Array transposed() const;                // the last two axes
  [[nodiscard]] Array with_last_axis() const;            // of one element
  [[nodiscard]] Array split_rows(int64_t groups) const;  // the first axis, evenly, into two

  // All axes but the last as one, if their rows are evenly spaced.
  [[nodiscard]] std::optional<Array> as_matrix() const;

  // A matrix with the leading axes of `shape`, which has as many rows.
  [[nodiscard]] Array with_rows_of(const Shape& shape) const;

  // With the strides that BLAS wants of the last two axes, if it lies that way.
  [[nodiscard]] std::optional<Array> for_blas() const;

  [[nodiscard]] bool is_dense() const;

  // Of a matrix. Its rows may have gaps between them, but do not overlap.
  [[nodiscard]] bool has_dense_rows() const {
    return elements() == 0 ||
           ((size(1) == 1 || stride(1) == 1) && (size(0) == 1 || stride(0) >= size(1)));
  }

 private:
  [[nodiscard]] int index(int axis) const { return axis < 0 ? rank() + axis : axis; }
  void set_dense_strides();

// GCC takes the axes of an absent array, which are never read, for a fault.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
  void copy_axes(const Array& other) {
    constexpr size_t kUsual = 4;  // a copy of fixed size is a few instructions
    std::memcpy(sizes_, other.sizes_, kUsual * sizeof(int64_t));
    std::memcpy(strides_, other.strides_, kUsual * sizeof(int64_t));
    for (int axis = kUsual; axis < rank(); ++axis)
      sizes_[axis] = other.sizes_[axis], strides_[axis] = other.strides_[axis];
  }
#pragma GCC diagnostic pop

  struct {
    bool present = false;
    bool placed = false;
    Dtype dtype = Dtype::kF32;
    int rank = 0;
    DLDevice device{};
    uintptr_t address = 0;
  } head_;
  int64_t sizes_[GF_MAX_RANK];
  int64_t strides_[GF_MAX_RANK];
  mutable DLTensor described_;
};

// Hands out a piece of memory from its start. What is taken inside a Scope is given back after it.
class Stack {
 public:
  // TMA and cuBLAS are fastest on whole cache lines.
  static constexpr size_t kAlignment = 128;

  class Scope {
   public:
    explicit Scope(Stack& stack) : stack_(stack), top_(stack.top_) {}
    Scope(const Scope&) = delete;
    ~Scope() { stack_.top_ = top_; }

   private:
    Stack& stack_;
    size_t top_;
  };

  // Without memory, it only counts.
  explicit Stack(DLDevice device, const void* memory = nullptr, size_t bytes = SIZE_MAX)
      : device(device), base_(reinterpret_cast<uintptr_t>(memory)), capacity_(bytes) {}

  uintptr_t take(size_t bytes);

  Array take(Dtype dtype, const Shape& shape) {
    Array array(dtype, shape, device);
    place(array);
    return array;
  }

  // Unless it has memory already.
  void place(Array& array) {
    if (!array.placed()) array.place(take(array.bytes()));
  }

  // The start and the size of what has not been taken.
  [[nodiscard]] std::pair<void*, size_t> rest() const;

  [[nodiscard]] size_t peak() const { return peak_; }

  DLDevice device;

 private:
  uintptr_t base_;
  size_t capacity_;
  size_t top_ = 0;
  size_t peak_ = 0;
};

// Never null, which would mean "absent". A plan's address counts only for its alignment.
std::byte* address_of(const Array& array);

}  // namespace gatefuse
