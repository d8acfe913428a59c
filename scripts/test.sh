#!/usr/bin/env bash
# Runs every stage of `make test`, and fails at the end if any did. The stages follow each other
# while lint runs beside them at a lower priority, on whatever they leave idle.
set -euo pipefail
shopt -s nullglob globstar
cd "$(dirname "$0")/.."

# Huge pages for malloc() save compilers and clang-tidy some 10% of their time.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1${GLIBC_TUNABLES:+:$GLIBC_TUNABLES}
# The venv comes without bytecode, and compiling torch and transformers takes longer than loading.
export PYTHONPYCACHEPREFIX=$PWD/build/pycache PYTHONDONTWRITEBYTECODE=

# Sanitizers before GCC 14 cannot place their shadow memory under the wider address randomisation
# of newer kernels. Some containers forbid turning it off.
launch=(setarch "$(uname -m)" --addr-no-randomize)
"${launch[@]}" true 2>/dev/null || launch=()

run_ctest() { # FOLDER [OPTION...]
    "${launch[@]}" ctest --test-dir "$@" --parallel "$(nproc)" --output-on-failure --no-tests=error
    # ctest shows nothing of a program that passes, but a skipped case is no pass.
    grep -E '^\[  SKIPPED \] [^0-9]' "$1/Testing/Temporary/LastTest.log" | sort -u || true
}

sanitized() { # FOLDER SANITIZERS SOURCE...
    local names
    mapfile -t names < <(basename --multiple --suffix .c "${@:3}")
    scripts/build.sh "$1" -DMILLRACE_TESTS=ON -DMILLRACE_SANITIZE="$2" "${names[@]}"
    run_ctest "$1" --tests-regex "^($(IFS='|' && echo "${names[*]}"))\$"
}

under_asan() {
    # CUDA's driver maps memory in the range that AddressSanitizer otherwise guards.
    ASAN_OPTIONS=protect_shadow_gap=0${ASAN_OPTIONS:+:$ASAN_OPTIONS} \
        sanitized build-asan address,undefined tests/**/test_*.c
    scripts/build.sh build-asan millrace_program # for the Python tests
}

logs=$(mktemp -d)
touch "$logs/failed"
declare -A running=()
trap 'for pid in "${running[@]}"; do kill -- "-$pid" 2>/dev/null || true; done; rm -r "$logs"' EXIT

stage() { # NAME COMMAND...
    echo "== $1"
    local TIMEFORMAT="$1: %0R s, with %0U + %0S s of CPU" status
    set +e # `||` would turn -e off inside the command too
    { time { (set -e && "${@:2}") 2>&3; }; } 3>&2 2>>"$logs/times"
    status=$?
    set -e
    ((status == 0)) || echo "failed: $1" >>"$logs/failed"
}

start() { # NAME COMMAND...: a stage in the background, in a process group that the trap can end
    set -m
    stage "$@" </dev/null >"$logs/$1" 2>&1 &
    set +m
    running[$1]=$!
}

finish() { # NAME
    wait "${running[$1]}" || echo "failed: $1" >>"$logs/failed"
    unset "running[$1]"
    cat "$logs/$1"
}

start venv scripts/install-venv.sh
stage build scripts/build.sh build -DMILLRACE_TESTS=ON
finish venv
if grep . "$logs/failed" >&2; then exit 1; fi # the rest needs both

start lint nice scripts/lint.sh --quick
stage "C tests" run_ctest build
stage "C tests under ASan and UBSan" under_asan
stage "C tests under TSan" sanitized build-tsan thread tests/engine/**/test_{engine,scheduler}*.c
stage fuzzers scripts/fuzz.sh
# A file stays with one worker, so that its fixtures are made once.
stage "Python tests" .venv/bin/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile
finish lint

echo "== Summary"
cat "$logs/times"
! grep . "$logs/failed" >&2
