#include "text/constraint/schema/punctuation.h"

#include "text/constraint/schema/strings.h"

enum { MAX_INDENTATION = 20 };

/* Between tags, each property has its own tags and there is nothing else. */
static int32_t mark(mr_schema_compiler *compiler, const char *text, int32_t next)
{
    return compiler->form == MR_FORM_TAGS ? next : mr_grammar_text(compiler->grammar, text, next);
}

static int32_t bracket(mr_schema_compiler *compiler, const char *text, int32_t next)
{
    return compiler->form == MR_FORM_KEYWORDS ? next : mark(compiler, text, next);
}

/* The newline that follows a tag. */
static int32_t newline(mr_schema_compiler *compiler, int32_t next)
{
    mr_grammar *g = compiler->grammar;
    return mr_grammar_either(g, mr_grammar_text(g, "\n", next),
                             compiler->syntax->optional_newlines ? next : MR_DEAD);
}

int32_t mr_punctuation_open(mr_schema_compiler *compiler, int type, int32_t first, bool empty)
{
    mr_grammar *g = compiler->grammar;
    int32_t inside = mr_grammar_either(g, mr_schema_space(compiler, first),
                                       empty ? mr_punctuation_close(compiler, type) : MR_DEAD);
    return bracket(compiler, type == MR_TYPE_ARRAY ? "[" : "{", inside);
}

int32_t mr_punctuation_close(mr_schema_compiler *compiler, int type)
{
    return mr_schema_space(compiler,
                           bracket(compiler, type == MR_TYPE_ARRAY ? "]" : "}", MR_RETURN));
}

int32_t mr_punctuation_comma(mr_schema_compiler *compiler, int32_t next)
{
    return mark(compiler, ",", mr_schema_space(compiler, next));
}

static int32_t before_key(mr_schema_compiler *compiler, int32_t next)
{
    if (compiler->form != MR_FORM_TAGS) return next;
    return mr_grammar_marker(compiler->grammar, compiler->syntax->key_open, next);
}

static int32_t after_key(mr_schema_compiler *compiler, int32_t next)
{
    mr_grammar *g = compiler->grammar;
    const mr_call_syntax *syntax = compiler->syntax;
    if (compiler->form == MR_FORM_KEYWORDS) return mr_grammar_text(g, "=", next);
    if (compiler->form != MR_FORM_TAGS)
        return mr_grammar_text(g, ":", mr_schema_space(compiler, next));
    if (syntax->value_open) next = mr_grammar_marker(g, syntax->value_open, next);
    if (syntax->value_open || syntax->padded_values) next = newline(compiler, next);
    return mr_grammar_marker(g, syntax->key_close, next);
}

int32_t mr_punctuation_name(mr_schema_compiler *compiler, const char *name, int32_t next)
{
    bool may_be_bare = compiler->form == MR_FORM_GEMMA || compiler->form == MR_FORM_KEYWORDS;
    bool is_bare =
        compiler->form == MR_FORM_TAGS || (may_be_bare && mr_string_is_bare_key(compiler, name));
    next = after_key(compiler, next);
    return is_bare ? before_key(compiler, mr_grammar_text(compiler->grammar, name, next))
                   : mr_string_literal(compiler, mr_slice_of(name), next);
}

int32_t mr_punctuation_key(mr_schema_compiler *compiler, int32_t rule, int32_t next)
{
    return before_key(compiler,
                      mr_grammar_call(compiler->grammar, rule, after_key(compiler, next)));
}

int32_t mr_punctuation_value_end(mr_schema_compiler *compiler, int32_t next)
{
    mr_grammar *g = compiler->grammar;
    if (compiler->form != MR_FORM_TAGS) return next;
    return mr_grammar_marker(g, compiler->syntax->value_close, newline(compiler, next));
}

int32_t mr_punctuation_space(mr_grammar *grammar)
{
    int32_t blank = mr_grammar_one_of(grammar, " \t", MR_RETURN);
    int32_t indentation = mr_grammar_repeat(grammar, blank, 0, MAX_INDENTATION, MR_RETURN);
    int32_t line = mr_grammar_text(grammar, "\n", indentation);
    int32_t space = mr_grammar_text(grammar, " ", MR_RETURN);
    return mr_grammar_either(grammar, mr_grammar_either(grammar, line, space), MR_RETURN);
}
