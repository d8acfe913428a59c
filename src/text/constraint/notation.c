#include "text/constraint/notation.h"

enum { MAX_INDENTATION = 20 };

const mr_notation MR_JSON_NOTATION = {
    .quote = "\"",
    .open = "{",
    .before_key = "\"",
    .after_key = "\":",
    .after_value = "",
    .comma = ",",
    .close = "}",
    .spaced = true,
    .inner = &MR_JSON_NOTATION,
};

int32_t mr_notation_space_rule(mr_grammar *g)
{
    int32_t blank = mr_grammar_one_of(g, " \t", MR_RETURN);
    int32_t line =
        mr_grammar_text(g, "\n", mr_grammar_repeat(g, blank, 0, MAX_INDENTATION, MR_RETURN));
    int32_t space = mr_grammar_text(g, " ", MR_RETURN);
    return mr_grammar_either(g, mr_grammar_either(g, line, space), MR_RETURN);
}

int32_t mr_notation_quote(mr_grammar *grammar, const mr_notation *notation, int32_t next)
{
    return notation->raw_strings ? mr_grammar_marker(grammar, notation->quote, next)
                                 : mr_grammar_text(grammar, notation->quote, next);
}
