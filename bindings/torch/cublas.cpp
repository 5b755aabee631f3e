#include "cublas.hpp"

#include <tuple>

#include "function.hpp"
#include "gatefuse/blas_arguments.hpp"

namespace gatefuse::torch {
namespace {

// From cuBLAS's headers, which a build need not have.
constexpr int kFloat32 = 0;
constexpr int kFloat16 = 2;
constexpr int kBFloat16 = 14;
constexpr int kComputeInFloat32 = 68;
constexpr int kAnyAlgorithm = -1;
constexpr int kDefaultMath = 0;
constexpr int kNoReducedPrecisionSums = 16;

// Searching PyTorch's library finds the cuBLAS that it is linked to.
struct Functions {
  Function<int32_t, void**> guard_device{"aoti_torch_create_cuda_guard", kCudaLibrary};
  Function<void*> delete_guard{"aoti_torch_delete_cuda_guard", kCudaLibrary};
  Function<void**> handle{"torch_get_current_cuda_blas_handle", kCudaLibrary};
  Function<void*, int> set_math_mode{"cublasSetMathMode", kCudaLibrary};
  Function<void*, int, int, int, int, int, const float*, const void*, int, int, const void*, int,
           int, const float*, void*, int, int, int, int>
      gemm{"cublasGemmEx", kCudaLibrary};
};

// Null for a PyTorch that has cuBLAS built in and hidden.
const Functions* functions() {
  static const std::optional<Functions> kFound =
      find(kCudaLibrary, "cublasGemmEx") != nullptr ? std::optional(Functions()) : std::nullopt;
  return kFound ? &*kFound : nullptr;
}

int type_of(const gf::detail::BlasMatrix& matrix) {
  if (matrix.dtype.code == kDLBfloat) return kBFloat16;
  return matrix.dtype.bits == 16 ? kFloat16 : kFloat32;
}

}  // namespace

Cublas::~Cublas() {
  if (device_guard_ != nullptr) std::ignore = functions()->delete_guard.attempt(device_guard_);
}

bool Cublas::multiply(const gf_gemm& gemm) {
  if (gemm.d->device.device_type != kDLCUDA || gemm.a->dtype.bits != 16 || gemm.a->ndim != 2 ||
      gemm.row_offsets != nullptr || gemm.bias != nullptr || functions() == nullptr) {
    return false;
  }
  using gf::detail::StridedMatrix;
  const auto arguments = gf::detail::blas_arguments(StridedMatrix(*gemm.a), StridedMatrix(*gemm.b),
                                                    StridedMatrix(*gemm.d));
  if (!arguments) return false;
  const Functions& call = *functions();
  if (device_guard_ == nullptr) call.guard_device(gemm.d->device.device_id, &device_guard_);
  // It comes with the current stream and a workspace.
  if (handle_ == nullptr && call.handle.attempt(&handle_) != 0) return false;

  const auto& [m, n, k, a, b, d] = *arguments;
  const float alpha = 1;
  const float beta = gemm.accumulate != 0 ? 1 : 0;
  // A user may have forbidden those sums, and the stable ABI cannot ask.
  call.set_math_mode(handle_, kNoReducedPrecisionSums);
  const int32_t status = call.gemm.attempt(
      handle_, a.transposed ? 1 : 0, b.transposed ? 1 : 0, m, n, k, &alpha, a.data, type_of(a),
      a.leading_dimension, b.data, type_of(b), b.leading_dimension, &beta, d.data, type_of(d),
      d.leading_dimension, kComputeInFloat32, kAnyAlgorithm);
  call.set_math_mode(handle_, kDefaultMath);
  return status == 0;
}

}  // namespace gatefuse::torch
