# The instruction sets that the CPU loops are compiled for. `Real` holds vectors in a struct, which
# rules out the scalable ones (SVE, RVV).
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(gatefuse PRIVATE -mssse3)
  target_compile_definitions(gatefuse PRIVATE HWY_DISABLE_PCLMUL_AES
                             "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_SSSE3))")
  # GCC would copy and clear the checks' structs with `rep` instructions, which are slow to start.
  # Other builds go without the option, since clang-tidy reads their commands and does not know it.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/core/*.cpp)
    set_source_files_properties(${core_sources} PROPERTIES COMPILE_OPTIONS
                                $<$<CONFIG:Release>:-mstringop-strategy=libcall>)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(gatefuse PRIVATE HWY_COMPILE_ONLY_STATIC)
else()
  message(FATAL_ERROR "gatefuse builds for x86-64 and aarch64, not ${CMAKE_SYSTEM_PROCESSOR}.")
endif()

# Highway's assertions call its library, and we use only its headers.
target_compile_definitions(gatefuse PRIVATE HWY_IS_DEBUG_BUILD=0)

file(GLOB_RECURSE vector_sources CONFIGURE_DEPENDS src/cpu/*loops.cpp)

# Sanitized loops keep the checks on the caller's memory. The other checks stop vectors from living
# in registers, and then these files take ten times as long to compile.
if(GATEFUSE_SANITIZE)
  set_source_files_properties(${vector_sources} PROPERTIES COMPILE_OPTIONS
                              "-g0;-fno-sanitize=undefined;-fno-sanitize-address-use-after-scope")
endif()

# GCC interleaves the vectors of a `Real` only if it schedules before allocating registers, which is
# worth 5 to 10% on AVX2.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT GATEFUSE_SANITIZE)
  set_source_files_properties(${vector_sources} PROPERTIES COMPILE_OPTIONS
                              "-fschedule-insns;-fsched-pressure")
endif()
