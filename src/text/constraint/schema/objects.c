/* An object is written as an automaton whose states lie between its properties. Named properties
 * come in order and at most once, and any others after them. In a call, most objects are written by
 * unordered.h instead.
 *
 * The others may repeat a key, and a reader then keeps the last value. So a duplicate never counts
 * towards "minProperties", and a value meets a goal only if no duplicate can undo that. */
#include "text/constraint/schema/objects.h"

#include "base/numbers.h"
#include "text/constraint/ambiguity.h"
#include "text/constraint/schema/keys.h"
#include "text/constraint/schema/parameters.h"
#include "text/constraint/schema/punctuation.h"
#include "text/constraint/schema/rules.h"
#include "text/constraint/schema/strings.h"
#include "text/constraint/schema/unordered.h"

/* Counting unnamed keys takes a state for each subset of the checksums. Under "maxProperties", each
 * that brings the object no nearer to its end takes a state too. */
enum { MAX_COUNTED_KEYS = 5, MAX_IDLE_KEYS = 3 };

typedef struct progress {
    uint64_t open;      /* goals */
    int32_t position;   /* the first named key that may still come */
    int32_t lacking;    /* different keys to go until "minProperties" */
    int32_t room;       /* properties to go until "maxProperties" */
    uint16_t checksums; /* a bit for each that has been counted */
    uint16_t idle;
} progress;

/* What is known of the goals at one position. */
typedef struct prospect {
    uint64_t met_by_absence; /* of this key */
    uint64_t met_by_closing; /* here, by the absence of this key and all later ones */
    uint64_t reachable;      /* that this key or a later one could meet */
} prospect;

typedef struct writer {
    const mr_conjunction *all;
    mr_schema_compiler *compiler;
    mr_keys keys;
    mr_goals goals;
    prospect *prospects; /* for each named key, and one for all the others */
    int32_t n_required;  /* the position after the last required key */
    int32_t close;
    mr_interner states; /* by progress; the value is the label of the next property */
    progress at;        /* the state being built */
} writer;

static const mr_formula *witness_at(const writer *w, int goal, size_t index)
{
    return mr_formula_not(w->compiler, mr_formula_of_property(w->compiler, w->goals.atoms[goal],
                                                              w->keys.items[index].key));
}

static uint64_t goals_within_reach(const writer *w, size_t index)
{
    uint64_t goals = 0;
    mr_conjunction value = mr_conjunction_property(w->all, w->keys.items[index].key);
    for (int i = 0; i < w->goals.count; i++)
        if (!mr_conjunction_excludes(&value, witness_at(w, i, index))) goals |= mr_goal_bit(i);
    return goals;
}

static void find_prospects(writer *w)
{
    size_t n_named = w->keys.n_named;
    for (int i = 0; i < w->goals.count; i++) {
        const mr_formula *atom = w->goals.atoms[i];
        const json_t *required =
            atom->kind == MR_PROPERTIES ? json_object_get(atom->value, "required") : NULL;
        for (size_t j = 0; j < json_array_size(required); j++) {
            const char *name = json_string_value(json_array_get(required, j));
            size_t index = json_integer_value(json_object_get(w->keys.names, name));
            if (!w->keys.items[index].required)
                w->prospects[index].met_by_absence |= mr_goal_bit(i);
        }
    }
    for (size_t i = n_named; i < w->keys.count && w->goals.count; i++)
        w->prospects[n_named].reachable |= goals_within_reach(w, i);
    for (size_t i = n_named; i-- && w->goals.count;) {
        prospect *here = &w->prospects[i];
        here->met_by_closing = here->met_by_absence | here[1].met_by_closing;
        here->reachable = here->met_by_absence | goals_within_reach(w, i) | here[1].reachable;
    }
    for (size_t i = 0; i < n_named; i++)
        if (w->keys.items[i].required) w->n_required = i + 1;
}

static bool may_close(const writer *w, progress at)
{
    return at.position >= w->n_required && !at.lacking &&
           !(at.open & ~w->prospects[at.position].met_by_closing);
}

static int32_t next_property(writer *w, progress at)
{
    if (!at.room || at.idle > MAX_IDLE_KEYS || at.open & ~w->prospects[at.position].reachable)
        return MR_DEAD;
    return mr_rule_label(w->compiler->grammar, &w->states, &at, sizeof at);
}

