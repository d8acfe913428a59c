#include "text/constraint/schema/strings.h"

#include "base/numbers.h"
#include "text/constraint/ambiguity.h"
#include "text/constraint/schema/delimiters.h"
#include "text/constraint/schema/quoted.h"
#include "text/constraint/unquoted.h"
#include "text/reply/converter.h"
#include "text/reply/types.h"

/* A pattern with more nodes is held to MR_AVOID_ROUGHLY, since the product would be too large. */
enum { MAX_EXACTLY_AVOIDING_NODES = 128 };
enum { MAX_BARE_KEY_BYTES = 400 }; /* the reply parser must see a key and its tags at once */

/* ---- What is built once ---------------------------------------------------------------------- */

typedef enum purpose {
    RAW_CHARACTER,
    PYTHON_CHARACTER,
    OPTIONAL_ESCAPE,
    AVOIDING,
    LOOKING_UNLIKE,
    COUNTED_TEXT
} purpose;

static bool is_json(const mr_schema_compiler *compiler)
{
    return compiler->form == MR_FORM_JSON || compiler->form == MR_FORM_JSON_IN_CALL ||
           compiler->form == MR_FORM_PYTHON;
}

static bool has_escapes(const mr_schema_compiler *compiler)
{
    return is_json(compiler) || compiler->form == MR_FORM_JSON_IN_TAGS;
}

static int32_t once(mr_schema_compiler *compiler, purpose what, int32_t which,
                    int32_t (*build)(mr_schema_compiler *compiler, int32_t which))
{
    const int32_t key[] = {what, which, what == COUNTED_TEXT && has_escapes(compiler)};
    int32_t number = mr_intern(&compiler->texts, key, sizeof key);
    if (number < 0) return mr_grammar_fail_memory(compiler->grammar);
    if (compiler->texts.items[number].value < 0) {
        int32_t built = build(compiler, which); /* which may move the items */
        compiler->texts.items[number].value = built;
    }
    return compiler->texts.items[number].value;
}

static int32_t build_raw_character(mr_schema_compiler *compiler, int32_t set)
{
    return mr_unquoted_character(&compiler->patterns, set, MR_RETURN);
}

static const char PYTHON_QUOTES[] = {'"', '\''};

/* `which` is twice the set, plus the index of the quote. */
static int32_t build_python_character(mr_schema_compiler *compiler, int32_t which)
{
    return mr_python_character(&compiler->patterns, which / 2, PYTHON_QUOTES[which % 2]);
}

static int32_t build_optional_escape(mr_schema_compiler *compiler, int32_t unused)
{
    (void)unused;
    return mr_quoted_optional_escape(compiler->grammar);
}

static int32_t build_avoiding(mr_schema_compiler *compiler, int32_t what)
{
    return mr_delimiters_avoid(&compiler->patterns, compiler->syntax, what).start;
}

static int32_t build_looking_unlike(mr_schema_compiler *compiler, int32_t types)
{
    return mr_delimiters_look_unlike(&compiler->patterns, types).start;
}

static mr_pattern avoiding(mr_schema_compiler *compiler, mr_avoided what)
{
    return (mr_pattern){once(compiler, AVOIDING, what, build_avoiding), 1, false};
}

static mr_pattern looking_unlike(mr_schema_compiler *compiler, int types)
{
    if (!types) return MR_ANY_TEXT;
    return (mr_pattern){once(compiler, LOOKING_UNLIKE, types, build_looking_unlike), 1, false};
}

/* ---- From characters to bytes ---------------------------------------------------------------- */

static int32_t character_rule(mr_schema_compiler *compiler, int32_t set)
{
    if (compiler->form == MR_FORM_PYTHON)
        return set < 0 ? MR_DEAD
                       : once(compiler, PYTHON_CHARACTER, 2 * set + compiler->python_quote,
                              build_python_character);
    return has_escapes(compiler) ? mr_quoted_character(&compiler->patterns, set)
                                 : once(compiler, RAW_CHARACTER, set, build_raw_character);
}

