include(headers.cmake)

gatefuse_shared_library(gatefuse_xla handlers.cpp cpu_threads.cpp)
target_include_directories(gatefuse_xla SYSTEM PRIVATE ${XLA_FFI_INCLUDE_DIR})
target_link_libraries(gatefuse_xla PRIVATE gatefuse)
set_target_properties(gatefuse_xla PROPERTIES INSTALL_RPATH "$ORIGIN")
