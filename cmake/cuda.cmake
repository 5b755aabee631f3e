# The CUDA back end. Without nvcc the rest still builds, and CUDA tensors get a clear error.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "nvcc was not found: building without the CUDA back end")
  return()
endif()

# PTX for compute_90a would load on no later card, so plain compute_90 comes along for those.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90a-real 90-virtual)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13.0)
  message(FATAL_ERROR "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}; gatefuse needs 13.0 or later. "
                      "Set GATEFUSE_CUDA=OFF to build for the CPU alone.")
endif()

# CMake 3.25.1 does not know CUDA_STANDARD 20. A jump table for the choice of activation would add a
# read of constant memory to the latency of a one-token call.
set(CMAKE_CUDA_STANDARD_DEFAULT "")
set(cuda_flags -std=c++20 --fmad=false --expt-relaxed-constexpr -Xcompiler=-fvisibility=hidden
               --jump-table-density=101 -Xfatbin=-compress-all)
if(GATEFUSE_STRICT)
  list(APPEND cuda_flags -Werror=all-warnings -Xptxas=-warn-spills,-warn-lmem-usage,-Werror)
endif()
target_compile_options(gatefuse_flags INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

# wgmma exists on sm_90a alone, so these are built for it whatever the other architectures are.
add_library(gatefuse_sm90 OBJECT ${sm90_sources})
target_link_libraries(gatefuse_sm90 PRIVATE gatefuse_flags)
set_target_properties(gatefuse_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)

gatefuse_shared_library(gatefuse_cuda ${cuda_sources} $<TARGET_OBJECTS:gatefuse_sm90>)
set_target_properties(gatefuse_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