static int32_t quote(mr_schema_compiler *compiler, int32_t next)
{
    if (has_escapes(compiler)) return mr_grammar_text(compiler->grammar, "\"", next);
    bool is_gemma = compiler->form == MR_FORM_GEMMA;
    return is_gemma ? mr_grammar_marker(compiler->grammar, MR_GEMMA_QUOTE, next) : next;
}

/* The rule for the texts of a pattern, without quotes. */
static int32_t write_pattern(mr_schema_compiler *compiler, mr_pattern pattern, mr_range length)
{
    mr_grammar *g = compiler->grammar;
    int32_t start = mr_pattern_intersect(&compiler->patterns, pattern, MR_ANY_TEXT, length).start;
    if (start == MR_DEAD) return MR_DEAD;
    if (pattern.is_nfa && pattern.size > MR_MAX_NFA_SIZE)
        return mr_grammar_fail(
            g, MR_ERR_UNSUPPORTED,
            "the schema is too ambiguous: it puts a \"pattern\" that can be read in many ways "
            "on a string with another, or with a \"format\"");
    mr_node_kind kind = pattern.is_nfa ? MR_NODE_REPEAT : MR_NODE_DFA_CHARACTER;
    for (size_t i = start, end = g->count; i < end; i++) { /* a fresh copy, ours to rewrite */
        mr_node node = g->nodes[i];
        if (node.kind != MR_NODE_SET) continue;
        int32_t rule = character_rule(compiler, node.low);
        g->nodes[i] = (mr_node){kind, 1, 1, node.next, rule};
    }
    return mr_ambiguity_add_cost(
        g, pattern.is_nfa ? mr_ambiguity_of_nfa(pattern.size) : MR_COST_DFA, start);
}

/* For each of the nodes from `first` on, the fewest characters from there to the end of the text. A
 * node that leads nowhere gets `count`. Most edges lead forwards, so few passes are needed. */
static void find_distances(int32_t *distances, mr_grammar *g, int32_t first, int32_t count)
{
    for (int32_t i = 0; i < count; i++) distances[i] = count;
    for (bool changed = true; changed && mr_grammar_count_steps(g, count);) {
        changed = false;
        for (int32_t i = count; i--;) {
            const mr_node *node = &g->nodes[first + i];
            int32_t best = node->next == MR_RETURN ? 0 : distances[i];
            if (node->next >= first)
                best = MR_MIN(best, distances[node->next - first] + (node->kind == MR_NODE_SET));
            if (node->other >= first) best = MR_MIN(best, distances[node->other - first]);
            changed |= best < distances[i];
            distances[i] = best;
        }
    }
}

/* Builds one character of `set`, then `next`, from where `to_go` characters must follow. It counts
 * itself in the register, and needs room for those too, so that the text can always end. */
typedef int32_t character_counter(mr_schema_compiler *compiler, int32_t set, int32_t to_go,
                                  int32_t next);

static int32_t count_character(mr_schema_compiler *compiler, int32_t set, int32_t to_go,
                               int32_t next)
{
    mr_grammar *g = compiler->grammar;
    size_t n_ranges;
    const mr_range *ranges = mr_set_ranges(&n_ranges, &compiler->patterns, set);
    bool is_default = n_ranges && ranges[n_ranges - 1].high == MR_LAST_CHARACTER;
    int32_t rule = character_rule(compiler, set);
    /* No delimiter has a backslash, so an escape is like any character that is in none. */
    if (is_default && has_escapes(compiler))
        rule =
            mr_grammar_either(g, rule, once(compiler, OPTIONAL_ESCAPE, 0, build_optional_escape));
    next = mr_grammar_call(g, rule, next);
    return mr_grammar_register(g, (mr_node){MR_NODE_COUNT, 1 + to_go, 1, .next = next});
}

static int32_t count_bytes(mr_schema_compiler *compiler, int32_t set, int32_t to_go, int32_t next)
{
    mr_grammar *g = compiler->grammar;
    int32_t start = MR_DEAD, longest = MR_COUNT(MR_UTF8_ZONES);
    for (int32_t bytes = 1; bytes <= longest; bytes++) {
        int32_t character =
            mr_unquoted_within(&compiler->patterns, set, MR_UTF8_ZONES[bytes - 1], next);
        mr_node count = {MR_NODE_COUNT, bytes + longest * to_go, bytes, .next = character};
        start = mr_grammar_either(g, start, mr_grammar_register(g, count));
    }
    return start;
}

