/* Equality, ordering and membership. Dict lookup is here too, as it and equality call each
 * other. */
#include "base/numbers.h"
#include "text/jinja/values/unicode.h"
#include "text/jinja/values/value.h"

/* A long double holds every 64-bit integer and every double exactly. */
static long double exact(py_value number)
{
    return number.kind == PY_FLOAT ? (long double)number.real : (long double)number.integer;
}

/* How many items two lists share at their start. */
static size_t common_items(jinja_run *run, const py_list *a, const py_list *b)
{
    size_t count = 0;
    while (count < a->count && count < b->count &&
           mr_py_equal(run, a->items[count], b->items[count]))
        count++;
    return count;
}

static bool equal_dicts(jinja_run *run, const py_dict *a, const py_dict *b)
{
    if (a->count != b->count) return false;
    for (size_t i = 0; i < a->count; i++)
        if (!mr_py_equal(run, a->entries[i].value, mr_py_get(run, b, a->entries[i].key)))
            return false;
    return true;
}

static bool equal_views(jinja_run *run, py_value a, py_value b)
{
    if (a.list->count != b.list->count) return false;
    for (size_t i = 0; i < a.list->count; i++)
        if (!mr_py_contains(run, b, a.list->items[i])) return false;
    return true;
}

static bool equal_of_one_kind(jinja_run *run, py_value a, py_value b)
{
    switch (a.kind) {
    case PY_STRING:
        if (a.text.length == b.text.length) mr_jinja_count_steps(run, a.text.length / 256);
        return py_same(a.text, b.text);
    case PY_LIST:
    case PY_TUPLE:
    case PY_RANGE:
        return a.list->count == b.list->count && common_items(run, a.list, b.list) == a.list->count;
    case PY_VIEW: return equal_views(run, a, b);
    case PY_GENERATOR: return a.list == b.list;
    case PY_DICT: return a.dict == b.dict || equal_dicts(run, a.dict, b.dict);
    case PY_NAMESPACE:
    case PY_CYCLER: return a.dict == b.dict;
    case PY_LOOP: return a.loop == b.loop;
    case PY_MACRO: return a.macro == b.macro;
    case PY_FUNCTION: return a.function == b.function && a.self == b.self;
    default: return true;
    }
}

bool mr_py_equal(jinja_run *run, py_value a, py_value b)
{
    mr_jinja_enter(run);
    bool equal = py_is_number(a) && py_is_number(b)
                     ? exact(a) == exact(b)
                     : a.kind == b.kind && equal_of_one_kind(run, a, b);
    jinja_leave(run);
    return equal;
}

bool mr_py_less(jinja_run *run, py_value a, py_value b)
{
    mr_jinja_count_steps(run, 1);
    if (py_is_number(a) && py_is_number(b)) return exact(a) < exact(b);
    if (a.kind == PY_STRING && b.kind == PY_STRING) { /* UTF-8 sorts as its code points do */
        size_t shorter = MR_MIN(a.text.length, b.text.length);
        mr_jinja_count_steps(run, shorter / 256);
        int order = memcmp(a.text.data, b.text.data, shorter);
        return order ? order < 0 : a.text.length < b.text.length;
    }
    if (a.kind == b.kind && (a.kind == PY_LIST || a.kind == PY_TUPLE)) {
        size_t i = common_items(run, a.list, b.list);
        if (i == a.list->count || i == b.list->count) return a.list->count < b.list->count;
        return mr_py_less(run, a.list->items[i], b.list->items[i]);
    }
    if (a.kind == PY_UNDEFINED || b.kind == PY_UNDEFINED)
        mr_py_type_error(run, a.kind == PY_UNDEFINED ? a : b, "a value");
    jinja_raise(run, "%s and %s have no order", mr_py_type_name(a), mr_py_type_name(b));
}

bool mr_py_contains(jinja_run *run, py_value container, py_value item)
{
    if (container.kind == PY_DICT) return mr_py_get(run, container.dict, item).kind != PY_ABSENT;
    if (container.kind == PY_STRING)
        return mr_py_find(run, container.text, mr_py_as_text(run, item), 0) != PY_NOT_FOUND;
    py_list items = mr_py_iterate(run, container);
    for (size_t i = 0; i < items.count; i++)
        if (mr_py_equal(run, items.items[i], item)) return true;
    return false;
}

/* A template's dicts and scopes hold a handful of keys, so a search beats hashing. */
static py_entry *find_entry(jinja_run *run, const py_dict *dict, py_value key)
{
    if (key.kind == PY_LIST || key.kind == PY_DICT) mr_py_type_error(run, key, "a hashable key");
    mr_jinja_count_steps(run,
                         dict->count * (32 + (key.kind == PY_STRING ? key.text.length : 0)) / 256);
    for (size_t i = 0; i < dict->count; i++) {
        py_entry *entry = &dict->entries[i];
        if (key.kind == PY_STRING
                ? entry->key.kind == PY_STRING && py_same(entry->key.text, key.text)
                : mr_py_equal(run, entry->key, key))
            return entry;
    }
    return NULL;
}

py_value mr_py_get(jinja_run *run, const py_dict *dict, py_value key)
{
    const py_entry *entry = find_entry(run, dict, key);
    return entry ? entry->value : (py_value){0};
}

void mr_py_set(jinja_run *run, py_dict *dict, py_value key, py_value value)
{
    py_entry *entry = find_entry(run, dict, key);
    if (entry)
        entry->value = value;
    else
        mr_py_add_entry(run, dict, (py_entry){key, value});
}

static void merge_sort(jinja_run *run, py_entry *entries, py_entry *spare, size_t count,
                       bool reverse)
{
    if (count < 2) return;
    size_t half = count / 2;
    merge_sort(run, entries, spare, half, reverse);
    merge_sort(run, entries + half, spare, count - half, reverse);
    memcpy(spare, entries, half * sizeof *spare);
    for (size_t left = 0, right = half, to = 0; left < half; to++) {
        bool overtakes =
            right < count && (reverse ? mr_py_less(run, spare[left].key, entries[right].key)
                                      : mr_py_less(run, entries[right].key, spare[left].key));
        entries[to] = overtakes ? entries[right++] : spare[left++];
    }
}

void mr_py_sort(jinja_run *run, py_entry *entries, size_t count, bool reverse)
{
    merge_sort(run, entries, mr_jinja_alloc(run, count / 2, sizeof *entries), count, reverse);
}
