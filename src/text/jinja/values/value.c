/* Constructs and converts values, and implements truthiness and iteration. */
#include "text/jinja/values/value.h"

#include <math.h>

#include "text/jinja/values/unicode.h"

py_value mr_py_new_list(jinja_run *run, py_kind kind, size_t capacity)
{
    py_list *list = mr_jinja_alloc(run, 1, sizeof *list);
    list->items = mr_jinja_alloc(run, capacity, sizeof *list->items);
    list->capacity = capacity;
    return (py_value){.kind = kind, .list = list};
}

py_value mr_py_copy_list(jinja_run *run, py_kind kind, const py_list *items)
{
    py_value copy = mr_py_new_list(run, kind, items->count);
    for (size_t i = 0; i < items->count; i++) mr_py_push(run, copy.list, items->items[i]);
    return copy;
}

py_value mr_py_pair(jinja_run *run, py_value first, py_value second)
{
    return mr_py_copy_list(run, PY_TUPLE,
                           &(py_list){.items = (py_value[]){first, second}, .count = 2});
}

void mr_py_push(jinja_run *run, py_list *list, py_value item)
{
    list->items = mr_jinja_grow(run, list->items, list->count, &list->capacity, sizeof item);
    list->items[list->count++] = item;
}

void mr_py_reverse(py_list *list)
{
    for (size_t i = 0; i < list->count / 2; i++) {
        py_value item = list->items[i];
        list->items[i] = list->items[list->count - 1 - i];
        list->items[list->count - 1 - i] = item;
    }
}

py_value mr_py_new_dict(jinja_run *run, py_kind kind)
{
    return (py_value){.kind = kind, .dict = mr_jinja_alloc(run, 1, sizeof(py_dict))};
}

void mr_py_add_entry(jinja_run *run, py_dict *dict, py_entry entry)
{
    dict->entries = mr_jinja_grow(run, dict->entries, dict->count, &dict->capacity, sizeof entry);
    dict->entries[dict->count++] = entry;
}

py_value mr_py_pairs(jinja_run *run, py_kind kind, const py_dict *dict)
{
    py_value pairs = mr_py_new_list(run, kind, dict->count);
    for (size_t i = 0; i < dict->count; i++)
        mr_py_push(run, pairs.list, mr_py_pair(run, dict->entries[i].key, dict->entries[i].value));
    return pairs;
}

bool mr_py_items_are_trusted(const py_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        if (!py_is_trusted(list->items[i])) return false;
    return true;
}

bool mr_py_entries_are_trusted(const py_dict *dict)
{
    for (size_t i = 0; i < dict->count; i++)
        if (!py_is_trusted(dict->entries[i].key) || !py_is_trusted(dict->entries[i].value))
            return false;
    return true;
}

static bool is_listed(const json_t *node, const json_t *trusted)
{
    for (size_t i = 0; i < json_array_size(trusted); i++)
        if (json_array_get(trusted, i) == node) return true;
    return false;
}

static py_value from_json_string(const json_t *string, const json_t *trusted)
{
    py_text text = {.data = json_string_value(string), .length = json_string_length(string)};
    return py_trust_if(is_listed(string, trusted), py_string(text));
}

static py_value from_json_array(jinja_run *run, const json_t *array, const json_t *trusted)
{
    if (is_listed(json_array_get(array, 0), trusted)) {
        py_writer joined = {.run = run};
        for (size_t i = 0; i < json_array_size(array); i++)
            mr_py_write(&joined, from_json_string(json_array_get(array, i), trusted).text);
        return py_string(py_written(&joined));
    }
    py_value list = mr_py_new_list(run, PY_LIST, json_array_size(array));
    for (size_t i = 0; i < json_array_size(array); i++)
        mr_py_push(run, list.list, mr_py_from_json(run, json_array_get(array, i), trusted));
    return list;
}

static py_value from_json_object(jinja_run *run, json_t *object, const json_t *trusted)
{
    py_value dict = mr_py_new_dict(run, PY_DICT);
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        py_text key = {.data = json_object_iter_key(at), .length = json_object_iter_key_len(at)};
        py_value value = mr_py_from_json(run, json_object_iter_value(at), trusted);
        mr_py_add_entry(run, dict.dict, (py_entry){py_string(key), value});
    }
    return dict;
}

