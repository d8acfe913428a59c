/* The abstract syntax tree. The comment on each kind of node shows which fields it uses; a field in
 * [brackets] may be NULL. */
#pragma once

#include "text/jinja/values/value.h"

typedef enum jinja_node_kind {
    NODE_LITERAL,     /* value */
    NODE_NAME,        /* name */
    NODE_LIST,        /* [items] */
    NODE_TUPLE,       /* [items] */
    NODE_DICT,        /* [items], keys and values by turns */
    NODE_ATTRIBUTE,   /* left.name */
    NODE_ITEM,        /* left[right] */
    NODE_SLICE,       /* left[items], which are start, stop and step */
    NODE_CALL,        /* left([items]) */
    NODE_FILTER,      /* [left] | name([items]); without `left` it filters a block's text */
    NODE_TEST,        /* left is name([items]) */
    NODE_KEYWORD,     /* name=[left], among arguments or parameters */
    NODE_SPREAD,      /* *left, among arguments */
    NODE_SPREAD_KEYS, /* **left */
    NODE_NOT,         /* not left */
    NODE_SIGN,        /* op left */
    NODE_BINARY,      /* left op right */
    NODE_COMPARE,     /* left, then items, each of which is `op right` */
    NODE_AND,         /* left and right */
    NODE_OR,          /* left or right */
    NODE_CONDITIONAL, /* left if test else [right] */

    NODE_PRINT, /* left */
    NODE_IF,    /* if test [body] else [otherwise] */
    NODE_FOR,   /* for left in right if [test] [body] else [otherwise] */
    NODE_SET,   /* set left = right */
    NODE_BLOCK, /* [body] in its own scope, through the filters [left]: an expression */
    NODE_WITH,  /* with [items], each a NODE_SET, [body] */
    NODE_MACRO, /* macro name([items]) [body]: an expression */
    NODE_BREAK,
    NODE_CONTINUE,
} jinja_node_kind;

/* The implicit parameters that a macro has because its body names them. */
enum { USES_CALLER = 1, USES_VARARGS = 2, USES_KWARGS = 4 };

typedef struct jinja_node {
    jinja_node_kind kind;
    int line;
    py_operator op;
    int uses;       /* NODE_MACRO */
    bool recursive; /* NODE_FOR */
    py_text name;
    py_value value;
    const struct jinja_builtin *builtin; /* the filter or test; NULL if we have none so named */
    struct jinja_node *left, *right, *test, *items, *body, *otherwise;
    struct jinja_node *next; /* in items or in a body */
} jinja_node;

/* The template's statements, or NULL if it has none. They do not point into `source`. */
const jinja_node *mr_jinja_parse(jinja_run *run, py_text source);

/* Runs a template's statements with these global variables, and writes its output to `out`. */
void mr_jinja_interpret(py_writer *out, const jinja_node *statements, py_dict variables);
