/* Python's two formatting languages, "%5.2f" and "{:5.2f}", which share their number printing. */
#include "text/jinja/values/format.h"

#include <ctype.h>
#include <math.h>

#include "text/jinja/values/unicode.h"

typedef struct field_spec {
    py_text fill;
    char align; /* < > ^, or = for padding after the sign */
    char sign, grouping, type;
    bool alternate;
    int64_t width, precision; /* the precision is -1 if there is none */
} field_spec;

/* ---- Fields ---------------------------------------------------------------------------------- */

static void write_padded(py_writer *out, const field_spec *spec, py_text sign, py_text body)
{
    int64_t room = spec->width - (int64_t)(sign.length + mr_py_characters(body));
    int64_t before = spec->align == '<' ? 0 : spec->align == '^' ? room / 2 : room;
    if (spec->align == '=') mr_py_write(out, sign);
    mr_py_write_repeated(out, spec->fill, before);
    if (spec->align != '=') mr_py_write(out, sign);
    mr_py_write(out, body);
    mr_py_write_repeated(out, spec->fill, room - before);
}

static void write_text(py_writer *out, const field_spec *spec, py_text text)
{
    if (spec->precision >= 0) text.length = mr_py_offset(text, spec->precision);
    write_padded(out, spec, py_text_of(""), text);
}

static void write_digits(py_writer *out, const field_spec *spec, uint64_t magnitude)
{
    unsigned base = spec->type == 'b'            ? 2
                    : spec->type == 'o'          ? 8
                    : tolower(spec->type) == 'x' ? 16
                                                 : 10;
    const char *symbols = spec->type == 'X' ? "0123456789ABCDEF" : "0123456789abcdef";
    char digits[64];
    size_t at = sizeof digits;
    do digits[--at] = symbols[magnitude % base];
    while (magnitude /= base);
    mr_py_write_repeated(out, py_text_of("0"), spec->precision - (int64_t)(sizeof digits - at));
    mr_py_write(out, (py_text){.data = digits + at, .length = sizeof digits - at});
}

static void write_real(py_writer *out, const field_spec *spec, double magnitude)
{
    int precision = spec->precision < 0 ? 6 : (int)spec->precision;
    if (spec->type == '%') {
        mr_py_printf(out, "%.*f%%", precision, magnitude * 100);
    } else if (spec->type) {
        char format[] = {'%', spec->alternate ? '#' : '-', '.', '*', spec->type, '\0'};
        mr_py_printf(out, format, precision, magnitude);
    } else if (spec->precision < 0) {
        mr_py_write_float(out, magnitude);
    } else { /* like g, but it always shows that it is a float */
        py_writer general = {.run = out->run};
        mr_py_printf(&general, "%.*g", precision, magnitude);
        bool whole = strspn(py_written(&general).data, "0123456789") == general.length;
        if (whole && general.length >= (size_t)precision)
            jinja_unsupported(out->run, "a precision without a type is not supported here");
        mr_py_printf(out, "%s%s", general.data, whole ? ".0" : "");
    }
}

static py_text group_thousands(jinja_run *run, py_text number, char separator)
{
    py_writer out = {.run = run};
    size_t whole = mr_py_skip(run, number, 0, PY_DECIMAL);
    for (size_t i = 0; i < number.length; i++) {
        if (i && i < whole && (whole - i) % 3 == 0) mr_py_write_code(&out, separator);
        mr_py_write(&out, py_span(number, i, i + 1));
    }
    return py_written(&out);
}

static void write_number(py_writer *out, const field_spec *spec, py_value value)
{
    jinja_run *run = out->run;
    py_writer sign = {.run = run}, body = {.run = run};
    double real = mr_py_as_real(run, value);
    if (signbit(real) && !isnan(real))
        py_put(&sign, "-");
    else if (spec->sign == '+' || spec->sign == ' ')
        mr_py_write_code(&sign, spec->sign);

    if (spec->type == 'c') {
        int64_t code = mr_py_as_integer(run, value);
        mr_py_write_code(&body, code == (int32_t)code ? (int32_t)code : -1);
    } else if (spec->type && strchr("dboxX", spec->type)) {
        int64_t integer = mr_py_as_integer(run, value);
        if (spec->alternate && spec->type != 'd') mr_py_printf(&sign, "0%c", spec->type);
        write_digits(&body, spec, integer < 0 ? -(uint64_t)integer : (uint64_t)integer);
    } else {
        write_real(&body, spec, fabs(real));
    }
    py_text digits = py_written(&body);
    if (spec->grouping) digits = group_thousands(run, digits, spec->grouping);
    write_padded(out, spec, py_written(&sign), value.trusted ? mr_py_trust_text(digits) : digits);
}

/* ---- format % values ------------------------------------------------------------------------- */

static py_value take_value(jinja_run *run, py_list *values)
{
    if (!values->count) jinja_raise(run, "not enough values for the format string");
    values->count--;
    return *values->items++;
}

