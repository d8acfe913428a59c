#!/usr/bin/env bash
# fuzz.sh [TARGET...] [-OPTION...]: runs libFuzzer on some parsers, or all. The options are
# libFuzzer's. With none, each target gets the same short run from its seeds every time, in
# build-asan; with any, it builds on its corpus in build-fuzz/corpus. An input that fails is kept in
# the build folder.
set -euo pipefail
cd "$(dirname "$0")/.."

declare -A runs=([safetensors]=10000 [config]=2000 [tokenizer]=1500 [template]=10000 [schema]=500
    [gbnf]=2000 [http]=10000 [request]=600 [reply]=10000 [json]=20000 [batch]=2000
    [frames]=10000 [ranks]=2000 [wire]=10000 [gguf]=1500 [gguf_names]=10000) # 1 or 2 s each
targets=() options=()
for argument in "$@"; do
    if [[ $argument == -* ]]; then options+=("$argument"); else targets+=("$argument"); fi
done
((${#targets[@]})) || targets=("${!runs[@]}")

build=$PWD/build-fuzz
((${#options[@]})) || build=$PWD/build-asan
scripts/build.sh "${build##*/}" fuzzers
cd tests/fuzz

# A seed is a line, in which ⏎ is a newline and ␍ a carriage return. A line that starts with # is a
# comment, and a ! before a seed marks it as one to be refused.
write_seeds() { # TARGET FOLDER
    local lines=seeds/$1.txt number=0 line
    [[ $1 != template ]] || lines=../text/jinja/jinja_cases.txt
    while IFS= read -r line; do
        line=${line#!} line=${line//⏎/$'\n'}
        printf %s "${line//␍/$'\r'}" >"$2/seed-$((++number))"
    done < <(grep -v '^\(#\|$\)' "$lines")
}

launch=(setarch "$(uname -m)" --addr-no-randomize) # as in test.sh
"${launch[@]}" true 2>/dev/null || launch=()

for target in "${targets[@]}"; do
    corpus=$build/corpus/$target chosen=("${options[@]}")
    if ((!${#options[@]})); then
        corpus=$build/short/$target chosen=(-seed=1 -runs="${runs[$target]}" -reload=0 -verbosity=0)
        rm -rf "$corpus"
    fi
    mkdir -p "$corpus"
    write_seeds "$target" "$corpus"
    echo "== Fuzzing the $target parser"
    "${launch[@]}" "$build/tests/fuzz/fuzz_$target" -max_len=4096 -timeout=25 -rss_limit_mb=2048 -print_funcs=0 \
        -artifact_prefix="$build/$target-" "${chosen[@]}" "$corpus" 2>&1 |
        sed -u '/^###### Recommended/,/^###### End/d; /^INFO:/d'
done
