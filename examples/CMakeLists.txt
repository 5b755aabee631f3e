# Built on its own, this uses an installed gatefuse: name its prefix in CMAKE_PREFIX_PATH.
cmake_minimum_required(VERSION 3.25)
project(gatefuse_examples LANGUAGES C CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(gatefuse 0.1 REQUIRED)
  enable_testing()
endif()

foreach(language c cpp)
  add_executable(swiglu_${language} swiglu.${language})
  set_target_properties(swiglu_${language} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF
                        CXX_STANDARD 17 CXX_EXTENSIONS OFF)
  target_compile_options(swiglu_${language} PRIVATE -pedantic-errors)
  target_link_libraries(swiglu_${language} PRIVATE gatefuse::gatefuse)
  add_test(NAME swiglu_${language} COMMAND swiglu_${language})
  set_tests_properties(swiglu_${language} PROPERTIES PASS_REGULAR_EXPRESSION "^2.19318 7.04638\n$")
endforeach()
