#!/usr/bin/env bash
# build.sh FOLDER [-DSETTING...] [TARGET...]: configures a build folder and builds in it.
# The sanitizers' folders have their settings here.
set -euo pipefail
cd "$(dirname "$0")/.."

# Under `sudo make install`, files of root's would stand in the way of the user's next build.
if ((EUID == 0)) && [[ ! -O . && $(stat -c %U .) == "${SUDO_USER:-}" ]]; then
    exec runuser -u "$SUDO_USER" -- scripts/build.sh "$@"
fi

folder=$1
settings=() targets=()
asan=(-DMILLRACE_TESTS=ON -DMILLRACE_SANITIZE=address,undefined -DCMAKE_C_COMPILER=clang)
case $folder in
build-asan) settings=("${asan[@]}" -DMILLRACE_FUZZ=short) ;; # the C tests and fuzzers share objects
build-fuzz) settings=("${asan[@]}" -DMILLRACE_FUZZ=long) ;;
build-tsan) settings=(-DMILLRACE_TESTS=ON -DMILLRACE_SANITIZE=thread) ;;
esac
for argument in "${@:2}"; do
    if [[ $argument == -D* ]]; then settings+=("$argument"); else targets+=("$argument"); fi
done

[[ -f $folder/CMakeCache.txt ]] || settings+=(-G Ninja) # an existing folder keeps its generator
cmake -S . -B "$folder" "${settings[@]}" >/dev/null
cmake --build "$folder" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
    --target "${targets[@]:-all}"
