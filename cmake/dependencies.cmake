# Highway and DLPack are used as headers: an installed copy if there is one, or else a pinned release.
include(FetchContent)

function(gatefuse_find_headers variable header name repository tag subdirectory)
  find_path(${variable} ${header})
  if(NOT ${variable})
    message(STATUS "${header} is not installed; fetching ${name} ${tag}")
    # SOURCE_SUBDIR names a folder with no CMakeLists.txt, so nothing of theirs is built.
    FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON
                         SOURCE_SUBDIR none)
    FetchContent_MakeAvailable(${name})
    set(${variable} ${${name}_SOURCE_DIR}/${subdirectory} PARENT_SCOPE)
  endif()
endfunction()

gatefuse_find_headers(HWY_INCLUDE_DIR hwy/highway.h
                      highway https://github.com/google/highway.git 1.4.0 .)
gatefuse_find_headers(DLPACK_INCLUDE_DIR dlpack/dlpack.h
                      dlpack https://github.com/dmlc/dlpack.git v1.1 include)

find_package(Threads REQUIRED)
