/* The statement parser. Some statements are desugared: a macro definition becomes a `set` of a
 * macro value, and a call block prints a call with an extra `caller` argument. */
#include "text/jinja/parser.h"

static jinja_node *parse_statements(jinja_parser *parser);

static void close_tag(jinja_parser *parser)
{
    if (parser->token->kind != TOKEN_CLOSE) mr_jinja_unexpected(parser, "the end of the tag");
    parser->token++;
}

/* Reads from the end of an opening tag into the tag that ends its body. */
static jinja_node *parse_body(jinja_parser *parser)
{
    parser_accept(parser, ":");
    close_tag(parser);
    return parse_statements(parser);
}

static void expect_end(jinja_parser *parser, const jinja_node *opener, const char *end)
{
    if (parser->token->kind != TOKEN_END) {
        mr_jinja_expect(parser, end);
        return;
    }
    parser->run->line = opener->line;
    jinja_malformed(parser->run, "'%s' has no '%s'", end + strlen("end"), end);
}

/* The body of a macro or a captured block, which `break` and `continue` cannot leave. */
static void parse_closed_body(jinja_parser *parser, jinja_node *node, const char *end)
{
    bool in_loop = parser->in_loop;
    parser->in_loop = false;
    node->body = parse_body(parser);
    parser->in_loop = in_loop;
    expect_end(parser, node, end);
}

static void check_target(jinja_parser *parser, const jinja_node *target)
{
    if (target->kind != NODE_NAME && target->kind != NODE_TUPLE && target->kind != NODE_ATTRIBUTE)
        jinja_malformed(parser->run, "only names can be assigned to");
    for (const jinja_node *item = target->items; item; item = item->next)
        check_target(parser, item);
}

static jinja_node *parse_target(jinja_parser *parser)
{
    jinja_node *target = mr_jinja_parse_primary(parser);
    if (target->kind == NODE_NAME && parser_accept(parser, ".")) {
        target = mr_jinja_new_node(parser, NODE_ATTRIBUTE, target);
        target->name = mr_jinja_expect_name(parser);
    }
    check_target(parser, target);
    return target;
}

static jinja_node *parse_if(jinja_parser *parser)
{
    jinja_node *first = NULL, **branch = &first;
    do {
        jinja_node *node = *branch = mr_jinja_new_node(parser, NODE_IF, NULL);
        node->test = mr_jinja_parse_tuple(parser, mr_jinja_parse_unconditional);
        node->body = parse_body(parser);
        branch = &node->otherwise;
    } while (parser_accept(parser, "elif"));
    if (parser_accept(parser, "else")) *branch = parse_body(parser);
    expect_end(parser, first, "endif");
    return first;
}

static jinja_node *parse_for(jinja_parser *parser)
{
    jinja_node *node =
        mr_jinja_new_node(parser, NODE_FOR, mr_jinja_parse_tuple(parser, parse_target));
    mr_jinja_expect(parser, "in");
    node->right = mr_jinja_parse_tuple(parser, mr_jinja_parse_unconditional);
    if (parser_accept(parser, "if")) node->test = mr_jinja_parse_expression(parser);
    node->recursive = parser_accept(parser, "recursive");
    bool in_loop = parser->in_loop;
    parser->in_loop = true;
    node->body = parse_body(parser);
    parser->in_loop = in_loop;
    if (parser_accept(parser, "else")) node->otherwise = parse_body(parser);
    expect_end(parser, node, "endfor");
    return node;
}

static jinja_node *parse_block(jinja_parser *parser, jinja_node *filters, const char *end)
{
    while (parser_accept(parser, "|")) filters = mr_jinja_parse_filter(parser, filters);
    jinja_node *node = mr_jinja_new_node(parser, NODE_BLOCK, filters);
    parse_closed_body(parser, node, end);
    return node;
}

static jinja_node *parse_set(jinja_parser *parser)
{
    jinja_node *node =
        mr_jinja_new_node(parser, NODE_SET, mr_jinja_parse_tuple(parser, parse_target));
    node->right = parser_accept(parser, "=")
                      ? mr_jinja_parse_tuple(parser, mr_jinja_parse_expression)
                      : parse_block(parser, NULL, "endset");
    return node;
}

static jinja_node *parse_filter_block(jinja_parser *parser)
{
    return mr_jinja_new_node(parser, NODE_PRINT,
                             parse_block(parser, mr_jinja_parse_filter(parser, NULL), "endfilter"));
}

/* transformers' {% generation %} block. It marks the assistant's text for training masks, so here
 * it only prints its body. */
static jinja_node *parse_generation(jinja_parser *parser)
{
    return mr_jinja_new_node(parser, NODE_PRINT, parse_block(parser, NULL, "endgeneration"));
}

static jinja_node *parse_with(jinja_parser *parser)
{
    jinja_node *node = mr_jinja_new_node(parser, NODE_WITH, NULL), **end = &node->items;
    while (parser->token->kind != TOKEN_CLOSE) {
        if (node->items) mr_jinja_expect(parser, ",");
        jinja_node *set =
            mr_jinja_new_node(parser, NODE_SET, mr_jinja_parse_tuple(parser, parse_target));
        mr_jinja_expect(parser, "=");
        set->right = mr_jinja_parse_expression(parser);
        end = node_append(end, set);
    }
    node->body = parse_body(parser);
    expect_end(parser, node, "endwith");
    return node;
}

