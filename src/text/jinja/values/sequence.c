/* len(), slicing and joining, for strings and lists. */
#include "base/numbers.h"
#include "text/jinja/loop.h"
#include "text/jinja/values/unicode.h"

size_t mr_py_length(jinja_run *run, py_value value)
{
    if (py_has_items(value) && value.kind != PY_GENERATOR) return value.list->count;
    switch (value.kind) {
    case PY_UNDEFINED: return 0;
    case PY_STRING:
        mr_jinja_count_steps(run, value.text.length / 16);
        return mr_py_characters(value.text);
    case PY_DICT: return value.dict->count;
    case PY_LOOP: return mr_jinja_loop_attribute(run, value, py_text_of("length")).integer;
    default: mr_py_type_error(run, value, "something with a length");
    }
}

py_text mr_py_join(jinja_run *run, py_text separator, const py_list *strings)
{
    py_writer out = {.run = run};
    for (size_t i = 0; i < strings->count; i++) {
        if (i) mr_py_write(&out, separator);
        mr_py_write(&out, mr_py_as_text(run, strings->items[i]));
    }
    return py_written(&out);
}

/* A slice's bound as an index from -1 to `length`. */
static int64_t resolve_bound(jinja_run *run, py_value bound, int64_t length, bool backwards,
                             int64_t otherwise)
{
    if (!py_given(bound)) return otherwise;
    int64_t index = mr_py_as_integer(run, bound);
    if (index < 0) return MR_MAX(index + length, backwards ? -1 : 0);
    return MR_MIN(index, backwards ? length - 1 : length);
}

py_value mr_py_slice(jinja_run *run, py_value value, py_value start, py_value stop, py_value step)
{
    if (value.kind != PY_STRING && !py_is_indexed(value))
        mr_py_type_error(run, value, "something to slice");
    int64_t length = (int64_t)mr_py_length(run, value);
    int64_t stride = py_given(step) ? mr_py_as_integer(run, step) : 1;
    if (!stride) jinja_raise(run, "a slice's step cannot be zero");
    stride = MR_MAX(MR_MIN(stride, length + 1), -length - 1);
    bool backwards = stride < 0;
    int64_t from = resolve_bound(run, start, length, backwards, backwards ? length - 1 : 0);
    int64_t to = resolve_bound(run, stop, length, backwards, backwards ? -1 : length);

    if (stride == 1) { /* shares its source, so slicing in a loop costs no memory */
        size_t count = MR_MAX(to - from, 0);
        if (value.kind == PY_STRING) {
            py_text rest = py_span(value.text, mr_py_offset(value.text, from), value.text.length);
            return py_string_like(value, py_span(rest, 0, mr_py_offset(rest, count)));
        }
        py_value part = mr_py_new_list(run, value.kind, 0);
        *part.list = (py_list){.items = value.list->items + from, .count = count};
        return py_trust_if(value.trusted, part);
    }
    py_list items = mr_py_iterate(run, value);
    py_value part = mr_py_new_list(run, value.kind, 0);
    for (int64_t i = from; backwards ? i > to : i < to; i += stride)
        mr_py_push(run, part.list, items.items[i]);
    if (value.kind != PY_STRING) return part;
    return py_string_like(value, mr_py_join(run, py_text_of(""), part.list));
}
