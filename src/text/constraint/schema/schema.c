/* Each distinct conjunction of schemas becomes one rule. A rule gets a placeholder node when it is
 * first referenced, and is built later from a work list, so recursive schemas need no special
 * case. */
#include "text/constraint/schema/schema.h"

#include "base/numbers.h"
#include "text/constraint/ambiguity.h"
#include "text/constraint/schema/quoted.h"
#include "text/constraint/schema/scalars.h"

enum { MAX_ALTERNATIVES = 200000, MAX_INDENTATION = 20 };

static int32_t write_space(mr_grammar *g)
{
    int32_t blank = mr_grammar_one_of(g, " \t", MR_RETURN);
    int32_t line =
        mr_grammar_text(g, "\n", mr_grammar_repeat(g, blank, 0, MAX_INDENTATION, MR_RETURN));
    int32_t space = mr_grammar_text(g, " ", MR_RETURN);
    return mr_grammar_either(g, mr_grammar_either(g, line, space), MR_RETURN);
}

void mr_schema_compiler_init(mr_schema_compiler *compiler, mr_grammar *grammar)
{
    *compiler = (mr_schema_compiler){
        .grammar = grammar, .patterns.grammar = grammar, .space = write_space(grammar)};
}

void mr_schema_compiler_release(mr_schema_compiler *compiler)
{
    mr_patterns_release(&compiler->patterns);
    mr_interner_release(&compiler->rules);
    mr_interner_release(&compiler->scalars);
}

static int32_t rule_for(mr_schema_compiler *compiler, mr_conjunction all)
{
    size_t size = offsetof(mr_conjunction, schemas) + all.count * sizeof *all.schemas;
    int32_t number = mr_intern(&compiler->rules, &all, size);
    if (number < 0) return mr_grammar_fail_memory(compiler->grammar);
    int32_t *rule = &compiler->rules.items[number].value;
    if (*rule < 0) *rule = mr_grammar_label(compiler->grammar);
    return *rule;
}

static int32_t write_comma(mr_schema_compiler *compiler, int32_t next)
{
    return mr_grammar_text(compiler->grammar, ",", mr_schema_space(compiler, next));
}

static int32_t write_array(mr_schema_compiler *compiler, const mr_conjunction *all)
{
    mr_grammar *g = compiler->grammar;
    mr_range count = mr_conjunction_range(all, "minItems", "maxItems");
    int32_t close = mr_schema_space(compiler, mr_grammar_text(g, "]", MR_RETURN));

    /* The first item is written singly even without a prefix, since no comma comes before it. */
    int32_t n_single = mr_conjunction_prefix_length(all);
    n_single = MR_MIN(MR_MAX(n_single, 1), count.high);
    int32_t item = rule_for(compiler, mr_conjunction_item(all, SIZE_MAX));
    int32_t another = write_comma(compiler, mr_grammar_call(g, item, MR_RETURN));
    int32_t rest =
        mr_grammar_repeat(g, another, MR_MAX(count.low - n_single, 0),
                          count.high - (count.high == MR_UNBOUNDED ? 0 : n_single), close);
    for (int32_t i = n_single; i--;) {
        item = rule_for(compiler, mr_conjunction_item(all, i));
        rest = mr_schema_space(compiler, mr_grammar_call(g, item, rest));
        rest = mr_grammar_text(g, i ? "," : "", rest);
        if (i >= count.low) rest = mr_grammar_either(g, rest, close);
    }
    return mr_ambiguity_add_cost(g, MR_COST_CONTAINER, mr_grammar_text(g, "[", rest));
}

/* What follows a key. */
static int32_t write_property(mr_schema_compiler *compiler, mr_conjunction value, int32_t next)
{
    mr_grammar *g = compiler->grammar;
    return mr_grammar_text(
        g, ":", mr_schema_space(compiler, mr_grammar_call(g, rule_for(compiler, value), next)));
}

