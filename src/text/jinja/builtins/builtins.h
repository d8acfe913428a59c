/* Built-in filters, tests, methods and global functions: tables of C functions with one
 * signature. */
#pragma once

#include "text/jinja/values/value.h"

#define JINJA_MAX_PARAMETERS 4

typedef struct jinja_arguments {
    py_list positional;
    py_dict named;
} jinja_arguments;

typedef struct jinja_call {
    py_value self;                      /* what is filtered or tested, or whose method this is */
    py_value arg[JINJA_MAX_PARAMETERS]; /* by parameter; PY_ABSENT where left out */
    const jinja_arguments *all;
    int variant;
    bool trusted; /* all inputs are trusted, so mr_jinja_invoke() trusts the result */
} jinja_call;

/* A table of these ends with a zeroed one. */
typedef struct jinja_builtin {
    const char *name;
    py_value (*function)(jinja_run *run, const jinja_call *call);
    const char *parameters; /* such as "old new count?", or "*" for a function that reads `all` */
    int variant;            /* tells apart the names that share a function */
} jinja_builtin;

extern const jinja_builtin mr_jinja_value_filters[], mr_jinja_text_filters[];
extern const jinja_builtin mr_jinja_list_filters[], mr_jinja_web_filters[];
extern const jinja_builtin mr_jinja_string_methods[], mr_jinja_tests[];

/* These give NULL for an unknown name. */
const jinja_builtin *mr_jinja_find(const jinja_builtin *table, py_text name);
const jinja_builtin *mr_jinja_find_filter(py_text name);
const jinja_builtin *mr_jinja_find_test(py_text name);

/* These give PY_ABSENT for a name that they lack, or for a NULL `method`. */
py_value mr_jinja_global(py_text name);
py_value mr_jinja_method(jinja_run *run, py_value self, py_text name);
py_value mr_jinja_bind(jinja_run *run, const jinja_builtin *method, py_value self);

/* Whether this names a list or dict method that the immutable sandbox forbids, such as append. */
bool mr_jinja_is_mutator(py_text name);

py_value mr_jinja_invoke(jinja_run *run, const jinja_builtin *builtin, py_value self,
                         const jinja_arguments *arguments);

/* Python's str.splitlines(), which filters use too. */
py_value mr_py_split_lines(jinja_run *run, py_text text, bool keep_ends);

/* Follows an attribute path such as "function.name" or "0" from `item`. `fallback`, if given,
 * replaces an undefined result. */
py_value mr_jinja_follow_path(jinja_run *run, py_value item, py_value path, py_value fallback);
