# Builds the optional module woqtool._sycl. The script `build` beside this file runs CMake with the right compiler.
cmake_minimum_required(VERSION 3.20)
project(woq_sycl LANGUAGES CXX)

set(WOQ_TBB "" CACHE PATH "A folder whose TBB the OpenCL CPU runtime is to use in place of its own")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_TYPE Release)
add_compile_options(-fp-model=precise)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_sycl NB_DOMAIN woq_sycl NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
target_include_directories(_sycl PRIVATE ..)
# A device compiles each kernel at its first use, so it never sees one for a sub-group size that it lacks.
set(sycl_flags -fsycl -fsycl-device-code-split=per_kernel)
target_compile_options(_sycl PRIVATE ${sycl_flags} -Wall -Wextra)
target_link_options(_sycl PRIVATE ${sycl_flags} -fp-model=precise)

get_filename_component(toolchain ${CMAKE_CXX_COMPILER} DIRECTORY)
set_target_properties(_sycl PROPERTIES INSTALL_RPATH "${WOQ_TBB};${toolchain}/../lib" BUILD_WITH_INSTALL_RPATH ON)
if(WOQ_TBB)
  target_link_libraries(_sycl PRIVATE -Wl,--push-state,--no-as-needed
    ${WOQ_TBB}/libtbb.so.12 ${WOQ_TBB}/libtbbmalloc.so.2 -Wl,--pop-state)
endif()
install(TARGETS _sycl LIBRARY DESTINATION .)
