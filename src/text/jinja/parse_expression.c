/* The expression parser: recursive descent, in order from the highest precedence to the lowest. */
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/parser.h"

void mr_jinja_unexpected(jinja_parser *parser, const char *wanted)
{
    const jinja_token *token = parser->token;
    parser->run->line = token->line;
    if (token->kind == TOKEN_CLOSE)
        jinja_malformed(parser->run, "expected %s before the end of the tag", wanted);
    jinja_malformed(parser->run, "expected %s, found '%.*s'", wanted, PY_SHOW(token->text));
}

void mr_jinja_expect(jinja_parser *parser, const char *word)
{
    if (parser_accept(parser, word)) return;
    py_writer quoted = {.run = parser->run};
    mr_py_printf(&quoted, "'%s'", word);
    mr_jinja_unexpected(parser, quoted.data);
}

py_text mr_jinja_expect_name(jinja_parser *parser)
{
    if (parser->token->kind != TOKEN_NAME) mr_jinja_unexpected(parser, "a name");
    return parser->token++->text;
}

jinja_node *mr_jinja_new_node(jinja_parser *parser, jinja_node_kind kind, jinja_node *left)
{
    jinja_node *node = mr_jinja_alloc(parser->run, 1, sizeof *node);
    parser->run->line = parser->token->line;
    *node = (jinja_node){.kind = kind, .line = parser->token->line, .left = left};
    return node;
}

bool mr_jinja_more_items(jinja_parser *parser, bool first, const char *close)
{
    if (first || parser_accept(parser, ",")) return !parser_accept(parser, close);
    mr_jinja_expect(parser, close);
    return false;
}

/* Calls a rule under the depth limit. Every recursion in the grammar passes through here. */
static jinja_node *descend(jinja_parser *parser, jinja_rule *rule)
{
    mr_jinja_enter(parser->run);
    jinja_node *node = rule(parser);
    jinja_leave(parser->run);
    return node;
}

static jinja_node *new_literal(jinja_parser *parser, py_value value)
{
    jinja_node *node = mr_jinja_new_node(parser, NODE_LITERAL, NULL);
    node->value = value;
    return node;
}

static jinja_node *parse_literal(jinja_parser *parser)
{
    jinja_node *node = new_literal(parser, parser->token->value);
    if (parser->token++->value.kind != PY_STRING) return node;
    py_writer joined = {.run = parser->run};
    for (parser->token--; parser->token->value.kind == PY_STRING; parser->token++)
        mr_py_write(&joined, parser->token->value.text);
    node->value.text = py_written(&joined);
    return node;
}

static jinja_node *parse_name(jinja_parser *parser)
{
    py_text name = parser->token++->text;
    if (py_is(name, "true") || py_is(name, "True")) return new_literal(parser, py_bool(true));
    if (py_is(name, "false") || py_is(name, "False")) return new_literal(parser, py_bool(false));
    if (py_is(name, "none") || py_is(name, "None")) return new_literal(parser, py_none());
    if (py_is(name, "caller")) parser->uses |= USES_CALLER;
    if (py_is(name, "varargs")) parser->uses |= USES_VARARGS;
    if (py_is(name, "kwargs")) parser->uses |= USES_KWARGS;
    jinja_node *node = mr_jinja_new_node(parser, NODE_NAME, NULL);
    node->name = name;
    return node;
}

static jinja_node *parse_collection(jinja_parser *parser, jinja_node_kind kind, const char *close)
{
    jinja_node *node = mr_jinja_new_node(parser, kind, NULL), **end = &node->items;
    for (bool first = true; mr_jinja_more_items(parser, first, close); first = false) {
        end = node_append(end, mr_jinja_parse_expression(parser));
        if (kind != NODE_DICT) continue;
        mr_jinja_expect(parser, ":");
        end = node_append(end, mr_jinja_parse_expression(parser));
    }
    return node;
}

jinja_node *mr_jinja_parse_primary(jinja_parser *parser)
{
    if (parser->token->kind == TOKEN_LITERAL) return parse_literal(parser);
    if (parser->token->kind == TOKEN_NAME) return parse_name(parser);
    if (parser_accept(parser, "[")) return parse_collection(parser, NODE_LIST, "]");
    if (parser_accept(parser, "{")) return parse_collection(parser, NODE_DICT, "}");
    if (!parser_accept(parser, "(")) mr_jinja_unexpected(parser, "an expression");
    if (parser_accept(parser, ")")) return mr_jinja_new_node(parser, NODE_TUPLE, NULL);
    jinja_node *node = mr_jinja_parse_tuple(parser, mr_jinja_parse_expression);
    mr_jinja_expect(parser, ")");
    return node;
}

