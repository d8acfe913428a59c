/* Filters that convert or replace a value, such as default, int, round and tojson. */
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "text/jinja/builtins/builtins.h"
#include "text/jinja/values/unicode.h"

#define MAX_DECIMALS 330 /* no double has a significant digit further out */

static py_value default_value(jinja_run *run, const jinja_call *call)
{
    (void)run;
    bool missing =
        mr_py_truth(call->arg[1]) ? !mr_py_truth(call->self) : call->self.kind == PY_UNDEFINED;
    return missing ? py_or(call->arg[0], py_word("")) : call->self;
}

static py_value attribute(jinja_run *run, const jinja_call *call)
{
    py_text name = mr_py_as_text(run, call->arg[0]);
    return py_or(mr_py_getattr(run, call->self, name), py_undefined(name));
}

/* transformers' version of tojson. Unlike Jinja2's, by default it does not escape <, & or non-ASCII
 * text, and keeps the order of keys. */
static py_value to_json(jinja_run *run, const jinja_call *call)
{
    py_json_style style = {
        .item_separator = py_text_of(", "),
        .key_separator = py_text_of(": "),
        .ascii = mr_py_truth(call->arg[0]),
        .sorted = mr_py_truth(call->arg[3]),
    };
    py_value indent = call->arg[1];
    if (py_given(indent)) {
        if (indent.kind != PY_STRING)
            indent = mr_py_operate(run, PY_MULTIPLY, py_word(" "), indent);
        style.indent = &indent.text;
        style.item_separator = py_text_of(",");
    }
    if (py_given(call->arg[2])) {
        py_list separators = mr_py_iterate(run, call->arg[2]);
        if (separators.count != 2) jinja_raise(run, "'tojson' needs two separators");
        style.item_separator = mr_py_as_text(run, separators.items[0]);
        style.key_separator = mr_py_as_text(run, separators.items[1]);
    }
    py_writer out = {.run = run};
    mr_py_write_json(&out, call->self, &style, 0);
    return py_string(py_written(&out));
}

/* A number's text as C reads it: without spaces around it, or underscores between its digits. */
static const char *bare_number(jinja_run *run, py_text text)
{
    text = mr_py_strip(run, text, PY_BOTH, NULL);
    char *bare = mr_jinja_alloc(run, text.length + 1, 1), *end = bare;
    for (size_t i = 0; i < text.length; i++) {
        bool separates = text.data[i] == '_' && i && i + 1 < text.length &&
                         isalnum((unsigned char)text.data[i - 1]) &&
                         isalnum((unsigned char)text.data[i + 1]);
        if (!separates) *end++ = text.data[i] ? text.data[i] : '?';
    }
    return bare;
}

static bool convert_to_real(jinja_run *run, double *real, py_value value)
{
    if (value.kind == PY_STRING) {
        const char *text = bare_number(run, value.text);
        char *end;
        *real = strtod(text, &end);
        return *text && !*end && !strpbrk(text, "xX(");
    }
    if (!py_is_number(value) && value.kind != PY_UNDEFINED) return false;
    *real = mr_py_as_real(run, value);
    return true;
}

static py_value to_float(jinja_run *run, const jinja_call *call)
{
    double real;
    return convert_to_real(run, &real, call->self) ? py_float(real)
                                                   : py_or(call->arg[0], py_float(0));
}

static py_value to_int(jinja_run *run, const jinja_call *call)
{
    if (py_is_integer(call->self)) return py_int(call->self.integer);
    int64_t base = mr_py_as_integer(run, py_or(call->arg[1], py_int(10)));
    if (call->self.kind == PY_STRING && base >= 2 && base <= 36) {
        const char *text = bare_number(run, call->self.text);
        if (text[0] == '0' && (text[1] | 32) == (base == 2 ? 'b' : base == 8 ? 'o' : 0)) text += 2;
        char *end;
        errno = 0;
        long long integer = strtoll(text, &end, (int)base);
        if (*text && !*end && !errno) return py_int(integer);
    }
    double real;
    if (!convert_to_real(run, &real, call->self) || !isfinite(real))
        return py_or(call->arg[0], py_int(0));
    return py_int(mr_py_truncate(run, real));
}

static py_value absolute(jinja_run *run, const jinja_call *call)
{
    if (signbit(mr_py_as_real(run, call->self))) return mr_py_negate(run, call->self);
    return py_is_integer(call->self) ? py_int(call->self.integer) : call->self;
}

static py_value round_number(jinja_run *run, const jinja_call *call)
{
    double real = mr_py_as_real(run, call->self);
    int64_t decimals = mr_py_as_integer(run, py_or(call->arg[0], py_int(0)));
    py_text method = mr_py_as_text(run, py_or(call->arg[1], py_word("common")));
    double scale = pow(10, (double)decimals);
    if (py_is(method, "ceil")) return py_float((ceil(real * scale) + 0.0) / scale);
    if (py_is(method, "floor")) return py_float(floor(real * scale) / scale);
    if (!py_is(method, "common")) jinja_raise(run, "'round' knows 'common', 'ceil' and 'floor'");
    if (decimals < 0) {
        double unit = pow(10, -(double)decimals);
        real = isinf(unit) ? 0 : nearbyint(real / unit) * unit;
        return py_is_integer(call->self) ? py_int(mr_py_truncate(run, real)) : py_float(real);
    }
    if (py_is_integer(call->self)) return py_int(call->self.integer);
    if (decimals > MAX_DECIMALS) return call->self;
    py_writer digits = {.run = run}; /* printing rounds the exact value, as Python does */
    mr_py_printf(&digits, "%.*f", (int)decimals, real);
    return py_float(strtod(py_written(&digits).data, NULL));
}

static py_value file_size(jinja_run *run, const jinja_call *call)
{
    double size;
    if (!convert_to_real(run, &size, call->self)) mr_py_type_error(run, call->self, "a number");
    bool binary = mr_py_truth(call->arg[0]);
    double base = binary ? 1024 : 1000;
    py_writer out = {.run = run};
    if (size < base) {
        mr_py_printf(&out, "%lld Byte%s", (long long)mr_py_truncate(run, size),
                     size == 1 ? "" : "s");
    } else {
        const char *prefix = binary ? "KMGTPEZY" : "kMGTPEZY";
        double unit = base * base;
        for (; size >= unit && prefix[1]; prefix++) unit *= base;
        mr_py_printf(&out, "%.1f %c%s", base * size / unit, *prefix, binary ? "iB" : "B");
    }
    return py_string(py_written(&out));
}

const jinja_builtin mr_jinja_value_filters[] = {
    {"default", default_value, "default_value? boolean?", 0},
    {"d", default_value, "default_value? boolean?", 0},
    {"attr", attribute, "name", 0},
    {"tojson", to_json, "ensure_ascii? indent? separators? sort_keys?", 0},
    {"float", to_float, "default?", 0},
    {"int", to_int, "default? base?", 0},
    {"abs", absolute, "", 0},
    {"filesizeformat", file_size, "binary?", 0},
    {"round", round_number, "precision? method?", 0},
    {0},
};
