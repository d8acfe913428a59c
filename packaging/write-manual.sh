#!/usr/bin/env bash
# write-manual.sh PROGRAM OUTPUT: writes the man page from the program's own --help.
set -euo pipefail
program=$1

# Turns a command's help into a section. The options that commands share are only named in it.
section() {
    "$program" "$@" --help | sed 's/\\/\\e/g; s/-/\\-/g' | awk -v only="${only:-}" '
        /^[A-Z][A-Za-z ]*:$/ {
            title = substr($0, 1, length($0) - 1)
            is_shared = title ~ /^(Model|Engine|Device|Parallel) options$/
            if (!only && is_shared) shared = shared (shared ? ", " : "") toupper(title)
            next
        }
        only ? title != only : is_shared { next }
        !NF { next }
        sub(/^Usage: /, "") { print ".SS " $0; next }
        /^  \\-/ {
            sub(/^ +/, "")
            split($0, columns, /  +/)
            print ".TP\n\\fB" $1 "\\fR" substr(columns[1], length($1) + 1)
            if (columns[2]) print "\\&" columns[2]
            next
        }
        title { sub(/^ +/, "") }
        /^ / { print ".br" }
        { print "\\&" $0 }
        END { if (shared) print ".PP\nIt also takes the " shared "." }'
}

{
    cat <<END
.TH MILLRACE 1 "" "$("$program" --version)"
.nh
.ad l
.SH NAME
millrace \- run Hugging Face language models exactly as published
.SH SYNOPSIS
.B millrace
.IR COMMAND " [" MODEL "] [" OPTIONS ]
.SH DESCRIPTION
MODEL is a folder, or a hub name such as HuggingFaceTB/SmolLM2\-135M\-Instruct.
Results go to standard output, and progress to standard error.
.SH COMMANDS
END
    for command in $("$program" --help | sed -n 's/^  \([a-z]*\) .*/\1/p'); do
        section "$command"
        if [[ $command == bench ]]; then
            section bench --op attention | sed '1s/bench/& \\-\\-op NAME/'
        fi
    done
    for title in "Engine options" "Device options" "Parallel options" "Model options"; do
        echo ".SH ${title^^}"
        only=$title section run
    done
    cat <<'END'
.SH EXIT STATUS
0 for success, 1 for a failure, and 2 for a usage error.
.SH FILES
.TP
.I ~/.cache/huggingface/hub
Downloaded models, unless HF_HOME or HF_HUB_CACHE names another place.
.TP
.I ~/.cache/millrace
Compiled kernels and tuning, which may be deleted.
.SH SEE ALSO
The manual, in
.I share/doc/millrace
under the prefix of the installation.
END
} >"$2"
