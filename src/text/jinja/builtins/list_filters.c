/* Sequence filters, such as join, sort and groupby. map and select are in registry.c. */
#include <stdlib.h>

#include "text/jinja/builtins/builtins.h"
#include "text/jinja/values/unicode.h"

py_value mr_jinja_follow_path(jinja_run *run, py_value item, py_value path, py_value fallback)
{
    if (!py_given(path)) return item;
    if (path.kind != PY_STRING) return mr_py_item(run, item, path);
    for (size_t start = 0, end; start <= path.text.length; start = end + 1) {
        end = mr_py_find(run, path.text, py_text_of("."), start);
        if (end == PY_NOT_FOUND) end = path.text.length;
        py_text step = py_span(path.text, start, end);
        bool is_index = step.length && mr_py_skip(run, step, 0, PY_DECIMAL) == step.length;
        item = mr_py_item(run, item,
                          is_index ? py_int(strtoll(mr_py_c_string(run, step), NULL, 10))
                                   : py_string(step));
        if (item.kind == PY_UNDEFINED && py_given(fallback)) item = fallback;
    }
    return item;
}

static py_value pick(jinja_run *run, py_value item, py_value path)
{
    return mr_jinja_follow_path(run, item, path, py_none());
}

static py_value fold(jinja_run *run, py_value key, py_value case_sensitive)
{
    if (key.kind != PY_STRING || mr_py_truth(case_sensitive)) return key;
    return py_string(mr_py_change_case(run, key.text, PY_LOWER));
}

static py_value length(jinja_run *run, const jinja_call *call)
{
    return py_int((int64_t)mr_py_length(run, call->self));
}

static py_value list(jinja_run *run, const jinja_call *call)
{
    py_list items = mr_py_iterate(run, call->self);
    return mr_py_copy_list(run, PY_LIST, &items);
}

static py_value first(jinja_run *run, const jinja_call *call)
{
    py_list items = mr_py_iterate(run, call->self);
    if (!items.count) return py_undefined(py_text_of("the first item"));
    if (call->self.kind == PY_GENERATOR) /* keeps the others */
        *call->self.list = (py_list){.items = items.items + 1, .count = items.count - 1};
    return items.items[0];
}

static py_value last(jinja_run *run, const jinja_call *call)
{
    py_list items = mr_py_iterate(run, call->self);
    return items.count ? items.items[items.count - 1] : py_undefined(py_text_of("the last item"));
}

static py_value reverse(jinja_run *run, const jinja_call *call)
{
    if (call->self.kind == PY_STRING)
        return mr_py_slice(run, call->self, py_none(), py_none(), py_int(-1));
    py_value reversed = list(run, call);
    mr_py_reverse(reversed.list);
    if (call->self.kind != PY_GENERATOR) reversed.kind = PY_GENERATOR;
    return reversed;
}

static py_value dict_items(jinja_run *run, const jinja_call *call)
{
    if (call->self.kind == PY_UNDEFINED) return mr_py_new_list(run, PY_GENERATOR, 0);
    if (call->self.kind != PY_DICT) mr_py_type_error(run, call->self, "a dict");
    return mr_py_pairs(run, PY_GENERATOR, call->self.dict);
}

static py_value join(jinja_run *run, const jinja_call *call)
{
    py_list *items = list(run, call).list;
    for (size_t i = 0; i < items->count; i++)
        items->items[i] = py_string(mr_py_str(run, pick(run, items->items[i], call->arg[1])));
    return py_string(mr_py_join(run, mr_py_str(run, py_or(call->arg[0], py_word(""))), items));
}

static py_value sum(jinja_run *run, const jinja_call *call)
{
    py_list items = mr_py_iterate(run, call->self);
    py_value total = py_or(call->arg[1], py_int(0));
    for (size_t i = 0; i < items.count; i++)
        total = mr_py_operate(run, PY_ADD, total, pick(run, items.items[i], call->arg[0]));
    return total;
}

static py_value unique(jinja_run *run, const jinja_call *call)
{
    py_list items = mr_py_iterate(run, call->self);
    py_value result = mr_py_new_list(run, PY_GENERATOR, 0);
    py_dict seen = {0};
    for (size_t i = 0; i < items.count; i++) {
        mr_py_set(run, &seen, fold(run, pick(run, items.items[i], call->arg[1]), call->arg[0]),
                  py_none());
        if (seen.count > result.list->count) mr_py_push(run, result.list, items.items[i]);
    }
    return result;
}

/* ---- Ordering -------------------------------------------------------------------------------- */

/* min and max. The variant is the comparison that an item must win against the best so far. */
static py_value extreme(jinja_run *run, const jinja_call *call)
{
    py_list items = mr_py_iterate(run, call->self);
    py_entry best = {.value = py_undefined(py_text_of("the extreme of no items"))};
    for (size_t i = 0; i < items.count; i++) {
        py_value key = fold(run, pick(run, items.items[i], call->arg[1]), call->arg[0]);
        if (!i || mr_py_truth(mr_py_operate(run, call->variant, key, best.key)))
            best = (py_entry){key, items.items[i]};
    }
    return best.value;
}

/* The values at several paths with commas between them, as a tuple to sort by. */
static py_value sort_key(jinja_run *run, py_value item, py_value paths, py_value fallback,
                         py_value case_sensitive)
{
    py_value key = mr_py_new_list(run, PY_TUPLE, 1);
    for (size_t comma; paths.kind == PY_STRING &&
                       (comma = mr_py_find(run, paths.text, py_text_of(","), 0)) != PY_NOT_FOUND;) {
        py_value part =
            mr_jinja_follow_path(run, item, py_string(py_span(paths.text, 0, comma)), fallback);
        mr_py_push(run, key.list, fold(run, part, case_sensitive));
        paths.text = py_span(paths.text, comma + 1, paths.text.length);
    }
    mr_py_push(run, key.list,
               fold(run, mr_jinja_follow_path(run, item, paths, fallback), case_sensitive));
    return key;
}

