cmake_minimum_required(VERSION 3.20)
file(STRINGS include/millrace.h version REGEX "^#define MR_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(millrace VERSION ${version} LANGUAGES C
  DESCRIPTION "Runs Hugging Face language models exactly as published")

option(MILLRACE_TESTS "Build the C tests, and make warnings errors" OFF)
set(MILLRACE_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")
set(MILLRACE_FUZZ "" CACHE STRING "short or long: also build the fuzzers, for such runs (clang)")

set(CMAKE_C_STANDARD 17)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE)
if(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O2 -g)
endif()
# A newer compiler's warnings must not stop a user's build.
add_compile_options(-Wall -Wextra $<$<BOOL:${MILLRACE_TESTS}>:-Werror> -Wshadow -Wvla)
# No contraction, so that the reference arithmetic rounds alike on every processor.
add_compile_options(-ffp-contract=off)
add_compile_options(-pipe)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
# From its cache, CMake spells -isystem flags otherwise, and so a second make would rebuild all.
unset(LIBRARY_DEPS_FOUND CACHE)
unset(PROGRAM_DEPS_FOUND CACHE)
pkg_check_modules(LIBRARY_DEPS REQUIRED IMPORTED_TARGET
  jansson libpcre2-8 libutf8proc libcurl libcrypto libssl)
pkg_check_modules(PROGRAM_DEPS REQUIRED IMPORTED_TARGET libevent libedit)

file(GLOB_RECURSE LIBRARY_SOURCES CONFIGURE_DEPENDS
  src/base/*.c src/checkpoint/*.c src/program/*.c src/backend/*.c src/runner/*.c src/text/*.c
  src/model/*.c src/executor/*.c src/parallel/*.c src/engine/*.c src/ops/*.c)
file(GLOB_RECURSE SERVER_SOURCES CONFIGURE_DEPENDS src/server/*.c)
file(GLOB_RECURSE PROGRAM_SOURCES CONFIGURE_DEPENDS src/cli/*.c)

if(MILLRACE_SANITIZE)
  include(cmake/sanitize.cmake)
endif()

function(embed output header type name base) # and the patterns of the files
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  add_custom_command(OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DOUTPUT=${output} "-DSOURCES=${sources}" -DHEADER=${header}
            -DTYPE=${type} -DNAME=${name} -DBASE=${PROJECT_SOURCE_DIR}/${base}
            -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${sources} cmake/embed.cmake VERBATIM)
endfunction()

# Kernels are compiled on the user's machine, so their sources go into the library.
embed(kernel_sources.c backend/cuda/runtime/sources.h mr_kernel_source mr_kernel_sources src
  src/backend/cuda/*.cu src/backend/cuda/*.cuh src/backend/cuda/arguments.h)
include(cmake/marked.cmake)
embed(page_files.c server/page.h api_page_file api_page_files src/server/page
  src/server/page/* ${MARKED_SCRIPT})

# Ranks work together only if they were built from the same sources.
file(GLOB_RECURSE identified CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  include/*.h src/*.c src/*.h src/*.cu src/*.cuh)
add_custom_command(OUTPUT build_id.c
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${PROJECT_BINARY_DIR}/build_id.c "-DSOURCES=${identified}"
          -DVERSION=${PROJECT_VERSION} -P cmake/build_id.cmake
  DEPENDS ${identified} cmake/build_id.cmake WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} VERBATIM)

add_library(millrace_objects OBJECT ${LIBRARY_SOURCES} kernel_sources.c build_id.c)
target_include_directories(millrace_objects PUBLIC include src)
target_link_libraries(millrace_objects PUBLIC PkgConfig::LIBRARY_DEPS Threads::Threads m ${CMAKE_DL_LIBS})

add_library(millrace SHARED)
target_link_libraries(millrace PRIVATE millrace_objects)
target_include_directories(millrace PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(millrace PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/symbols.map)
set_target_properties(millrace PROPERTIES LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/symbols.map)
add_library(millrace::millrace ALIAS millrace)

# The program and the tests link this, so they run from anywhere and can reach base/.
add_library(millrace_static STATIC)
target_link_libraries(millrace_static PUBLIC millrace_objects)

add_library(millrace_server STATIC ${SERVER_SOURCES} page_files.c)
target_link_libraries(millrace_server PUBLIC millrace_static PkgConfig::PROGRAM_DEPS)

add_executable(millrace_program ${PROGRAM_SOURCES})
target_link_libraries(millrace_program PRIVATE millrace_server)
set_target_properties(millrace_program PROPERTIES OUTPUT_NAME millrace)

if(SKBUILD) # pip is building a wheel, which can hold no symbolic links
  install(TARGETS millrace DESTINATION millrace)
  install(TARGETS millrace_program DESTINATION ${SKBUILD_SCRIPTS_DIR})
  install(FILES ${MARKED_NOTICE} DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
  return()
endif()

set_target_properties(millrace PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
include(cmake/install.cmake)
include(cmake/package.cmake)

file(GLOB EXAMPLES CONFIGURE_DEPENDS examples/*.c)
foreach(source ${EXAMPLES})
  get_filename_component(name ${source} NAME_WE)
  add_executable(example_${name} ${source})
  target_link_libraries(example_${name} PRIVATE millrace m)
endforeach()

if(MILLRACE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