/* Named properties come in order, and any others after them. Going backwards, `member` is the
 * choice of a property from here on, and `rest` is all that may follow the one before. */
static int32_t write_members(mr_schema_compiler *compiler, const mr_conjunction *all,
                             const json_t *required, const char **names, size_t count)
{
    mr_grammar *g = compiler->grammar;
    mr_conjunction others = mr_conjunction_property(all, NULL);
    bool open = others.types && (mr_conjunction_find(all, "additionalProperties") ||
                                 !mr_conjunction_find(all, "properties"));
    int32_t close = mr_schema_space(compiler, mr_grammar_text(g, "}", MR_RETURN));
    int32_t other = open ? mr_grammar_label(g) : MR_DEAD, member = other;
    int32_t last = mr_grammar_either(g, write_comma(compiler, other), close), rest = last;

    for (size_t i = count; i--;) {
        if (json_is_true(json_object_get(required, names[i]))) member = close = MR_DEAD;
        int32_t value = write_property(compiler, mr_conjunction_property(all, names[i]), rest);
        member =
            mr_grammar_either(g, mr_quoted_literal(g, names[i], strlen(names[i]), value), member);
        rest = mr_grammar_either(g, write_comma(compiler, member), close);
    }
    if (open) { /* only now, because it sorts the names */
        mr_patterns *patterns = &compiler->patterns;
        int32_t value = write_property(compiler, others, last);
        mr_grammar_link(g, other,
                        count ? mr_quoted_pattern(patterns,
                                                  mr_pattern_none_of(patterns, names, count),
                                                  MR_ANY_LENGTH, value)
                              : mr_quoted_any_text(patterns, MR_ANY_LENGTH, value));
    }
    return mr_grammar_text(g, "{", mr_grammar_either(g, mr_schema_space(compiler, member), close));
}

static int32_t write_object(mr_schema_compiler *compiler, const mr_conjunction *all)
{
    json_t *required = mr_conjunction_names(all);
    const char **names = mr_alloc(json_object_size(required), sizeof *names);
    size_t count = 0;
    for (void *at = json_object_iter(required); at && names;
         at = json_object_iter_next(required, at))
        names[count++] = json_object_iter_key(at);
    int32_t start = names ? write_members(compiler, all, required, names, count)
                          : mr_grammar_fail_memory(compiler->grammar);
    mr_free(names);
    json_decref(required);
    return mr_ambiguity_add_cost(compiler->grammar, MR_COST_CONTAINER + count * MR_COST_LITERAL,
                                 start);
}

static int32_t write_by_type(mr_schema_compiler *compiler, const mr_conjunction *all)
{
    mr_grammar *g = compiler->grammar;
    int32_t start = mr_grammar_label(g);
    if (all->types & MR_TYPE_NULL) mr_grammar_link(g, start, mr_grammar_text(g, "null", MR_RETURN));
    if (all->types & MR_TYPE_BOOLEAN) {
        mr_grammar_link(g, start, mr_grammar_text(g, "true", MR_RETURN));
        mr_grammar_link(g, start, mr_grammar_text(g, "false", MR_RETURN));
    }
    if (all->types & MR_TYPE_INTEGER)
        mr_grammar_link(g, start, mr_scalar_number(compiler, mr_conjunction_limits(all)));
    if (all->types & MR_TYPE_STRING) mr_grammar_link(g, start, mr_scalar_string(compiler, all));
    if (all->types & MR_TYPE_ARRAY) mr_grammar_link(g, start, write_array(compiler, all));
    if (all->types & MR_TYPE_OBJECT) mr_grammar_link(g, start, write_object(compiler, all));
    return start;
}

/* Counts one alternative against the limit. Nested choices multiply, and may add no nodes, so the
 * node limit does not bound them. */