static int64_t take_size(py_cursor *in, py_list *values)
{
    if (!py_take(in, "*")) return py_take_number(in);
    return py_check_width(in->run, mr_py_as_integer(in->run, take_value(in->run, values)));
}

static field_spec read_percent_spec(py_cursor *in, py_list *values)
{
    field_spec spec = {.fill = py_text_of(" "), .align = '>', .precision = -1};
    bool zeros = false;
    for (char flag; (flag = py_take(in, "-+ #0"));) {
        if (flag == '-') spec.align = '<';
        if (flag == '+' || (flag == ' ' && !spec.sign)) spec.sign = flag;
        spec.alternate |= flag == '#';
        zeros |= flag == '0';
    }
    spec.width = take_size(in, values);
    if (spec.width < 0) spec.width = -spec.width, spec.align = '<';
    if (py_take(in, ".")) spec.precision = take_size(in, values);
    py_take(in, "hlL");
    spec.type = py_take(in, "srcdiuoxXeEfFgG");
    if (!spec.type)
        jinja_unsupported(in->run, "the format '%.*s' is not supported", PY_SHOW(in->text));
    if (spec.type == 'i' || spec.type == 'u') spec.type = 'd';
    if (zeros && spec.align == '>' && !strchr("src", spec.type))
        spec.fill = py_text_of("0"), spec.align = '=';
    return spec;
}

static void write_percent_field(py_writer *out, const field_spec *spec, py_value value, bool markup)
{
    jinja_run *run = out->run;
    if (spec->type == 'r') value = mr_py_repr(run, value);
    if (spec->type == 'd' && value.kind == PY_FLOAT)
        value = py_int(mr_py_truncate(run, value.real));
    if (spec->type == 's' || spec->type == 'r' || (spec->type == 'c' && value.kind == PY_STRING))
        write_text(out, spec, mr_py_str(run, markup ? mr_py_escape(run, value) : value));
    else
        write_number(out, spec, value);
}

py_value mr_py_percent(jinja_run *run, py_value format, py_value values)
{
    py_list left = values.kind == PY_TUPLE ? *values.list : (py_list){.items = &values, .count = 1};
    py_writer out = {.run = run};
    py_cursor in = {run, format.text, 0};
    while (mr_py_write(&out, py_take_until(&in, "%")), py_take(&in, "%")) {
        if (py_take(&in, "%")) {
            py_put(&out, "%");
            continue;
        }
        py_value value = {0};
        if (py_take(&in, "(")) {
            py_text key = py_take_until(&in, ")");
            if (values.kind != PY_DICT)
                mr_py_type_error(run, values, "a dict for the format's keys");
            value = mr_py_get(run, values.dict, py_string(key));
            if (!py_take(&in, ")") || value.kind == PY_ABSENT)
                jinja_raise(run, "the format's key '%.*s' has no value", PY_SHOW(key));
        }
        field_spec spec = read_percent_spec(&in, &left);
        if (value.kind == PY_ABSENT) value = take_value(run, &left);
        write_percent_field(&out, &spec, value, format.markup);
    }
    if (left.count && values.kind != PY_DICT && values.kind != PY_LIST &&
        values.kind != PY_UNDEFINED)
        jinja_raise(run, "too many values for the format string");
    return py_string_like(format, py_written(&out));
}

/* ---- format.format() ------------------------------------------------------------------------- */

static field_spec read_brace_spec(jinja_run *run, py_text text, bool numeric)
{
    field_spec spec = {.precision = -1};
    py_cursor in = {run, text, mr_py_offset(text, 1)};
    if ((spec.align = py_take(&in, "<>^="))) {
        spec.fill = py_span(text, 0, in.at - 1);
    } else {
        in.at = 0;
        spec.align = py_take(&in, "<>^=");
    }
    spec.sign = py_take(&in, "+- ");
    spec.alternate = py_take(&in, "#");
    bool zeros = py_take(&in, "0");
    if (!spec.fill.length) spec.fill = py_text_of(zeros ? "0" : " ");
    if (!spec.align) spec.align = !numeric ? '<' : zeros ? '=' : '>';
    spec.width = py_take_number(&in);
    spec.grouping = py_take(&in, ",_");
    if (py_take(&in, ".")) spec.precision = py_take_number(&in);
    spec.type = py_take(&in, numeric ? "cdboxXeEfFgG%" : "s");
    if (in.at < text.length ||
        (spec.grouping && (zeros || (spec.type && strchr("boxX", spec.type)))))
        jinja_unsupported(run, "the format '%.*s' is not supported for this value", PY_SHOW(text));
    return spec;
}

void mr_py_write_formatted(py_writer *out, py_value value, py_text spec_text)
{
    jinja_run *run = out->run;
    if (!spec_text.length) {
        mr_py_write(out, mr_py_str(run, value));
        return;
    }
    field_spec spec = read_brace_spec(run, spec_text, py_is_number(value));
    if (!spec.type && py_is_integer(value)) spec.type = 'd';
    if (py_is_number(value))
        write_number(out, &spec, value);
    else
        write_text(out, &spec, mr_py_as_text(run, value));
}