/* The rule for the texts of a DFA, which counts in a register and so serves every length. It is
 * MR_DEAD if the shortest text has more than `most` characters. */
static int32_t write_counted(mr_schema_compiler *compiler, mr_pattern dfa,
                             character_counter *counter, int32_t most)
{
    mr_grammar *g = compiler->grammar;
    int32_t start =
        mr_pattern_intersect(&compiler->patterns, dfa, MR_ANY_TEXT, MR_ANY_LENGTH).start;
    if (start == MR_DEAD) return MR_DEAD;
    int32_t count = g->count - start, *distances = mr_alloc(count, sizeof *distances);
    if (!distances) return mr_grammar_fail_memory(g);
    find_distances(distances, g, start, count);
    for (int32_t i = 0; i < count && !mr_grammar_failed(g); i++) {
        mr_node node = g->nodes[start + i];
        if (node.kind != MR_NODE_SET) continue;
        int32_t character = distances[i] < count
                                ? counter(compiler, node.low, distances[i] - 1, node.next)
                                : MR_DEAD;
        g->nodes[start + i] = (mr_node){MR_NODE_FORK, .next = character};
    }
    bool fits = distances[0] <= most;
    mr_free(distances);
    return fits ? start : MR_DEAD;
}

static int32_t call_counted(mr_grammar *g, int32_t rule, mr_range length)
{
    mr_node call = {MR_NODE_REGISTER, length.low, length.high, MR_RETURN, rule};
    return mr_ambiguity_add_cost(g, MR_COST_DFA, mr_grammar_register(g, call));
}

/* Any text that the form can hold. A letter may always follow and end it, so it can also reach any
 * least length. */
static int32_t build_counted_text(mr_schema_compiler *compiler, int32_t mistakable)
{
    mr_pattern safe = avoiding(compiler, MR_AVOID_EXACTLY);
    safe = mr_pattern_both(&compiler->patterns, safe, looking_unlike(compiler, mistakable));
    return write_counted(compiler, safe, count_character, 0);
}

/* The rule for the texts of a pattern that the form can hold, without quotes. */
static int32_t write_text(mr_schema_compiler *compiler, mr_pattern pattern, mr_range length,
                          int mistakable)
{
    mr_grammar *g = compiler->grammar;
    mr_patterns *patterns = &compiler->patterns;
    if (is_json(compiler)) return write_pattern(compiler, pattern, length);
    if (pattern.start < 0)
        return call_counted(g, once(compiler, COUNTED_TEXT, mistakable, build_counted_text),
                            length);
    size_t before = g->count;
    pattern = mr_pattern_intersect(patterns, pattern, MR_ANY_TEXT, length);
    bool is_small = !pattern.is_nfa && g->count - before <= MAX_EXACTLY_AVOIDING_NODES;
    pattern = mr_pattern_both(patterns, pattern, looking_unlike(compiler, mistakable));
    mr_pattern safe = avoiding(compiler, is_small ? MR_AVOID_EXACTLY : MR_AVOID_ROUGHLY);
    return write_pattern(compiler, mr_pattern_both(patterns, pattern, safe), MR_ANY_LENGTH);
}

/* ---- Strings and keys ------------------------------------------------------------------------ */

static int32_t write_python_text(mr_schema_compiler *compiler, mr_pattern pattern, mr_range length)
{
    if (pattern.start >= 0) return write_pattern(compiler, pattern, length);
    mr_grammar *g = compiler->grammar;
    int32_t usual =
        character_rule(compiler, mr_set_of_range(&compiler->patterns, 0, MR_LAST_CHARACTER));
    int32_t any =
        mr_grammar_either(g, usual, once(compiler, OPTIONAL_ESCAPE, 0, build_optional_escape));
    return mr_ambiguity_add_cost(g, MR_COST_DFA,
                                 mr_grammar_repeat(g, any, length.low, length.high, MR_RETURN));
}

