/* State and helpers shared by the expression parser and the statement parser. */
#pragma once

#include "text/jinja/ast.h"
#include "text/jinja/lexer.h"

typedef struct jinja_parser {
    jinja_run *run;
    const jinja_token *token; /* the next one */
    int uses;                 /* USES_ flags of the macro being parsed */
    bool in_loop;
} jinja_parser;

static inline bool token_is(const jinja_token *token, const char *word)
{
    return (token->kind == TOKEN_NAME || token->kind == TOKEN_SYMBOL) && py_is(token->text, word);
}

static inline bool parser_accept(jinja_parser *parser, const char *word)
{
    if (!token_is(parser->token, word)) return false;
    parser->token++;
    return true;
}

/* Puts `node` at the end of a chain, and gives the new end. */
static inline jinja_node **node_append(jinja_node **end, jinja_node *node)
{
    *end = node;
    return &node->next;
}

_Noreturn void mr_jinja_unexpected(jinja_parser *parser, const char *wanted);
void mr_jinja_expect(jinja_parser *parser, const char *word);
py_text mr_jinja_expect_name(jinja_parser *parser);
jinja_node *mr_jinja_new_node(jinja_parser *parser, jinja_node_kind kind, jinja_node *left);

/* Between the items of a list that `close` ends: takes a comma or `close`, and says whether an
 * item follows. */
bool mr_jinja_more_items(jinja_parser *parser, bool first, const char *close);

typedef jinja_node *jinja_rule(jinja_parser *parser);

jinja_node *mr_jinja_parse_expression(jinja_parser *parser);
jinja_node *mr_jinja_parse_unconditional(jinja_parser *parser); /* stops before `if` */
jinja_node *mr_jinja_parse_primary(jinja_parser *parser);

/* One item, or a tuple of several that has no parentheses. */
jinja_node *mr_jinja_parse_tuple(jinja_parser *parser, jinja_rule *item);

/* What follows a `|`. */
jinja_node *mr_jinja_parse_filter(jinja_parser *parser, jinja_node *input);
