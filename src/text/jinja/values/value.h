/* Template values, which behave as Python's do. They are passed by value, and what they point to
 * lives in the run's arena or in the JSON that they came from. */
#pragma once

#include "text/jinja/values/trust.h"

typedef enum py_kind {
    PY_ABSENT, /* no value at all: an argument that was left out, or a key that was not found */
    PY_UNDEFINED,
    PY_NONE,
    PY_BOOL,
    PY_INT,
    PY_FLOAT,
    PY_STRING,
    PY_LIST, /* from here to PY_GENERATOR, `list` holds the items */
    PY_TUPLE,
    PY_RANGE,
    PY_VIEW,      /* of a dict: has a length but no indices */
    PY_GENERATOR, /* from filters such as map: has neither, and is used up by reading */
    PY_DICT,
    PY_NAMESPACE,
    PY_CYCLER, /* `dict` holds its attributes */
    PY_LOOP,
    PY_MACRO,
    PY_FUNCTION,
} py_kind;

typedef struct py_value {
    py_kind kind;
    bool markup;  /* a MarkupSafe string, which escapes whatever is added to it */
    bool trusted; /* no part came from the request; strings use `text.trusted` instead */
    union {
        struct {
            py_text text;      /* PY_STRING; for PY_UNDEFINED, the name that was missing */
            py_writer *origin; /* the builder that `+` used, which the next `+` may append to */
        };
        int64_t integer; /* PY_BOOL too */
        double real;
        struct py_list *list;
        struct py_dict *dict;
        struct jinja_loop *loop;
        struct {
            const struct jinja_node *macro;
            struct jinja_scope *closure;
        };
        struct {
            const struct jinja_builtin *function;
            struct py_value *self; /* of a method; else NULL */
        };
    };
} py_value;

typedef struct py_list {
    py_value *items;
    size_t count, capacity;
    const char *label; /* PY_VIEW: its type; PY_RANGE: how it prints */
} py_list;

typedef struct py_entry {
    py_value key, value;
} py_entry;

typedef struct py_dict {
    py_entry *entries; /* in the order of insertion */
    size_t count, capacity;
} py_dict;

static inline py_value py_none(void)
{
    return (py_value){.kind = PY_NONE};
}

static inline py_value py_undefined(py_text name)
{
    return (py_value){.kind = PY_UNDEFINED, .text = name};
}

static inline py_value py_bool(bool truth)
{
    return (py_value){.kind = PY_BOOL, .integer = truth};
}

static inline py_value py_int(int64_t integer)
{
    return (py_value){.kind = PY_INT, .integer = integer};
}

static inline py_value py_float(double real)
{
    return (py_value){.kind = PY_FLOAT, .real = real};
}

static inline py_value py_string(py_text text)
{
    return (py_value){.kind = PY_STRING, .text = text};
}

static inline py_value py_word(const char *word)
{
    return py_string(py_text_of(word));
}

/* A string that is markup if `model` is. */
static inline py_value py_string_like(py_value model, py_text text)
{
    return (py_value){.kind = PY_STRING, .markup = model.markup, .text = text};
}

static inline bool py_is_integer(py_value value)
{
    return value.kind == PY_BOOL || value.kind == PY_INT;
}

static inline bool py_is_number(py_value value)
{
    return py_is_integer(value) || value.kind == PY_FLOAT;
}

static inline bool py_has_items(py_value value)
{
    return value.kind >= PY_LIST && value.kind <= PY_GENERATOR;
}

static inline bool py_is_indexed(py_value value)
{
    return value.kind >= PY_LIST && value.kind <= PY_RANGE;
}

/* Whether an optional argument was passed, and is not None. */
static inline bool py_given(py_value value)
{
    return value.kind != PY_ABSENT && value.kind != PY_NONE;
}

static inline py_value py_or(py_value value, py_value otherwise)
{
    return value.kind == PY_ABSENT ? otherwise : value;
}

/* Whether no part of the value came from the request. */
static inline bool py_is_trusted(py_value value)
{
    return value.kind == PY_STRING ? mr_py_text_is_trusted(value.text) : value.trusted;
}

/* Makes the value trusted if `trusted` is true, and otherwise leaves it as it is. A namespace is
 * never trusted, since anything may be assigned into it later. */
static inline py_value py_trust_if(bool trusted, py_value value)
{
    if (!trusted || value.kind == PY_NAMESPACE) return value;
    if (value.kind == PY_STRING)
        value.text = mr_py_trust_text(value.text);
    else
        value.trusted = true;
    return value;
}

static inline py_value py_trust(py_value value)
{
    return py_trust_if(true, value);
}

/* ---- value.c --------------------------------------------------------------------------------- */

