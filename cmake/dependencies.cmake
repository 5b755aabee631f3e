# Highway and DLPack are used as headers: an installed copy if there is one, or else a pinned release.

function(gatefuse_find_headers variable header package repository tag subdirectory)
  find_path(${variable} ${header})
  if(${variable})
    return()
  endif()
  set(folder ${PROJECT_BINARY_DIR}/fetched/${package})
  if(NOT EXISTS ${folder}/${subdirectory}/${header})
    message(STATUS "${header} is not installed; fetching ${repository} ${tag}")
    file(REMOVE_RECURSE ${folder})
    execute_process(COMMAND git clone --quiet --depth=1 --branch=${tag} ${repository} ${folder}
                    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
    if(failed)
      message(FATAL_ERROR "gatefuse needs ${header}, which git could not fetch: install "
                          "${package}, or set ${variable} to the folder that holds it.")
    endif()
  endif()
  set(${variable} ${folder}/${subdirectory} PARENT_SCOPE)
endfunction()

gatefuse_find_headers(HWY_INCLUDE_DIR hwy/highway.h
                      libhwy-dev https://github.com/google/highway.git 1.4.0 .)
gatefuse_find_headers(DLPACK_INCLUDE_DIR dlpack/dlpack.h
                      libdlpack-dev https://github.com/dmlc/dlpack.git v1.1 include)

find_package(Threads REQUIRED)
