/* Compiles JSON Schema to a grammar. Everything that the grammar accepts satisfies the schema. The
 * converse holds only for values written as a model would write them: properties in the schema's
 * order, bounded whitespace and digits, and extra properties beside named ones only if the schema
 * asks for them, or has "$schema" and so asks to be read by the letter.
 *
 * A schema is read (reader.h) as a Boolean formula (formula.h). Its choices are expanded
 * (choices.h) into conjunctions of plain assertions (conjunction.h), and for each type that a
 * conjunction allows a writer builds the grammar (scalars.h, arrays.h, objects.h). */
#pragma once

#include <jansson.h>

#include "text/constraint/regex/pattern.h"

typedef struct mr_schema_compiler {
    mr_grammar *grammar;
    mr_patterns patterns;
    int32_t space;                /* the rule for white space */
    struct mr_document *document; /* the schema being compiled */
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
 * compiler. With `object` it is a tool's arguments, so only an object will do, and "$schema"
 * does not invite extra properties. */
int32_t mr_schema_compile(mr_schema_compiler *compiler, const json_t *schema, bool object,
                          int32_t next);

/* Any white space, then `next`: none, a space, or a new line and a bounded indentation. */
static inline int32_t mr_schema_space(mr_schema_compiler *compiler, int32_t next)
{
    return mr_grammar_call(compiler->grammar, compiler->space, next);
}