py_value mr_py_new_list(jinja_run *run, py_kind kind, size_t capacity);
py_value mr_py_copy_list(jinja_run *run, py_kind kind, const py_list *items);
py_value mr_py_pair(jinja_run *run, py_value first, py_value second);
void mr_py_push(jinja_run *run, py_list *list, py_value item);
void mr_py_reverse(py_list *list);

py_value mr_py_new_dict(jinja_run *run, py_kind kind);
void mr_py_add_entry(jinja_run *run, py_dict *dict, py_entry entry); /* the key must be new */
py_value mr_py_pairs(jinja_run *run, py_kind kind, const py_dict *dict);

/* Whether all items, or all keys and values, are trusted. */
bool mr_py_items_are_trusted(const py_list *list);
bool mr_py_entries_are_trusted(const py_dict *dict);

/* Converts JSON. Only the string nodes that are also in the array `trusted` are trusted. */
py_value mr_py_from_json(jinja_run *run, const json_t *json, const json_t *trusted);

const char *mr_py_type_name(py_value value);

/* Raises the error for a value that is not `wanted`, such as "a string". */
_Noreturn void mr_py_type_error(jinja_run *run, py_value value, const char *wanted);
py_text mr_py_as_text(jinja_run *run, py_value value);
int64_t mr_py_as_integer(jinja_run *run, py_value value);
double mr_py_as_real(jinja_run *run, py_value value);
int64_t mr_py_truncate(jinja_run *run, double real);

bool mr_py_truth(py_value value);

/* The items that a `for` loop would see. The result may alias the value's own list. */
py_list mr_py_iterate(jinja_run *run, py_value value);

/* ---- compare.c ------------------------------------------------------------------------------- */

bool mr_py_equal(jinja_run *run, py_value a, py_value b);
bool mr_py_less(jinja_run *run, py_value a, py_value b);
bool mr_py_contains(jinja_run *run, py_value container, py_value item);

py_value mr_py_get(jinja_run *run, const py_dict *dict, py_value key); /* or PY_ABSENT */
void mr_py_set(jinja_run *run, py_dict *dict, py_value key, py_value value);

/* Sorts entries by their keys, stably. */
void mr_py_sort(jinja_run *run, py_entry *entries, size_t count, bool reverse);

/* ---- operators.c ----------------------------------------------------------------------------- */

typedef enum py_operator {
    PY_ADD,
    PY_SUBTRACT,
    PY_MULTIPLY,
    PY_DIVIDE,
    PY_FLOOR_DIVIDE,
    PY_MODULO,
    PY_POWER,
    PY_CONCATENATE,
    PY_EQUAL,
    PY_UNEQUAL,
    PY_LESS,
    PY_LESS_EQUAL,
    PY_GREATER,
    PY_GREATER_EQUAL,
    PY_IN,
    PY_NOT_IN,
} py_operator;

const char *mr_py_operator_symbol(py_operator op);
py_value mr_py_operate(jinja_run *run, py_operator op, py_value a, py_value b);
py_value mr_py_negate(jinja_run *run, py_value value);

/* ---- sequence.c ------------------------------------------------------------------------------ */

size_t mr_py_length(jinja_run *run, py_value value);
py_value mr_py_slice(jinja_run *run, py_value value, py_value start, py_value stop, py_value step);
py_text mr_py_join(jinja_run *run, py_text separator, const py_list *strings);

/* ---- access.c -------------------------------------------------------------------------------- */

/* As in Jinja2, value.name tries an attribute and then an item, and value[key] the reverse. A
 * failed lookup gives Undefined, and a lookup on Undefined is an error. mr_py_getattr() tries
 * attributes only. */
py_value mr_py_attribute(jinja_run *run, py_value value, py_text name);
py_value mr_py_item(jinja_run *run, py_value value, py_value key);
py_value mr_py_getattr(jinja_run *run, py_value value, py_text name); /* or PY_ABSENT */

/* ---- print.c and tojson.c -------------------------------------------------------------------- */

py_text mr_py_str(jinja_run *run, py_value value);
void mr_py_write_repr(py_writer *out, py_value value);
void mr_py_write_float(py_writer *out, double real);

/* The value as markup: with HTML's special characters escaped, unless it is markup already. */
py_value mr_py_escape(jinja_run *run, py_value value);

typedef struct py_json_style {
    py_text item_separator, key_separator;
    const py_text *indent; /* NULL for one line */
    bool ascii, sorted;
} py_json_style;

/* `level` is the depth of indentation: 0 for a whole document. */
void mr_py_write_json(py_writer *out, py_value value, const py_json_style *style, int level);
py_value mr_py_repr(jinja_run *run, py_value value);
