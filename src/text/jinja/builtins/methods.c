/* The methods of lists and dicts, and method lookup by the type of a value. */
#include "text/jinja/builtins/builtins.h"

static py_value list_count(jinja_run *run, const jinja_call *call)
{
    int64_t count = 0;
    for (size_t i = 0; i < call->self.list->count; i++)
        count += mr_py_equal(run, call->self.list->items[i], call->arg[0]);
    return py_int(count);
}

static py_value list_index(jinja_run *run, const jinja_call *call)
{
    const py_list *part = mr_py_slice(run, call->self, call->arg[1], call->arg[2], py_none()).list;
    for (size_t i = 0; i < part->count; i++)
        if (mr_py_equal(run, part->items[i], call->arg[0]))
            return py_int(part->items + i - call->self.list->items);
    jinja_raise(run, "'index' did not find its argument");
}

/* Nothing can change a list or a dict, so it is as good as its copy. */
static py_value copy(jinja_run *run, const jinja_call *call)
{
    (void)run;
    return call->self;
}

static py_value dict_get(jinja_run *run, const jinja_call *call)
{
    return py_or(mr_py_get(run, call->self.dict, call->arg[0]), py_or(call->arg[1], py_none()));
}

static py_value dict_items(jinja_run *run, const jinja_call *call)
{
    py_value view = mr_py_pairs(run, PY_VIEW, call->self.dict);
    view.list->label = "dict_items";
    return view;
}

enum { KEYS, VALUES };

static py_value dict_side(jinja_run *run, const jinja_call *call)
{
    const py_dict *dict = call->self.dict;
    py_value view = mr_py_new_list(run, PY_VIEW, dict->count);
    view.list->label = call->variant == KEYS ? "dict_keys" : "dict_values";
    for (size_t i = 0; i < dict->count; i++)
        mr_py_push(run, view.list,
                   call->variant == KEYS ? dict->entries[i].key : dict->entries[i].value);
    return view;
}

/* A row without a function is a method that the sandbox forbids. As in Jinja2, its name still
 * shadows an item of the same name. */
static const jinja_builtin list_methods[] = {
    {"count", list_count, "value", 0},
    {"index", list_index, "value start? stop?", 0},
    {"copy", copy, "", 0},
    {.name = "append"},
    {.name = "extend"},
    {.name = "insert"},
    {.name = "remove"},
    {.name = "reverse"},
    {.name = "sort"},
    {0},
};

static const jinja_builtin dict_methods[] = {
    {"get", dict_get, "key default?", 0},
    {"items", dict_items, "", 0},
    {"keys", dict_side, "", KEYS},
    {"values", dict_side, "", VALUES},
    {"copy", copy, "", 0},
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
    {0},
};

bool mr_jinja_is_mutator(py_text name)
{
    const jinja_builtin *method = mr_jinja_find(list_methods, name);
    if (!method) method = mr_jinja_find(dict_methods, name);
    return method && !method->function;
}

py_value mr_jinja_method(jinja_run *run, py_value self, py_text name)
{
    const jinja_builtin *method = NULL;
    if (self.kind == PY_STRING) method = mr_jinja_find(mr_jinja_string_methods, name);
    if (self.kind == PY_DICT) method = mr_jinja_find(dict_methods, name);
    if (py_is_indexed(self)) method = mr_jinja_find(list_methods, name);
    return method && !method->function ? py_undefined(name) : mr_jinja_bind(run, method, self);
}
