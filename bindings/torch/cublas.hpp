// cuBLAS, on PyTorch's handle. Through aten::mm, the host would also have to make three tensors and
// dispatch the call ("host" benchmark).
#pragma once

#include "gatefuse/gatefuse.h"

namespace gatefuse::torch {

// Keeps the device current from its first GEMM on.
class Cublas {
 public:
  Cublas() = default;
  Cublas(const Cublas&) = delete;
  ~Cublas();

  // Returns whether it is a GEMM of two 16-bit matrices on a GPU with no bias, and has run.
  bool multiply(const gf_gemm& gemm);

 private:
  void* device_guard_ = nullptr;
  void* handle_ = nullptr;
};

}  // namespace gatefuse::torch