/* All that may follow a property. */
static int32_t write_rest(writer *w, progress at)
{
    int32_t another = mr_punctuation_comma(w->compiler, next_property(w, at));
    return mr_punctuation_value_end(
        w->compiler,
        mr_grammar_either(w->compiler->grammar, another, may_close(w, at) ? w->close : MR_DEAD));
}

static progress with_one_more(progress at, uint64_t open, bool is_new)
{
    at.open = open;
    if (at.lacking && is_new) at.lacking--;
    if (!at.lacking) at.checksums = 0;
    if (at.room != MR_UNBOUNDED) at.room--;
    return at;
}

/* ---- Named properties ------------------------------------------------------------------------ */

static int32_t after_named(void *context, uint64_t open)
{
    writer *w = context;
    if (!w->keys.items[w->at.position].invited && open == w->at.open) return MR_DEAD;
    progress next = with_one_more(w->at, open, true);
    next.position++;
    return write_rest(w, next);
}

/* The property at this position, or one of those after it. */
static int32_t write_named(writer *w)
{
    const mr_key_class *named = &w->keys.items[w->at.position];
    const prospect *here = &w->prospects[w->at.position];
    mr_conjunction value = mr_parameter_value(w->all, named->key);
    mr_slot slot = {.deferrable = here[1].reachable, .after = after_named, .context = w};
    for (int i = 0; i < w->goals.count; i++)
        if (w->at.open & mr_goal_bit(i)) slot.witnesses[i] = witness_at(w, i, w->at.position);
    int32_t present = mr_punctuation_name(w->compiler, named->key.name,
                                          mr_rule_call_in_slot(&value, &slot, w->at.open));
    if (named->required) return present;
    progress skipped = w->at;
    skipped.position++;
    skipped.open &= ~here->met_by_absence;
    return mr_grammar_either(w->compiler->grammar, present, next_property(w, skipped));
}

/* ---- Other properties ------------------------------------------------------------------------ */

/* The value of an unnamed key, and what follows it. Any such value meets the goals that are no
 * longer `open` in `next`. The last property may also be a `witness` of all the rest. */
static int32_t write_value(writer *w, const mr_conjunction *value, const mr_conjunction *witness,
                           progress next, bool invited)
{
    bool nearer = next.open != w->at.open || next.lacking != w->at.lacking;
    if (!nearer && next.room != MR_UNBOUNDED) next.idle++;
    int32_t any =
        invited || next.open != w->at.open ? mr_rule_call(value, write_rest(w, next)) : MR_DEAD;
    int32_t last = next.open && !next.lacking
                       ? mr_rule_call(witness, mr_punctuation_value_end(w->compiler, w->close))
                       : MR_DEAD;
    return mr_ambiguity_either(w->compiler->grammar, any, last);
}

static int32_t write_key(writer *w, size_t index, int checksum, int32_t next)
{
    if (next == MR_DEAD) return MR_DEAD; /* and spare the building of the rule */
    return mr_punctuation_key(w->compiler, mr_keys_rule(&w->keys, index, checksum), next);
}

static int32_t write_class(writer *w, size_t index)
{
    bool invited = w->keys.items[index].invited;
    uint64_t open = w->at.open;
    if (!invited && !open) return MR_DEAD;
    mr_conjunction value = mr_parameter_value(w->all, w->keys.items[index].key);
    mr_conjunction witness = value;
    if (!value.types) return MR_DEAD;
    for (int i = 0; i < w->goals.count; i++) {
        if (!(open & mr_goal_bit(i))) continue;
        const mr_formula *formula = witness_at(w, i, index);
        if (mr_conjunction_excludes(&value, mr_formula_not(w->compiler, formula)))
            open &= ~mr_goal_bit(i);
        else
            mr_conjunction_add(&witness, formula);
    }
    if (w->at.lacking <= 1 && !w->at.checksums)
        return write_key(
            w, index, MR_ANY_CHECKSUM,
            write_value(w, &value, &witness, with_one_more(w->at, open, true), invited));

    int32_t start = MR_DEAD;
    for (int checksum = 0; checksum < MR_KEY_CHECKSUMS; checksum++) {
        progress next = w->at;
        next.checksums |= 1 << checksum;
        next = with_one_more(next, open, next.checksums != w->at.checksums);
        int32_t rest = write_value(w, &value, &witness, next, invited);
        start =
            mr_ambiguity_either(w->compiler->grammar, start, write_key(w, index, checksum, rest));
    }
    return start;
}

