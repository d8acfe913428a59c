#!/usr/bin/env bash
# install-packages.sh GROUP...: installs the Debian or Ubuntu packages that these groups lack.
# It looks for programs and libraries, not packages, so copies from anywhere else count.
set -euo pipefail

missing=()

need() { # PACKAGE COMMAND...: the package is missing if the command fails
    "${@:2}" >/dev/null 2>&1 || missing+=("$1")
}

has_python_headers() {
    [[ -f $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]]
}

compiles() {
    cc -E -include stdio.h -x c /dev/null
}

links_a_fuzzer() {
    echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
        clang -fsanitize=fuzzer -x c - -o /dev/null
}

for group in "$@"; do
    case $group in
    build)
        need build-essential compiles
        need cmake cmake --version
        need ninja-build ninja --version
        need pkg-config pkg-config --version
        need libjansson-dev pkg-config --exists jansson
        need libpcre2-dev pkg-config --exists libpcre2-8
        need libutf8proc-dev pkg-config --exists libutf8proc
        need libcurl4-openssl-dev pkg-config --exists libcurl
        need libssl-dev pkg-config --exists libcrypto libssl
        need libevent-dev pkg-config --exists libevent
        need libedit-dev pkg-config --exists libedit
        # The chat page can do without it, so only where apt can bring it.
        command -v apt-get >/dev/null && need libjs-marked ls /usr/share/javascript/marked/marked.min.js
        need ca-certificates ls /etc/ssl/certs/ca-*.crt
        ;;
    python) need python3-venv python3 -c 'import ensurepip' ;;
    package)
        command -v dpkg >/dev/null || continue # then there is only the tarball
        need dpkg-dev dpkg-shlibdeps --version
        need file file --version
        ;;
    test)
        # Ubuntu has no such package, so there the page's tests skip.
        grep -qsx ID=debian /etc/os-release &&
            need chromium-headless-shell command -v chromium-headless-shell
        need abigail-tools abidiff --version
        need curl curl --version
        need git git --version
        need iproute2 env PATH="$PATH:/usr/sbin:/sbin" ip -V # for network namespaces
        need groff-base groff --version
        need python3-dev has_python_headers # one of the oracles has no wheel
        need libcmocka-dev pkg-config --exists cmocka
        need lld ld.lld --version
        need haproxy env PATH="$PATH:/usr/sbin" haproxy -v
        links_a_fuzzer >/dev/null 2>&1 || missing+=(clang libclang-rt-dev)
        clang-tidy-14 --version >/dev/null 2>&1 || need clang-tidy clang-tidy --version
        ;;
    *)
        echo "install-packages.sh: '$group' is not one of build, python, package and test" >&2
        exit 2
        ;;
    esac
done
((${#missing[@]})) || exit 0

fail() {
    echo "$1 Install these, or your system's equivalents: ${missing[*]}" >&2
    exit 1
}

command -v apt-get >/dev/null || fail "Packages are missing, and there is no apt-get."
apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "Packages are missing, and there is no sudo."
    apt=(sudo "${apt[@]}")
fi

echo "Installing ${missing[*]}" >&2
# One unreachable source fails the update, though the others may have all that we need.
"${apt[@]}" update >&2 || true
if [[ ${missing[*]} == *clang-tidy* ]] && apt-cache show clang-tidy-14 2>/dev/null | grep . >/dev/null; then
    missing=("${missing[@]/%clang-tidy/clang-tidy-14}") # the version that lint.sh holds us to
fi
"${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2 || fail "apt-get failed."
