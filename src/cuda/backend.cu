// The table that libgatefuse looks up in this library.

#include <array>
#include <cstdio>

#include "core/backend.hpp"
#include "cuda/device.cuh"
#include "cuda/kernels.cuh"

namespace gatefuse::cuda {
namespace {

thread_local std::array<char, 512> message;

Outcome outcome_of(cudaError_t status, int device_id) {
  if (status == cudaSuccess) return {};
  cudaGetLastError();  // so that this failure is not reported again by the next call
  gf_status kind = GF_DEVICE_ERROR;
  const char* advice = "Check the stream, and the kernels that ran before this call.";
  if (status == cudaErrorInsufficientDriver || status == cudaErrorNoDevice ||
      status == cudaErrorStubLibrary) {
    kind = GF_BACKEND_UNAVAILABLE;
    advice = "This needs a GPU and a driver as new as the CUDA toolkit; otherwise use the CPU.";
  } else if (status == cudaErrorNoKernelImageForDevice) {
    kind = GF_BACKEND_UNAVAILABLE;
    advice = "Build gatefuse for this card (CMAKE_CUDA_ARCHITECTURES); the oldest is sm_80.";
  } else if (status == cudaErrorInvalidDevice) {
    kind = GF_INVALID_ARGUMENT;
    advice = "Check the tensors' device id.";
  }
  std::snprintf(message.data(), message.size(), "CUDA %d.%d reports \"%s\" for device %d. %s",
                CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, cudaGetErrorString(status),
                device_id, advice);
  return {kind, message.data()};
}

Outcome describe() {
  int device_id = 0;
  cudaDeviceProp device{};
  cudaError_t status = cudaGetDevice(&device_id);
  if (status == cudaSuccess) status = cudaGetDeviceProperties(&device, device_id);
  if (status != cudaSuccess) return outcome_of(status, device_id);
  std::snprintf(message.data(), message.size(), "%s (sm_%d%d)", device.name, device.major,
                device.minor);
  return {GF_OK, message.data()};
}

Outcome elementwise(const Problem& problem, int device_id, const gf_context& context) {
  DeviceScope scope;
  Queue queue;
  cudaError_t status = scope.enter(device_id, context, queue);
  if (status == cudaSuccess) {
    status = problem.direction == Direction::kForward ? stream_forward(problem, queue)
                                                      : stream_backward(problem, queue);
  }
  return outcome_of(status, device_id);
}

}  // namespace
}  // namespace gatefuse::cuda

extern "C" GF_API const gatefuse::Backend gf_cuda_backend{
    .describe = gatefuse::cuda::describe, .elementwise = gatefuse::cuda::elementwise};
