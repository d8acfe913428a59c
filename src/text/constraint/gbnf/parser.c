/* A rule runs to the next "name ::=", as in XGrammar. llama.cpp ends one at a line break, so its
 * grammars read the same. */
#include "text/constraint/gbnf/parser.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "base/utf8.h"

enum { MAX_BYTES = 1 << 20, MAX_DEPTH = 64, MAX_COUNT = 100000, END = -1 };

typedef mr_gbnf_term term;

typedef struct parser {
    mr_gbnf_tree *tree;
    mr_grammar *grammar;
    mr_slice source;
    size_t at;
    int line;
    term spare; /* stands in when there is no memory */
} parser;

#define refuse(p, status, format, ...)                                                             \
    mr_grammar_fail((p)->grammar, (status), "line %d: " format, (p)->line, __VA_ARGS__)

/* The next byte, or END after the last one or a failure. */
static int peek(const parser *p)
{
    bool going = p->at < p->source.length && !mr_grammar_failed(p->grammar);
    return going ? (uint8_t)p->source.data[p->at] : END;
}

static bool is_at(const parser *p, const char *text)
{
    return peek(p) != END &&
           mr_slice_starts(mr_slice_part(p->source, p->at, p->source.length), mr_slice_of(text));
}

static bool take(parser *p, const char *text)
{
    bool found = is_at(p, text);
    if (found) p->at += strlen(text);
    return found;
}

static void expected(parser *p, const char *what)
{
    const char *rest = p->source.data + p->at;
    size_t length = 0;
    while (length < 24 && p->at + length < p->source.length && (uint8_t)rest[length] >= ' ')
        length++;
    if (length)
        refuse(p, MR_ERR_ARGUMENT, "expected %s before %.*s", what,
               (int)mr_utf8_valid_length(rest, length), rest);
    else
        refuse(p, MR_ERR_ARGUMENT, "expected %s", what);
}

static int32_t take_raw_character(parser *p)
{
    int32_t code = 0;
    if (peek(p) != END)
        p->at += mr_utf8_read(&code, p->source.data + p->at, p->source.length - p->at);
    p->line += code == '\n';
    return code;
}

/* White space and comments. */
static void skip_space(parser *p)
{
    for (bool in_comment = false; peek(p) != END; take_raw_character(p)) {
        int c = peek(p);
        in_comment = c == '#' || (in_comment && c != '\n' && c != '\r');
        if (!in_comment && !isspace(c)) return;
    }
}

static mr_slice take_name(parser *p)
{
    size_t start = p->at;
    while (peek(p) < 0x80 && (isalnum(peek(p)) || peek(p) == '-' || peek(p) == '_')) p->at++;
    return mr_slice_part(p->source, start, p->at);
}

static bool is_at_definition(const parser *p)
{
    parser ahead = *p;
    if (!take_name(&ahead).length) return false;
    skip_space(&ahead);
    return is_at(&ahead, "::=");
}

static term *new_term(parser *p, term value)
{
    term *made = mr_arena_copy(&p->tree->terms, &value, sizeof value);
    if (made) return made;
    mr_grammar_fail_memory(p->grammar);
    return &p->spare;
}

static void append(term *whole, term *part)
{
    *(whole->last ? &whole->last->next : &whole->first) = part;
    part->previous = whole->last;
    whole->last = part;
}

/* The rule's number, or -1 without memory. Until it is defined, its line is that of this mention.
 */
static int32_t mention(parser *p, mr_slice name)
{
    mr_gbnf_tree *tree = p->tree;
    size_t known = tree->names.count;
    int32_t number = mr_reserve(&tree->rules, &tree->capacity, known + 1)
                         ? mr_intern(&tree->names, name.data, name.length)
                         : -1;
    if (number < 0)
        mr_grammar_fail_memory(p->grammar);
    else if ((size_t)number == known)
        tree->rules[number] =
            (mr_gbnf_rule){.name = tree->names.items[number].key, .line = p->line};
    return number;
}

static int32_t take_code(parser *p, int n_digits)
{
    char digits[9] = {0};
    for (int i = 0; i < n_digits && isxdigit(peek(p)); i++) digits[i] = p->source.data[p->at++];
    unsigned long code = strtoul(digits, NULL, 16);
    if (digits[n_digits - 1] && code <= MR_LAST_CHARACTER) return code;
    refuse(p, MR_ERR_ARGUMENT, "expected %d hexadecimal digits of a character's code", n_digits);
    return 0;
}

