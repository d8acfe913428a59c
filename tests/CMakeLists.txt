pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# Dozens of programs each hold the whole library, and lld links one in a third of ld's time.
include(CheckLinkerFlag)
set(LLD -fuse-ld=lld LINKER:--threads=1)
check_linker_flag(C "${LLD}" HAS_LLD)
if(HAS_LLD)
  add_link_options(${LLD})
endif()

add_compile_options(-g1) # a failed assertion names its own line

# In any folder, test_*.c are cmocka programs, drivers/*.c are programs through which the Python
# tests reach what the command line does not, and the other C files are fixtures.
file(GLOB_RECURSE UNIT_TESTS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS test_*.c)
file(GLOB_RECURSE FIXTURES RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.c)
list(FILTER FIXTURES EXCLUDE REGEX "/test_|^(faults|fuzz|support/mock_cuda)/")
set(DRIVERS ${FIXTURES})
list(FILTER DRIVERS INCLUDE REGEX "/drivers/")
list(REMOVE_ITEM FIXTURES ${DRIVERS})

add_library(test_support STATIC ${FIXTURES})
target_include_directories(test_support PUBLIC support support/operators)
target_link_libraries(test_support PUBLIC millrace_static PkgConfig::CMOCKA)

foreach(source ${UNIT_TESTS})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

foreach(source ${DRIVERS})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE millrace_static)
endforeach()

# The programs of faults/ stand between the library and its allocators.
add_library(scenarios OBJECT faults/inject.c faults/scenarios.c faults/serve.c)
target_link_libraries(scenarios PUBLIC millrace_server)
set(WRAPPED mr_arena_alloc mr_arena_copy pthread_create mmap munmap
            open mkostemp mkdir symlink rename fdatasync write pwrite)
list(TRANSFORM WRAPPED PREPEND LINKER:--wrap=)
target_link_options(scenarios PUBLIC -rdynamic ${WRAPPED})
add_executable(fault_sweep faults/sweep.c empty_kernels.c)
add_executable(scenario_cost faults/cost.c)
target_link_libraries(fault_sweep PRIVATE scenarios)
target_link_libraries(scenario_cost PRIVATE scenarios)

# A sweep creates thousands of engines, and each hashes the kernels' sources. The mock compiler
# reads none of them, so the sweep's are empty.
file(GLOB_RECURSE KERNELS RELATIVE ${PROJECT_SOURCE_DIR}/src CONFIGURE_DEPENDS ../src/*.cu)
list(TRANSFORM KERNELS REPLACE ".+" [[{"\0", ""}, ]])
list(JOIN KERNELS "" KERNELS)
file(CONFIGURE OUTPUT empty_kernels.c CONTENT [[
#include "backend/cuda/runtime/sources.h"
const mr_kernel_source mr_kernel_sources[] = {${KERNELS}{0, 0}};
]])

# With this folder on LD_LIBRARY_PATH, the CUDA back end plans and compiles without a GPU.
add_library(mock_cuda SHARED support/mock_cuda/driver.c)
target_include_directories(mock_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(mock_cuda PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY mock_cuda)
add_custom_command(TARGET mock_cuda POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1 mock_cuda/libcublasLt.so.13
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1 mock_cuda/libcublasLt.so.12)

add_library(mock_nccl SHARED support/mock_cuda/nccl.c)
target_include_directories(mock_nccl PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(mock_nccl PROPERTIES
  OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY mock_cuda)
target_link_libraries(mock_nccl PRIVATE mock_cuda ${CMAKE_DL_LIBS})
add_library(hide_nccl SHARED support/mock_cuda/hide_nccl.c)
target_link_libraries(hide_nccl PRIVATE ${CMAKE_DL_LIBS})

# With this one too, it only plans.
add_library(mock_nvrtc SHARED support/mock_cuda/nvrtc.c)
target_include_directories(mock_nvrtc PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(mock_nvrtc PROPERTIES
  OUTPUT_NAME nvrtc SOVERSION 13 LIBRARY_OUTPUT_DIRECTORY mock_nvrtc)
target_link_libraries(mock_nvrtc PRIVATE ${CMAKE_DL_LIBS})
add_custom_command(TARGET mock_nvrtc POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libnvrtc.so.13 mock_nvrtc/libnvrtc.so.12)

if(MILLRACE_FUZZ)
  add_subdirectory(fuzz)
endif()

if(MILLRACE_SANITIZE) # see cmake/sanitize.cmake
  set(COLD_SOURCES ${UNIT_TESTS} ${FIXTURES})
  list(FILTER COLD_SOURCES EXCLUDE REGEX scheduler)
  set_property(SOURCE ${COLD_SOURCES} PROPERTY COMPILE_OPTIONS ${COLD_OPTIONS})
endif()
