// Starts a kernel on a stream.
#pragma once

#include <cuda_runtime.h>

namespace gatefuse::cuda {

struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 1;
  // Only for kernels compiled for sm_90 or later: older code lacks the wait, and would race.
  bool dependent_launch = false;
};

template <class Arguments>
cudaError_t launch(void (*kernel)(Arguments), const Arguments& arguments, dim3 blocks, int threads,
                   const Queue& queue) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = dim3(threads);
  config.stream = queue.stream;
  config.attrs = &attribute;
  config.numAttrs = queue.dependent_launch ? 1 : 0;
  return cudaLaunchKernelEx(&config, kernel, arguments);
}

}  // namespace gatefuse::cuda
