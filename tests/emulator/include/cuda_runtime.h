// As much of CUDA as the kernels outside sm90/ use, on the host. Device memory is the host's,
// and a launch has finished when it returns. Only device 0 works; cards.hpp has the others.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>

#include "../cards.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own names

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one at a time

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

inline std::byte* shared_memory;

void run_grid(dim3 blocks, dim3 threads, size_t shared_bytes, const std::function<void()>& kernel);
void sync_block();
uint32_t shuffle(uint32_t value, unsigned source_lane);

// Gives each lane the words of all, at the price of one shuffle.
using Words = std::array<uint32_t, 6>;
const std::array<Words, 32>& exchange(const Words& own);

}  // namespace emulator

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline void __syncwarp() { emulator::shuffle(0, 0); }
inline void __syncthreads() { emulator::sync_block(); }

template <class T>
T __shfl_xor_sync(unsigned /*all_lanes*/, T value, unsigned lanes) {
  return std::bit_cast<T>(
      emulator::shuffle(std::bit_cast<uint32_t>(value), threadIdx.x % 32 ^ lanes));
}

inline uint32_t __shfl_sync(unsigned /*all_lanes*/, uint32_t value, unsigned lane) {
  return emulator::shuffle(value, lane);
}

inline uint32_t __shfl_up_sync(unsigned /*all_lanes*/, uint32_t value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return emulator::shuffle(value, lane >= distance ? lane - distance : lane);
}

inline uint32_t __reduce_max_sync(unsigned all_lanes, uint32_t value) {
  for (unsigned lanes = 1; lanes < 32; lanes *= 2)
    value = std::max(value, __shfl_xor_sync(all_lanes, value, lanes));
  return value;
}

inline bool __all_sync(unsigned all_lanes, bool holds) {
  return __reduce_max_sync(all_lanes, holds ? 0 : 1) == 0;
}

inline uint32_t __ballot_sync(unsigned /*all_lanes*/, bool holds) {
  const auto& votes = emulator::exchange({holds ? 1U : 0U});
  uint32_t lanes = 0;
  for (unsigned lane = 0; lane < 32; ++lane) lanes |= votes[lane][0] << lane;
  return lanes;
}

inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline float __saturatef(float x) { return x > 0 ? std::min(x, 1.0f) : 0; }
inline int __float2int_rn(float x) {
  return std::isnan(x) ? 0 : static_cast<int>(std::rint(std::clamp(x, -2e9f, 2e9f)));
}
inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, unsigned bits) {
  return high << bits | low >> (32 - bits);
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= ((uint64_t{high} << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return result;
}
inline uint32_t __viaddmin_u16x2(uint32_t a, uint32_t b, uint32_t c) {
  return std::min((a + b) & 0xFFFF, c & 0xFFFF) |
         std::min(((a >> 16) + (b >> 16)) & 0xFFFF, c >> 16) << 16;
}
inline uint32_t __vimin3_u16x2(uint32_t a, uint32_t b, uint32_t c) {
  return __viaddmin_u16x2(__viaddmin_u16x2(a, 0, b), 0, c);
}
inline void atomicMax(int* target, int value) { *target = std::max(*target, value); }
template <class T>
T atomicAdd(T* target, T value) {
  return std::exchange(*target, *target + value);
}

enum cudaError_t {
  cudaSuccess,
  cudaErrorCallRequiresNewerDriver,
  cudaErrorCompatNotSupportedOnDevice,
  cudaErrorInsufficientDriver,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDevice,
  cudaErrorInvalidPtx,
  cudaErrorJitCompilationDisabled,
  cudaErrorJitCompilerNotFound,
  cudaErrorNoDevice,
  cudaErrorNoKernelImageForDevice,
  cudaErrorStubLibrary,
  cudaErrorSystemDriverMismatch,
  cudaErrorUnsupportedPtxVersion,
};
enum {
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaLaunchAttributeClusterDimension,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrMultiProcessorCount,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaEnableDefault
};

using cudaStream_t = struct CUstream_st*;

struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
    dim3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

struct cudaDeviceProp {
  const char* name;
  int major, minor;
};

struct cudaFuncAttributes {
  int ptxVersion;
};

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096);
  const dim3 blocks = config->gridDim;
  const unsigned threads = config->blockDim.x;
  if (blocks.x - 1 >= INT32_MAX || blocks.y - 1 >= 65535 || blocks.z - 1 >= 65535 ||
      threads - 1 >= 1024 || threads % 32 != 0 || config->dynamicSmemBytes > (96 << 10)) {
    return cudaErrorInvalidConfiguration;
  }
  emulator::run_grid(blocks, config->blockDim, config->dynamicSmemBytes,
                     [&] { kernel(arguments); });
  return cudaSuccess;
}

template <class T>
cudaError_t answer(T* target, T value) {
  *target = value;
  return cudaSuccess;
}

namespace emulator {
inline thread_local int entered_device;  // every call sets it, since there is no context
}

inline cudaError_t cudaGetDevice(int* device) {
  const char* const current = std::getenv(emulator::kCurrentCardVariable);
  return answer(device, current != nullptr ? std::atoi(current) : 0);
}
inline cudaError_t cudaSetDevice(int device) {
  emulator::entered_device = device;
  return device == 0 || emulator::is_faulty_card(device) ? cudaSuccess : cudaErrorInvalidDevice;
}
// Not Hopper, whose tiles are not emulated.
inline cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int device) {
  const int major = device == emulator::kTuringCard ? 7 : 8;
  return answer(value, attribute == cudaDevAttrMultiProcessorCount ? 4 : major);
}
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)()) {
  if (emulator::entered_device == emulator::kCardWithOldDriver)
    return cudaErrorUnsupportedPtxVersion;
  if (emulator::entered_device != 0) return cudaErrorNoKernelImageForDevice;
  return answer(attributes, {90});
}
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device == emulator::kTuringCard) return answer(properties, {"Tesla T4", 7, 5});
  return answer(properties, {"emulator", 9, 0});
}
inline cudaError_t cudaFuncSetAttribute(const void*, int, int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "an emulated error"; }

// The only driver calls in use get and set the context, and there is none.
inline cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, int,
                                                    void*) {
  return answer(function, reinterpret_cast<void*>(+[](void*) { return 0; }));
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