/* In a literal or a class. */
static int32_t take_character(parser *p)
{
    static const char LETTERS[] = "abefnrtv0", CODES[] = "\a\b\x1B\f\n\r\t\v\0";
    if (!take(p, "\\")) return take_raw_character(p);
    int32_t code = take_raw_character(p);
    if (code >= 0x80 || !isalnum(code)) return code;
    if (strchr("xuU", code)) return take_code(p, code == 'x' ? 2 : code == 'u' ? 4 : 8);
    if (strchr(LETTERS, code)) return CODES[strchr(LETTERS, code) - LETTERS];
    refuse(p, MR_ERR_ARGUMENT, "GBNF has no escape \\%c", code);
    return 0;
}

/* Takes `close`; at the end of the source, fails with the line where it was opened. */
static bool is_closed(parser *p, const char *close, int line)
{
    if (peek(p) != END) return take(p, close);
    p->line = line;
    refuse(p, MR_ERR_ARGUMENT, "the closing %s is missing", close);
    return true;
}

static term *parse_literal(parser *p)
{
    mr_buffer text = {0};
    for (int line = p->line; !is_closed(p, "\"", line);) {
        int32_t code = take_character(p);
        if (code >> 11 == 0xD800 >> 11)
            refuse(p, MR_ERR_ARGUMENT, "\\u%04X is half of a surrogate pair; use \\U", code);
        else
            mr_utf8_append(&text, code);
    }
    mr_slice copy = {mr_arena_copy(&p->tree->terms, text.data, text.length), text.length};
    if (text.failed || !copy.data) mr_grammar_fail_memory(p->grammar);
    mr_buffer_release(&text);
    return new_term(p, (term){MR_GBNF_LITERAL, .text = copy});
}

static term *parse_class(parser *p)
{
    mr_patterns *patterns = &p->tree->patterns;
    mr_ranges ranges = {0};
    bool complement = take(p, "^");
    for (int line = p->line; !is_closed(p, "]", line);) {
        int32_t low = take_character(p);
        int32_t high = !is_at(p, "-]") && take(p, "-") ? take_character(p) : low;
        if (high < low && peek(p) != END)
            refuse(p, MR_ERR_ARGUMENT, "%s", "a range runs backwards");
        mr_ranges_add(&ranges, low, high, patterns);
    }
    return new_term(p, (term){MR_GBNF_SET, .number = mr_set_create(patterns, &ranges, complement)});
}

static term *parse_choice(parser *p, int depth);

static void check_depth(parser *p, int depth)
{
    if (depth > MAX_DEPTH)
        refuse(p, MR_ERR_UNSUPPORTED, "groups and repetitions are nested more than %d deep",
               MAX_DEPTH);
}

static term *parse_group(parser *p, int depth)
{
    int line = p->line;
    if (is_at(p, "=")) refuse(p, MR_ERR_UNSUPPORTED, "%s is not supported", "look-ahead, (=...),");
    check_depth(p, depth + 1);
    term *inside = parse_choice(p, depth + 1);
    if (!is_closed(p, ")", line)) expected(p, ")");
    return inside;
}

static term *parse_atom(parser *p, int depth)
{
    if (take(p, "\"")) return parse_literal(p);
    if (take(p, "[")) return parse_class(p);
    if (take(p, "(")) return parse_group(p, depth);
    if (take(p, ".")) {
        int32_t any = mr_set_of_range(&p->tree->patterns, 0, MR_LAST_CHARACTER);
        return new_term(p, (term){MR_GBNF_SET, .number = any});
    }
    if (is_at(p, "<") || is_at(p, "!<"))
        refuse(p, MR_ERR_UNSUPPORTED, "%s is not supported", "matching a token, as in <[1000]>,");
    mr_slice name = take_name(p);
    if (!name.length) expected(p, "a \"literal\", a [class], a (group) or a rule's name");
    return new_term(p, (term){MR_GBNF_RULE, .number = mention(p, name)});
}

static int32_t take_count(parser *p, int32_t otherwise)
{
    skip_space(p);
    if (!isdigit(peek(p))) return otherwise;
    int32_t count = 0;
    while (isdigit(peek(p)) && count <= MAX_COUNT) count = 10 * count + take_raw_character(p) - '0';
    if (count > MAX_COUNT) refuse(p, MR_ERR_UNSUPPORTED, "a count is above %d", MAX_COUNT);
    skip_space(p);
    return count;
}

