/* An array is written as an automaton whose states lie between its items. Once nothing but the
 * count is left to track, the rest is one counted repetition. */
#include "text/constraint/schema/arrays.h"

#include "base/numbers.h"
#include "text/constraint/ambiguity.h"
#include "text/constraint/schema/constants.h"
#include "text/constraint/schema/punctuation.h"
#include "text/constraint/schema/reader.h"
#include "text/constraint/schema/rules.h"

/* "uniqueItems" takes a state for each subset of the constants. Under "maxItems", an open goal
 * takes a state for each item, so it must be met within a distance. */
enum { MAX_UNIQUE_CONSTANTS = 10, MAX_GOAL_DISTANCE = 256 };

typedef struct progress {
    uint64_t open; /* goals */
    int32_t count; /* items so far, as far as it matters */
    uint32_t used; /* a bit for each of the `unique` constants */
} progress;

typedef struct writer {
    const mr_conjunction *all;
    mr_schema_compiler *compiler;
    mr_range size;
    int32_t n_prefix; /* items with schemas of their own */
    mr_goals goals;
    json_t *unique; /* with "uniqueItems", the constants that an item may be */
    int32_t unique_rules[MAX_UNIQUE_CONSTANTS];
    int32_t close;
    mr_interner states; /* by progress; the value is the label of the next item */
    progress at;        /* the state being built */
} writer;

static mr_conjunction item_at(const writer *w, size_t index)
{
    mr_conjunction item = mr_conjunction_of_anything(w->compiler);
    for (int i = 0; i < w->all->count; i++) {
        const mr_formula *term = w->all->terms[i], *atom = mr_formula_without_not(term);
        if (term->kind == MR_ITEMS)
            mr_conjunction_add(&item, mr_formula_of_item(w->compiler, term, index));
        if (term != atom && atom->kind == MR_CONTAINS)
            mr_conjunction_add(
                &item, mr_formula_not(w->compiler, mr_schema_read(w->compiler, atom->value)));
    }
    return item;
}

static const mr_formula *witness_at(const writer *w, int goal, size_t index)
{
    const mr_formula *atom = w->goals.atoms[goal];
    if (atom->kind == MR_CONTAINS) return mr_schema_read(w->compiler, atom->value);
    return mr_formula_not(w->compiler, mr_formula_of_item(w->compiler, atom, index));
}

static int32_t next_item(writer *w, progress at)
{
    if (at.count >= w->size.high) return MR_DEAD;
    int32_t counted = MR_MAX(w->n_prefix, w->size.low);
    if (w->size.high == MR_UNBOUNDED) at.count = MR_MIN(at.count, counted);
    if (at.open && at.count - counted > MAX_GOAL_DISTANCE) return MR_DEAD;
    return mr_rule_label(w->compiler->grammar, &w->states, &at, sizeof at);
}

/* All that may follow an item. */
static int32_t write_rest(writer *w, progress at)
{
    mr_grammar *g = w->compiler->grammar;
    if (at.open || w->unique || at.count < w->n_prefix)
        return mr_grammar_either(g, mr_punctuation_comma(w->compiler, next_item(w, at)),
                                 !at.open && at.count >= w->size.low ? w->close : MR_DEAD);
    mr_conjunction item = item_at(w, SIZE_MAX);
    int32_t another = mr_punctuation_comma(w->compiler, mr_rule_call(&item, MR_RETURN));
    int32_t most = w->size.high - (w->size.high == MR_UNBOUNDED ? 0 : at.count);
    return mr_grammar_repeat(g, another, MR_MAX(w->size.low - at.count, 0), most, w->close);
}

static int32_t after_item(void *context, uint64_t open)
{
    writer *w = context;
    return write_rest(w, (progress){open, .count = w->at.count + 1});
}

static int32_t write_item(writer *w)
{
    mr_conjunction item = item_at(w, w->at.count);
    mr_slot slot = {.deferrable = UINT64_MAX, .after = after_item, .context = w};
    for (int i = 0; i < w->goals.count; i++) slot.witnesses[i] = witness_at(w, i, w->at.count);
    return mr_rule_call_in_slot(&item, &slot, w->at.open);
}

