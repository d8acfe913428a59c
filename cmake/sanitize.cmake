# Options for a build under the sanitizers of MILLRACE_SANITIZE.
add_compile_options(-O1 -g1) # far quicker to build, and reports still name their lines
add_compile_options(-fsanitize=${MILLRACE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
add_link_options(-fsanitize=${MILLRACE_SANITIZE})
# GCC guesses wrongly about instrumented code. The plain build keeps this warning.
add_compile_options($<$<C_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
add_compile_options($<$<C_COMPILER_ID:Clang>:-Wno-missing-field-initializers>)

# Most files are cold: they take far longer to compile than the tests spend in them. They keep all
# of their checks, but less is spent on the machine code around the checks.
if(MILLRACE_SANITIZE STREQUAL thread)
  set(COLD_OPTIONS -O0)
elseif(MILLRACE_FUZZ STREQUAL short) # -O0 would lose UBSan's object-size check
  set(COLD_OPTIONS -fno-inline-functions -fsanitize-address-outline-instrumentation
      -mllvm -fast-isel -mllvm -regalloc=fast -mllvm -optimize-regalloc=false)
endif()
set(COLD_SOURCES ${LIBRARY_SOURCES} ${SERVER_SOURCES} ${PROGRAM_SOURCES})
list(FILTER COLD_SOURCES EXCLUDE REGEX "/src/(base|backend/cpu|engine)/")
set_property(SOURCE ${COLD_SOURCES} PROPERTY COMPILE_OPTIONS ${COLD_OPTIONS})

# The CPU's vector loops are the slowest files to instrument. One that no test can run on this
# processor is left plain: AVX-512 where there is none, and under ThreadSanitizer the portable
# loops where there is AVX2.
file(STRINGS /proc/cpuinfo CPU_FLAGS REGEX "^flags" LIMIT_COUNT 1)
set(SIMD ${PROJECT_SOURCE_DIR}/src/backend/cpu/simd)
if(NOT CPU_FLAGS MATCHES avx512bw)
  list(APPEND UNRUN_SOURCES ${SIMD}_avx512.c)
endif()
if(MILLRACE_SANITIZE STREQUAL thread AND CPU_FLAGS MATCHES avx2 AND CPU_FLAGS MATCHES " fma ")
  list(APPEND UNRUN_SOURCES ${SIMD}_portable.c)
endif()
# AddressSanitizer sees every access through a null or wrapped pointer, and UBSan's own checks for
# those would double these files' time.
set_property(SOURCE ${SIMD}_avx2.c ${SIMD}_avx512.c ${SIMD}_portable.c
  PROPERTY COMPILE_OPTIONS -fno-sanitize=pointer-overflow,null)
set_property(SOURCE ${UNRUN_SOURCES} PROPERTY COMPILE_OPTIONS -fno-sanitize=all -g0)
