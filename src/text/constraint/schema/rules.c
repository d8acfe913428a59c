#include "text/constraint/schema/rules.h"

#include "text/constraint/ambiguity.h"

enum { MAX_ALTERNATIVES = 200000 };

int32_t mr_rule_label(mr_grammar *grammar, mr_interner *work, const void *key, size_t size)
{
    if (!mr_grammar_count_steps(grammar, size / 2)) return MR_DEAD;
    int32_t number = mr_intern(work, key, size);
    if (number < 0) return mr_grammar_fail_memory(grammar);
    int32_t *label = &work->items[number].value;
    if (*label < 0) *label = mr_grammar_label(grammar);
    return *label;
}

int32_t mr_rule_call(const mr_conjunction *all, int32_t next)
{
    mr_grammar *g = all->compiler->grammar;
    if (!all->types || next == MR_DEAD) return MR_DEAD;
    int32_t rule = mr_rule_label(g, &all->compiler->rules, all, mr_conjunction_bytes(all));
    return mr_grammar_call(g, rule, next);
}

bool mr_rule_try_alternative(mr_schema_compiler *compiler)
{
    if (++compiler->alternatives > MAX_ALTERNATIVES)
        mr_grammar_fail(compiler->grammar, MR_ERR_UNSUPPORTED,
                        "the schema is too large: it has more than %d alternatives",
                        MAX_ALTERNATIVES);
    return !mr_grammar_failed(compiler->grammar);
}

void mr_goals_add(mr_goals *goals, mr_grammar *grammar, const mr_formula *atom)
{
    if (goals->count < MR_MAX_GOALS)
        goals->atoms[goals->count++] = atom;
    else
        mr_grammar_fail(grammar, MR_ERR_UNSUPPORTED,
                        "the schema is too large: \"not\", \"if\", \"oneOf\", \"dependencies\" and "
                        "\"contains\" put more than %d conditions on one array or object",
                        MR_MAX_GOALS);
}

/* `undecided` are those of the `open` goals for which no branch has been taken yet. */
static int32_t branch(const mr_conjunction *all, const mr_slot *slot, uint64_t open,
                      uint64_t undecided)
{
    mr_schema_compiler *compiler = all->compiler;
    for (; undecided; undecided &= undecided - 1) {
        int goal = __builtin_ctzll(undecided);
        uint64_t bit = mr_goal_bit(goal);
        const mr_formula *witness = slot->witnesses[goal];
        if (mr_conjunction_excludes(all, witness)) {
            if (!(slot->deferrable & bit)) return MR_DEAD;
        } else if (mr_conjunction_excludes(all, mr_formula_not(compiler, witness))) {
            open &= ~bit;
        } else {
            if (!mr_rule_try_alternative(compiler)) return MR_DEAD;
            mr_conjunction narrowed = *all;
            mr_conjunction_add(&narrowed, witness);
            int32_t met = branch(&narrowed, slot, open & ~bit, undecided & ~bit);
            if (!(slot->deferrable & bit)) return met;
            return mr_ambiguity_either(compiler->grammar, met,
                                       branch(all, slot, open, undecided & ~bit));
        }
    }
    return mr_rule_call(all, slot->after(slot->context, open));
}

int32_t mr_rule_call_in_slot(const mr_conjunction *all, const mr_slot *slot, uint64_t open)
{
    return all->types ? branch(all, slot, open, open) : MR_DEAD;
}
