/* Each distinct conjunction of schemas becomes one rule. A rule is numbered when it is first called
 * and written later, which is all that recursion needs. */
#include "text/constraint/schema.h"

#include "base/numbers.h"
#include "text/constraint/scalars.h"
#include "text/constraint/spelling.h"

enum { MAX_ALTERNATIVES = 200000 };

typedef struct task {
    const mr_notation *notation;
    mr_conjunction all; /* last, because only the schemas in use are stored */
} task;

void mr_schema_compiler_init(mr_schema_compiler *compiler, mr_grammar *grammar)
{
    *compiler = (mr_schema_compiler){
        .grammar = grammar, .patterns.grammar = grammar, .space = mr_notation_space_rule(grammar)};
}

void mr_schema_compiler_release(mr_schema_compiler *compiler)
{
    mr_patterns_release(&compiler->patterns);
    mr_interner_release(&compiler->rules);
    mr_interner_release(&compiler->scalars);
}

static int32_t rule_for(mr_schema_compiler *compiler, mr_conjunction all,
                        const mr_notation *notation)
{
    task key = {notation, all};
    size_t size = offsetof(task, all.schemas) + all.count * sizeof *all.schemas;
    int32_t number = mr_intern(&compiler->rules, &key, size);
    if (number < 0) return mr_grammar_fail_memory(compiler->grammar);
    int32_t *rule = &compiler->rules.items[number].value;
    if (*rule < 0) *rule = mr_grammar_label(compiler->grammar);
    return *rule;
}

static int32_t write_array(mr_schema_compiler *compiler, const mr_conjunction *all,
                           const mr_notation *notation)
{
    mr_grammar *g = compiler->grammar;
    mr_range count = mr_conjunction_range(all, "minItems", "maxItems");
    int32_t close = mr_grammar_call(g, compiler->space, mr_grammar_text(g, "]", MR_RETURN));

    /* The first item is written singly even without a prefix, since no comma comes before it. */
    int32_t n_single = mr_conjunction_prefix_length(all);
    n_single = MR_MIN(MR_MAX(n_single, 1), count.high);
    int32_t item = rule_for(compiler, mr_conjunction_item(all, SIZE_MAX), notation->inner);
    int32_t another = mr_grammar_text(g, ",", mr_grammar_call(g, compiler->space, item));
    int32_t rest =
        mr_grammar_repeat(g, another, MR_MAX(count.low - n_single, 0),
                          count.high - (count.high == MR_UNBOUNDED ? 0 : n_single), close);
    for (int32_t i = n_single; i--;) {
        item = rule_for(compiler, mr_conjunction_item(all, i), notation->inner);
        rest = mr_grammar_call(g, compiler->space, mr_grammar_call(g, item, rest));
        rest = mr_grammar_text(g, i ? "," : "", rest);
        if (i >= count.low) rest = mr_grammar_either(g, rest, close);
    }
    return mr_grammar_text(g, "[", rest);
}

/* The rule for a key that is none of `names`. */
static int32_t write_other_key(mr_schema_compiler *compiler, const mr_notation *notation,
                               const char **names, size_t count)
{
    static const char WORD[] = "^\\w+$"; /* a bare key must not run into the punctuation */
    mr_patterns *patterns = &compiler->patterns;
    mr_range length = {0, MR_UNBOUNDED};
    if (!count && !notation->raw_keys) return mr_spell_any_text(patterns, length, MR_RETURN);
    int32_t pattern = mr_pattern_none_of(patterns, names, count);
    if (notation->raw_keys)
        pattern = mr_pattern_intersect(patterns, pattern,
                                       mr_pattern_from_regex(patterns, WORD, strlen(WORD)), length);
    return mr_spell_pattern(patterns, pattern, length, !notation->raw_keys, MR_RETURN);
}

/* Named properties come in order, and any others after them. `member` is the choice of the next
 * property among those from here on, and `rest` is all that may follow a property before them. */