/* After the opening parenthesis. */
static void parse_parameters(jinja_parser *parser, jinja_node *macro)
{
    for (jinja_node **end = &macro->items; mr_jinja_more_items(parser, !macro->items, ")");) {
        jinja_node *parameter = mr_jinja_new_node(parser, NODE_KEYWORD, NULL);
        parameter->name = mr_jinja_expect_name(parser);
        if (parser_accept(parser, "=")) parameter->left = mr_jinja_parse_expression(parser);
        end = node_append(end, parameter);
    }
}

static void parse_macro_body(jinja_parser *parser, jinja_node *macro, const char *end)
{
    int outer_uses = parser->uses;
    parser->uses = 0;
    parse_closed_body(parser, macro, end);
    macro->uses = parser->uses;
    parser->uses |= outer_uses;
}

static jinja_node *parse_macro(jinja_parser *parser)
{
    jinja_node *node =
        mr_jinja_new_node(parser, NODE_SET, mr_jinja_new_node(parser, NODE_NAME, NULL));
    jinja_node *macro = node->right = mr_jinja_new_node(parser, NODE_MACRO, NULL);
    macro->name = node->left->name = mr_jinja_expect_name(parser);
    mr_jinja_expect(parser, "(");
    parse_parameters(parser, macro);
    parse_macro_body(parser, macro, "endmacro");
    return node;
}

static jinja_node *parse_call_block(jinja_parser *parser)
{
    jinja_node *caller = mr_jinja_new_node(parser, NODE_MACRO, NULL);
    jinja_node *argument = mr_jinja_new_node(parser, NODE_KEYWORD, caller);
    argument->name = caller->name = py_text_of("caller");
    if (parser_accept(parser, "(")) parse_parameters(parser, caller);
    jinja_node *call = mr_jinja_parse_expression(parser);
    if (call->kind != NODE_CALL) jinja_malformed(parser->run, "'call' needs a call to a macro");
    argument->next = call->items;
    call->items = argument;
    parse_macro_body(parser, caller, "endcall");
    return mr_jinja_new_node(parser, NODE_PRINT, call);
}

static jinja_node *parse_print(jinja_parser *parser)
{
    return mr_jinja_new_node(parser, NODE_PRINT,
                             mr_jinja_parse_tuple(parser, mr_jinja_parse_expression));
}

static jinja_node *parse_loop_control(jinja_parser *parser)
{
    const jinja_token *word = parser->token - 1;
    jinja_node *node =
        mr_jinja_new_node(parser, token_is(word, "break") ? NODE_BREAK : NODE_CONTINUE, NULL);
    if (!parser->in_loop)
        jinja_unsupported(parser->run, "'%.*s' is supported only directly inside a loop",
                          PY_SHOW(word->text));
    return node;
}

static jinja_node *parse_tag(jinja_parser *parser)
{
    static const struct {
        const char *word;
        jinja_rule *rule;
    } tags[] = {
        {"if", parse_if},
        {"for", parse_for},
        {"set", parse_set},
        {"macro", parse_macro},
        {"call", parse_call_block},
        {"filter", parse_filter_block},
        {"with", parse_with},
        {"print", parse_print},
        {"generation", parse_generation},
        {"break", parse_loop_control},
        {"continue", parse_loop_control},
    };
    for (size_t i = 0; i < MR_COUNT(tags); i++)
        if (parser_accept(parser, tags[i].word)) return tags[i].rule(parser);
    parser->run->line = parser->token->line;
    py_text word = mr_jinja_expect_name(parser);
    jinja_unsupported(parser->run, "the tag '%.*s' is not supported", PY_SHOW(word));
}

static bool ends_body(const jinja_token *token)
{
    return token_is(token, "else") || token_is(token, "elif") ||
           (token->kind == TOKEN_NAME && py_starts(token->text, py_text_of("end")));
}

/* Stops at the end of the template, or at the word of a tag that ends a body. */
static jinja_node *parse_statements(jinja_parser *parser)
{
    jinja_node *first = NULL, **end = &first;
    mr_jinja_enter(parser->run);
    while (parser->token->kind != TOKEN_END) {
        const jinja_token *token = parser->token++;
        if (token->kind == TOKEN_STATEMENT && ends_body(parser->token)) break;
        if (token->kind == TOKEN_TEXT) {
            jinja_node *text = mr_jinja_new_node(parser, NODE_LITERAL, NULL);
            text->value = py_string(token->text);
            end = node_append(end, mr_jinja_new_node(parser, NODE_PRINT, text));
        } else {
            end = node_append(end,
                              token->kind == TOKEN_PRINT ? parse_print(parser) : parse_tag(parser));
            close_tag(parser);
        }
    }
    jinja_leave(parser->run);
    return first;
}

const jinja_node *mr_jinja_parse(jinja_run *run, py_text source)
{
    jinja_parser parser = {.run = run, .token = mr_jinja_lex(run, source)};
    const jinja_node *statements = parse_statements(&parser);
    if (parser.token->kind != TOKEN_END) mr_jinja_unexpected(&parser, "a statement");
    return statements;
}
