/* Each rule becomes a rule of the pushdown automaton, which cannot be left-recursive. So the direct
 * form, a ::= a x | y, is built as y x*, and any other is refused. */
#include "text/constraint/gbnf/gbnf.h"

#include "text/constraint/gbnf/parser.h"
#include "text/constraint/masks/closure.h"
#include "text/constraint/unquoted.h"

typedef mr_gbnf_term term;

/* Whether a term can be empty. That is UNKNOWN while it may begin with a rule that is UNKNOWN. */
typedef enum nullability { UNKNOWN, NULLABLE, NOT_NULLABLE } nullability;

typedef struct rule_notes {
    nullability nullability;
    int32_t waits_for; /* while it is UNKNOWN, the rule that makes it so */
    int32_t label;
} rule_notes;

typedef struct compiler {
    mr_grammar *grammar;
    mr_gbnf_tree tree;
    rule_notes *notes;
} compiler;

static bool begins_with_rule(const term *sequence, int32_t rule)
{
    const term *first = sequence->first;
    return first && first->kind == MR_GBNF_RULE && first->number == rule;
}

/* ---- Left recursion -------------------------------------------------------------------------- */

static nullability either(nullability a, nullability b)
{
    return !a || !b ? UNKNOWN : a == NULLABLE ? a : b;
}

static nullability examine(int32_t *waits_for, compiler *c, const term *t);

static nullability examine_in_turn(int32_t *waits_for, compiler *c, const term *part)
{
    nullability found = NULLABLE;
    for (; part && found == NULLABLE; part = part->next) found = examine(waits_for, c, part);
    return found;
}

static nullability examine(int32_t *waits_for, compiler *c, const term *t)
{
    nullability found = NOT_NULLABLE;
    mr_grammar_count_steps(c->grammar, 1);
    switch (t->kind) {
    case MR_GBNF_LITERAL: return t->text.length ? NOT_NULLABLE : NULLABLE;
    case MR_GBNF_SET: break;
    case MR_GBNF_RULE: *waits_for = t->number; return c->notes[t->number].nullability;
    case MR_GBNF_SEQUENCE: return examine_in_turn(waits_for, c, t->first);
    case MR_GBNF_REPETITION:
        return either(examine(waits_for, c, t->first), t->count.low ? NOT_NULLABLE : NULLABLE);
    case MR_GBNF_CHOICE:
        for (const term *part = t->first; part && found; part = part->next)
            found = either(found, examine(waits_for, c, part));
        break;
    }
    return found;
}

/* In y x*, the rule may begin with an x only if a y can be empty. */
static nullability examine_rule(compiler *c, int32_t rule)
{
    const term *first = c->tree.rules[rule].body->first;
    int32_t *waits_for = &c->notes[rule].waits_for;
    nullability found = NOT_NULLABLE;
    for (const term *branch = first; branch && found; branch = branch->next)
        if (!begins_with_rule(branch, rule)) found = either(found, examine(waits_for, c, branch));
    for (const term *branch = first; branch && found == NULLABLE; branch = branch->next)
        if (begins_with_rule(branch, rule))
            found = either(found, examine_in_turn(waits_for, c, branch->first->next));
    return found;
}

/* The rules that stay UNKNOWN at the fixed point wait for each other in a cycle. Passes alternate
 * in direction, since a grammar may be written from the top down or from the bottom up. */
static void check_left_recursion(compiler *c)
{
    int32_t count = c->tree.names.count, waiting = -1;
    for (bool moved = true, down = true; moved; down = !down) {
        moved = false;
        waiting = -1;
        for (int32_t i = 0; i < count && mr_grammar_count_steps(c->grammar, 1); i++) {
            int32_t rule = down ? count - 1 - i : i;
            if (c->notes[rule].nullability) continue;
            c->notes[rule].nullability = examine_rule(c, rule);
            if (c->notes[rule].nullability)
                moved = true;
            else
                waiting = rule;
        }
    }
    if (waiting < 0 || mr_grammar_failed(c->grammar)) return;
    while (count--) waiting = c->notes[waiting].waits_for;
    mr_grammar_fail(c->grammar, MR_ERR_UNSUPPORTED,
                    "line %d: the rule \"%.100s\" has left recursion, other than in the form "
                    "a ::= a x | y",
                    c->tree.rules[waiting].line, c->tree.rules[waiting].name);
}

