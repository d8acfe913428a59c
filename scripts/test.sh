#!/usr/bin/env bash
# The C tests, plain and under sanitizers, and then the Python tests. `make test` prepares for it.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/.."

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
    echo "== C tests under -fsanitize=$2"
    local names
    mapfile -t names < <(basename --suffix .c "${@:3}")
    scripts/build.sh "$1" -DMILLRACE_TESTS=ON -DMILLRACE_SANITIZE="$2" "${names[@]}"
    run_ctest "$1" --tests-regex "^($(IFS='|' && echo "${names[*]}"))\$"
}

echo "== C tests"
scripts/build.sh build -DMILLRACE_TESTS=ON
run_ctest build
# CUDA's driver maps memory in the range that AddressSanitizer otherwise guards.
ASAN_OPTIONS=protect_shadow_gap=0${ASAN_OPTIONS:+:$ASAN_OPTIONS} \
    sanitized build-asan address,undefined tests/unit/test_*.c
scripts/build.sh build-asan millrace_program # for tests/test_cuda_host.py
sanitized build-tsan thread tests/unit/test_{engine,scheduler}*.c

echo "== Python tests"
exec .venv/bin/python -m pytest -q -n 2