static int32_t write_unused_constant(writer *w)
{
    mr_grammar *g = w->compiler->grammar;
    int32_t start = MR_DEAD;
    for (size_t i = 0; i < json_array_size(w->unique); i++) {
        if (w->at.used >> i & 1) continue;
        int32_t rest = write_rest(w, (progress){0, w->at.count + 1, w->at.used | 1U << i});
        start = mr_grammar_either(g, start, mr_grammar_call(g, w->unique_rules[i], rest));
    }
    return start;
}

/* Sets `unique`, if the items are a few constants. */
static bool find_unique_constants(writer *w)
{
    mr_grammar *g = w->compiler->grammar;
    mr_conjunction item = item_at(w, SIZE_MAX);
    const mr_formula *constants = mr_conjunction_find(&item, MR_ENUM);
    if (!constants || w->n_prefix || w->goals.count) return false;
    json_t *allowed = mr_constants_allowed(&item, constants->value, constants);
    bool few = json_array_size(allowed) <= MAX_UNIQUE_CONSTANTS;
    if (few && !(w->unique = json_array())) mr_grammar_fail_memory(g);
    for (size_t i = 0; w->unique && i < json_array_size(allowed); i++) {
        json_t *value = json_array_get(allowed, i);
        if (mr_is_listed(g, value, w->unique)) continue;
        w->unique_rules[json_array_size(w->unique)] = mr_constant_rule(w->compiler, value);
        if (json_array_append(w->unique, value)) mr_grammar_fail_memory(g);
    }
    json_decref(allowed);
    return few;
}

static void read_terms(writer *w)
{
    for (int i = 0; i < w->all->count; i++) {
        const mr_formula *term = w->all->terms[i], *atom = mr_formula_without_not(term);
        if (atom->kind == (term == atom ? MR_CONTAINS : MR_ITEMS))
            mr_goals_add(&w->goals, w->compiler->grammar, atom);
        if (atom->kind == MR_ITEMS) {
            int32_t length = json_array_size(json_object_get(atom->value, "prefixItems"));
            w->n_prefix = MR_MAX(w->n_prefix, length);
        }
        if (term != atom && atom->kind == MR_UNIQUE_ITEMS)
            mr_schema_cannot_enforce(w->compiler, "a negated \"uniqueItems\"");
    }
    if (mr_conjunction_find(w->all, MR_UNIQUE_ITEMS) && w->size.high > 1 &&
        !find_unique_constants(w))
        mr_schema_cannot_enforce(w->compiler,
                                 "\"uniqueItems\" on other items than an \"enum\" of up to 10");
}

int32_t mr_array_rule(const mr_conjunction *all)
{
    mr_grammar *g = all->compiler->grammar;
    writer w = {all, all->compiler, .size = mr_conjunction_size(all, MR_TYPE_ARRAY)};
    if (w.size.low > w.size.high) return MR_DEAD;
    read_terms(&w);
    w.close = mr_punctuation_close(w.compiler, MR_TYPE_ARRAY);
    int32_t first = next_item(&w, (progress){.open = mr_goals_all(&w.goals)});
    for (size_t i = 0; i < w.states.count && !mr_grammar_failed(g); i++) {
        mr_interned state = w.states.items[i];
        w.at = *(const progress *)state.key;
        mr_grammar_link(g, state.value, w.unique ? write_unused_constant(&w) : write_item(&w));
    }
    size_t cost = MR_COST_CONTAINER + json_array_size(w.unique) * MR_COST_LITERAL;
    mr_interner_release(&w.states);
    json_decref(w.unique);
    bool empty = !w.size.low && !w.goals.count;
    return mr_ambiguity_add_cost(g, cost,
                                 mr_punctuation_open(w.compiler, MR_TYPE_ARRAY, first, empty));
}
