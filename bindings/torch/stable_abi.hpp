// As much of PyTorch's stable C ABI as the operators use. Its functions are looked up in the
// PyTorch that the process has loaded, so building needs no PyTorch and one wheel serves them all.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "gatefuse/gatefuse.h"

namespace gatefuse::torch {

// An argument or a result of an operator. Whoever reads one owns what it points to.
using Value = uint64_t;

// Finds the functions. It must have returned before anything else here is used.
void load_abi();

class Tensor {
 public:
  Tensor() = default;  // None

  static Tensor take(Value value);
  static Tensor take_optional(Value value);

  // On memory that stays the caller's, or None for null.
  static Tensor borrow(const DLTensor* tensor);

  // Dense. It is None if PyTorch has no room.
  static Tensor empty(DLDevice device, DLDataType dtype, int rank, const int64_t* shape);

  explicit operator bool() const { return handle_ != nullptr; }

  // The same tensor again.
  [[nodiscard]] Tensor share() const;

  [[nodiscard]] void* data() const;

  // It borrows the tensor's sizes and strides.
  [[nodiscard]] DLTensor describe() const;

  Value give() && { return reinterpret_cast<Value>(handle_.release()); }
  Value give_optional() && {
    return *this ? reinterpret_cast<Value>(new Value(std::move(*this).give())) : 0;
  }

 private:
  struct Release {
    void operator()(void* handle) const;
  };

  explicit Tensor(void* handle) : handle_(handle) {}

  std::unique_ptr<void, Release> handle_;
};

std::vector<Tensor> take_tensors(Value list);
std::vector<double> take_numbers(Value list);
std::string take_string(Value text);
Value give_tensors(std::vector<Tensor> tensors);

// The results replace the arguments. On failure PyTorch only logs the cause, and this returns
// false.
[[nodiscard]] bool call(const char* name, const char* overload, Value* stack);

// Makes `kernel` that of a gatefuse operator, for the CPU and for CUDA.
using Kernel = void (*)(Value* stack, uint64_t arguments, uint64_t results);
void implement(const char* name, Kernel kernel);

inline int32_t index_of(DLDevice device) {
  return device.device_type == kDLCPU ? -1 : device.device_id;
}

void* current_stream(int32_t device);
int32_t thread_count();

}  // namespace gatefuse::torch
