# A project of its own, because libFuzzer needs clang. scripts/fuzz.sh builds and runs it.
cmake_minimum_required(VERSION 3.20)
project(millrace_fuzz LANGUAGES C)
get_filename_component(ROOT ../.. ABSOLUTE)

set(CMAKE_C_STANDARD 17)
# Small limits keep inputs quick, so that one which is slow has escaped the count.
add_compile_definitions(_GNU_SOURCE MR_JINJA_MAX_STEPS=100000 MR_JINJA_MAX_TEXT_MIB=1
                        MR_JINJA_MAX_MEMORY_MIB=16 MR_GRAMMAR_MAX_NODES=32768)
add_compile_options(-O1 -gline-tables-only -Wall -Wextra -Werror -Wno-missing-field-initializers
                    -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)
include_directories(${ROOT}/include ${ROOT}/src)

find_package(PkgConfig REQUIRED)
pkg_check_modules(DEPS REQUIRED IMPORTED_TARGET
                  jansson libpcre2-8 libutf8proc libcurl libcrypto libevent)

# Only what reads input is instrumented. The rest comes from the ordinary build.
file(GLOB_RECURSE PARSERS CONFIGURE_DEPENDS ${ROOT}/src/base/*.c ${ROOT}/src/checkpoint/*.c
     ${ROOT}/src/text/*.c ${ROOT}/src/model/*.c ${ROOT}/src/server/*.c)
list(FILTER PARSERS EXCLUDE REGEX "/hub[./]|/server/(server|http/log)\\.c$")
set(SERVER ${PARSERS})
list(FILTER SERVER INCLUDE REGEX "/src/server/")
list(REMOVE_ITEM PARSERS ${SERVER})
add_library(parsers OBJECT ${PARSERS} fuzz.c mutate.c)
target_link_libraries(parsers PUBLIC ${ROOT}/build/libmillrace_static.a PkgConfig::DEPS m)

foreach(name json safetensors config tokenizer template schema http request reply)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE parsers)
endforeach()
target_sources(request PRIVATE ${SERVER})
target_compile_definitions(request PRIVATE mr_work_queue_add=run_at_once)
target_sources(http PRIVATE ${ROOT}/src/server/http/request.c ${ROOT}/src/server/http/error.c)
