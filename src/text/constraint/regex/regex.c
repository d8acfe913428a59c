/* Compiles the regular subset of ECMA-262 regexes: no look-around, word boundaries or back
 * references. A regex is parsed to an AST first, because x{2,5} emits x five times. Thompson's
 * construction then gives an NFA, which dfa.c determinises. */
#include <ctype.h>
#include <utf8proc.h>

#include "base/numbers.h"
#include "base/utf8.h"
#include "text/constraint/regex/dfa.h"

enum { MAX_REGEX_BYTES = 8192, MAX_GROUP_DEPTH = 64, MAX_COUNT = 100000, NOT_A_CHARACTER = -1 };

typedef struct term {
    enum { SET, BEGIN, END, SEQUENCE, CHOICE, REPETITION } kind;
    int32_t set;
    mr_range count;
    struct term *last_part, *previous; /* listed backwards, as they will be built */
} term;

typedef struct parser {
    mr_patterns *patterns;
    const char *regex, *at, *end;
    mr_arena terms;
    term spare; /* stands in when there is no memory */
    mr_nfa built;
} parser;

static bool going(const parser *p)
{
    return p->at < p->end && !mr_grammar_failed(p->patterns->grammar);
}

static void refuse(parser *p, mr_status status, const char *what)
{
    mr_grammar_fail(p->patterns->grammar, status, "\"pattern\" has %s, at byte %td of %.200s", what,
                    p->at - p->regex, p->regex);
}

static bool take(parser *p, const char *text)
{
    if (!mr_slice_starts((mr_slice){p->at, p->end - p->at}, mr_slice_of(text))) return false;
    p->at += strlen(text);
    return true;
}

static int32_t take_character(parser *p)
{
    int32_t code = 0;
    if (p->at == p->end)
        refuse(p, MR_ERR_ARGUMENT, "an unfinished escape or class");
    else
        p->at += mr_utf8_read(&code, p->at, p->end - p->at);
    return code;
}

/* Reads `least` to `most` digits, or reads nothing and gives -1. */
static int32_t take_number(parser *p, int base, int least, int most)
{
    int64_t value = 0;
    int count = 0;
    for (; count < most && p->at + count < p->end; count++) {
        int c = (uint8_t)p->at[count];
        if (!(base == 16 ? isxdigit(c) : isdigit(c))) break;
        value = MR_MIN(value * base + (c <= '9' ? c - '0' : (c | 32) - 'a' + 10), INT32_MAX - 1);
    }
    if (count < least) return -1;
    p->at += count;
    return value;
}

static term *new_term(parser *p, term value)
{
    term *made = mr_arena_copy(&p->terms, &value, sizeof value);
    if (!made) mr_grammar_fail_memory(p->patterns->grammar);
    return made ? made : &p->spare;
}

static void add_part(term *whole, term *part)
{
    part->previous = whole->last_part;
    whole->last_part = part;
}

/* The set for \p{name}. Finding it takes a pass over all of Unicode, so it is remembered. */
static int32_t category_set(mr_patterns *patterns, const char *name, size_t length)
{
    int32_t number = mr_intern(&patterns->categories, name, length);
    if (number < 0) {
        mr_grammar_fail_memory(patterns->grammar);
        return -1;
    }
    int32_t *set = &patterns->categories.items[number].value;
    if (*set >= 0) return *set;
    if (!mr_grammar_count_steps(patterns->grammar, MR_LAST_CHARACTER / 4)) return -1;

    mr_ranges ranges = {0};
    for (int32_t low = 0, high; low <= MR_LAST_CHARACTER; low = high + 1) {
        utf8proc_category_t category = utf8proc_category(low);
        for (high = low; high < MR_LAST_CHARACTER && utf8proc_category(high + 1) == category;)
            high++;
        if (!strncmp(utf8proc_category_string(low), name, length))
            mr_ranges_add(&ranges, low, high, patterns);
    }
    return *set = mr_set_create(patterns, &ranges, false);
}

static void add_property(mr_ranges *ranges, parser *p)
{
    const char *name = take(p, "{") ? p->at : NULL;
    const char *close = name ? memchr(name, '}', p->end - name) : NULL;
    if (close && close > name && close - name <= 2) {
        mr_ranges_add_set(ranges, category_set(p->patterns, name, close - name), p->patterns);
        p->at = close + 1;
    }
    if (!ranges->count)
        refuse(p, MR_ERR_UNSUPPORTED, "a \\p that is not a general category such as \\p{Lu}");
}

