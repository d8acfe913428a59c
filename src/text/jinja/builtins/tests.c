/* Jinja's built-in tests, as in `x is string`. */
#include "text/jinja/builtins/builtins.h"

#define KIND(name) (1 << PY_##name)

/* Jinja2's tests check only for a Python protocol, such as __len__ and __getitem__, which dicts and
 * Undefined also implement. */
enum {
    SEQUENCES =
        KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT),
    ITERABLES = SEQUENCES | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION),
};

static py_value has_kind(jinja_run *run, const jinja_call *call)
{
    (void)run;
    return py_bool(call->variant & 1 << call->self.kind);
}

static py_value is_constant(jinja_run *run, const jinja_call *call)
{
    (void)run;
    return py_bool(call->self.kind == PY_BOOL && call->self.integer == call->variant);
}

static py_value is_escaped(jinja_run *run, const jinja_call *call)
{
    (void)run;
    return py_bool(call->self.markup);
}

static py_value compares(jinja_run *run, const jinja_call *call)
{
    return mr_py_operate(run, call->variant, call->self, call->arg[0]);
}

static py_value has_remainder(jinja_run *run, const jinja_call *call)
{
    py_value remainder = mr_py_operate(run, PY_MODULO, call->self, py_or(call->arg[0], py_int(2)));
    return py_bool(mr_py_equal(run, remainder, py_int(call->variant)));
}

static py_value is_same(jinja_run *run, const jinja_call *call)
{
    py_value a = call->self, b = call->arg[0];
    if (a.kind != b.kind || a.kind == PY_UNDEFINED) return py_bool(false);
    if (a.kind == PY_DICT) return py_bool(a.dict == b.dict);
    return py_bool(py_has_items(a) ? a.list == b.list : mr_py_equal(run, a, b));
}

static py_value has_case(jinja_run *run, const jinja_call *call)
{
    const jinja_builtin *method =
        mr_jinja_find(mr_jinja_string_methods, py_text_of(call->variant ? "isupper" : "islower"));
    return mr_jinja_invoke(run, method, py_string(mr_py_str(run, call->self)), call->all);
}

const jinja_builtin mr_jinja_tests[] = {
    {"defined", has_kind, "", ~KIND(UNDEFINED)},
    {"undefined", has_kind, "", KIND(UNDEFINED)},
    {"none", has_kind, "", KIND(NONE)},
    {"boolean", has_kind, "", KIND(BOOL)},
    {"integer", has_kind, "", KIND(INT)},
    {"float", has_kind, "", KIND(FLOAT)},
    {"number", has_kind, "", KIND(BOOL) | KIND(INT) | KIND(FLOAT)},
    {"string", has_kind, "", KIND(STRING)},
    {"mapping", has_kind, "", KIND(DICT)},
    {"sequence", has_kind, "", SEQUENCES},
    {"iterable", has_kind, "", ITERABLES},
    {"callable", has_kind, "", CALLABLES},
    {"true", is_constant, "", true},
    {"false", is_constant, "", false},
    {"escaped", is_escaped, "", 0},
    {"even", has_remainder, "", 0},
    {"odd", has_remainder, "", 1},
    {"divisibleby", has_remainder, "num", 0},
    {"sameas", is_same, "other", 0},
    {"lower", has_case, "", false},
    {"upper", has_case, "", true},
    {"in", compares, "seq", PY_IN},
    {"==", compares, "other", PY_EQUAL},
    {"eq", compares, "other", PY_EQUAL},
    {"equalto", compares, "other", PY_EQUAL},
    {"!=", compares, "other", PY_UNEQUAL},
    {"ne", compares, "other", PY_UNEQUAL},
    {"<", compares, "other", PY_LESS},
    {"lt", compares, "other", PY_LESS},
    {"lessthan", compares, "other", PY_LESS},
    {"<=", compares, "other", PY_LESS_EQUAL},
    {"le", compares, "other", PY_LESS_EQUAL},
    {">", compares, "other", PY_GREATER},
    {"gt", compares, "other", PY_GREATER},
    {"greaterthan", compares, "other", PY_GREATER},
    {">=", compares, "other", PY_GREATER_EQUAL},
    {"ge", compares, "other", PY_GREATER_EQUAL},
    {0},
};
