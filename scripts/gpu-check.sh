#!/usr/bin/env bash
# gpu-check.sh [single|ranks] [PYTEST ARGUMENT...]: runs every GPU test, or only those of one process
# or of several ranks; the C ones also on the portable path for sm_80. It builds and installs
# nothing: $MILLRACE_BUILD (default build) holds a build with tests, and Python has torch, pytest
# and pytest-xdist.
set -euo pipefail
shopt -s nullglob globstar
export MILLRACE_BUILD=${MILLRACE_BUILD:+$(realpath -m "$MILLRACE_BUILD")}
cd "$(dirname "$0")/.."
: "${MILLRACE_BUILD:=$PWD/build}"

python=python3
if .venv/bin/python -c 'import xdist' 2>/dev/null; then python=.venv/bin/python; fi

fail() {
    echo "gpu-check: $1" >&2
    exit 1
}

# Without a usable GPU every case would skip, and the check would pass.
[[ -x $MILLRACE_BUILD/millrace ]] || fail "$MILLRACE_BUILD/millrace is missing; run make test first"
[[ -e /dev/nvidiactl ]] || fail "there is no NVIDIA GPU"
"$MILLRACE_BUILD/millrace" doctor --json | $python -c '
import json, sys
cuda = json.load(sys.stdin)["cuda"]
sys.exit(not all(cuda[part]["found"] for part in ("driver", "nvrtc", "cublaslt")))' ||
    fail "the driver, NVRTC or cuBLASLt is missing; see millrace doctor"

logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
declare -A running=() # names by process id
status=0

start() { # NAME COMMAND...
    "${@:2}" >"$logs/$1" 2>&1 &
    running[$!]=$1
}

# Reports each program as it ends.
finish() {
    local pid name
    while ((${#running[@]})); do
        sleep 1
        for pid in "${!running[@]}"; do
            if kill -0 "$pid" 2>/dev/null; then continue; fi
            name=${running[$pid]}
            unset "running[$pid]"
            if wait "$pid"; then
                echo "ok      $name, at $SECONDS s"
                grep -E '^\[  SKIPPED \] [^0-9]|^SKIPPED| passed' "$logs/$name" | sort -u || true
            else
                echo "FAILED  $name, at $SECONDS s"
                cat "$logs/$name"
                status=1
            fi
        done
    done
}

# A check that runs out of time still shows how far it came.
interrupted() {
    for name in "${running[@]}"; do
        echo "STOPPED $name"
        cat "$logs/$name"
    done
    kill "${!running[@]}" 2>/dev/null || true
    exit 1
}
trap interrupted INT TERM

parts=(single ranks)
if [[ ${1:-} == @(single|ranks) ]]; then parts=("$1") && shift; fi

# Only the files with GPU cases are collected, so what the others import need not be installed.
mapfile -t files < <(grep -lE 'mark\.gpu|def .*\bdevice\b' tests/**/test_*.py)
export MILLRACE_TEST_KERNELS=${XDG_CACHE_HOME:-$HOME/.cache}/millrace OMP_NUM_THREADS=2
pytest=("$python" -u -m pytest -v "${files[@]}" "$@")

single() {
    start pytest "${pytest[@]}" -n 8 -m "gpu and not ranks"
    for source in tests/**/test_{gpu,ops}_*.c; do
        name=$(basename "$source" .c)
        start "$name" "$MILLRACE_BUILD/tests/$name"
        start "$name on sm_80" env MILLRACE_TEST_CUDA_ARCH=80 "$MILLRACE_BUILD/tests/$name"
    done
}

# A collective's kernel spins until its peers have had their turns on the card, so ranks slow down
# every other process there, and are slowed by each.
ranks() {
    start "pytest on ranks" "${pytest[@]}" -n 3 -m "gpu and ranks"
}

for part in "${parts[@]}"; do
    "$part"
    finish
done
exit $status
