# The instruction sets that the CPU loops are compiled for. `Real` holds vectors in a struct, which
# rules out the scalable ones (SVE, RVV).
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(gatefuse PRIVATE -mssse3)
  target_compile_definitions(gatefuse PRIVATE HWY_DISABLE_PCLMUL_AES
                             "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_SSSE3))")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(gatefuse PRIVATE HWY_COMPILE_ONLY_STATIC)
else()
  message(FATAL_ERROR "gatefuse builds for x86-64 and aarch64, not ${CMAKE_SYSTEM_PROCESSOR}.")
endif()
