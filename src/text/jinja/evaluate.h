/* Running a parsed template. */
#pragma once

#include "text/jinja/builtins.h"
#include "text/jinja/tree.h"

/* Loops, macros and blocks have variables of their own; `if` does not. */
typedef struct jinja_scope {
    py_dict variables;
    struct jinja_scope *parent;
} jinja_scope;

typedef enum jinja_flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } jinja_flow;

/* evaluate.c */
py_value mr_jinja_evaluate(jinja_run *run, jinja_scope *scope, const jinja_node *node);

/* execute.c */
jinja_scope *mr_jinja_new_scope(jinja_run *run, jinja_scope *parent);
void mr_jinja_assign(jinja_run *run, jinja_scope *scope, const jinja_node *target, py_value value);
jinja_flow mr_jinja_execute(py_writer *out, jinja_scope *scope, const jinja_node *statements);
py_value mr_jinja_capture(jinja_run *run, jinja_scope *scope, const jinja_node *statements);
py_value mr_jinja_call_macro(jinja_run *run, py_value macro, const jinja_arguments *arguments);

/* loop.c */
jinja_flow mr_jinja_run_loop(py_writer *out, jinja_scope *scope, const jinja_node *node);
py_value mr_jinja_recurse(jinja_run *run, py_value loop, const jinja_arguments *arguments);
py_value mr_jinja_loop_attribute(jinja_run *run, py_value loop, py_text name); /* or PY_ABSENT */
