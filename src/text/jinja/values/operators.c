/* Binary and unary operators, on numbers, strings and lists. */
#include <math.h>

#include "text/jinja/values/format.h"

const char *mr_py_operator_symbol(py_operator op)
{
    static const char *const symbols[] = {
        [PY_ADD] = "+",         [PY_SUBTRACT] = "-",       [PY_MULTIPLY] = "*",
        [PY_DIVIDE] = "/",      [PY_FLOOR_DIVIDE] = "//",  [PY_MODULO] = "%",
        [PY_POWER] = "**",      [PY_CONCATENATE] = "~",    [PY_EQUAL] = "==",
        [PY_UNEQUAL] = "!=",    [PY_LESS] = "<",           [PY_LESS_EQUAL] = "<=",
        [PY_GREATER] = ">",     [PY_GREATER_EQUAL] = ">=", [PY_IN] = "in",
        [PY_NOT_IN] = "not in",
    };
    return symbols[op];
}

static py_value real_arithmetic(jinja_run *run, py_operator op, double a, double b)
{
    switch (op) {
    case PY_ADD: return py_float(a + b);
    case PY_SUBTRACT: return py_float(a - b);
    case PY_MULTIPLY: return py_float(a * b);
    case PY_POWER:
        if (isfinite(a) && isfinite(b) && !isfinite(pow(a, b)))
            jinja_raise(run, "%g ** %g is not a finite real number", a, b);
        return py_float(pow(a, b));
    default: break;
    }
    if (b == 0) jinja_raise(run, "division by zero");
    if (op == PY_DIVIDE) return py_float(a / b);
    double remainder = fmod(a, b); /* Python's has the sign of the divisor */
    if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
    if (op == PY_MODULO) return py_float(copysign(remainder, b));
    return py_float(copysign(round((a - remainder) / b), a / b));
}