static int32_t write_python_string(mr_schema_compiler *compiler, mr_pattern pattern,
                                   mr_range length)
{
    mr_grammar *g = compiler->grammar;
    int32_t start = MR_DEAD;
    for (int i = 0; i < 2; i++) {
        compiler->python_quote = i;
        int32_t text = write_python_text(compiler, pattern, length);
        if (text == MR_DEAD) return MR_DEAD;
        text = mr_grammar_call(g, text, mr_grammar_bytes(g, &PYTHON_QUOTES[i], 1, MR_RETURN));
        start = mr_grammar_either(g, start, mr_grammar_bytes(g, &PYTHON_QUOTES[i], 1, text));
    }
    return start;
}

int32_t mr_string_rule(mr_schema_compiler *compiler, mr_pattern pattern, mr_range length,
                       int mistakable)
{
    if (compiler->form == MR_FORM_PYTHON) return write_python_string(compiler, pattern, length);
    if (is_json(compiler) && pattern.start < 0)
        return mr_quoted_any_text(&compiler->patterns, length);
    int32_t text = write_text(compiler, pattern, length, mistakable);
    if (text == MR_DEAD) return MR_DEAD;
    return quote(compiler, mr_grammar_call(compiler->grammar, text, quote(compiler, MR_RETURN)));
}

static bool matches(mr_schema_compiler *compiler, mr_pattern pattern, mr_slice text)
{
    return mr_pattern_matches(&compiler->patterns, pattern, MR_ANY_LENGTH, text);
}

int32_t mr_string_literal(mr_schema_compiler *compiler, mr_slice text, int32_t next)
{
    mr_grammar *g = compiler->grammar;
    if (compiler->form == MR_FORM_PYTHON || compiler->form == MR_FORM_KEYWORDS)
        return mr_grammar_either(g, mr_python_literal(g, text, PYTHON_QUOTES[0], next),
                                 mr_python_literal(g, text, PYTHON_QUOTES[1], next));
    if (!is_json(compiler) && memchr(text.data, '<', text.length) &&
        !matches(compiler, avoiding(compiler, MR_AVOID_EXACTLY), text))
        return MR_DEAD;
    if (has_escapes(compiler)) return mr_quoted_literal(g, text.data, text.length, next);
    return quote(compiler, mr_grammar_bytes(g, text.data, text.length, quote(compiler, next)));
}

bool mr_string_is_mistaken(const mr_conjunction *all, mr_slice text)
{
    mr_buffer json = {0};
    mr_parameter_write(&json, all->parameter, text);
    if (json.failed) mr_grammar_fail_memory(all->compiler->grammar);
    bool is_string = json.length && *json.data == '"';
    mr_buffer_release(&json);
    return !is_string &&
           !matches(all->compiler, looking_unlike(all->compiler, all->mistakable), text);
}

bool mr_string_is_bare_key(mr_schema_compiler *compiler, const char *name)
{
    mr_cursor in = {.at = name, .end = name + strlen(name)};
    mr_slice key = mr_slice_of(name);
    if (key.length > MAX_BARE_KEY_BYTES) return false;
    if (key.length && cursor_take_name(&in).length == key.length) return true; /* as most are */
    return matches(compiler, avoiding(compiler, MR_AVOID_IN_KEY), key);
}

int32_t mr_string_key_rule(mr_schema_compiler *compiler, mr_pattern pattern)
{
    if (has_escapes(compiler)) return mr_string_rule(compiler, pattern, MR_ANY_LENGTH, 0);
    pattern = mr_pattern_both(&compiler->patterns, pattern, avoiding(compiler, MR_AVOID_IN_KEY));
    int32_t rule =
        write_counted(compiler, pattern, count_bytes, MAX_BARE_KEY_BYTES / MR_COUNT(MR_UTF8_ZONES));
    return call_counted(compiler->grammar, rule, (mr_range){0, MAX_BARE_KEY_BYTES});
}
