/* Filters, tests, methods and global functions: tables of C functions, all called alike. */
#pragma once

#include "text/jinja/value.h"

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
    bool trusted; /* every input is the template's own, so mr_jinja_invoke() makes the result so */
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

/* These give NULL for a name that they lack. */
const jinja_builtin *mr_jinja_find(const jinja_builtin *table, py_text name);
const jinja_builtin *mr_jinja_find_filter(py_text name);
const jinja_builtin *mr_jinja_find_test(py_text name);

/* And these PY_ABSENT. */
py_value mr_jinja_global(py_text name);
py_value mr_jinja_method(jinja_run *run, py_value self, py_text name);
py_value mr_jinja_bind(jinja_run *run, const jinja_builtin *method, py_value self);

/* Whether this names one of the methods of lists and dicts that the sandbox withholds. */
bool mr_jinja_is_mutator(py_text name);

py_value mr_jinja_invoke(jinja_run *run, const jinja_builtin *builtin, py_value self,
                         const jinja_arguments *arguments);

/* Of the methods of strings, those that others build on. */
py_value mr_py_split_lines(jinja_run *run, py_text text, bool keep_ends);

/* Follows an attribute path such as "function.name" or "0" from `item`. `fallback`, if given,
 * replaces an undefined result. */
py_value mr_jinja_follow_path(jinja_run *run, py_value item, py_value path, py_value fallback);