jinja_node *mr_jinja_parse_tuple(jinja_parser *parser, jinja_rule *item)
{
    jinja_node *first = item(parser);
    if (!token_is(parser->token, ",")) return first;
    jinja_node *tuple = mr_jinja_new_node(parser, NODE_TUPLE, NULL);
    jinja_node **end = node_append(&tuple->items, first);
    while (parser_accept(parser, ",") && parser->token->kind != TOKEN_CLOSE &&
           !token_is(parser->token, ")") && !token_is(parser->token, "in"))
        end = node_append(end, item(parser));
    return tuple;
}

static jinja_node *parse_argument(jinja_parser *parser)
{
    if (parser_accept(parser, "*"))
        return mr_jinja_new_node(parser, NODE_SPREAD, mr_jinja_parse_expression(parser));
    if (parser_accept(parser, "**"))
        return mr_jinja_new_node(parser, NODE_SPREAD_KEYS, mr_jinja_parse_expression(parser));
    if (parser->token->kind != TOKEN_NAME || !token_is(parser->token + 1, "="))
        return mr_jinja_parse_expression(parser);
    jinja_node *node = mr_jinja_new_node(parser, NODE_KEYWORD, NULL);
    node->name = parser->token->text;
    parser->token += 2;
    node->left = mr_jinja_parse_expression(parser);
    return node;
}

/* After the opening parenthesis. */
static jinja_node *parse_arguments(jinja_parser *parser, jinja_node *node)
{
    jinja_node **end = &node->items;
    for (bool first = true; mr_jinja_more_items(parser, first, ")"); first = false)
        end = node_append(end, parse_argument(parser));
    return node;
}

static jinja_node *parse_bound(jinja_parser *parser)
{
    bool omitted = token_is(parser->token, ":") || token_is(parser->token, "]");
    return omitted ? new_literal(parser, py_none()) : mr_jinja_parse_expression(parser);
}

static jinja_node *parse_subscript(jinja_parser *parser, jinja_node *subject)
{
    jinja_node *node = mr_jinja_new_node(parser, NODE_ITEM, subject);
    jinja_node *first = token_is(parser->token, ":")
                            ? parse_bound(parser)
                            : mr_jinja_parse_tuple(parser, mr_jinja_parse_expression);
    if (parser_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        node->items = first;
        first->next = parse_bound(parser);
        parser_accept(parser, ":");
        first->next->next = parse_bound(parser);
    } else {
        node->right = first;
    }
    mr_jinja_expect(parser, "]");
    return node;
}

static jinja_node *parse_dot(jinja_parser *parser, jinja_node *subject)
{
    bool is_index = parser->token->value.kind == PY_INT;
    jinja_node *node = mr_jinja_new_node(parser, is_index ? NODE_ITEM : NODE_ATTRIBUTE, subject);
    if (is_index)
        node->right = parse_literal(parser);
    else
        node->name = mr_jinja_expect_name(parser);
    return node;
}

static jinja_node *parse_postfix(jinja_parser *parser, jinja_node *node)
{
    for (;;) {
        if (parser_accept(parser, "."))
            node = parse_dot(parser, node);
        else if (parser_accept(parser, "["))
            node = parse_subscript(parser, node);
        else if (parser_accept(parser, "("))
            node = parse_arguments(parser, mr_jinja_new_node(parser, NODE_CALL, node));
        else
            return node;
    }
}

jinja_node *mr_jinja_parse_filter(jinja_parser *parser, jinja_node *input)
{
    jinja_node *node = mr_jinja_new_node(parser, NODE_FILTER, input);
    node->name = mr_jinja_expect_name(parser);
    node->builtin = mr_jinja_find_filter(node->name);
    return parser_accept(parser, "(") ? parse_arguments(parser, node) : node;
}

/* A test takes one argument without parentheses: `n is divisibleby 3`. */
static bool begins_test_argument(const jinja_token *token)
{
    if (token->kind == TOKEN_NAME)
        return !token_is(token, "else") && !token_is(token, "or") && !token_is(token, "and");
    return token->kind == TOKEN_LITERAL || token_is(token, "[") || token_is(token, "{");
}

static jinja_node *parse_test(jinja_parser *parser, jinja_node *subject)
{
    bool negated = parser_accept(parser, "not");
    jinja_node *node = mr_jinja_new_node(parser, NODE_TEST, subject);
    node->name = mr_jinja_expect_name(parser);
    node->builtin = mr_jinja_find_test(node->name);
    if (parser_accept(parser, "("))
        parse_arguments(parser, node);
    else if (begins_test_argument(parser->token))
        node->items = parse_postfix(parser, mr_jinja_parse_primary(parser));
    return negated ? mr_jinja_new_node(parser, NODE_NOT, node) : node;
}