/* Adds \d, \s, \w or \p{...}, or for a capital letter all the other characters. */
static void add_class(mr_ranges *ranges, parser *p, char letter)
{
    static const mr_range DIGITS[] = {{'0', '9'}, {0}};
    static const mr_range WORD[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}, {0}};
    static const mr_range SPACES[] = {{'\t', '\r'},
                                      {' ', ' '},
                                      {0xA0, 0xA0},
                                      {0x1680, 0x1680},
                                      {0x2000, 0x200A},
                                      {0x2028, 0x2029},
                                      {0x202F, 0x202F},
                                      {0x205F, 0x205F},
                                      {0x3000, 0x3000},
                                      {0xFEFF, 0xFEFF},
                                      {0}};
    char name = letter | 32;
    mr_ranges members = {0};
    if (name == 'p')
        add_property(&members, p);
    else
        for (const mr_range *s = name == 'd' ? DIGITS : name == 'w' ? WORD : SPACES; s->high; s++)
            mr_ranges_add(&members, s->low, s->high, p->patterns);
    mr_ranges_add_set(ranges, mr_set_create(p->patterns, &members, letter != name), p->patterns);
}

static int32_t take_code(parser *p, char letter)
{
    int32_t code;
    if (letter == 'x') {
        code = take_number(p, 16, 2, 2);
    } else if (take(p, "{")) {
        code = take_number(p, 16, 1, 6);
        if (!take(p, "}")) code = -1;
    } else if ((code = take_number(p, 16, 4, 4)) >> 10 == 0xD800 >> 10 && take(p, "\\u")) {
        int32_t second = take_number(p, 16, 4, 4);
        code = second >> 10 == 0xDC00 >> 10 ? 0x10000 + (code % 1024 << 10) + second % 1024 : -1;
    }
    if (code < 0 || code > MR_LAST_CHARACTER) refuse(p, MR_ERR_ARGUMENT, "a bad character code");
    return code;
}

/* Gives one character, escaped or not; or adds a class such as \d, and gives NOT_A_CHARACTER. */
static int32_t take_member(mr_ranges *ranges, parser *p, bool in_brackets)
{
    if (!take(p, "\\")) return take_character(p);
    int32_t letter = take_character(p);
    switch (letter) {
    case '0': return 0;
    case 'f': return '\f';
    case 'n': return '\n';
    case 'r': return '\r';
    case 't': return '\t';
    case 'v': return '\v';
    case 'c': return take_character(p) % 32;
    case 'x':
    case 'u': return take_code(p, letter);
    default: break;
    }
    if (letter == 'b' && in_brackets) return '\b';
    if (letter > 127 || !isalnum(letter)) return letter;
    if (strchr("dDsSwWpP", letter))
        add_class(ranges, p, letter);
    else
        refuse(p, MR_ERR_UNSUPPORTED, "a word boundary, back reference or unknown escape");
    return NOT_A_CHARACTER;
}

static int32_t parse_brackets(parser *p)
{
    mr_ranges ranges = {0};
    bool complement = take(p, "^");
    while (!take(p, "]") && !mr_grammar_failed(p->patterns->grammar)) {
        int32_t low = take_member(&ranges, p, true), high = low;
        if (low == NOT_A_CHARACTER) continue;
        if (p->end - p->at > 1 && p->at[1] != ']' && take(p, "-"))
            high = take_member(&ranges, p, true);
        if (high == NOT_A_CHARACTER) { /* [a-\d] is a, a hyphen or a digit */
            mr_ranges_add(&ranges, '-', '-', p->patterns);
            high = low;
        }
        if (high < low) refuse(p, MR_ERR_ARGUMENT, "a range that runs backwards");
        mr_ranges_add(&ranges, low, high, p->patterns);
    }
    return mr_set_create(p->patterns, &ranges, complement);
}

static term *parse_choice(parser *p, int depth);

static term *parse_group(parser *p, int depth)
{
    if (take(p, "?=") || take(p, "?!") || take(p, "?<=") || take(p, "?<!")) {
        refuse(p, MR_ERR_UNSUPPORTED, "a look-around, which cannot be enforced");
    } else if (take(p, "?<") || take(p, "?P<")) {
        while (going(p) && !take(p, ">")) p->at++;
    } else if (!take(p, "?:") && take(p, "?")) {
        refuse(p, MR_ERR_UNSUPPORTED, "inline flags");
    }
    if (depth == MAX_GROUP_DEPTH) refuse(p, MR_ERR_UNSUPPORTED, "groups nested too deeply");
    term *inside = parse_choice(p, depth + 1);
    if (!take(p, ")")) refuse(p, MR_ERR_ARGUMENT, "a group that is not closed");
    return inside;
}

