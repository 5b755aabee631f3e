// The stable ABI cannot report why a call failed, and has fixed lists of arguments, which PyTorch's
// newer GEMMs do not keep. So those GEMMs, and a second try at whatever failed, go to the operators
// of python/gatefuse/torch/_linear/matmul.py, which give any error as text.

#include "lender.hpp"

#include <algorithm>
#include <array>
#include <atomic>

#include "../python/openmp.hpp"

namespace gatefuse::torch {
namespace {

std::atomic<bool> uses_pdl = true;
std::atomic<int32_t> most_threads = 0;

void call_python(const char* name, Value* stack) {
  if (!call(name, "", stack))
    throw std::runtime_error(std::string(name) + " failed, and PyTorch has logged why.");
}

int64_t features_of(DLDevice device) {
  constexpr size_t kCachedDevices = 64;
  static std::array<std::atomic<int64_t>, kCachedDevices> cache;
  const size_t slot = index_of(device) + 1;
  if (slot < kCachedDevices && cache[slot] != 0) return cache[slot];
  Value stack[] = {static_cast<Value>(index_of(device))};
  call_python("gatefuse::matmul_features", stack);
  if (slot < kCachedDevices) cache[slot] = static_cast<int64_t>(stack[0]);
  return static_cast<int64_t>(stack[0]);
}

// Through the dispatcher. Returns whether it is a GEMM of two matrices in one type, and has run.
bool multiply_plain(const gf_gemm& gemm) {
  if (gemm.row_offsets != nullptr || gemm.a->ndim != 2 || gemm.a->dtype.bits != gemm.d->dtype.bits)
    return false;
  const auto give = [](const DLTensor* tensor) { return Tensor::borrow(tensor).give(); };
  const DLTensor* const term = gemm.accumulate != 0 ? gemm.d : gemm.bias;
  if (term == nullptr) {
    Value stack[] = {give(gemm.a), give(gemm.b), give(gemm.d)};
    return call("aten::mm", "out", stack) && Tensor::take(stack[0]);
  }
  // This is addmm, whose own arguments include scalars, which the stable ABI cannot pass.
  int64_t shape[] = {gemm.b->shape[1], gemm.b->shape[0]};
  int64_t strides[] = {gemm.b->strides[1], gemm.b->strides[0]};
  const DLTensor weights{gemm.b->data, gemm.b->device, 2, gemm.b->dtype, shape, strides};
  Tensor d = Tensor::borrow(gemm.d);
  Tensor addend = gemm.accumulate != 0 ? d.share() : Tensor::borrow(term);
  Value stack[] = {give(gemm.a), give(&weights), std::move(addend).give_optional(),
                   std::move(d).give()};
  return call("aten::linear", "out", stack) && Tensor::take(stack[0]);
}

}  // namespace

void configure(bool pdl, int32_t threads) { uses_pdl = pdl, most_threads = threads; }

Lender::Lender(DLDevice device) : device_(device) {
  if (device.device_type == kDLCUDA) {
    context.stream = current_stream(device.device_id);
    context.disable_pdl = uses_pdl ? 0 : 1;
  } else {
    const int32_t available = thread_count();
    context.threads = most_threads != 0 ? most_threads.load() : available;
    if (context.threads <= available) context.parallel_for = python::openmp_parallel_for();
  }
  context.matmul_features = features_of(device);
  context.matmul_state = this;
  context.matmul = [](void* state, const gf_gemm* gemm) {
    Lender& self = *static_cast<Lender*>(state);
    try {
      self.multiply(*gemm);
      return 0;
    } catch (...) {
      self.failure_ = std::current_exception();
      return 1;
    }
  };
}

Tensor Lender::empty(DLDataType dtype, int rank, const int64_t* shape) const {
  if (Tensor tensor = Tensor::empty(device_, dtype, rank, shape)) return tensor;
  Value stack[] = {Value{dtype.bits} / 8, static_cast<Value>(index_of(device_))};
  for (int axis = 0; axis < rank; ++axis) stack[0] *= shape[axis];
  call_python("gatefuse::try_allocating", stack);
  if (const std::string cause = take_string(stack[0]); !cause.empty())
    throw std::runtime_error(cause);
  throw std::runtime_error("gatefuse could not allocate a tensor, and PyTorch has logged why.");
}

Tensor Lender::bytes(size_t count) const {
  const auto size = static_cast<int64_t>(count);
  return empty(gf::kBytes, 1, &size);
}

void Lender::check(gf_status status) const {
  if (failure_) std::rethrow_exception(failure_);
  gf::check(status);
}

void Lender::multiply(const gf_gemm& gemm) {
  if (cublas_.multiply(gemm) || multiply_plain(gemm)) return;
  const bool allocates = gemm.d->data == nullptr;
  const auto optional = [](const DLTensor* tensor) {
    return Tensor::borrow(tensor).give_optional();
  };
  Value stack[] = {Tensor::borrow(gemm.a).give(),
                   Tensor::borrow(gemm.b).give(),
                   optional(allocates ? nullptr : gemm.d),
                   gemm.accumulate != 0,
                   gemm.d->dtype.bits == 32,
                   optional(gemm.bias),
                   optional(gemm.row_offsets),
                   gemm.from_row_zero != 0,
                   optional(gemm.a_scale),
                   optional(gemm.b_scale)};
  call_python("gatefuse::matmul", stack);
  Tensor result = Tensor::take_optional(stack[0]);
  if (!result) {
    call_python("gatefuse::take_failure", stack);
    throw std::runtime_error(take_string(stack[0]));
  }
  if (allocates) gemm.d->data = results_.emplace_back(std::move(result)).data();
}

Tensor Lender::take_result(const void* address) {
  return std::move(*std::ranges::find_if(
      results_, [&](const Tensor& each) { return each && each.data() == address; }));
}

}  // namespace gatefuse::torch
