# The CUDA back end's own sources, compiled for the host. The headers here stand in for the CUDA
# runtime and for the ptx/ folders.
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
gatefuse_shared_library(gatefuse_cuda ${cuda_sources} grid.cpp no_tiles.cpp)
target_include_directories(gatefuse_cuda BEFORE PRIVATE include)
# The limit is low enough for the tests to reach the code that splits a launch.
target_compile_definitions(gatefuse_cuda PRIVATE GF_NO_UNROLL GF_MAX_LAUNCH_ELEMENTS=100000)
# Registers of lanes past an edge are never loaded, and never stored.
target_compile_options(gatefuse_cuda PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