/* ---- Building -------------------------------------------------------------------------------- */

static int32_t build(compiler *c, const term *t, int32_t next);

/* The parts of `sequence` after `stop`, which is NULL for all. */
static int32_t build_after(compiler *c, const term *sequence, const term *stop, int32_t next)
{
    for (const term *part = sequence->last; part != stop; part = part->previous)
        next = build(c, part, next);
    return next;
}

static int32_t build_repetition(compiler *c, const term *t, int32_t next)
{
    mr_grammar *g = c->grammar;
    mr_range count = t->count;
    if (count.low == 0 && count.high == 1)
        return mr_grammar_either(g, build(c, t->first, next), next);
    if (count.low > 1 || count.high != MR_UNBOUNDED)
        return mr_grammar_repeat(g, build(c, t->first, MR_RETURN), count.low, count.high, next);
    int32_t loop = mr_grammar_label(g), body = build(c, t->first, loop);
    mr_grammar_link(g, loop, mr_grammar_either(g, body, next));
    return count.low ? body : loop;
}

static int32_t build(compiler *c, const term *t, int32_t next)
{
    mr_grammar *g = c->grammar;
    int32_t start = MR_DEAD;
    switch (t->kind) {
    case MR_GBNF_LITERAL: return mr_grammar_bytes(g, t->text.data, t->text.length, next);
    case MR_GBNF_SET: return mr_unquoted_character(&c->tree.patterns, t->number, next);
    case MR_GBNF_SEQUENCE: return build_after(c, t, NULL, next);
    case MR_GBNF_REPETITION: return build_repetition(c, t, next);
    case MR_GBNF_RULE: /* A tail call is a jump, so that right recursion builds no stack. */
        start = c->notes[t->number].label;
        return next == MR_RETURN ? start : mr_grammar_call(g, start, next);
    case MR_GBNF_CHOICE:
        for (const term *part = t->first; part; part = part->next)
            start = mr_grammar_either(g, start, build(c, part, next));
        break;
    }
    return start;
}

static void build_rule(compiler *c, int32_t rule)
{
    mr_grammar *g = c->grammar;
    const term *first = c->tree.rules[rule].body->first;
    int32_t end = MR_RETURN;
    for (const term *branch = first; branch; branch = branch->next) {
        if (!begins_with_rule(branch, rule)) continue;
        if (end == MR_RETURN) {
            end = mr_grammar_label(g);
            mr_grammar_link(g, end, MR_RETURN);
        }
        mr_grammar_link(g, end, build_after(c, branch, branch->first, end));
    }
    for (const term *branch = first; branch; branch = branch->next)
        if (!begins_with_rule(branch, rule))
            mr_grammar_link(g, c->notes[rule].label, build(c, branch, end));
}

/* Ambiguity is undecidable, so the automaton limits its steps as it goes. A grammar that passes
 * that limit before its first byte is refused here. */
static void check_start(mr_grammar *grammar, int32_t start)
{
    mr_closure closure = {.grammar = grammar};
    size_t count;
    mr_closure_find(&count, &closure, &(mr_position){start, MR_NO_FRAME}, 1);
    mr_closure_check(&closure, &grammar->failure);
    mr_closure_release(&closure);
}

static int32_t build_rules(compiler *c)
{
    size_t count = c->tree.names.count;
    c->notes = mr_arena_alloc(&c->tree.terms, count, sizeof *c->notes);
    if (!c->notes) return mr_grammar_fail_memory(c->grammar);
    check_left_recursion(c);
    for (size_t i = 0; i < count; i++) c->notes[i].label = mr_grammar_label(c->grammar);
    for (size_t i = 0; i < count && !mr_grammar_failed(c->grammar); i++) build_rule(c, i);
    return c->notes[0].label;
}

int32_t mr_gbnf_compile(mr_grammar *grammar, mr_slice source, int32_t next)
{
    compiler c = {grammar, .tree.patterns.grammar = grammar};
    mr_gbnf_parse(&c.tree, source);
    int32_t root = mr_grammar_failed(grammar) ? MR_DEAD : build_rules(&c);
    mr_gbnf_tree_release(&c.tree);
    grammar->is_unchecked = true;
    if (!mr_grammar_failed(grammar)) check_start(grammar, root);
    return mr_grammar_call(grammar, root, next);
}
