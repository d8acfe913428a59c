#include "text/constraint/schema/punctuation.h"

#include "text/constraint/schema/quoted.h"

enum { MAX_INDENTATION = 20 };

int32_t mr_punctuation_open(mr_schema_compiler *compiler, int type, int32_t first, bool empty)
{
    mr_grammar *g = compiler->grammar;
    int32_t inside = mr_grammar_either(g, mr_schema_space(compiler, first),
                                       empty ? mr_punctuation_close(compiler, type) : MR_DEAD);
    return mr_grammar_text(g, type == MR_TYPE_ARRAY ? "[" : "{", inside);
}

int32_t mr_punctuation_close(mr_schema_compiler *compiler, int type)
{
    const char *bracket = type == MR_TYPE_ARRAY ? "]" : "}";
    return mr_schema_space(compiler, mr_grammar_text(compiler->grammar, bracket, MR_RETURN));
}

int32_t mr_punctuation_comma(mr_schema_compiler *compiler, int32_t next)
{
    return mr_grammar_text(compiler->grammar, ",", mr_schema_space(compiler, next));
}

static int32_t colon(mr_schema_compiler *compiler, int32_t next)
{
    return mr_grammar_text(compiler->grammar, ":", mr_schema_space(compiler, next));
}

int32_t mr_punctuation_name(mr_schema_compiler *compiler, const char *name, int32_t next)
{
    return mr_quoted_literal(compiler->grammar, name, strlen(name), colon(compiler, next));
}

int32_t mr_punctuation_key(mr_schema_compiler *compiler, int32_t rule, int32_t next)
{
    return mr_grammar_call(compiler->grammar, rule, colon(compiler, next));
}

int32_t mr_punctuation_space(mr_grammar *grammar)
{
    int32_t blank = mr_grammar_one_of(grammar, " \t", MR_RETURN);
    int32_t indentation = mr_grammar_repeat(grammar, blank, 0, MAX_INDENTATION, MR_RETURN);
    int32_t line = mr_grammar_text(grammar, "\n", indentation);
    int32_t space = mr_grammar_text(grammar, " ", MR_RETURN);
    return mr_grammar_either(grammar, mr_grammar_either(grammar, line, space), MR_RETURN);
}
