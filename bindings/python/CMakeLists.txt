find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOMINSIZE module.cpp named_call.cpp openmp.cpp
                    ../torch/cublas.cpp ../torch/lender.cpp ../torch/operators.cpp
                    ../torch/settings.cpp ../torch/stable_abi.cpp)
target_link_libraries(_native PRIVATE gatefuse gatefuse_flags ${CMAKE_DL_LIBS})
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS _native LIBRARY DESTINATION gatefuse)
