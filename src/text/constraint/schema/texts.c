/* Negation is pushed down to the atoms, since a format and its negation are not complements: both
 * leave out the doubtful strings. */
#include "text/constraint/schema/texts.h"

#include "text/constraint/schema/formats.h"

static mr_pattern either(mr_patterns *patterns, mr_pattern first, mr_pattern second)
{
    if (first.start == MR_DEAD || second.start == MR_DEAD)
        return first.start == MR_DEAD ? second : first;
    mr_pattern not_first = mr_pattern_complement(patterns, first);
    mr_pattern not_second = mr_pattern_complement(patterns, second);
    return mr_pattern_complement(patterns, mr_pattern_both(patterns, not_first, not_second));
}

/* Any text but the strings among `constants`. */
static mr_pattern none_of(mr_schema_compiler *compiler, const json_t *constants)
{
    const char **names = mr_alloc(json_array_size(constants), sizeof *names);
    size_t count = 0;
    if (!names) mr_grammar_fail_memory(compiler->grammar);
    mr_grammar_count_steps(compiler->grammar, json_array_size(constants));
    for (size_t i = 0; names && i < json_array_size(constants); i++) {
        const json_t *constant = json_array_get(constants, i);
        if (!json_is_string(constant)) continue;
        names[count] = json_string_value(constant);
        if (strlen(names[count++]) < json_string_length(constant))
            mr_grammar_fail(compiler->grammar, MR_ERR_UNSUPPORTED,
                            "a constant with U+0000 cannot be enforced in \"not\" or as a key");
    }
    mr_pattern pattern =
        count ? mr_pattern_none_of(&compiler->patterns, names, count) : MR_ANY_TEXT;
    mr_free(names);
    return pattern;
}

static mr_pattern of_length(mr_patterns *patterns, int32_t low, int32_t high)
{
    mr_pattern any = {mr_pattern_any_text(patterns, MR_RETURN), 1, false};
    return mr_pattern_intersect(patterns, any, MR_ANY_TEXT, (mr_range){low, high});
}

/* The texts that satisfy no part of `choice`, one, or more, found part by part. */
static mr_pattern of_one_of(mr_schema_compiler *compiler, const mr_formula *choice, bool negated,
                            int32_t copies)
{
    mr_patterns *p = &compiler->patterns;
    mr_pattern none = MR_ANY_TEXT, one = MR_NO_TEXT, more = MR_NO_TEXT;
    for (size_t i = 0; i < choice->count; i++) {
        mr_pattern yes = mr_texts_of(compiler, choice->parts[i], copies);
        mr_pattern no = mr_texts_of(compiler, mr_formula_not(compiler, choice->parts[i]), copies);
        more = either(p, more, mr_pattern_both(p, one, yes));
        one = mr_pattern_both(p, one, no);
        one = either(p, one, mr_pattern_both(p, none, yes));
        none = mr_pattern_both(p, none, no);
    }
    return negated ? either(p, none, more) : one;
}

static mr_pattern of_parts(mr_schema_compiler *compiler, const mr_formula *formula, bool negated,
                           int32_t copies)
{
    bool every = (formula->kind == MR_ALL_OF) != negated;
    mr_pattern pattern = every ? MR_ANY_TEXT : MR_NO_TEXT;
    for (size_t i = 0; i < formula->count; i++) {
        const mr_formula *part = formula->parts[i];
        pattern = (every ? mr_pattern_both : either)(
            &compiler->patterns, pattern,
            mr_texts_of(compiler, negated ? mr_formula_not(compiler, part) : part, copies));
    }
    return pattern;
}

mr_pattern mr_texts_of(mr_schema_compiler *compiler, const mr_formula *formula, int32_t copies)
{
    mr_patterns *patterns = &compiler->patterns;
    bool negated = formula->kind == MR_NOT;
    formula = mr_formula_without_not(formula);
    if (!mr_grammar_count_steps(compiler->grammar, 1)) return MR_NO_TEXT;
    if (!(formula->types & MR_TYPE_STRING))
        return negated || formula->kind == MR_OF_TYPE ? MR_NO_TEXT : MR_ANY_TEXT;

    mr_slice regex = mr_json_slice(formula->value);
    mr_pattern pattern;
    switch (formula->kind) {
    case MR_ALL_OF:
    case MR_ANY_OF: return of_parts(compiler, formula, negated, copies);
    case MR_ONE_OF: return of_one_of(compiler, formula, negated, copies);
    case MR_MIN_SIZE: return of_length(patterns, formula->number, MR_UNBOUNDED);
    case MR_MAX_SIZE: return of_length(patterns, 0, formula->number);
    case MR_ENUM:
        pattern = none_of(compiler, formula->value);
        return negated ? pattern : mr_pattern_complement(patterns, pattern);
    case MR_FORMAT: {
        const mr_string_format *format = mr_string_format_find(regex.data);
        regex = mr_slice_of(negated && !compiler->best_effort ? format->superset : format->subset);
        break;
    }
    case MR_PATTERN: break;
    case MR_UNENFORCEABLE: mr_formula_refuse(compiler, formula); return MR_ANY_TEXT;
    default: return MR_ANY_TEXT;
    }
    pattern = mr_pattern_from_regex(patterns, regex, negated ? 1 : copies);
    return negated ? mr_pattern_complement(patterns, pattern) : pattern;
}
