# The libFuzzer targets, which need clang and the sanitizers. scripts/fuzz.sh builds and runs them.

# Small limits keep inputs quick, so that one which is slow has escaped the count.
target_compile_definitions(millrace_objects PUBLIC MR_JINJA_MAX_STEPS=100000 MR_JINJA_MAX_TEXT_MIB=1
                           MR_JINJA_MAX_MEMORY_MIB=16 MR_GRAMMAR_MAX_NODES=32768
                           MR_CLOSURE_MAX_STEPS=20000)

# Only what reads input reports its coverage.
set(PARSERS ${LIBRARY_SOURCES} ${SERVER_SOURCES})
list(FILTER PARSERS INCLUDE REGEX "/src/(base|checkpoint|text|model|parallel|server)/")
list(FILTER PARSERS EXCLUDE REGEX "/src/checkpoint/hub[./]")
set_property(SOURCE ${PARSERS} DIRECTORY ${PROJECT_SOURCE_DIR}
             APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
add_compile_options(-fsanitize=fuzzer-no-link)
add_link_options(-fsanitize=fuzzer)

add_library(fuzz_support OBJECT fuzz.c mutate.c)
target_link_libraries(fuzz_support PUBLIC millrace_server)

add_custom_target(fuzzers)
foreach(name json safetensors config tokenizer template schema gbnf http request reply batch
             frames ranks wire gguf gguf_names)
  add_executable(fuzz_${name} ${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_support)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
target_link_options(fuzz_request PRIVATE
  LINKER:--wrap=mr_work_queue_add,--defsym=__wrap_mr_work_queue_add=run_at_once)
