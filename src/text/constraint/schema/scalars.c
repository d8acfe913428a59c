#include "text/constraint/schema/scalars.h"

#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "text/constraint/ambiguity.h"
#include "text/constraint/schema/number.h"
#include "text/constraint/schema/strings.h"
#include "text/constraint/schema/texts.h"

static int32_t write_string(const mr_conjunction *all)
{
    mr_patterns *patterns = &all->compiler->patterns;
    mr_range length = mr_conjunction_size(all, MR_TYPE_STRING);
    int32_t copies = MR_MAX(length.high == MR_UNBOUNDED ? length.low : length.high, 1);
    if (length.low > length.high) return MR_DEAD;
    mr_pattern pattern = MR_ANY_TEXT;
    for (int i = 0; i < all->count; i++)
        if (all->terms[i]->kind != MR_MIN_SIZE && all->terms[i]->kind != MR_MAX_SIZE)
            pattern = mr_pattern_both(patterns, pattern,
                                      mr_texts_of(all->compiler, all->terms[i], copies));
    return mr_string_rule(all->compiler, pattern, length, all->mistakable);
}

/* The least number above `bound` that is still above it for a reader who uses doubles. */
static long double just_above(long double bound, bool integer)
{
    return integer && fabsl(bound) < 0x1p63L ? floorl(bound) + 1 : nextafter(bound, INFINITY);
}

/* The lowest value that an MR_MINIMUM allows; or with `sign` -1, minus the highest that an
 * MR_MAXIMUM allows. */
static long double lowest(const mr_formula *bound, int sign, bool integer)
{
    long double value = sign * mr_number_of(bound->value);
    return bound->number ? just_above(value, integer) : value;
}

static void require_multiple(mr_number_limits *limits, mr_schema_compiler *compiler,
                             long double multiple)
{
    long double common =
        limits->multiple ? mr_number_common_multiple(limits->multiple, multiple) : multiple;
    if (common)
        limits->multiple = common;
    else
        mr_schema_cannot_enforce(compiler, "this pair of \"multipleOf\" on one value");
}

static void forbid_multiple(mr_number_limits *limits, mr_schema_compiler *compiler,
                            long double multiple)
{
    mr_grammar *g = compiler->grammar;
    if (!limits->not_multiple || mr_number_is_multiple(g, limits->not_multiple, multiple))
        limits->not_multiple = multiple;
    else if (!mr_number_is_multiple(g, multiple, limits->not_multiple))
        mr_schema_cannot_enforce(compiler, "a second negated \"multipleOf\" or \"integer\"");
}

static mr_number_limits limits_of(const mr_conjunction *all)
{
    bool integer = !(all->types & MR_TYPE_FRACTION);
    mr_number_limits limits = {-INFINITY, INFINITY, 0, !(all->types & MR_TYPE_INTEGER), integer};
    for (int i = 0; i < all->count; i++) {
        const mr_formula *term = all->terms[i], *atom = mr_formula_without_not(term);
        if (term->kind == MR_MINIMUM) limits.low = fmaxl(limits.low, lowest(term, 1, integer));
        if (term->kind == MR_MAXIMUM) limits.high = fminl(limits.high, -lowest(term, -1, integer));
        if (atom->kind == MR_MULTIPLE_OF)
            (term == atom ? require_multiple : forbid_multiple)(&limits, all->compiler,
                                                                mr_number_of(atom->value));
    }
    return limits;
}

static int ascending(const void *a, const void *b)
{
    long double x = *(const long double *)a, y = *(const long double *)b;
    return (x > y) - (x < y);
}

/* The numbers of each negated MR_ENUM, sorted, in a new array. */
static long double *excluded_numbers(size_t *count, const mr_conjunction *all)
{
    enum { SORT_STEPS = 16 };
    mr_grammar *g = all->compiler->grammar;
    long double *numbers = NULL;
    size_t capacity = 0;
    *count = 0;
    for (int i = 0; i < all->count; i++) {
        const mr_formula *atom = mr_formula_without_not(all->terms[i]);
        for (size_t j = 0; atom->kind == MR_ENUM && j < json_array_size(atom->value); j++) {
            const json_t *constant = json_array_get(atom->value, j);
            if (!mr_grammar_count_steps(g, SORT_STEPS) || !json_is_number(constant)) continue;
            if (mr_reserve(&numbers, &capacity, *count + 1))
                numbers[(*count)++] = mr_number_of(constant);
            else
                mr_grammar_fail_memory(g);
        }
    }
    if (*count) qsort(numbers, *count, sizeof *numbers, ascending);
    return numbers;
}

/* A branch for each interval between the excluded numbers. */
static int32_t write_number(const mr_conjunction *all)
{
    mr_grammar *g = all->compiler->grammar;
    mr_number_limits limits = limits_of(all);
    size_t count;
    long double *excluded = excluded_numbers(&count, all);
    int32_t start = MR_DEAD;
    for (size_t i = 0; i <= count && !mr_grammar_failed(g); i++) {
        mr_number_limits part = limits;
        if (i) part.low = fmaxl(part.low, just_above(excluded[i - 1], part.integer));
        if (i < count) part.high = fminl(part.high, -just_above(-excluded[i], part.integer));
        int32_t rule = mr_ambiguity_add_cost(g, MR_COST_NUMBER, mr_number_rule(g, part));
        start = mr_ambiguity_either(g, start, rule);
    }
    mr_free(excluded);
    return start;
}

/* Calls the rule that `write` builds for the terms about `types`, and builds it only once. Schemas
 * repeat the same few formats and ranges, and each takes up to thousands of nodes. */
static int32_t call_once_built(const mr_conjunction *all, int types,
                               int32_t (*write)(const mr_conjunction *))
{
    mr_schema_compiler *compiler = all->compiler;
    mr_conjunction own = mr_conjunction_of_anything(compiler);
    own.types = all->types & types;
    own.mistakable = all->mistakable;
    for (int i = 0; i < all->count; i++) mr_conjunction_add(&own, all->terms[i]);
    int32_t number = mr_intern(&compiler->scalars, &own, mr_conjunction_bytes(&own));
    if (number < 0) return mr_grammar_fail_memory(compiler->grammar);
    int32_t *rule = &compiler->scalars.items[number].value;
    if (*rule < 0) *rule = write(&own);
    return mr_grammar_call(compiler->grammar, *rule, MR_RETURN);
}

int32_t mr_scalar_string(const mr_conjunction *all)
{
    return call_once_built(all, MR_TYPE_STRING, write_string);
}

int32_t mr_scalar_number(const mr_conjunction *all)
{
    return call_once_built(all, MR_TYPE_NUMBER, write_number);
}
