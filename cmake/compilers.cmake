# Enables C and C++, or says in one sentence what to install.
include(CheckCXXSourceCompiles)
include(CheckLanguage)

set(advice "gatefuse needs a C++20 compiler: install g++ 11 or later.")
foreach(language C CXX)
  check_language(${language})
  if(NOT CMAKE_${language}_COMPILER)
    unset(CMAKE_${language}_COMPILER CACHE)  # so that the next run looks again
    message(FATAL_ERROR ${advice})
  endif()
  enable_language(${language})
endforeach()

check_cxx_source_compiles("#include <bit>\nint main() { return std::bit_cast<int>(0.0f); }"
                          GATEFUSE_HAS_CXX20)
if(NOT GATEFUSE_HAS_CXX20)
  unset(GATEFUSE_HAS_CXX20 CACHE)
  message(FATAL_ERROR ${advice})
endif()
