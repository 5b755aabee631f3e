find_package(GTest REQUIRED)

function(gatefuse_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE gatefuse gatefuse_flags GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

gatefuse_test(host_test abi_test.cpp fused_abi_test.cpp linear_abi_test.cpp
              divisor_test.cpp schedule_test.cpp)

if(CMAKE_CUDA_COMPILER)
  gatefuse_test(gpu_test dependent_launch_test.cu)
  set_tests_properties(gpu_test PROPERTIES SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
endif()