/* The unnamed properties up to "maxProperties", when nothing else is left to track. */
static int32_t write_counted(writer *w)
{
    mr_grammar *g = w->compiler->grammar;
    int32_t property = MR_DEAD, end = mr_punctuation_value_end(w->compiler, MR_RETURN);
    for (size_t i = w->keys.n_named; i < w->keys.count; i++) {
        if (!w->keys.items[i].invited) continue;
        mr_conjunction value = mr_parameter_value(w->all, w->keys.items[i].key);
        property = mr_ambiguity_either(g, property,
                                       write_key(w, i, MR_ANY_CHECKSUM, mr_rule_call(&value, end)));
    }
    int32_t another = mr_punctuation_comma(w->compiler, mr_grammar_call(g, property, MR_RETURN));
    return mr_grammar_call(g, property, mr_grammar_repeat(g, another, 0, w->at.room - 1, w->close));
}

static int32_t write_unnamed(writer *w)
{
    if (w->at.lacking > MAX_COUNTED_KEYS) return MR_DEAD;
    if (w->at.room != MR_UNBOUNDED && may_close(w, w->at)) return write_counted(w);
    int32_t start = MR_DEAD;
    for (size_t i = w->keys.n_named; i < w->keys.count; i++)
        start = mr_ambiguity_either(w->compiler->grammar, start, write_class(w, i));
    return start;
}

static int32_t write_in_order(writer *w, mr_range size)
{
    mr_grammar *g = w->compiler->grammar;
    if ((size_t)size.low > w->keys.n_named + MAX_COUNTED_KEYS) {
        mr_schema_cannot_enforce(w->compiler,
                                 "\"minProperties\" of more than 5 beyond the named properties");
        size.low = 0;
    }
    find_prospects(w);
    w->close = mr_punctuation_close(w->compiler, MR_TYPE_OBJECT);
    progress start = {mr_goals_all(&w->goals), .lacking = size.low, .room = size.high};
    int32_t first = next_property(w, start);
    for (size_t i = 0; i < w->states.count && !mr_grammar_failed(g); i++) {
        mr_interned state = w->states.items[i];
        w->at = *(const progress *)state.key;
        bool named = (size_t)w->at.position < w->keys.n_named;
        mr_grammar_link(g, state.value, named ? write_named(w) : write_unnamed(w));
    }
    return mr_ambiguity_add_cost(
        g, MR_COST_CONTAINER + w->keys.n_named * MR_COST_LITERAL,
        mr_punctuation_open(w->compiler, MR_TYPE_OBJECT, first, may_close(w, start)));
}

static int32_t write_object(writer *w, mr_range size)
{
    size_t n_required = 0;
    for (size_t i = 0; i < w->keys.n_named; i++) {
        n_required += w->keys.items[i].required;
        if (w->all->form == MR_FORM_TAGS &&
            !mr_string_is_bare_key(w->compiler, w->keys.items[i].key.name))
            return mr_parameters_as_json(w->all);
    }
    bool counts = (size_t)size.low > n_required || size.high != MR_UNBOUNDED;
    if (w->all->form == MR_FORM_JSON || counts || w->goals.count ||
        w->keys.n_named > MR_MAX_UNORDERED_KEYS)
        return write_in_order(w, size);
    return mr_unordered_rule(w->all, &w->keys);
}

int32_t mr_object_rule(const mr_conjunction *all)
{
    mr_grammar *g = all->compiler->grammar;
    mr_range size = mr_conjunction_size(all, MR_TYPE_OBJECT);
    if (size.low > size.high) return MR_DEAD;
    writer w = {all, .compiler = all->compiler};
    for (int i = 0; i < all->count; i++) {
        const mr_formula *atom = mr_formula_without_not(all->terms[i]);
        if (atom != all->terms[i] &&
            (atom->kind == MR_PROPERTIES || atom->kind == MR_PROPERTY_NAMES))
            mr_goals_add(&w.goals, g, atom);
    }
    mr_keys_find(&w.keys, all);
    w.prospects = mr_alloc(w.keys.n_named + 1, sizeof *w.prospects);
    if (!w.prospects) mr_grammar_fail_memory(g);
    int32_t start = w.prospects && !mr_grammar_failed(g) ? write_object(&w, size) : MR_DEAD;
    mr_free(w.prospects);
    mr_keys_release(&w.keys);
    mr_interner_release(&w.states);
    return start;
}
