#!/usr/bin/env bash
# Runs every static check, and fails at the end if any did. With --format, rewrites the files.
# With --quick, the analyser gives up on a function after a ninth of its usual steps.
set -euo pipefail
cd "$(dirname "$0")/.."

sources() { # EXTENSIONS, as in 'c|h'
    find . \( -name '.?*' -o -path ./build -o -path './build-*' -o -path ./shared \) -prune -o \
        -type f -regextype posix-extended -regex ".*\.($1)" -printf '%P\n' | sort
}

mapfile -t formatted < <(sources 'c|h|cu|cuh')
if [[ ${1:-} == --format ]]; then
    .venv/bin/clang-format -i "${formatted[@]}"
    .venv/bin/ruff check --quiet --select I --fix
    exec .venv/bin/ruff format
fi

options=(--quiet -p build-lint)
[[ ${1:-} != --quick ]] || options+=(--extra-arg={-Xclang,-analyzer-config,-Xclang,max-nodes=25000})

tidy() {
    local program=clang-tidy-14
    if ! command -v $program >/dev/null; then
        program=clang-tidy
        # Each release adds checks to the families that .clang-tidy turns on.
        if [[ $($program --version) != *"version 14."* ]]; then
            echo "clang-tidy is not version 14, so its findings are shown but do not fail"
            options+=('--warnings-as-errors=-*')
        fi
    fi
    # For its compile commands only. `make test` may be building in the other folders meanwhile.
    cmake -S . -B build-lint -G Ninja -DMILLRACE_TESTS=ON >/dev/null || return
    # Largest first, so that the cores finish together.
    sources c | xargs -d '\n' ls -S | xargs -d '\n' -n 4 -P "$(nproc)" $program "${options[@]}" 2>&1 |
        sed -E '/^([0-9]*( warnings? generated\.)?)+$/d' # two may write on one line
}

failed=()
check() { # NAME COMMAND...
    echo "== $1"
    "${@:2}" || failed+=("$1")
}

mapfile -t typed < <(sources py | grep -v '^tests/')
check clang-format .venv/bin/clang-format --dry-run --Werror "${formatted[@]}"
check "ruff check" .venv/bin/ruff check --quiet
check "ruff format" .venv/bin/ruff format --quiet --diff
check mypy .venv/bin/mypy "${typed[@]}"
check layers .venv/bin/python scripts/check_layers.py src
check clang-tidy tidy

if ((${#failed[@]})); then
    printf 'failed: %s\n' "${failed[@]}" >&2
    exit 1
fi
