#!/usr/bin/env bash
# test.sh [AREA]: runs every stage of `make test`, and fails at the end if any did. With an AREA,
# which is a folder of tests/, it runs only the C and Python tests in that folder.
set -euo pipefail
shopt -s nullglob globstar
cd "$(dirname "$0")/.."

# Huge pages for malloc() save compilers and clang-tidy some 10% of their time.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1${GLIBC_TUNABLES:+:$GLIBC_TUNABLES}
# The venv comes without bytecode, and compiling torch and transformers takes longer than loading.
export PYTHONPYCACHEPREFIX=$PWD/build/pycache PYTHONDONTWRITEBYTECODE=
# CUDA's driver maps memory in the range that AddressSanitizer otherwise guards.
export ASAN_OPTIONS=protect_shadow_gap=0${ASAN_OPTIONS:+:$ASAN_OPTIONS}

# Sanitizers before GCC 14 and clang 18 cannot place their shadow memory under the wider address
# randomisation of newer kernels. Some containers forbid turning it off.
launch=(setarch "$(uname -m)" --addr-no-randomize)
"${launch[@]}" true 2>/dev/null || launch=()

c_tests() { # FOLDER SOURCE...: builds and runs the programs of these sources
    local names
    mapfile -t names < <(basename --multiple --suffix .c "${@:2}")
    scripts/build.sh "$1" "${names[@]}"
    "${launch[@]}" ctest --test-dir "$1" --tests-regex "^($(IFS='|' && echo "${names[*]}"))\$" \
        --parallel "$(nproc)" --output-on-failure --no-tests=error
    # ctest shows nothing of a program that passes, but a skipped case is no pass.
    grep -E '^\[  SKIPPED \] [^0-9]' "$1/Testing/Temporary/LastTest.log" | sort -u || true
}

# Each worker imports torch and transformers anew, so there is one for every two cores, up to four.
# A file stays with one worker, so that its fixtures are made once.
python_tests() { # ARGUMENT...
    local workers=$(($(nproc) / 2))
    .venv/bin/python -m pytest -q -n $((workers > 1 ? workers : 0)) --maxprocesses 4 \
        --dist loadfile "$@"
}

# ---- Stages --------------------------------------------------------------------------------------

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

finish() { # NAME...
    for name; do
        wait "${running[$name]}" || echo "failed: $name" >>"$logs/failed"
        unset "running[$name]"
        cat "$logs/$name"
    done
}

niced() { # NICENESS COMMAND...: as nice, but for functions too
    renice "$1" $BASHPID >/dev/null 2>&1 || true # it may be nicer already
    "${@:2}"
}

prepare() { # [COMMAND...]: which needs only the venv, and so runs during the build
    start build scripts/build.sh build -DMILLRACE_TESTS=ON
    stage venv scripts/install-venv.sh
    "$@"
    finish build
    if grep . "$logs/failed" >&2; then exit 1; fi # the rest needs both
}

# The Python tests are the longest chain, so the other stages yield to them. Those of the CUDA back
# end need no torch, and go beside them. Lint yields to all: it can use any number of cores, and so
# keeps them busy to the end.
test_all() {
    local cuda=tests/backend/cuda
    prepare start lint niced 19 scripts/lint.sh --quick
    stage "call cycles" .venv/bin/python scripts/check_cycles.py build
    stage "C tests" c_tests build tests/**/test_*.c
    start "Python tests" python_tests --ignore $cuda
    stage "C tests under ASan and UBSan" niced 10 c_tests build-asan tests/**/test_*.c
    stage "program under ASan" niced 10 scripts/build.sh build-asan millrace_program # for $cuda
    start "C tests under TSan" niced 10 \
        c_tests build-tsan tests/engine/test_engine.c tests/base/test_work_queue.c
    start fuzzers niced 10 scripts/fuzz.sh
    start "CUDA without a GPU" niced 10 python_tests $cuda --dist load -p no:cacheprovider
    finish "C tests under TSan" fuzzers "Python tests" "CUDA without a GPU" lint
}

test_area() { # AREA
    local areas c_files=(tests/"$1"/**/test_*.c) python_files=(tests/"$1"/**/test_*.py)
    areas=$(dirname tests/*/**/test_*.{c,py} | cut -d/ -f2- | sed -E 'p; s|/.*||' | sort -u)
    areas=${areas//$'\n'/ }
    if [[ $1 == fuzz ]]; then
        stage fuzzers scripts/fuzz.sh
    elif [[ " $areas " == *" $1 "* && $1 != *" "* ]]; then
        prepare
        ((!${#c_files[@]})) || stage "C tests" c_tests build "${c_files[@]}"
        ((!${#python_files[@]})) || stage "Python tests" python_tests "${python_files[@]}"
    else
        echo "test.sh: there is no area '$1'. The areas are: $areas fuzz" >&2
        exit 2
    fi
}

if [[ ${1:-} ]]; then test_area "${1%/}"; else test_all; fi

echo "== Summary"
cat "$logs/times"
! grep . "$logs/failed" >&2