static int32_t write_members(mr_schema_compiler *compiler, const mr_conjunction *all,
                             const mr_notation *notation, const json_t *required,
                             const char **names, size_t count)
{
    mr_grammar *g = compiler->grammar;
    int32_t space = notation->spaced ? compiler->space : MR_RETURN;
    int32_t close = mr_grammar_call(g, space, mr_grammar_text(g, notation->close, MR_RETURN));
    int32_t member = MR_DEAD, last = mr_grammar_label(g), rest = last;
    mr_grammar_link(g, last, close);

    mr_conjunction others = mr_conjunction_property(all, NULL);
    int32_t other_key = MR_DEAD;
    if (others.types && (mr_conjunction_find(all, "additionalProperties") ||
                         !mr_conjunction_find(all, "properties"))) {
        other_key = mr_grammar_label(g);
        int32_t value = rule_for(compiler, others, notation->inner);
        member = mr_scalar_member(compiler, notation, other_key, value, last);
        mr_grammar_link(g, last,
                        mr_grammar_text(g, notation->comma, mr_grammar_call(g, space, member)));
    }
    for (size_t i = count; i--;) {
        int32_t key =
            mr_spell_literal(g, names[i], strlen(names[i]), !notation->raw_keys, MR_RETURN);
        int32_t value = rule_for(compiler, mr_conjunction_property(all, names[i]), notation->inner);
        if (json_is_true(json_object_get(required, names[i]))) member = close = MR_DEAD;
        member =
            mr_grammar_either(g, mr_scalar_member(compiler, notation, key, value, rest), member);
        rest = mr_grammar_text(g, notation->comma, mr_grammar_call(g, space, member));
        rest = mr_grammar_either(g, rest, close);
    }
    if (other_key != MR_DEAD) /* only now, because it sorts the names */
        mr_grammar_link(g, other_key, write_other_key(compiler, notation, names, count));
    return mr_grammar_text(g, notation->open,
                           mr_grammar_either(g, mr_grammar_call(g, space, member), close));
}

static int32_t write_object(mr_schema_compiler *compiler, const mr_conjunction *all,
                            const mr_notation *notation)
{
    json_t *required = mr_conjunction_names(all);
    const char **names = mr_alloc(json_object_size(required), sizeof *names);
    size_t count = 0;
    for (void *at = json_object_iter(required); at && names;
         at = json_object_iter_next(required, at))
        names[count++] = json_object_iter_key(at);
    int32_t start = names ? write_members(compiler, all, notation, required, names, count)
                          : mr_grammar_fail_memory(compiler->grammar);
    mr_free(names);
    json_decref(required);
    return start;
}

static int32_t write_by_type(mr_schema_compiler *compiler, const mr_conjunction *all,
                             const mr_notation *notation)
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
    if (all->types & MR_TYPE_STRING)
        mr_grammar_link(g, start, mr_scalar_string(compiler, all, notation));
    if (all->types & MR_TYPE_ARRAY) mr_grammar_link(g, start, write_array(compiler, all, notation));
    if (all->types & MR_TYPE_OBJECT)
        mr_grammar_link(g, start, write_object(compiler, all, notation));
    return start;
}

/* Whether the budget allows one more. Nested choices multiply, and may write nothing. */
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

/* "oneOf" is "anyOf" where no value can fit two branches. */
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

/* Choice 2i is schema i's "anyOf", and 2i + 1 its "oneOf". Those before `choice` are made. */
static int32_t write_value(mr_schema_compiler *compiler, const mr_conjunction *all,
                           const mr_notation *notation, int choice)
{
    mr_grammar *g = compiler->grammar;
    int32_t start = MR_DEAD;
    if (!try_alternative(compiler) || !all->types) return MR_DEAD;
    for (; choice < 2 * all->count; choice++) {
        const json_t *branches =
            json_object_get(all->schemas[choice / 2], choice % 2 ? "oneOf" : "anyOf");
        if (!branches) continue;
        if (choice % 2) check_exclusive(compiler, all, branches);
        for (size_t i = 0; i < json_array_size(branches) && !mr_grammar_failed(g); i++) {
            mr_conjunction narrowed = with_branch(all, branches, i);
            start =
                mr_grammar_either(g, start, write_value(compiler, &narrowed, notation, choice + 1));
        }
        return start;
    }

    json_t *constants = mr_conjunction_constants(all);
    if (!constants) return write_by_type(compiler, all, notation);
    for (size_t i = 0; i < json_array_size(constants); i++)
        start = mr_grammar_either(
            g, start, mr_scalar_constant(compiler, all, notation, json_array_get(constants, i)));
    json_decref(constants);
    return start;
}

int32_t mr_schema_compile(mr_schema_compiler *compiler, const json_t *schema, bool object,
                          const mr_notation *notation, int32_t next)
{
    mr_grammar *g = compiler->grammar;
    mr_conjunction all = {g, schema, .types = object ? MR_TYPE_OBJECT : MR_TYPE_ANY};
    mr_conjunction_add(&all, schema);
    int32_t start = mr_grammar_call(g, rule_for(compiler, all, notation), next);
    while (compiler->n_written < compiler->rules.count && !mr_grammar_failed(g)) {
        mr_interned rule = compiler->rules.items[compiler->n_written++];
        task todo = {0};
        memcpy(&todo, rule.key, rule.size);
        mr_grammar_link(g, rule.value, write_value(compiler, &todo.all, todo.notation, 0));
    }
    return start;
}
