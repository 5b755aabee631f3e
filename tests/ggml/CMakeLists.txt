# What tests/ggml needs compiled. tools/test_ggml.sh builds the hosts first, under HOSTS.
cmake_minimum_required(VERSION 3.25)
project(gatefuse_ggml_tests LANGUAGES C CXX)

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_subdirectory(../../bindings/ggml backend)
gatefuse_ggml_backend(ggml-gatefuse-older ${HOSTS}/older/vendor/llama.cpp/ggml)

# A back end for the pinned ggml with one edit, which neither a version nor a commit gives away.
function(edited_backend name file pattern replacement)
  set(copy ${PROJECT_BINARY_DIR}/${name})
  file(GLOB headers RELATIVE ${GGML_SOURCE_DIR} ${GGML_SOURCE_DIR}/include/*.h)
  foreach(each CMakeLists.txt src/ggml-backend-impl.h ${headers})
    if(NOT each STREQUAL file)
      configure_file(${GGML_SOURCE_DIR}/${each} ${copy}/${each} COPYONLY)
    endif()
  endforeach()
  file(READ ${GGML_SOURCE_DIR}/${file} text)
  string(REGEX REPLACE "${pattern}" "${replacement}" text "${text}")
  file(WRITE ${copy}/edited "${text}")
  configure_file(${copy}/edited ${copy}/${file} COPYONLY)
  gatefuse_ggml_backend(ggml-gatefuse-${name} ${copy})
  target_compile_options(ggml-gatefuse-${name} PRIVATE -O0)
endfunction()

set(private src/ggml-backend-impl.h)
edited_backend(moved-op include/ggml.h "GGML_OP_GLU," "GGML_OP_NEW, \\0")
edited_backend(moved-field include/ggml.h "void \\* data;" "void * added; \\0")
edited_backend(device-table ${private} "struct ggml_backend_device_i {" "\\0 void * added;")
edited_backend(backend-table ${private} "struct ggml_backend_i {" "\\0 void * added;")
edited_backend(api-version ${private} "define GGML_BACKEND_API_VERSION" "\\0 1 +")
edited_backend(no-commit ${private} "pragma once" "\\0")

gatefuse_ggml_backend(ggml-gatefuse-other-commit ${GGML_SOURCE_DIR})
target_compile_options(ggml-gatefuse-other-commit PRIVATE -O0 -UGATEFUSE_GGML_COMMIT
                       -DGATEFUSE_GGML_COMMIT="0123456789")

add_library(llama_cpp INTERFACE)
target_include_directories(llama_cpp SYSTEM INTERFACE ${GGML_SOURCE_DIR}/include
                                                      ${GGML_SOURCE_DIR}/../include)
target_link_directories(llama_cpp INTERFACE ${HOSTS}/pinned/build/bin)
target_link_libraries(llama_cpp INTERFACE llama ggml ggml-cpu ggml-base gatefuse_flags)

# The adapter promises C++17, which is what ggml's programs use.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
add_library(adapter MODULE adapter.cpp)
add_executable(example ../../examples/ggml_graph.cpp)
add_executable(run_model run_model.cpp)
target_link_libraries(adapter PRIVATE llama_cpp gatefuse)
target_link_libraries(example PRIVATE llama_cpp gatefuse)
target_link_libraries(run_model PRIVATE llama_cpp)