static jinja_node *parse_signed(jinja_parser *parser)
{
    bool minus = parser_accept(parser, "-");
    if (!minus && !parser_accept(parser, "+"))
        return parse_postfix(parser, mr_jinja_parse_primary(parser));
    jinja_node *node = mr_jinja_new_node(parser, NODE_SIGN, descend(parser, parse_signed));
    node->op = minus ? PY_SUBTRACT : PY_ADD;
    return node;
}

static jinja_node *parse_filtered(jinja_parser *parser)
{
    for (jinja_node *node = descend(parser, parse_signed);;) {
        if (parser_accept(parser, "|"))
            node = mr_jinja_parse_filter(parser, node);
        else if (parser_accept(parser, "is"))
            node = parse_test(parser, node);
        else if (parser_accept(parser, "("))
            node = parse_arguments(parser, mr_jinja_new_node(parser, NODE_CALL, node));
        else
            return node;
    }
}

static bool accept_operator(jinja_parser *parser, py_operator *op, py_operator first,
                            py_operator last)
{
    for (*op = first; *op <= last; ++*op)
        if (parser_accept(parser, mr_py_operator_symbol(*op))) return true;
    return false;
}

/* Unlike Python, Jinja groups even ** from the left. */
static jinja_node *parse_arithmetic(jinja_parser *parser, size_t level)
{
    static const struct {
        py_operator first, last;
    } levels[] = {
        {PY_ADD, PY_SUBTRACT},
        {PY_CONCATENATE, PY_CONCATENATE},
        {PY_MULTIPLY, PY_MODULO},
        {PY_POWER, PY_POWER},
    };
    if (level == MR_COUNT(levels)) return parse_filtered(parser);
    jinja_node *node = parse_arithmetic(parser, level + 1);
    for (py_operator op; accept_operator(parser, &op, levels[level].first, levels[level].last);) {
        node = mr_jinja_new_node(parser, NODE_BINARY, node);
        node->op = op;
        node->right = parse_arithmetic(parser, level + 1);
    }
    return node;
}

static bool accept_comparison(jinja_parser *parser, py_operator *op)
{
    if (!token_is(parser->token, "not") || !token_is(parser->token + 1, "in"))
        return accept_operator(parser, op, PY_EQUAL, PY_IN);
    parser->token += 2;
    *op = PY_NOT_IN;
    return true;
}

static jinja_node *parse_comparison(jinja_parser *parser)
{
    jinja_node *first = parse_arithmetic(parser, 0), *links = NULL, **end = &links;
    for (py_operator op; accept_comparison(parser, &op);) {
        jinja_node *link = mr_jinja_new_node(parser, NODE_BINARY, NULL);
        link->op = op;
        link->right = parse_arithmetic(parser, 0);
        end = node_append(end, link);
    }
    if (!links) return first;
    jinja_node *node = mr_jinja_new_node(parser, NODE_COMPARE, first);
    node->items = links;
    return node;
}

static jinja_node *parse_not(jinja_parser *parser)
{
    if (!parser_accept(parser, "not")) return parse_comparison(parser);
    return mr_jinja_new_node(parser, NODE_NOT, descend(parser, parse_not));
}

static jinja_node *parse_logic(jinja_parser *parser, const char *word, jinja_node_kind kind,
                               jinja_rule *operand)
{
    jinja_node *node = operand(parser);
    while (parser_accept(parser, word)) {
        node = mr_jinja_new_node(parser, kind, node);
        node->right = operand(parser);
    }
    return node;
}

static jinja_node *parse_and(jinja_parser *parser)
{
    return parse_logic(parser, "and", NODE_AND, parse_not);
}

jinja_node *mr_jinja_parse_unconditional(jinja_parser *parser)
{
    return parse_logic(parser, "or", NODE_OR, parse_and);
}

static jinja_node *parse_conditional(jinja_parser *parser)
{
    jinja_node *node = mr_jinja_parse_unconditional(parser);
    while (parser_accept(parser, "if")) {
        node = mr_jinja_new_node(parser, NODE_CONDITIONAL, node);
        node->test = mr_jinja_parse_unconditional(parser);
        if (parser_accept(parser, "else")) node->right = mr_jinja_parse_expression(parser);
    }
    return node;
}

jinja_node *mr_jinja_parse_expression(jinja_parser *parser)
{
    return descend(parser, parse_conditional);
}
