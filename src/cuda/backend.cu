// The table that libgatefuse looks up in this library.

#include <array>
#include <cstdio>

#include "core/backend.hpp"
#include "cuda/decode/steps.cuh"
#include "cuda/device.cuh"
#include "cuda/elementwise/steps.cuh"
#include "cuda/gemm/steps.cuh"
#include "cuda/lora/steps.cuh"
#include "cuda/outcome.cuh"
#include "cuda/quantize/steps.cuh"
#include "cuda/routing/steps.cuh"

namespace gatefuse::cuda {
namespace {

Outcome describe() {
  thread_local std::array<char, 512> text;
  int device_id = 0;
  cudaDeviceProp device{};
  cudaError_t status = cudaGetDevice(&device_id);
  if (status == cudaSuccess) status = cudaGetDeviceProperties(&device, device_id);
  if (status == cudaSuccess) status = check_generation(device.major);
  if (status != cudaSuccess) return outcome_of(status, device_id);
  std::snprintf(text.data(), text.size(), "%s (sm_%d%d)", device.name, device.major, device.minor);
  return {GF_OK, text.data()};
}

Outcome current_device(int& device_id) {
  const cudaError_t status = cudaGetDevice(&device_id);
  return outcome_of(status, device_id);
}

cudaError_t run_elementwise(const Problem& problem, const Queue& queue) {
  return problem.direction == Direction::kForward ? elementwise_forward(problem, queue)
                                                  : elementwise_backward(problem, queue);
}

cudaError_t run_quantize(const QuantizeProblem& problem, const Queue& queue) {
  Sweep last;
  cudaError_t status = prepare(problem, queue);
  if (status == cudaSuccess)
    status = (problem.backward() ? sweep_backward : sweep_forward)(problem, queue, last);
  return status == cudaSuccess ? finish_sums(problem, last, queue) : status;
}

Outcome inspect(int device_id, Card& card) {
  cudaError_t status =
      cudaDeviceGetAttribute(&card.major, cudaDevAttrComputeCapabilityMajor, device_id);
  if (status == cudaSuccess) status = check_generation(card.major);
  if (status == cudaSuccess)
    status =
        cudaDeviceGetAttribute(&card.multiprocessors, cudaDevAttrMultiProcessorCount, device_id);
  return outcome_of(status, device_id);
}

cudaError_t run_gemm(const GemmProblem& problem, const Queue& queue) {
  cudaError_t status = prepare_gemm(problem, queue);
  const auto multiply = problem.kernel == GF_KERNEL_DECODE     ? decode
                        : problem.kernel == GF_KERNEL_AUTO     ? scalar::multiply
                        : problem.kernel == GF_KERNEL_MMA_SYNC ? sm80::multiply
                                                               : sm90::multiply;
  if (status == cudaSuccess && problem.tokens > 0) status = multiply(problem, queue);
  return status == cudaSuccess ? finish_gemm(problem, queue) : status;
}

cudaError_t run_lora(const LoraProblem& problem, const Queue& queue) {
  return std::visit([&](const auto& each) { return launch_lora(each, queue); }, problem);
}

cudaError_t run_routing(const RoutingProblem& problem, const Queue& queue) {
  return std::visit([&](const auto& each) { return route(each, queue); }, problem);
}

cudaError_t run_weights(const WeightProblem& problem, const Queue& queue) {
  return std::visit([&](const auto& each) { return launch_weights(each, queue); }, problem);
}

template <class Work, cudaError_t (*kLaunch)(const Work&, const Queue&)>
Outcome on_device(const Work& work, int device_id, const gf_context& context) {
  DeviceScope scope;
  Queue queue;
  const cudaError_t status = scope.enter(device_id, context, queue);
  return outcome_of(status == cudaSuccess ? kLaunch(work, queue) : status, device_id);
}

constexpr Backend kBackend{.describe = describe,
                           .current_device = current_device,
                           .elementwise = on_device<Problem, run_elementwise>,
                           .quantize = on_device<QuantizeProblem, run_quantize>,
                           .update_scales = on_device<ScaleUpdate, update_scales>,
                           .inspect = inspect,
                           .gemm = on_device<GemmProblem, run_gemm>,
                           .lora = on_device<LoraProblem, run_lora>,
                           .routing = on_device<RoutingProblem, run_routing>,
                           .weights = on_device<WeightProblem, run_weights>};

}  // namespace
}  // namespace gatefuse::cuda

extern "C" GF_API const gatefuse::Backend gf_cuda_backend = gatefuse::cuda::kBackend;
