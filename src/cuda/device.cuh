// Makes a tensor's device current for one call, and knows what that device can do.
#pragma once

#include "cuda/launch.cuh"
#include "gatefuse/gatefuse.h"

namespace gatefuse::cuda {

class DeviceScope {
 public:
  DeviceScope() = default;
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  // On success, `queue` is ready for launches until this scope ends.
  cudaError_t enter(int device_id, const gf_context& context, Queue& queue);

 private:
  void* previous_context_ = nullptr;
  bool switched_ = false;
};

}  // namespace gatefuse::cuda
