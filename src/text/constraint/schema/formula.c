#include "text/constraint/schema/formula.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/json.h"
#include "base/numbers.h"
#include "base/utf8.h"

enum { MAX_HEIGHT = 256, FORMULA_STEPS = 16, VALUE_STEPS = 256 };

const mr_formula MR_ALWAYS = {MR_OF_TYPE, .types = MR_TYPE_ANY};
const mr_formula MR_NEVER = {MR_OF_TYPE, .types = 0};

void mr_formulas_add(mr_formulas *list, mr_schema_compiler *compiler, const mr_formula *formula)
{
    if (mr_reserve(&list->items, &list->capacity, list->count + 1))
        list->items[list->count++] = formula;
    else
        mr_grammar_fail_memory(compiler->grammar);
}

static const mr_formula *intern(mr_schema_compiler *compiler, const mr_formula *head,
                                const mr_formula *const *parts, size_t count)
{
    mr_formula fields = *head;
    fields.count = count;
    for (size_t i = 0; i < count; i++) fields.height = MR_MAX(fields.height, parts[i]->height + 1);
    if (fields.height > MAX_HEIGHT)
        mr_grammar_fail(compiler->grammar, MR_ERR_UNSUPPORTED,
                        "the schema is too large: it combines schemas more than %d deep",
                        MAX_HEIGHT);
    if (!mr_grammar_count_steps(compiler->grammar, FORMULA_STEPS + count)) return &MR_NEVER;

    mr_buffer key = {0};
    mr_buffer_append(&key, &fields, sizeof fields);
    if (count) mr_buffer_append(&key, parts, count * sizeof *parts);
    int32_t number = key.failed ? -1 : mr_intern(&compiler->formulas, key.data, key.length);
    mr_buffer_release(&key);
    if (number >= 0) return compiler->formulas.items[number].key;
    mr_grammar_fail_memory(compiler->grammar);
    return &MR_NEVER;
}

const mr_formula *mr_formula_create(mr_schema_compiler *compiler, const mr_formula *head,
                                    mr_formulas *parts)
{
    const mr_formula *formula = intern(compiler, head, parts->items, parts->count);
    mr_free(parts->items);
    return formula;
}

const mr_formula *mr_formula_atom(mr_schema_compiler *compiler, mr_formula_kind kind, int types,
                                  int32_t number, const json_t *value)
{
    return intern(compiler, &(mr_formula){kind, types, number, .value = value}, NULL, 0);
}

const mr_formula *mr_formula_of_types(mr_schema_compiler *compiler, int types)
{
    if (!types || types == MR_TYPE_ANY) return types ? &MR_ALWAYS : &MR_NEVER;
    return mr_formula_atom(compiler, MR_OF_TYPE, types, 0, NULL);
}

/* Drops the parts that have no effect, in place. */
static const mr_formula *join(mr_schema_compiler *compiler, mr_formula_kind kind,
                              const mr_formula **parts, size_t count)
{
    const mr_formula *neutral = kind == MR_ALL_OF ? &MR_ALWAYS : &MR_NEVER;
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (kind == MR_ALL_OF && parts[i] == &MR_NEVER) return &MR_NEVER;
        if (kind == MR_ANY_OF && parts[i] == &MR_ALWAYS) return &MR_ALWAYS;
        if (parts[i] != neutral) parts[kept++] = parts[i];
    }
    if (kept < 2) return kept ? parts[0] : neutral;
    return intern(compiler, &(mr_formula){kind, .types = MR_TYPE_ANY}, parts, kept);
}

const mr_formula *mr_formula_join(mr_schema_compiler *compiler, mr_formula_kind kind,
                                  mr_formulas *parts)
{
    const mr_formula *formula = join(compiler, kind, parts->items, parts->count);
    mr_free(parts->items);
    return formula;
}

const mr_formula *mr_formula_pair(mr_schema_compiler *compiler, mr_formula_kind kind,
                                  const mr_formula *first, const mr_formula *second)
{
    return join(compiler, kind, (const mr_formula *[]){first, second}, 2);
}

/* The negation of a bound is the opposite bound, on a value that must have the bound's type. */
static const mr_formula *opposite(mr_schema_compiler *compiler, const mr_formula *bound,
                                  mr_formula_kind kind, int32_t number)
{
    return mr_formula_pair(compiler, MR_ALL_OF, mr_formula_of_types(compiler, bound->types),
                           mr_formula_atom(compiler, kind, bound->types, number, bound->value));
}

const mr_formula *mr_formula_not(mr_schema_compiler *compiler, const mr_formula *formula)
{
    switch (formula->kind) {
    case MR_NOT: return formula->parts[0];
    case MR_OF_TYPE: return mr_formula_of_types(compiler, MR_TYPE_ANY & ~formula->types);
    case MR_MIN_SIZE: return opposite(compiler, formula, MR_MAX_SIZE, formula->number - 1);
    case MR_MAX_SIZE: return opposite(compiler, formula, MR_MIN_SIZE, formula->number + 1);
    case MR_MINIMUM: return opposite(compiler, formula, MR_MAXIMUM, !formula->number);
    case MR_MAXIMUM: return opposite(compiler, formula, MR_MINIMUM, !formula->number);
    default: return intern(compiler, &(mr_formula){MR_NOT, .types = formula->types}, &formula, 1);
    }
}

const mr_formula *mr_formula_unenforceable(mr_schema_compiler *compiler, int types,
                                           mr_status status, const char *format, ...)
{
    char message[sizeof compiler->grammar->failure.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    json_t *text = json_stringn(message, mr_utf8_valid_length(message, strlen(message)));
    return mr_formula_atom(compiler, MR_UNENFORCEABLE, types, status,
                           mr_schema_keep(compiler, text));
}

void mr_formula_refuse(mr_schema_compiler *compiler, const mr_formula *unenforceable)
{
    if (!compiler->best_effort)
        mr_grammar_fail(compiler->grammar, unenforceable->number, "%s",
                        json_string_value(unenforceable->value));
}

void mr_schema_cannot_enforce(mr_schema_compiler *compiler, const char *what)
{
    if (!compiler->best_effort)
        mr_grammar_fail(compiler->grammar, MR_ERR_UNSUPPORTED, "%s cannot be enforced", what);
}

json_t *mr_schema_keep(mr_schema_compiler *compiler, json_t *value)
{
    mr_grammar_count_steps(compiler->grammar, VALUE_STEPS);
    if (!compiler->kept) compiler->kept = json_array();
    if (!json_array_append_new(compiler->kept, value)) return value;
    mr_grammar_fail_memory(compiler->grammar);
    return NULL;
}

const json_t *mr_schema_share(mr_schema_compiler *compiler, json_t *value)
{
    char *text = mr_json_print(value, JSON_COMPACT);
    int32_t number = text ? mr_intern(&compiler->shared, text, strlen(text)) : -1;
    mr_grammar_count_steps(compiler->grammar, text ? strlen(text) : 0);
    mr_free(text);
    if (number < 0) {
        json_decref(value);
        mr_grammar_fail_memory(compiler->grammar);
        return NULL;
    }
    int32_t *index = &compiler->shared.items[number].value;
    if (*index >= 0)
        json_decref(value);
    else if (mr_schema_keep(compiler, value))
        *index = json_array_size(compiler->kept) - 1;
    return json_array_get(compiler->kept, *index);
}
