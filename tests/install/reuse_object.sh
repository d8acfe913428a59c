#!/usr/bin/env bash
# A compiler launcher for the wheel's build in test_install.py, whose sources are a copy of those of
# the tests' own build, $BUILT. If that ran the same command, its object is copied. $COMMANDS lists
# its commands, without -Werror and with ROOT for the checkout.
set -euo pipefail
source=${*: -1}
if [[ $* =~ (.*)\ -MD\ -MT\ ([^ ]+)\ -MF\ ([^ ]+)(.*) ]]; then
    object=${BASH_REMATCH[2]} dependencies=${BASH_REMATCH[3]}
    command=${BASH_REMATCH[1]}${BASH_REMATCH[4]}
    if grep -qxF -- "${command//"${source%/src/*}"/ROOT}" "$COMMANDS"; then
        echo "$object:" >"$dependencies"
        exec cp "$BUILT/$object" "$object"
    fi
fi
exec "$@"
