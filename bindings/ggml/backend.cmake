# What ggml_version() returns in a build of `source`.
function(gatefuse_ggml_version variable source)
  if(NOT EXISTS "${source}/src/ggml-backend-impl.h")
    message(FATAL_ERROR "GGML_SOURCE_DIR is \"${source}\", which has no src/ggml-backend-impl.h. "
                        "Set it to the ggml source of your program, such as llama.cpp/ggml.")
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${source}/CMakeLists.txt")
  file(STRINGS "${source}/CMakeLists.txt" lines REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
  list(JOIN numbers . version)
  if(NOT version VERSION_GREATER_EQUAL 0.12)
    message(FATAL_ERROR "The ggml in ${source} is older than 0.12. Update your program.")
  endif()
  set(${variable} ${version} PARENT_SCOPE)
endfunction()

# The commit of `source`, or nothing if git does not track it.
function(gatefuse_ggml_commit variable source)
  execute_process(COMMAND git ls-files --error-unmatch CMakeLists.txt WORKING_DIRECTORY "${source}"
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  set(commit "")
  if(NOT failed)
    execute_process(COMMAND git rev-parse HEAD WORKING_DIRECTORY "${source}"
                    OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE)
    # A pull or a checkout adds to this log, and the next build then asks again.
    execute_process(COMMAND git rev-parse --absolute-git-dir WORKING_DIRECTORY "${source}"
                    OUTPUT_VARIABLE git_dir OUTPUT_STRIP_TRAILING_WHITESPACE)
    if(EXISTS "${git_dir}/logs/HEAD")
      set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${git_dir}/logs/HEAD")
    endif()
  endif()
  set(${variable} "${commit}" PARENT_SCOPE)
endfunction()

# A back end for hosts that were built from `source`. It links to no ggml: see host.hpp.
function(gatefuse_ggml_backend target source)
  gatefuse_ggml_version(version "${source}")
  gatefuse_ggml_commit(commit "${source}")
  message(STATUS "${target} is for ggml ${version} ${commit}")

  file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/*.cpp)
  add_library(${target} MODULE ${sources})
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_definitions(${target} PRIVATE GATEFUSE_GGML_VERSION="${version}"
                                               GATEFUSE_GGML_COMMIT="${commit}")
  target_include_directories(${target} SYSTEM PRIVATE "${source}/include" "${source}/src")
  target_link_libraries(${target} PRIVATE gatefuse gatefuse_flags ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE LINKER:-z,defs)
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden
                        VISIBILITY_INLINES_HIDDEN ON INSTALL_RPATH $ORIGIN)
endfunction()
