# The loadable ggml back end, with a CPU-only gatefuse beside it. See docs/ggml.md.
cmake_minimum_required(VERSION 3.25)
project(gatefuse_ggml LANGUAGES C CXX)

set(GGML_SOURCE_DIR "" CACHE PATH "The ggml that the host was built from, such as llama.cpp/ggml")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(GATEFUSE_CUDA OFF)
add_subdirectory(../.. gatefuse)

include(backend.cmake)
gatefuse_ggml_backend(ggml-gatefuse "${GGML_SOURCE_DIR}")
install(TARGETS ggml-gatefuse LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