static term *parse_atom(parser *p, int depth)
{
    if (take(p, "(")) return parse_group(p, depth);
    if (take(p, "^")) return new_term(p, (term){.kind = BEGIN});
    if (take(p, "$")) return new_term(p, (term){.kind = END});
    if (take(p, "[")) return new_term(p, (term){SET, .set = parse_brackets(p)});
    if (*p->at && strchr("*+?", *p->at)) refuse(p, MR_ERR_ARGUMENT, "nothing to repeat");

    mr_ranges ranges = {0};
    bool dot = take(p, ".");
    if (dot) {
        mr_ranges_add(&ranges, '\n', '\n', p->patterns);
        mr_ranges_add(&ranges, '\r', '\r', p->patterns);
        mr_ranges_add(&ranges, 0x2028, 0x2029, p->patterns);
    } else {
        int32_t code = take_member(&ranges, p, false);
        if (code != NOT_A_CHARACTER) mr_ranges_add(&ranges, code, code, p->patterns);
    }
    return new_term(p, (term){SET, .set = mr_set_create(p->patterns, &ranges, dot)});
}

static bool take_quantifier(mr_range *count, parser *p)
{
    const char *start = p->at;
    *count = (mr_range){0, MR_UNBOUNDED};
    if (take(p, "+")) {
        count->low = 1;
    } else if (take(p, "?")) {
        count->high = 1;
    } else if (take(p, "{")) {
        count->low = take_number(p, 10, 1, 32);
        count->high = take(p, ",") ? take_number(p, 10, 1, 32) : count->low;
        if (count->high < 0) count->high = MR_UNBOUNDED;
        if (count->low < 0 || !take(p, "}")) p->at = start; /* an ordinary brace */
    } else {
        take(p, "*");
    }
    if (p->at == start) return false;
    if (count->low > count->high) refuse(p, MR_ERR_ARGUMENT, "a count that runs backwards");
    if (count->low > MAX_COUNT || (count->high > MAX_COUNT && count->high != MR_UNBOUNDED))
        refuse(p, MR_ERR_UNSUPPORTED, "a count that is too large");
    take(p, "?"); /* laziness does not change what can match */
    return true;
}

static term *parse_choice(parser *p, int depth)
{
    term *choice = new_term(p, (term){.kind = CHOICE});
    do {
        term *sequence = new_term(p, (term){.kind = SEQUENCE});
        while (going(p) && *p->at != '|' && *p->at != ')') {
            term *atom = parse_atom(p, depth);
            mr_range count;
            if (take_quantifier(&count, p))
                atom = new_term(p, (term){REPETITION, .count = count, .last_part = atom});
            add_part(sequence, atom);
        }
        add_part(choice, sequence);
    } while (going(p) && take(p, "|"));
    return choice;
}

static int32_t build(parser *p, const term *t, int32_t next);

/* Records that the nodes from `first` on are `count` optional copies, each with its fork, and
 * perhaps one required copy. dfa.c uses this to prune its subsets. */
static void note_copies(parser *p, int32_t first, int32_t count, bool one_more)
{
    mr_grammar *grammar = p->patterns->grammar;
    mr_nfa *built = &p->built;
    int32_t end = grammar->count, n_copies = count + one_more;
    if (n_copies < 2) return;
    if (mr_reserve(&built->counts, &built->capacity, built->n_counts + 1))
        built->counts[built->n_counts++] =
            (mr_repetition){first, end, (end - first + one_more) / n_copies};
    else
        mr_grammar_fail_memory(grammar);
}

static int32_t build_repetition(parser *p, const term *t, int32_t next)
{
    mr_grammar *grammar = p->patterns->grammar;
    int32_t start = next, first = grammar->count, n_left = t->count.low;
    if (t->count.high == MR_UNBOUNDED) { /* a loop, which is also the last required copy */
        int32_t loop = mr_grammar_label(grammar);
        int32_t body = build(p, t->last_part, loop);
        mr_grammar_link(grammar, loop, next);
        mr_grammar_link(grammar, loop, body);
        start = n_left ? body : loop;
    } else {
        for (int32_t i = t->count.low; i < t->count.high && !mr_grammar_failed(grammar); i++)
            start = mr_grammar_either(grammar, build(p, t->last_part, start), next);
        if (n_left) start = build(p, t->last_part, start);
        note_copies(p, first, t->count.high - t->count.low, n_left);
    }
    while (--n_left > 0 && !mr_grammar_failed(grammar)) start = build(p, t->last_part, start);
    return start;
}

