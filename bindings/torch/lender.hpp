// What PyTorch lends to a call of the library: its allocator, its stream or threads, and its GEMM.
#pragma once

#include <exception>

#include "cublas.hpp"
#include "gatefuse/gatefuse.hpp"
#include "stable_abi.hpp"

namespace gatefuse::torch {

// The user's settings, as python/gatefuse/_runtime.py has them.
void configure(bool pdl, int32_t threads);

// Its context points to it.
class Lender {
 public:
  explicit Lender(DLDevice device);
  Lender(const Lender&) = delete;

  [[nodiscard]] Tensor empty(DLDataType dtype, int rank, const int64_t* shape) const;
  [[nodiscard]] Tensor bytes(size_t count) const;

  // Throws whatever a call with this context failed with, or its GEMM did.
  void check(gf_status status) const;

  // What the GEMM has allocated at that address.
  Tensor take_result(const void* address);

  // Lets go of all else that it has allocated.
  void release_results() { results_.clear(); }

  gf::Context context;

 private:
  void multiply(const gf_gemm& gemm);

  DLDevice device_;
  Cublas cublas_;
  std::vector<Tensor> results_;
  std::exception_ptr failure_;
};

}  // namespace gatefuse::torch