static bool power_overflows(int64_t *result, int64_t base, int64_t exponent)
{
    for (*result = 1; exponent; exponent >>= 1) {
        if (exponent & 1 && __builtin_mul_overflow(*result, base, result)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

static py_value integer_arithmetic(jinja_run *run, py_operator op, int64_t a, int64_t b)
{
    int64_t result = 0;
    bool overflows = false;
    switch (op) {
    case PY_ADD: overflows = __builtin_add_overflow(a, b, &result); break;
    case PY_SUBTRACT: overflows = __builtin_sub_overflow(a, b, &result); break;
    case PY_MULTIPLY: overflows = __builtin_mul_overflow(a, b, &result); break;
    case PY_POWER: overflows = power_overflows(&result, a, b); break;
    default:
        if (b == 0) jinja_raise(run, "division by zero");
        if (b == -1) return op == PY_MODULO ? py_int(0) : mr_py_negate(run, py_int(a));
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = op == PY_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    if (overflows) jinja_unsupported(run, "integers beyond 64 bits are not supported");
    return py_int(result);
}

py_value mr_py_negate(jinja_run *run, py_value value)
{
    py_value negated = py_is_integer(value) ? integer_arithmetic(run, PY_SUBTRACT, 0, value.integer)
                                            : py_float(-mr_py_as_real(run, value));
    return py_trust_if(py_is_trusted(value), negated);
}

/* Templates often build a prompt with `ns.text = ns.text + more`. Appending to the previous result
 * in place keeps that linear in time and in memory. */
static py_value join_strings(jinja_run *run, py_value a, py_text b)
{
    py_writer *out = a.origin;
    if (!out || out->data != a.text.data || out->length != a.text.length) {
        out = mr_jinja_alloc(run, 1, sizeof *out);
        out->run = run;
        mr_py_write(out, a.text);
    }
    mr_py_write(out, b);
    return (py_value){.kind = PY_STRING, .text = py_written(out), .origin = out};
}

static py_value add_strings(jinja_run *run, py_value a, py_value b)
{
    if (!a.markup && !b.markup) return join_strings(run, a, b.text);
    py_value sum = join_strings(run, mr_py_escape(run, a), mr_py_escape(run, b).text);
    sum.markup = true;
    return sum;
}

static py_value add_lists(jinja_run *run, py_value a, py_value b)
{
    py_value sum = mr_py_new_list(run, a.kind, a.list->count + b.list->count);
    for (size_t i = 0; i < a.list->count; i++) mr_py_push(run, sum.list, a.list->items[i]);
    for (size_t i = 0; i < b.list->count; i++) mr_py_push(run, sum.list, b.list->items[i]);
    return sum;
}

static py_value repeat(jinja_run *run, py_value value, int64_t times)
{
    if (value.kind == PY_STRING) {
        py_writer out = {.run = run};
        mr_py_write_repeated(&out, value.text, times);
        return py_string_like(value, py_written(&out));
    }
    py_value result = mr_py_new_list(run, value.kind, 0);
    for (; times > 0 && value.list->count; times--)
        for (size_t i = 0; i < value.list->count; i++)
            mr_py_push(run, result.list, value.list->items[i]);
    return result;
}

static bool can_be_joined(py_value value)
{
    return value.kind == PY_STRING || value.kind == PY_LIST || value.kind == PY_TUPLE;
}

static py_value arithmetic(jinja_run *run, py_operator op, py_value a, py_value b)
{
    if (py_is_integer(a) && py_is_integer(b) && op != PY_DIVIDE &&
        (op != PY_POWER || b.integer >= 0))
        return integer_arithmetic(run, op, a.integer, b.integer);
    if (py_is_number(a) && py_is_number(b))
        return real_arithmetic(run, op, mr_py_as_real(run, a), mr_py_as_real(run, b));
    if (op == PY_ADD && a.kind == b.kind && can_be_joined(a))
        return a.kind == PY_STRING ? add_strings(run, a, b) : add_lists(run, a, b);
    if (op == PY_MULTIPLY && can_be_joined(a) && py_is_integer(b)) return repeat(run, a, b.integer);
    if (op == PY_MULTIPLY && can_be_joined(b) && py_is_integer(a)) return repeat(run, b, a.integer);
    if (op == PY_MODULO && a.kind == PY_STRING) return mr_py_percent(run, a, b);
    if (a.kind == PY_UNDEFINED || b.kind == PY_UNDEFINED)
        mr_py_type_error(run, a.kind == PY_UNDEFINED ? a : b, "a value");
    jinja_raise(run, "cannot compute %s %s %s", mr_py_type_name(a), mr_py_operator_symbol(op),
                mr_py_type_name(b));
}

static py_value operate(jinja_run *run, py_operator op, py_value a, py_value b)
{
    switch (op) {
    case PY_CONCATENATE:
        if (a.kind != PY_STRING) a = py_string(mr_py_str(run, a));
        return join_strings(run, a, mr_py_str(run, b));
    case PY_EQUAL: return py_bool(mr_py_equal(run, a, b));
    case PY_UNEQUAL: return py_bool(!mr_py_equal(run, a, b));
    case PY_LESS: return py_bool(mr_py_less(run, a, b));
    case PY_LESS_EQUAL: return py_bool(mr_py_less(run, a, b) || mr_py_equal(run, a, b));
    case PY_GREATER: return py_bool(mr_py_less(run, b, a));
    case PY_GREATER_EQUAL: return py_bool(mr_py_less(run, b, a) || mr_py_equal(run, a, b));
    case PY_IN: return py_bool(mr_py_contains(run, b, a));
    case PY_NOT_IN: return py_bool(!mr_py_contains(run, b, a));
    default: return arithmetic(run, op, a, b);
    }
}

py_value mr_py_operate(jinja_run *run, py_operator op, py_value a, py_value b)
{
    return py_trust_if(py_is_trusted(a) && py_is_trusted(b), operate(run, op, a, b));
}
