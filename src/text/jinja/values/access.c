/* Attribute and item lookup, and str.format(). They share a file because they are mutually
 * recursive: `format` is an attribute of a string, and a field such as "{0.name}" looks up an
 * attribute. */
#include "text/jinja/ast.h"
#include "text/jinja/loop.h"
#include "text/jinja/values/format.h"
#include "text/jinja/values/unicode.h"

/* ---- str.format() ---------------------------------------------------------------------------- */

typedef struct format_values {
    const py_list *positional;
    const py_dict *named;
    size_t next; /* the one that "{}" means */
} format_values;

/* An index if the key is all digits, and else a name. */
static py_value read_key(jinja_run *run, py_text key)
{
    py_cursor digits = {run, key, 0};
    int64_t index = py_take_number(&digits);
    return key.length && digits.at == key.length ? py_int(index) : py_string(key);
}

static py_value read_field_value(py_cursor *in, format_values *values)
{
    jinja_run *run = in->run;
    py_text name = py_take_until(in, ".[!:}");
    py_value key = name.length ? read_key(run, name) : py_int((int64_t)values->next++);
    py_value value = mr_py_get(run, values->named, key);
    if (key.kind == PY_INT && (size_t)key.integer < values->positional->count)
        value = values->positional->items[key.integer];
    if (value.kind == PY_ABSENT)
        jinja_raise(run, "the format's {%.*s} has no value", PY_SHOW(name));
    for (char step; (step = py_take(in, ".["));) {
        if (step == '.') {
            value = mr_py_attribute(run, value, py_take_until(in, ".[!:}"));
        } else {
            value = mr_py_item(run, value, read_key(run, py_take_until(in, "]")));
            py_take(in, "]");
        }
    }
    if (!py_take(in, "!")) return value;
    char conversion = py_take(in, "rs");
    if (!conversion) jinja_unsupported(run, "only the conversions !r and !s are supported");
    return conversion == 'r' ? mr_py_repr(run, value) : py_string(mr_py_str(run, value));
}

static void write_brace_field(py_writer *out, py_cursor *in, format_values *values)
{
    jinja_run *run = in->run;
    mr_jinja_enter(run);
    py_value value = read_field_value(in, values);
    py_writer spec_text = {.run = run};
    if (py_take(in, ":"))
        while (mr_py_write(&spec_text, py_take_until(in, "{}")), py_take(in, "{"))
            write_brace_field(&spec_text, in, values);
    if (!py_take(in, "}")) jinja_raise(run, "a field of the format string is not closed");
    jinja_leave(run);
    mr_py_write_formatted(out, value, py_written(&spec_text));
}

static py_text format_string(jinja_run *run, py_text format, const py_list *positional,
                             const py_dict *named)
{
    format_values values = {positional, named, 0};
    py_writer out = {.run = run};
    py_cursor in = {run, format, 0};
    for (char brace; mr_py_write(&out, py_take_until(&in, "{}")), (brace = py_take(&in, "{}"));) {
        if (py_take(&in, brace == '{' ? "{" : "}"))
            mr_py_write_code(&out, brace);
        else if (brace == '{')
            write_brace_field(&out, &in, &values);
        else
            jinja_raise(run, "the format string has a single '}'");
    }
    return py_written(&out);
}

static py_value format(jinja_run *run, const jinja_call *call)
{
    return py_string(
        format_string(run, call->self.text, &call->all->positional, &call->all->named));
}

static py_value format_map(jinja_run *run, const jinja_call *call)
{
    if (call->arg[0].kind != PY_DICT) mr_py_type_error(run, call->arg[0], "a dict");
    return py_string(format_string(run, call->self.text, &(py_list){0}, call->arg[0].dict));
}

static const jinja_builtin format_methods[] = {
    {"format", format, "*", 0}, {"format_map", format_map, "mapping", 0}, {0}};

/* ---- Lookup ---------------------------------------------------------------------------------- */

py_value mr_py_getattr(jinja_run *run, py_value value, py_text name)
{
    if (value.kind == PY_UNDEFINED) mr_py_type_error(run, value, "a value");
    if (value.kind == PY_NAMESPACE || value.kind == PY_CYCLER)
        return mr_py_get(run, value.dict, py_string(name));
    if (value.kind == PY_MACRO && py_is(name, "name")) return py_string(value.macro->name);
    if (value.kind == PY_LOOP) return mr_jinja_loop_attribute(run, value, name);
    if (value.kind == PY_TUPLE && value.list->label) { /* from the groupby filter */
        if (py_is(name, "grouper")) return value.list->items[0];
        if (py_is(name, "list")) return value.list->items[1];
    }
    const jinja_builtin *method =
        value.kind == PY_STRING ? mr_jinja_find(format_methods, name) : NULL;
    return method ? mr_jinja_bind(run, method, value) : mr_jinja_method(run, value, name);
}

static py_value get_item(jinja_run *run, py_value value, py_value key)
{
    if (value.kind == PY_DICT && key.kind != PY_LIST && key.kind != PY_DICT)
        return mr_py_get(run, value.dict, key);
    if (!py_is_integer(key) || (value.kind != PY_STRING && !py_is_indexed(value)))
        return (py_value){0};
    int64_t length = (int64_t)mr_py_length(run, value);
    int64_t index = key.integer < 0 ? key.integer + length : key.integer;
    if (index < 0 || index >= length) return (py_value){0};
    if (value.kind != PY_STRING) return value.list->items[index];
    return mr_py_slice(run, value, py_int(index), py_int(index + 1), py_none());
}

py_value mr_py_attribute(jinja_run *run, py_value value, py_text name)
{
    py_value found = mr_py_getattr(run, value, name);
    if (found.kind == PY_ABSENT) found = get_item(run, value, py_string(name));
    return py_or(found, py_undefined(name));
}

py_value mr_py_item(jinja_run *run, py_value value, py_value key)
{
    if (value.kind == PY_UNDEFINED) mr_py_type_error(run, value, "a value");
    py_value found = get_item(run, value, key);
    if (found.kind != PY_ABSENT) return found;
    if (key.kind == PY_STRING)
        return py_or(mr_py_getattr(run, value, key.text), py_undefined(key.text));
    py_writer name = {.run = run};
    mr_py_printf(&name, "%s[", mr_py_type_name(value));
    mr_py_write_repr(&name, key);
    py_put(&name, "]");
    return py_undefined(py_written(&name));
}