static bool take_repetition(mr_range *count, parser *p)
{
    skip_space(p);
    *count = (mr_range){is_at(p, "+"), is_at(p, "?") ? 1 : MR_UNBOUNDED};
    if (!take(p, "{")) return take(p, "*") || take(p, "+") || take(p, "?");
    int32_t low = take_count(p, -1);
    *count = (mr_range){MR_MAX(low, 0), take(p, ",") ? take_count(p, MR_UNBOUNDED) : low};
    if (count->high < 0 || !take(p, "}")) expected(p, "{m}, {m,} or {m,n}");
    if (count->high < count->low) refuse(p, MR_ERR_ARGUMENT, "%s", "a count runs backwards");
    return true;
}

/* A part under `n` repetitions is n levels deep, as is one in n groups; so recursion over the tree
 * is at most MAX_DEPTH squared. */
static term *parse_sequence(parser *p, int depth)
{
    term *sequence = new_term(p, (term){.kind = MR_GBNF_SEQUENCE});
    skip_space(p);
    while (peek(p) != END && peek(p) != '|' && peek(p) != ')' && !is_at_definition(p)) {
        term *part = parse_atom(p, depth);
        mr_range count;
        for (int levels = depth; take_repetition(&count, p); check_depth(p, ++levels))
            part = new_term(p, (term){MR_GBNF_REPETITION, .count = count, .first = part});
        append(sequence, part);
    }
    return sequence;
}

static term *parse_choice(parser *p, int depth)
{
    term *choice = new_term(p, (term){.kind = MR_GBNF_CHOICE});
    do append(choice, parse_sequence(p, depth));
    while (take(p, "|"));
    return choice;
}

/* Lark's rules are "name: ...", with a ? or ! before some, and it has %directives and // comments.
 */
static bool is_at_lark(const parser *p)
{
    parser ahead = *p;
    if (take(&ahead, "%") || take(&ahead, "//")) return true;
    if (!take(&ahead, "?")) take(&ahead, "!");
    if (!take_name(&ahead).length) return false;
    skip_space(&ahead);
    return take(&ahead, ":") && !is_at(&ahead, ":") && !is_at(&ahead, "=");
}

static void parse_rule(parser *p)
{
    if (is_at_lark(p))
        refuse(p, MR_ERR_UNSUPPORTED, "%s",
               "this looks like Lark, which is not supported; write GBNF, as in root ::= \"a\"+");
    if (!is_at_definition(p)) expected(p, "a rule, as in name ::= \"a\",");
    int32_t number = mention(p, take_name(p));
    if (mr_grammar_failed(p->grammar)) return;
    mr_gbnf_rule *rule = &p->tree->rules[number];
    if (rule->body)
        refuse(p, MR_ERR_ARGUMENT, "the rule \"%.100s\" is defined on line %d already", rule->name,
               rule->line);
    rule->line = p->line;
    skip_space(p);
    take(p, "::=");
    term *body = parse_choice(p, 0); /* which may move the rules */
    p->tree->rules[number].body = body;
}

void mr_gbnf_parse(mr_gbnf_tree *tree, mr_slice source)
{
    parser p = {tree, tree->patterns.grammar, source, .line = 1};
    if (source.length > MAX_BYTES)
        mr_grammar_fail(p.grammar, MR_ERR_UNSUPPORTED, "it is longer than %d bytes", MAX_BYTES);
    mention(&p, mr_slice_of("root"));
    take(&p, "\xEF\xBB\xBF"); /* a byte-order mark */
    skip_space(&p);
    while (peek(&p) != END) parse_rule(&p);
    for (size_t i = 0; i < tree->names.count; i++) {
        p.line = tree->rules[i].line;
        if (tree->rules[i].body) continue;
        if (!i)
            mr_grammar_fail(p.grammar, MR_ERR_ARGUMENT, "there is no rule \"root\" to start at");
        refuse(&p, MR_ERR_ARGUMENT, "the rule \"%.100s\" is not defined", tree->rules[i].name);
    }
}

void mr_gbnf_tree_release(mr_gbnf_tree *tree)
{
    mr_patterns_release(&tree->patterns);
    mr_arena_release(&tree->terms);
    mr_interner_release(&tree->names);
    mr_free(tree->rules);
}
