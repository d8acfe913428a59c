/* Python's json.dumps(). jansson's printer differs from it in numbers, escapes and spacing. */
#include <math.h>

#include "text/jinja/values/unicode.h"
#include "text/jinja/values/value.h"

static void write_escape(py_writer *out, int32_t code)
{
    static const char plain[] = "\"\\\b\f\n\r\t", escaped[] = "\"\\bfnrt";
    const char *known = code && code < 0x80 ? strchr(plain, code) : NULL;
    if (known)
        mr_py_printf(out, "\\%c", escaped[known - plain]);
    else if (code < 0x10000)
        mr_py_printf(out, "\\u%04x", code);
    else
        mr_py_printf(out, "\\u%04x\\u%04x", 0xD800 + ((code - 0x10000) >> 10),
                     0xDC00 + (code & 0x3FF));
}

static void write_string(py_writer *out, py_text text, bool ascii)
{
    size_t copied = 0;
    py_put(out, "\"");
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        int32_t code = mr_py_next(text, &end);
        if (code >= ' ' && code != '"' && code != '\\' && (code <= '~' || !ascii)) continue;
        mr_py_write(out, py_span(text, copied, start));
        write_escape(out, code);
        copied = end;
    }
    mr_py_write(out, py_span(text, copied, text.length));
    py_put(out, "\"");
}

static void write_scalar(py_writer *out, py_value value)
{
    if (value.kind == PY_NONE)
        py_put(out, "null");
    else if (value.kind == PY_BOOL)
        py_put(out, value.integer ? "true" : "false");
    else if (value.kind == PY_FLOAT && !isfinite(value.real))
        py_put(out, isnan(value.real) ? "NaN" : value.real < 0 ? "-Infinity" : "Infinity");
    else if (py_is_number(value))
        mr_py_write_repr(out, value);
    else
        mr_py_type_error(out->run, value, "something that JSON can hold");
}

static void write_key(py_writer *out, py_value key, const py_json_style *style)
{
    py_writer scalar = {.run = out->run};
    if (key.kind != PY_STRING) write_scalar(&scalar, key);
    write_string(out, key.kind == PY_STRING ? key.text : py_written(&scalar), style->ascii);
    mr_py_write(out, style->key_separator);
}

static void break_line(py_writer *out, const py_json_style *style, int level)
{
    if (!style->indent) return;
    py_put(out, "\n");
    mr_py_write_repeated(out, *style->indent, level);
}

static const py_entry *order_entries(jinja_run *run, const py_dict *dict, bool sorted)
{
    if (!sorted || !dict->count) return dict->entries;
    py_entry *entries = mr_jinja_alloc(run, dict->count, sizeof *entries);
    memcpy(entries, dict->entries, dict->count * sizeof *entries);
    mr_py_sort(run, entries, dict->count, false);
    return entries;
}

static void write_container(py_writer *out, py_value value, const py_json_style *style, int level)
{
    bool is_dict = value.kind == PY_DICT;
    size_t count = mr_py_length(out->run, value);
    const py_entry *entries = is_dict ? order_entries(out->run, value.dict, style->sorted) : NULL;
    py_put(out, is_dict ? "{" : "[");
    for (size_t i = 0; i < count; i++) {
        if (i) mr_py_write(out, style->item_separator);
        break_line(out, style, level + 1);
        if (entries) write_key(out, entries[i].key, style);
        mr_py_write_json(out, entries ? entries[i].value : value.list->items[i], style, level + 1);
    }
    if (count) break_line(out, style, level);
    py_put(out, is_dict ? "}" : "]");
}

void mr_py_write_json(py_writer *out, py_value value, const py_json_style *style, int level)
{
    mr_jinja_enter(out->run);
    if (value.kind == PY_STRING)
        write_string(out, value.text, style->ascii);
    else if (value.kind == PY_LIST || value.kind == PY_TUPLE || value.kind == PY_DICT)
        write_container(out, value, style, level);
    else
        write_scalar(out, value);
    jinja_leave(out->run);
}
