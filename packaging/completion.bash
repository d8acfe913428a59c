# Completion for millrace. It reads the program's --help each time, so it is never out of date.

_millrace() {
    local program=${1/#\~/$HOME} word=$2 previous=$3 command=${COMP_WORDS[1]} words= help value
    [[ $word == = ]] && word=
    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}

    if ((COMP_CWORD == 1)) || [[ $command == help ]]; then
        words="$("$program" --help | sed -n 's/^  \([a-z]*\) .*/\1/p') --help --version"
    else
        help=$("$program" "$command" --help 2>/dev/null)
        [[ $command == bench ]] && help+=$'\n'$("$program" bench --op attention --help)
        # The name of the value that the word before takes, such as FILE or off|cached|startup.
        value=$(awk -v name="$previous" '
            /^  --/ { spelled = $1; value = $0 ~ /^  [^ ]+ [^ ]/ ? $2 : "" }
            spelled == name || index($0, "(or " name ")") { print value; exit }' <<<"$help")
        if [[ $value == *'|'* ]]; then
            words=$(tr '|' '\n' <<<"$value" | sed 's/[:[].*//')
        elif [[ -z $value && $word == -* ]]; then
            words="$(sed -n 's/^  \(--[^ ]*\).*/\1/p' <<<"$help") --help"
        fi
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word" | sort -u)
}

complete -o default -F _millrace millrace # with no match, bash offers files
