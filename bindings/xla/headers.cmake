# Sets XLA_FFI_INCLUDE_DIR. XLA refuses a handler whose headers are newer than itself, so they come
# from the oldest jaxlib that gatefuse.jax supports on this Python, whichever one is installed.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
set(oldest_jaxlib 0.10.2)
if(Python_VERSION VERSION_GREATER_EQUAL 3.15)
  set(oldest_jaxlib 0.11.1)
endif()
if(XLA_FFI_INCLUDE_DIR)
  return()
endif()

# An isolated build has that release.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "from importlib.metadata import distribution as find
jaxlib = find('jaxlib')
assert jaxlib.version == '${oldest_jaxlib}'
print(jaxlib.locate_file('jaxlib/include'), end='')"
  OUTPUT_VARIABLE XLA_FFI_INCLUDE_DIR ERROR_QUIET)
if(XLA_FFI_INCLUDE_DIR)
  return()
endif()

# Any other keeps the headers of its wheel in the build folder.
set(folder ${CMAKE_CURRENT_BINARY_DIR}/jaxlib-${oldest_jaxlib})
set(XLA_FFI_INCLUDE_DIR ${folder}/jaxlib/include)
if(NOT EXISTS ${XLA_FFI_INCLUDE_DIR}/xla/ffi/api/ffi.h)
  message(STATUS "jaxlib ${oldest_jaxlib} is not installed; fetching its headers")
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m pip download --quiet --no-deps --only-binary=:all:
            --dest=${folder} jaxlib==${oldest_jaxlib}
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "pip could not fetch jaxlib ${oldest_jaxlib}, whose headers gatefuse.jax "
                        "needs. Install it, or set XLA_FFI_INCLUDE_DIR to its include folder, or "
                        "set GATEFUSE_JAX=OFF.")
  endif()
  file(GLOB wheel ${folder}/*.whl)
  file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${folder} PATTERNS jaxlib/include/*)
  file(REMOVE ${wheel})
endif()
