/* Finds a filter or a test by name. The filters and tests that take such a name as an argument
 * (map, select and their relatives) are here too, since they look it up at run time. */
#include "text/jinja/builtins/builtins.h"

/* The filter or test that argument `index` names, and the arguments after it. */
static const jinja_builtin *delegate(jinja_run *run, jinja_arguments *rest, const jinja_call *call,
                                     size_t index, bool is_test)
{
    *rest = *call->all;
    py_text name = mr_py_as_text(run, rest->positional.items[index]);
    rest->positional.items += index + 1;
    rest->positional.count -= index + 1;
    const jinja_builtin *builtin = is_test ? mr_jinja_find_test(name) : mr_jinja_find_filter(name);
    if (!builtin)
        jinja_unsupported(run, "the %s '%.*s' is not supported", is_test ? "test" : "filter",
                          PY_SHOW(name));
    return builtin;
}

static py_value map(jinja_run *run, const jinja_call *call)
{
    py_value result = mr_py_new_list(run, PY_GENERATOR, 0);
    if (!mr_py_truth(call->self)) return result;
    jinja_arguments rest;
    const jinja_builtin *filter =
        call->all->positional.count ? delegate(run, &rest, call, 0, false) : NULL;
    py_value path = mr_py_get(run, &call->all->named, py_word("attribute"));
    py_value fallback = mr_py_get(run, &call->all->named, py_word("default"));
    if (!filter && path.kind == PY_ABSENT) jinja_raise(run, "'map' needs a filter or an attribute");
    py_list items = mr_py_iterate(run, call->self);
    for (size_t i = 0; i < items.count; i++)
        mr_py_push(run, result.list,
                   filter ? mr_jinja_invoke(run, filter, items.items[i], &rest)
                          : mr_jinja_follow_path(run, items.items[i], path, fallback));
    return result;
}

enum { REJECT = 1, BY_ATTRIBUTE = 2 };

static py_value select_items(jinja_run *run, const jinja_call *call)
{
    py_value result = mr_py_new_list(run, PY_GENERATOR, 0);
    if (!mr_py_truth(call->self)) return result;
    const py_list *given = &call->all->positional;
    size_t n_paths = call->variant & BY_ATTRIBUTE ? 1 : 0;
    if (given->count < n_paths) jinja_raise(run, "selecting by attribute needs its name");
    jinja_arguments rest;
    const jinja_builtin *test =
        given->count > n_paths ? delegate(run, &rest, call, n_paths, true) : NULL;
    py_list items = mr_py_iterate(run, call->self);
    for (size_t i = 0; i < items.count; i++) {
        py_value verdict =
            n_paths ? mr_jinja_follow_path(run, items.items[i], given->items[0], py_none())
                    : items.items[i];
        if (test) verdict = mr_jinja_invoke(run, test, verdict, &rest);
        if (mr_py_truth(verdict) != (call->variant & REJECT))
            mr_py_push(run, result.list, items.items[i]);
    }
    return result;
}

static py_value names_builtin(jinja_run *run, const jinja_call *call)
{
    py_text name = mr_py_str(run, call->self);
    return py_bool(call->variant ? mr_jinja_find_test(name) : mr_jinja_find_filter(name));
}

const jinja_builtin *mr_jinja_find_filter(py_text name)
{
    static const jinja_builtin filters[] = {
        {"map", map, "*", 0},
        {"select", select_items, "*", 0},
        {"reject", select_items, "*", REJECT},
        {"selectattr", select_items, "*", BY_ATTRIBUTE},
        {"rejectattr", select_items, "*", BY_ATTRIBUTE | REJECT},
        {0},
    };
    const jinja_builtin *filter = mr_jinja_find(mr_jinja_value_filters, name);
    if (!filter) filter = mr_jinja_find(mr_jinja_text_filters, name);
    if (!filter) filter = mr_jinja_find(mr_jinja_list_filters, name);
    if (!filter) filter = mr_jinja_find(filters, name);
    return filter ? filter : mr_jinja_find(mr_jinja_web_filters, name);
}

const jinja_builtin *mr_jinja_find_test(py_text name)
{
    static const jinja_builtin tests[] = {
        {"filter", names_builtin, "", false}, {"test", names_builtin, "", true}, {0}};
    const jinja_builtin *test = mr_jinja_find(mr_jinja_tests, name);
    return test ? test : mr_jinja_find(tests, name);
}