py_value mr_py_from_json(jinja_run *run, const json_t *json, const json_t *trusted)
{
    py_value value = py_none();
    mr_jinja_enter(run);
    switch (json_typeof(json)) {
    case JSON_OBJECT: value = from_json_object(run, (json_t *)json, trusted); break;
    case JSON_ARRAY: value = from_json_array(run, json, trusted); break;
    case JSON_STRING: value = from_json_string(json, trusted); break;
    case JSON_INTEGER: value = py_int(json_integer_value(json)); break;
    case JSON_REAL: value = py_float(json_real_value(json)); break;
    case JSON_TRUE:
    case JSON_FALSE: value = py_bool(json_is_true(json)); break;
    case JSON_NULL: break;
    }
    jinja_leave(run);
    return value;
}

const char *mr_py_type_name(py_value value)
{
    static const char *const names[] = {
        [PY_ABSENT] = "nothing", [PY_UNDEFINED] = "undefined",
        [PY_NONE] = "None",      [PY_BOOL] = "bool",
        [PY_INT] = "int",        [PY_FLOAT] = "float",
        [PY_STRING] = "str",     [PY_LIST] = "list",
        [PY_TUPLE] = "tuple",    [PY_RANGE] = "range",
        [PY_VIEW] = "dict view", [PY_GENERATOR] = "generator",
        [PY_DICT] = "dict",      [PY_NAMESPACE] = "namespace",
        [PY_CYCLER] = "cycler",  [PY_LOOP] = "loop",
        [PY_MACRO] = "macro",    [PY_FUNCTION] = "function",
    };
    return names[value.kind];
}

void mr_py_type_error(jinja_run *run, py_value value, const char *wanted)
{
    if (value.kind == PY_UNDEFINED) jinja_raise(run, "'%.*s' is undefined", PY_SHOW(value.text));
    jinja_raise(run, "expected %s, found %s", wanted, mr_py_type_name(value));
}

py_text mr_py_as_text(jinja_run *run, py_value value)
{
    if (value.kind != PY_STRING) mr_py_type_error(run, value, "a string");
    return value.text;
}

int64_t mr_py_as_integer(jinja_run *run, py_value value)
{
    if (!py_is_integer(value)) mr_py_type_error(run, value, "an integer");
    return value.integer;
}

double mr_py_as_real(jinja_run *run, py_value value)
{
    if (!py_is_number(value)) mr_py_type_error(run, value, "a number");
    return value.kind == PY_FLOAT ? value.real : (double)value.integer;
}

int64_t mr_py_truncate(jinja_run *run, double real)
{
    if (!(fabs(real) < 0x1p63)) jinja_unsupported(run, "integers beyond 64 bits are not supported");
    return (int64_t)real;
}

bool mr_py_truth(py_value value)
{
    switch (value.kind) {
    case PY_ABSENT:
    case PY_UNDEFINED:
    case PY_NONE: return false;
    case PY_BOOL:
    case PY_INT: return value.integer;
    case PY_FLOAT: return value.real != 0;
    case PY_STRING: return value.text.length;
    case PY_LIST:
    case PY_TUPLE:
    case PY_RANGE:
    case PY_VIEW: return value.list->count;
    case PY_DICT: return value.dict->count;
    default: return true;
    }
}

py_list mr_py_iterate(jinja_run *run, py_value value)
{
    py_list items = {0};
    if (py_has_items(value)) {
        items = *value.list;
        if (value.kind == PY_GENERATOR) value.list->count = 0;
    } else if (value.kind == PY_DICT) {
        for (size_t i = 0; i < value.dict->count; i++)
            mr_py_push(run, &items, value.dict->entries[i].key);
    } else if (value.kind == PY_STRING) {
        for (size_t start = 0, end = 0; start < value.text.length; start = end) {
            mr_py_next(value.text, &end);
            mr_py_push(run, &items, py_string(py_span(value.text, start, end)));
        }
    } else if (value.kind != PY_UNDEFINED) {
        mr_py_type_error(run, value, "something iterable");
    }
    mr_jinja_count_steps(run, items.count);
    return items;
}