static py_dict sort_entries(jinja_run *run, py_value iterable, py_value paths, py_value fallback,
                            py_value case_sensitive, bool backwards)
{
    py_list items = mr_py_iterate(run, iterable);
    py_entry *entries = mr_jinja_alloc(run, items.count, sizeof *entries);
    for (size_t i = 0; i < items.count; i++)
        entries[i] = (py_entry){sort_key(run, items.items[i], paths, fallback, case_sensitive),
                                items.items[i]};
    mr_py_sort(run, entries, items.count, backwards);
    return (py_dict){.entries = entries, .count = items.count};
}

static py_value values_of(jinja_run *run, py_dict sorted)
{
    py_value result = mr_py_new_list(run, PY_LIST, sorted.count);
    for (size_t i = 0; i < sorted.count; i++) mr_py_push(run, result.list, sorted.entries[i].value);
    return result;
}

static py_value sort(jinja_run *run, const jinja_call *call)
{
    return values_of(run, sort_entries(run, call->self, call->arg[2], py_none(), call->arg[1],
                                       mr_py_truth(call->arg[0])));
}

static py_value dict_sort(jinja_run *run, const jinja_call *call)
{
    if (call->self.kind != PY_DICT) mr_py_type_error(run, call->self, "a dict");
    py_text by = mr_py_as_text(run, py_or(call->arg[1], py_word("key")));
    if (!py_is(by, "key") && !py_is(by, "value"))
        jinja_raise(run, "'dictsort' sorts by 'key' or 'value'");
    return values_of(run, sort_entries(run, mr_py_pairs(run, PY_LIST, call->self.dict),
                                       py_int(py_is(by, "value")), py_none(), call->arg[0],
                                       mr_py_truth(call->arg[2])));
}

static py_value group_by(jinja_run *run, const jinja_call *call)
{
    py_dict sorted = sort_entries(run, call->self, call->arg[0], call->arg[1], call->arg[2], false);
    py_value groups = mr_py_new_list(run, PY_LIST, 0);
    for (size_t i = 0; i < sorted.count;) {
        const py_entry *leader = &sorted.entries[i];
        py_value members = mr_py_new_list(run, PY_LIST, 0);
        do mr_py_push(run, members.list, sorted.entries[i++].value);
        while (i < sorted.count && mr_py_equal(run, sorted.entries[i].key, leader->key));
        py_value group = mr_py_pair(
            run, mr_jinja_follow_path(run, leader->value, call->arg[0], call->arg[1]), members);
        group.list->label = "group";
        mr_py_push(run, groups.list, group);
    }
    return groups;
}

/* ---- Rows and columns ------------------------------------------------------------------------ */

/* Moves up to `count` items off the front of `items` into a new list, filled out to `width`. */
static py_value take_row(jinja_run *run, py_list *items, int64_t count, int64_t width,
                         py_value fill)
{
    py_value row = mr_py_new_list(run, PY_LIST, 0);
    for (; count > 0 && items->count; count--, items->count--)
        mr_py_push(run, row.list, *items->items++);
    while (py_given(fill) && (int64_t)row.list->count < width) mr_py_push(run, row.list, fill);
    return row;
}

static int64_t positive_count(jinja_run *run, py_value count)
{
    if (mr_py_as_integer(run, count) < 1) jinja_raise(run, "the count must be positive");
    return count.integer;
}

static py_value batch(jinja_run *run, const jinja_call *call)
{
    int64_t width = positive_count(run, call->arg[0]);
    py_value rows = mr_py_new_list(run, PY_GENERATOR, 0);
    for (py_list items = mr_py_iterate(run, call->self); items.count;)
        mr_py_push(run, rows.list, take_row(run, &items, width, width, call->arg[1]));
    return rows;
}

static py_value slice(jinja_run *run, const jinja_call *call)
{
    py_list items = mr_py_iterate(run, call->self);
    int64_t count = positive_count(run, call->arg[0]);
    int64_t each = (int64_t)items.count / count, longer = (int64_t)items.count % count;
    py_value columns = mr_py_new_list(run, PY_GENERATOR, count);
    for (int64_t i = 0; i < count; i++)
        mr_py_push(run, columns.list,
                   take_row(run, &items, each + (i < longer), each + 1, call->arg[1]));
    return columns;
}

const jinja_builtin mr_jinja_list_filters[] = {
    {"length", length, "", 0},
    {"count", length, "", 0},
    {"list", list, "", 0},
    {"first", first, "", 0},
    {"last", last, "", 0},
    {"reverse", reverse, "", 0},
    {"items", dict_items, "", 0},
    {"join", join, "d? attribute?", 0},
    {"sum", sum, "attribute? start?", 0},
    {"unique", unique, "case_sensitive? attribute?", 0},
    {"min", extreme, "case_sensitive? attribute?", PY_LESS},
    {"max", extreme, "case_sensitive? attribute?", PY_GREATER},
    {"sort", sort, "reverse? case_sensitive? attribute?", 0},
    {"dictsort", dict_sort, "case_sensitive? by? reverse?", 0},
    {"groupby", group_by, "attribute default? case_sensitive?", 0},
    {"batch", batch, "linecount fill_with?", 0},
    {"slice", slice, "slices fill_with?", 0},
    {0},
};
