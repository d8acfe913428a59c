#!/usr/bin/env bash
# Runs every GPU test; the C ones also on the portable path for sm_80. It builds and installs
# nothing: $MILLRACE_BUILD (default build) holds a build with tests, and Python has torch, pytest
# and pytest-xdist. Arguments go to pytest.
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
names=() pids=()

start() { # NAME COMMAND...
    "${@:2}" >"$logs/$1" 2>&1 &
    names+=("$1") pids+=($!)
}

# Only the files with GPU cases are collected, so what the others import need not be installed.
mapfile -t files < <(grep -lE 'mark\.gpu|def .*\bdevice\b' tests/**/test_*.py)
export MILLRACE_TEST_KERNELS=${XDG_CACHE_HOME:-$HOME/.cache}/millrace OMP_NUM_THREADS=2
start pytest $python -m pytest -q -m gpu -n 8 "${files[@]}" "$@"

for source in tests/**/test_{gpu,ops}_*.c; do
    name=$(basename "$source" .c)
    start "$name" "$MILLRACE_BUILD/tests/$name"
    start "$name on sm_80" env MILLRACE_TEST_CUDA_ARCH=80 "$MILLRACE_BUILD/tests/$name"
done

status=0
for i in "${!names[@]}"; do
    if wait "${pids[i]}"; then
        echo "ok      ${names[i]}"
        grep -E '^\[  SKIPPED \] [^0-9]|^SKIPPED| passed' "$logs/${names[i]}" | sort -u || true
    else
        echo "FAILED  ${names[i]}"
        cat "$logs/${names[i]}"
        status=1
    fi
done
exit $status
