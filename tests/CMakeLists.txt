find_package(GTest REQUIRED)

function(gatefuse_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE gatefuse gatefuse_flags GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

gatefuse_test(host_test core/abi_test.cpp quantize/abi_test.cpp gemm/abi_test.cpp
              core/divisor_test.cpp gemm/schedule_test.cpp elementwise/helpers_test.cpp)

if(GATEFUSE_SANITIZE)
  target_sources(host_test PRIVATE cuda/cards_test.cpp)
endif()

add_library(test_tensors STATIC core/guarded_tensor.cpp core/naive_matmul.cpp)
target_link_libraries(test_tensors PRIVATE gatefuse_flags)

# Checks in these inner loops would take most of the tests' time. The matmul keeps those on memory.
if(GATEFUSE_SANITIZE)
  set_source_files_properties(core/bounded.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
  set_source_files_properties(core/naive_matmul.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=undefined")
endif()

add_library(test_layers OBJECT core/bounded.cpp mlp/layer.cpp mlp/oracle.cpp mlp/adapter_oracle.cpp)
target_link_libraries(test_layers PRIVATE gatefuse_flags GTest::gtest)

gatefuse_test(decode_test decode/weights.cpp decode/decoding_layer.cpp decode/conversions_test.cpp
              decode/values_test.cpp decode/experts_test.cpp decode/codes_test.cpp
              decode/codebook_test.cpp decode/refusals_test.cpp decode/dense_kernel_test.cpp)
target_link_libraries(decode_test PRIVATE test_layers test_tensors)
# The size of a block of weights follows that of a vector.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  foreach(target avx2 ssse3)
    add_test(NAME decode_test_${target} COMMAND decode_test --gtest_filter=*/cpu)
    set_tests_properties(decode_test_${target} PROPERTIES ENVIRONMENT GATEFUSE_CPU_TARGET=${target}
                         SKIP_REGULAR_EXPRESSION "but this CPU runs only")
  endforeach()
endif()

gatefuse_test(mlp_test mlp/values_test.cpp mlp/experts_test.cpp mlp/passes_test.cpp
              mlp/gradients_test.cpp mlp/matmul_test.cpp mlp/refusals_test.cpp mlp/adapters_test.cpp
              gemm/lent_matmul_test.cpp gemm/tiles_test.cpp)
target_link_libraries(mlp_test PRIVATE test_layers test_tensors)
include(${PROJECT_SOURCE_DIR}/examples/cblas.cmake)
if(TARGET CBLAS::CBLAS)
  target_sources(mlp_test PRIVATE gemm/cblas_test.cpp)
  target_link_libraries(mlp_test PRIVATE CBLAS::CBLAS)
else()
  message(WARNING "CBLAS was not found: the tests of its callback are skipped")
endif()

# Sanitizers bring their own allocator, which these tests replace and which does not survive a fork.
# tools/test_threads.sh builds thread_test under TSan.
if(NOT GATEFUSE_SANITIZE)
  add_library(sample_calls STATIC core/described_call.cpp core/sample_calls.cpp)
  target_link_libraries(sample_calls PRIVATE gatefuse_flags test_tensors)
  foreach(name thread_test fork_test)
    gatefuse_test(${name} core/${name}.cpp)
    target_link_libraries(${name} PRIVATE sample_calls gatefuse)
  endforeach()

  # These link the library's objects, so they find the stub beside them as their CUDA back end.
  add_library(stub_card MODULE core/stub_card.cpp)
  target_link_libraries(stub_card PRIVATE gatefuse_flags)
  set_target_properties(stub_card PROPERTIES OUTPUT_NAME gatefuse_cuda LIBRARY_OUTPUT_DIRECTORY stub)
  add_executable(stub_card_test core/memory_test.cpp core/plan_test.cpp core/other_cards_test.cpp
                 core/allocation_count.cpp $<TARGET_OBJECTS:gatefuse>)
  target_link_libraries(stub_card_test PRIVATE sample_calls gatefuse_flags GTest::gmock GTest::gtest_main
                        ${CMAKE_DL_LIBS})
  set_target_properties(stub_card_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY stub)
  add_dependencies(stub_card_test gatefuse stub_card)
  add_test(NAME stub_card_test COMMAND stub_card_test)
endif()

if(CMAKE_CUDA_COMPILER)
  gatefuse_test(gpu_test cuda/dependent_launch_test.cu)
  find_package(CUDAToolkit QUIET)
  if(TARGET CUDA::cublas)
    target_sources(gpu_test PRIVATE gemm/cublas_test.cu)
    target_link_libraries(gpu_test PRIVATE test_tensors CUDA::cublas)
  else()
    message(WARNING "cuBLAS was not found: the tests of its callback are skipped")
  endif()
  set_tests_properties(gpu_test PROPERTIES SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
endif()
