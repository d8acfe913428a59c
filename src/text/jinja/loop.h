/* The `loop` variable of a `for` statement, like Jinja2's LoopContext. */
#pragma once

#include "text/jinja/builtins/builtins.h"

/* In `for x in xs if test`, the items are filtered lazily, as by a Python generator, because the
 * test may read a namespace that the body changes. Reading loop.last or loop.length looks ahead, so
 * it resumes the filter through `accepts`. */
typedef struct jinja_loop {
    const struct jinja_node *node;
    struct jinja_scope *outer, *test_scope;
    bool (*accepts)(jinja_run *run, const struct jinja_loop *loop, py_value item);
    py_list source; /* the unfiltered items; empty if the loop has no `if` */
    size_t tested;  /* how many of `source` have been tested */
    py_list items;  /* the items accepted so far */
    size_t index;
    int depth;        /* of a recursive loop, from 0 */
    py_value changed; /* the arguments of the last loop.changed() */
} jinja_loop;

/* Whether the loop has an item at `index`. Filters only as many items as that takes. */
bool mr_jinja_loop_has_item(jinja_run *run, jinja_loop *loop, size_t index);

py_value mr_jinja_loop_attribute(jinja_run *run, py_value loop, py_text name); /* or PY_ABSENT */
