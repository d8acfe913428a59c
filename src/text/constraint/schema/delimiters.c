#include "text/constraint/schema/delimiters.h"

#include "text/reply/converter.h"
#include "text/reply/markers.h"

#define SPACE "[ \\t-\\r]*"
#define NAME "[\\w.-]*"

/* The texts in which `regex` finds no match. Releases `regex`. */
static mr_pattern without(mr_patterns *patterns, mr_buffer *regex)
{
    if (regex->failed) mr_grammar_fail_memory(patterns->grammar);
    mr_pattern found = mr_pattern_from_regex(patterns, mr_slice_buffer(regex), 1);
    mr_buffer_release(regex);
    return mr_pattern_complement(patterns, found);
}

/* No tag has a character that is special in a regex. */
static void add_tags(mr_buffer *regex, const mr_call_syntax *syntax)
{
    const char *key = syntax->key_open, *closer = mr_call_closer(syntax);
    /* A closing tag, before another tag of the call or a damaged key. */
    mr_buffer_printf(regex, "%s" SPACE "(%s|%s|%s|%s|<?" NAME "(=" NAME ")?%s)",
                     syntax->value_close, key, syntax->arguments_close, closer, syntax->open,
                     syntax->key_close);
    /* The next call; and the next key, which between padded values begins a line. */
    mr_buffer_printf(regex, "|%s" SPACE "%s|%s%s", closer, syntax->open,
                     syntax->padded_values ? "(^|\\n)" : "", key);
    /* Either tag before the markers of a group of calls, or of a message. */
    if (syntax->group_open)
        mr_buffer_printf(regex, "|(%s|%s)" SPACE "(%s|%s|<\\|)", syntax->value_close, closer,
                         syntax->group_open, syntax->group_close);
    /* A quoted call, in which the value's own closing tag would end nothing. */
    if (syntax->name_close) mr_buffer_printf(regex, "|%s" SPACE "%s", syntax->name_close, key);
}

static const char *unfit_in_key(const mr_call_syntax *syntax)
{
    if (syntax->style == MR_CALL_GEMMA) return "[<:,{}]|^[\"']";
    if (syntax->style == MR_CALL_PYTHON) return "[<=,()]|^[\"']";
    return *syntax->key_close == '"' ? "[<>\"]" : "[<>]";
}

mr_pattern mr_delimiters_avoid(mr_patterns *patterns, const mr_call_syntax *syntax, mr_avoided what)
{
    mr_buffer regex = {0};
    bool is_gemma = syntax->style == MR_CALL_GEMMA;
    if (what == MR_AVOID_IN_KEY)
        mr_buffer_printf(&regex, "^$|^ | $|[\\x00-\\x1F]|%s", unfit_in_key(syntax));
    else if (is_gemma)
        mr_slice_append_replacing(
            &regex,
            (mr_slice){MR_GEMMA_QUOTE, what == MR_AVOID_EXACTLY ? strlen(MR_GEMMA_QUOTE) : 2},
            mr_slice_of("|"), mr_slice_of("\\|"));
    else if (what == MR_AVOID_EXACTLY)
        add_tags(&regex, syntax);
    else
        mr_buffer_printf(&regex, "%.2s|%.2s", syntax->value_close, syntax->key_open);
    return without(patterns, &regex);
}

mr_pattern mr_delimiters_look_unlike(mr_patterns *patterns, int types)
{
    static const struct {
        int type;
        const char *regex;
    } LOOKS[] = {
        {MR_TYPE_NULL, "null|None"},
        {MR_TYPE_BOOLEAN, "[Tt]rue|[Ff]alse"},
        {MR_TYPE_INTEGER, "-?(0|[1-9]\\d*)"},
        {MR_TYPE_FRACTION, "-?(0|[1-9]\\d*)(\\.\\d+|(\\.\\d+)?[eE][+-]?\\d+)"},
        {MR_TYPE_ARRAY, "\\[[\\s\\S]*\\]"},
        {MR_TYPE_OBJECT, "\\{[\\s\\S]*\\}"},
    };
    mr_buffer regex = {0};
    for (size_t i = 0; i < MR_COUNT(LOOKS); i++)
        if (types & LOOKS[i].type)
            mr_buffer_printf(&regex, "%s%s", regex.length ? "|" : "^" SPACE "(", LOOKS[i].regex);
    mr_buffer_append_string(&regex, ")" SPACE "$");
    return without(patterns, &regex);
}