static bool try_alternative(mr_schema_compiler *compiler)
{
    if (++compiler->alternatives > MAX_ALTERNATIVES)
        mr_grammar_fail(compiler->grammar, MR_ERR_UNSUPPORTED,
                        "the schema is too large: it has more than %d alternatives",
                        MAX_ALTERNATIVES);
    return !mr_grammar_failed(compiler->grammar);
}

static mr_conjunction with_branch(const mr_conjunction *all, const json_t *branches, size_t index)
{
    mr_conjunction narrowed = *all;
    mr_conjunction_add(&narrowed, json_array_get(branches, index));
    return narrowed;
}

/* "oneOf" is compiled as "anyOf", which is correct only if no value can match two branches. */
static void check_exclusive(mr_schema_compiler *compiler, const mr_conjunction *all,
                            const json_t *branches)
{
    for (size_t i = 0; i < json_array_size(branches); i++) {
        mr_conjunction a = with_branch(all, branches, i);
        for (size_t j = 0; j < i && try_alternative(compiler); j++) {
            mr_conjunction b = with_branch(all, branches, j);
            if (!mr_conjunction_disjoint(&a, &b) && !mr_conjunction_disjoint(&b, &a))
                mr_grammar_fail(
                    compiler->grammar, MR_ERR_UNSUPPORTED,
                    "\"oneOf\" can be enforced only when its branches differ in type, or "
                    "in the constant of a required property; use \"anyOf\"");
        }
    }
}

/* Expands each "anyOf" and "oneOf", and then builds the value. Choice 2i is schema i's "anyOf", and
 * 2i + 1 its "oneOf". The choices before `choice` already have their branch added to `all`. */
static int32_t write_value(mr_schema_compiler *compiler, const mr_conjunction *all, int choice)
{
    mr_grammar *g = compiler->grammar;
    int32_t start = MR_DEAD;
    if (!try_alternative(compiler) || !all->types) return MR_DEAD;
    for (; choice < 2 * all->count; choice++) {
        const json_t *branches =
            json_object_get(all->schemas[choice / 2], choice % 2 ? "oneOf" : "anyOf");
        if (!branches) continue;
        if (choice % 2) check_exclusive(compiler, all, branches);
        int types = 0; /* of the branches so far */
        for (size_t i = 0; i < json_array_size(branches) && !mr_grammar_failed(g); i++) {
            mr_conjunction narrowed = with_branch(all, branches, i);
            int32_t branch = write_value(compiler, &narrowed, choice + 1);
            start = types & narrowed.types ? mr_ambiguity_either(g, start, branch)
                                           : mr_grammar_either(g, start, branch);
            types |= narrowed.types;
        }
        return start;
    }

    json_t *constants = mr_conjunction_constants(all);
    if (!constants) return write_by_type(compiler, all);
    size_t cost = 0;
    for (size_t i = 0; i < json_array_size(constants); i++) {
        const json_t *value = json_array_get(constants, i);
        start = mr_grammar_either(g, start, mr_scalar_constant(compiler, all, value));
        cost += json_is_array(value) || json_is_object(value) ? MR_COST_CONTAINER : MR_COST_LITERAL;
    }
    json_decref(constants);
    return mr_ambiguity_add_cost(g, cost, start);
}

int32_t mr_schema_compile(mr_schema_compiler *compiler, const json_t *schema, bool object,
                          int32_t next)
{
    mr_grammar *g = compiler->grammar;
    mr_conjunction all = {g, schema, .types = object ? MR_TYPE_OBJECT : MR_TYPE_ANY};
    mr_conjunction_add(&all, schema);
    int32_t start = mr_grammar_call(g, rule_for(compiler, all), next);
    while (compiler->n_written < compiler->rules.count && !mr_grammar_failed(g)) {
        mr_interned rule = compiler->rules.items[compiler->n_written++];
        mr_conjunction pending = {0};
        memcpy(&pending, rule.key, rule.size);
        mr_grammar_link(g, rule.value, write_value(compiler, &pending, 0));
    }
    return start;
}
