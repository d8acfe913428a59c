/* Compiles JSON Schema to a grammar. Everything that the grammar accepts satisfies the schema. The
 * converse holds only for values written as a model would write them: properties in the schema's
 * order (except in a call), bounded whitespace and digits, and extra properties beside named ones
 * only if the schema asks for them, or has "$schema" and so asks to be read by the letter.
 *
 * A schema is read (reader.h) as a Boolean formula (formula.h). Its choices are expanded
 * (choices.h) into conjunctions of plain assertions (conjunction.h), and for each type that a
 * conjunction allows a writer builds the grammar (scalars.h, arrays.h, objects.h). */
#pragma once

#include <jansson.h>

#include "text/constraint/regex/pattern.h"
#include "text/reply/syntax.h"

/* How a value is written. All but the first are for the arguments of calls. */
typedef enum mr_value_form {
    MR_FORM_JSON,
    MR_FORM_JSON_IN_CALL,
    MR_FORM_GEMMA,        /* {key:<|"|>text<|"|>} */
    MR_FORM_KEYWORDS,     /* an object as key=value, with commas and no brackets */
    MR_FORM_PYTHON,       /* one of those values: JSON, with Python's quotes and constants too */
    MR_FORM_TAGS,         /* an object with each key and value between tags */
    MR_FORM_PARAMETER,    /* one of those values (parameters.h), which has one of the next forms */
    MR_FORM_RAW,          /* a string without quotes or escapes */
    MR_FORM_JSON_IN_TAGS, /* whose strings must not end the value */
} mr_value_form;

typedef struct mr_schema_compiler {
    mr_grammar *grammar;
    mr_patterns patterns;
    int32_t space;                /* the rule for white space */
    struct mr_document *document; /* the schema being compiled */
    const mr_call_syntax *syntax; /* of the calls whose arguments are compiled */
    mr_value_form form;           /* of the rule being built */
    int python_quote;             /* 0 or 1: which of its two the string being built has */
    mr_interner parameters;       /* each mr_parameter, so that it has one address */
    mr_interner texts;            /* what strings.c has built, by purpose */
    mr_interner formulas;
    json_t *kept;        /* an array of the JSON values that formulas point to */
    mr_interner shared;  /* indexes in `kept`, by the value's text */
    mr_interner rules;   /* keyed by conjunction */
    size_t n_written;    /* rules built so far; the rest are still placeholders */
    mr_interner scalars; /* rules for strings and numbers, by their keywords */
    int alternatives;    /* tried so far */
    bool open_objects;   /* an absent "additionalProperties" invites any key, as `true` does */
    /* The caller sets this for each schema. A keyword that is malformed or cannot be enforced is
     * then left out, so the grammar may accept values that the schema does not. "oneOf" is taken
     * as "anyOf". */
    bool best_effort;
} mr_schema_compiler;

void mr_schema_compiler_init(mr_schema_compiler *compiler, mr_grammar *grammar);
void mr_schema_compiler_release(mr_schema_compiler *compiler);

/* A value that satisfies `schema`, or any value for NULL, then `next`. The schema must outlive the
 * compiler. With a `syntax` it is a tool's arguments, written as in that syntax. Then only an
 * object will do, and "$schema" does not invite extra properties. */
int32_t mr_schema_compile(mr_schema_compiler *compiler, const json_t *schema,
                          const mr_call_syntax *syntax, int32_t next);

/* The form of the values inside an object of this form. */
static inline mr_value_form mr_form_within(mr_value_form form)
{
    return form == MR_FORM_TAGS       ? MR_FORM_PARAMETER
           : form == MR_FORM_KEYWORDS ? MR_FORM_PYTHON
                                      : form;
}

/* Any white space, then `next`: none, a space, or a new line and a bounded indentation. */
static inline int32_t mr_schema_space(mr_schema_compiler *compiler, int32_t next)
{
    bool has_space = compiler->form != MR_FORM_GEMMA && compiler->form != MR_FORM_TAGS;
    return has_space ? mr_grammar_call(compiler->grammar, compiler->space, next) : next;
}
