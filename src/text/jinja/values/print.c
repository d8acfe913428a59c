/* Python's str() and repr(). */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/jinja/values/unicode.h"
#include "text/jinja/values/value.h"

/* Whether a number with this many decimals round-trips to `real`; if so, `text` holds it. */
static bool reads_back(char *text, size_t size, double real, int decimals)
{
    snprintf(text, size, "%.*e", decimals, real);
    if (strtod(text, NULL) == real) return true;
    /* Above a power of two the doubles are twice as far apart, so the next number up may do. */
    char *last_digit = strchr(text, 'e') - 1;
    return ++*last_digit <= '9' && strtod(text, NULL) == real;
}

void mr_py_write_float(py_writer *out, double real)
{
    if (!isfinite(real)) {
        py_put(out, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
        return;
    }
    char text[32]; /* the fewest digits that read back as the same number */
    int decimals = 0;
    while (!reads_back(text, sizeof text, real, decimals)) decimals++;
    mr_jinja_count_steps(out->run, 32 * decimals);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        py_put(out, text);
    else
        mr_py_printf(out, "%.*f", decimals > exponent ? decimals - exponent : 1, real);
}

static void write_quoted(py_writer *out, py_text text)
{
    char quote =
        memchr(text.data, '\'', text.length) && !memchr(text.data, '"', text.length) ? '"' : '\'';
    mr_py_write_code(out, quote);
    for (size_t at = 0; at < text.length;) {
        int32_t code = mr_py_next(text, &at);
        if (code == quote || code == '\\')
            mr_py_printf(out, "\\%c", code);
        else if (code == '\n' || code == '\r' || code == '\t')
            py_put(out, code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t");
        else if (mr_py_in_class(code, PY_PRINTABLE))
            mr_py_write_code(out, code);
        else
            mr_py_printf(out,
                         code < 0x100     ? "\\x%02x"
                         : code < 0x10000 ? "\\u%04x"
                                          : "\\U%08x",
                         code);
    }
    mr_py_write_code(out, quote);
}

static void write_items(py_writer *out, const char *open, const py_list *list, const char *close)
{
    py_put(out, open);
    for (size_t i = 0; i < list->count; i++) {
        if (i) py_put(out, ", ");
        mr_py_write_repr(out, list->items[i]);
    }
    py_put(out, close);
}

static void write_entries(py_writer *out, const char *open, const py_dict *dict, const char *close)
{
    py_put(out, open);
    for (size_t i = 0; i < dict->count; i++) {
        if (i) py_put(out, ", ");
        mr_py_write_repr(out, dict->entries[i].key);
        py_put(out, ": ");
        mr_py_write_repr(out, dict->entries[i].value);
    }
    py_put(out, close);
}

void mr_py_write_repr(py_writer *out, py_value value)
{
    mr_jinja_enter(out->run);
    switch (value.kind) {
    case PY_UNDEFINED: py_put(out, "Undefined"); break;
    case PY_NONE: py_put(out, "None"); break;
    case PY_BOOL: py_put(out, value.integer ? "True" : "False"); break;
    case PY_INT: mr_py_printf(out, "%" PRId64, value.integer); break;
    case PY_FLOAT: mr_py_write_float(out, value.real); break;
    case PY_STRING:
        if (value.markup) py_put(out, "Markup(");
        write_quoted(out, value.text);
        if (value.markup) py_put(out, ")");
        break;
    case PY_LIST: write_items(out, "[", value.list, "]"); break;
    case PY_TUPLE: write_items(out, "(", value.list, value.list->count == 1 ? ",)" : ")"); break;
    case PY_VIEW:
        py_put(out, value.list->label);
        write_items(out, "([", value.list, "])");
        break;
    case PY_DICT: write_entries(out, "{", value.dict, "}"); break;
    case PY_NAMESPACE: write_entries(out, "<Namespace {", value.dict, "}>"); break;
    default: /* Python would print an address */
        if (value.kind != PY_RANGE || !value.list->label)
            jinja_unsupported(out->run, "printing a %s is not supported", mr_py_type_name(value));
        py_put(out, value.list->label);
    }
    jinja_leave(out->run);
}

py_text mr_py_str(jinja_run *run, py_value value)
{
    if (value.kind == PY_STRING) return value.text;
    py_writer out = {.run = run};
    if (value.kind != PY_UNDEFINED) mr_py_write_repr(&out, value);
    return value.trusted ? mr_py_trust_text(py_written(&out)) : py_written(&out);
}

py_value mr_py_escape(jinja_run *run, py_value value)
{
    if (value.markup) return value;
    py_text text = mr_py_str(run, value);
    py_writer out = {.run = run};
    for (size_t i = 0; i < text.length; i++) {
        switch (text.data[i]) {
        case '&': py_put(&out, "&amp;"); break;
        case '<': py_put(&out, "&lt;"); break;
        case '>': py_put(&out, "&gt;"); break;
        case '"': py_put(&out, "&#34;"); break;
        case '\'': py_put(&out, "&#39;"); break;
        default: mr_py_write(&out, py_span(text, i, i + 1));
        }
    }
    return (py_value){.kind = PY_STRING, .markup = true, .text = py_written(&out)};
}

py_value mr_py_repr(jinja_run *run, py_value value)
{
    py_writer out = {.run = run};
    mr_py_write_repr(&out, value);
    return py_string(py_written(&out));
}
