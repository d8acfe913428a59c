/* JSON Schema to a grammar. All that the grammar accepts satisfies the schema. The reverse holds
 * for values written as a model would: properties in the schema's order, bounded white space and
 * digits, and unnamed properties beside named ones only under "additionalProperties". */
#pragma once

#include <jansson.h>

#include "text/constraint/pattern.h"

typedef struct mr_schema_compiler {
    mr_grammar *grammar;
    mr_patterns patterns;
    int32_t space;       /* the rule for white space */
    mr_interner rules;   /* by the schemas that they stand for */
    size_t n_written;    /* of those; the rest are labels that lead nowhere yet */
    mr_interner scalars; /* rules for strings and numbers, by their keywords */
    int alternatives;    /* tried so far */
} mr_schema_compiler;

void mr_schema_compiler_init(mr_schema_compiler *compiler, mr_grammar *grammar);
void mr_schema_compiler_release(mr_schema_compiler *compiler);

/* A value that satisfies `schema`, or any value for NULL, then `next`. The schema must outlive the
 * compiler. With `object`, only an object will do. */
int32_t mr_schema_compile(mr_schema_compiler *compiler, const json_t *schema, bool object,
                          int32_t next);

/* Any white space, then `next`: none, a space, or a new line and a bounded indentation. */
static inline int32_t mr_schema_space(mr_schema_compiler *compiler, int32_t next)
{
    return mr_grammar_call(compiler->grammar, compiler->space, next);
}