static int32_t build(parser *p, const term *t, int32_t next)
{
    mr_grammar *grammar = p->patterns->grammar;
    if (mr_grammar_failed(grammar)) return MR_DEAD;
    /* An empty term gets a node too, so that the node limit also bounds compile time. */
    if ((t->kind == SEQUENCE && !t->last_part) || (t->kind == REPETITION && !t->count.high))
        return mr_grammar_add(grammar, (mr_node){MR_NODE_FORK, .next = next});
    int32_t start = t->kind == CHOICE ? MR_DEAD : next;
    switch (t->kind) {
    case SET: return mr_pattern_character(p->patterns, t->set, next);
    case BEGIN: return mr_grammar_add(grammar, (mr_node){MR_NODE_BEGIN, .next = next});
    case END: return mr_grammar_add(grammar, (mr_node){MR_NODE_END, .next = next});
    case REPETITION: return build_repetition(p, t, next);
    case SEQUENCE:
        for (const term *part = t->last_part; part; part = part->previous)
            start = build(p, part, start);
        break;
    case CHOICE:
        for (const term *part = t->last_part; part; part = part->previous)
            start = mr_grammar_either(grammar, start, build(p, part, next));
        break;
    }
    return start;
}

static term *parse(parser *p)
{
    term *whole = parse_choice(p, 0);
    if (going(p)) refuse(p, MR_ERR_ARGUMENT, "a ) that closes nothing");
    return whole;
}

static void check_length(mr_grammar *grammar, mr_slice regex)
{
    if (regex.length > MAX_REGEX_BYTES)
        mr_grammar_fail(grammar, MR_ERR_UNSUPPORTED, "\"pattern\" is longer than %d bytes",
                        MAX_REGEX_BYTES);
}

mr_status mr_regex_check(mr_patterns *patterns, mr_slice regex, mr_error *err)
{
    mr_grammar *grammar = patterns->grammar;
    if (mr_grammar_failed(grammar)) return mr_fail_again(err, &grammar->failure);
    parser p = {patterns, regex.data, regex.data, .end = regex.data + regex.length};
    check_length(grammar, regex);
    parse(&p);
    mr_arena_release(&p.terms);
    if (!mr_grammar_failed(grammar)) return MR_OK;
    mr_status status = mr_fail_again(err, &grammar->failure);
    if (status != MR_ERR_MEMORY) grammar->failure = (mr_error){0};
    mr_grammar_count_steps(grammar, 0); /* fails again if that limit was the cause */
    return status;
}

static mr_pattern compile(mr_patterns *patterns, mr_slice regex, int32_t copies)
{
    mr_grammar *grammar = patterns->grammar;
    parser p = {patterns, regex.data, regex.data, .end = regex.data + regex.length};
    term *whole = parse(&p);
    bool parsed = !mr_grammar_failed(grammar);
    p.built.first = mr_grammar_label(grammar);
    p.built.start = build(&p, whole, p.built.first);
    mr_pattern pattern = mr_pattern_from_nfa(patterns, &p.built, copies);
    if (parsed && grammar->failure.status == MR_ERR_UNSUPPORTED)
        mr_error_prefix(&grammar->failure, "\"pattern\" %.200s", regex.data);
    mr_arena_release(&p.terms);
    mr_free(p.built.counts);
    return pattern;
}

mr_pattern mr_pattern_from_regex(mr_patterns *patterns, mr_slice regex, int32_t copies)
{
    check_length(patterns->grammar, regex);
    if (!mr_grammar_count_steps(patterns->grammar, regex.length / 16)) return MR_NO_TEXT;
    char key[sizeof copies + MAX_REGEX_BYTES];
    memcpy(key, &copies, sizeof copies);
    memcpy(key + sizeof copies, regex.data, regex.length);
    size_t known = patterns->regexes.count;
    int32_t number = mr_intern(&patterns->regexes, key, sizeof copies + regex.length);
    if (number < 0 || !mr_reserve(&patterns->compiled, &patterns->compiled_capacity, known + 1)) {
        mr_grammar_fail_memory(patterns->grammar);
        return MR_NO_TEXT;
    }
    if ((size_t)number == known) patterns->compiled[number] = compile(patterns, regex, copies);
    return patterns->compiled[number];
}
