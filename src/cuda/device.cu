#include <atomic>
#include <cstdlib>
#include <string_view>

#include "cuda/device.cuh"

namespace gatefuse::cuda {
namespace {

// Restoring a device with cudaSetDevice would create a context on it, which costs hundreds of
// megabytes. The driver's own calls restore exactly what was current, which may be nothing.
struct Driver {
  cudaError_t status = cudaSuccess;
  int (*get_context)(void**) = nullptr;
  int (*set_context)(void*) = nullptr;

  Driver() {
    find("cuCtxGetCurrent", get_context);
    find("cuCtxSetCurrent", set_context);
  }

  template <class Function>
  void find(const char* name, Function*& function) {
    constexpr unsigned kCuda12 = 12000;
    if (status != cudaSuccess) return;
    status = cudaGetDriverEntryPointByVersion(name, reinterpret_cast<void**>(&function), kCuda12,
                                              cudaEnableDefault, nullptr);
    if (status == cudaSuccess && function == nullptr) status = cudaErrorInsufficientDriver;
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

bool pdl_is_switched_off() {
  static const bool off = [] {
    const char* const value = std::getenv("GATEFUSE_PDL");
    return value != nullptr && std::string_view(value) == "0";
  }();
  return off;
}

// Compiled like every other kernel, so it tells which of our builds the driver picks.
__global__ void probe_kernel() {}

struct Traits {
  int multiprocessors;
  int ptx_version;
};

// `device_id` is current.
cudaError_t traits_of(int device_id, Traits& traits) {
  constexpr int kCachedDevices = 64;
  static std::atomic<Traits> cache[kCachedDevices];
  if (device_id < kCachedDevices) traits = cache[device_id].load(std::memory_order_relaxed);
  if (traits.multiprocessors != 0) return cudaSuccess;

  cudaFuncAttributes attributes{};
  cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (status != cudaSuccess) return status;
  traits.ptx_version = attributes.ptxVersion;
  status =
      cudaDeviceGetAttribute(&traits.multiprocessors, cudaDevAttrMultiProcessorCount, device_id);
  if (status == cudaSuccess && device_id < kCachedDevices) {
    cache[device_id].store(traits, std::memory_order_relaxed);
  }
  return status;
}

}  // namespace

DeviceScope::~DeviceScope() {
  if (switched_) driver().set_context(previous_context_);
}

cudaError_t DeviceScope::enter(int device_id, const gf_context& context, Queue& queue) {
  if (driver().status != cudaSuccess) return driver().status;
  int current = -1;
  cudaError_t status = cudaGetDevice(&current);
  if (status != cudaSuccess) return status;
  driver().get_context(&previous_context_);
  if (previous_context_ == nullptr || current != device_id) {
    switched_ = true;
    status = cudaSetDevice(device_id);
    if (status != cudaSuccess) return status;
  }
  Traits traits{};
  status = traits_of(device_id, traits);
  queue.stream = static_cast<cudaStream_t>(context.stream);
  queue.multiprocessors = traits.multiprocessors;
  queue.dependent_launch =
      context.disable_pdl == 0 && !pdl_is_switched_off() && traits.ptx_version >= 90;
  return status;
}

}  // namespace gatefuse::cuda
