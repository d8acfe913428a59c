/* String filters, such as trim, indent and wordwrap. */
#include "base/numbers.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/builtins/wrap.h"
#include "text/jinja/values/format.h"
#include "text/jinja/values/unicode.h"

static py_value as_string(jinja_run *run, py_value value)
{
    return py_string_like(value, mr_py_str(run, value));
}

/* Calls a method of str with those of `arguments` that are present. */
static py_value call_method(jinja_run *run, const char *name, py_value self, py_value *arguments,
                            size_t count)
{
    return mr_jinja_invoke(run, mr_jinja_find(mr_jinja_string_methods, py_text_of(name)),
                           as_string(run, self),
                           &(jinja_arguments){.positional = {.items = arguments, .count = count}});
}

static py_value string(jinja_run *run, const jinja_call *call)
{
    return as_string(run, call->self);
}

static py_value change_case(jinja_run *run, const jinja_call *call)
{
    return py_string_like(call->self,
                          mr_py_change_case(run, mr_py_str(run, call->self), call->variant));
}

static py_value trim(jinja_run *run, const jinja_call *call)
{
    return call_method(run, "strip", call->self, (py_value[]){call->arg[0]}, 1);
}

static py_value center(jinja_run *run, const jinja_call *call)
{
    return call_method(run, "center", call->self, (py_value[]){py_or(call->arg[0], py_int(80))}, 1);
}

static py_value replace(jinja_run *run, const jinja_call *call)
{
    py_value arguments[] = {as_string(run, call->arg[0]), as_string(run, call->arg[1]),
                            call->arg[2]};
    return call_method(run, "replace", py_string(mr_py_str(run, call->self)), arguments, 3);
}

static py_value format(jinja_run *run, const jinja_call *call)
{
    py_dict named = call->all->named;
    if (named.count && call->all->positional.count)
        jinja_raise(run, "'format' takes positional or named arguments, not both");
    return mr_py_percent(run, as_string(run, call->self),
                         named.count ? (py_value){.kind = PY_DICT, .dict = &named}
                                     : mr_py_copy_list(run, PY_TUPLE, &call->all->positional));
}

/* Unlike the method, it begins words only after spaces, hyphens and opening brackets. */
static py_value title(jinja_run *run, const jinja_call *call)
{
    py_text text = mr_py_str(run, call->self);
    py_writer out = {.run = run};
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        size_t second = start;
        mr_py_next(text, &second);
        while (end < text.length) {
            int32_t code = mr_py_next(text, &end);
            if (mr_py_in_class(code, PY_SPACE) || (code && code < 0x80 && strchr("-({[<", code)))
                break;
        }
        mr_py_write(&out, mr_py_change_case(run, py_span(text, start, second), PY_UPPER));
        mr_py_write(&out, mr_py_change_case(run, py_span(text, second, end), PY_LOWER));
    }
    return py_string(py_written(&out));
}

static py_value indent(jinja_run *run, const jinja_call *call)
{
    py_value margin = py_or(call->arg[0], py_int(4));
    if (margin.kind != PY_STRING) margin = mr_py_operate(run, PY_MULTIPLY, py_word(" "), margin);
    bool first = mr_py_truth(call->arg[1]), blank = mr_py_truth(call->arg[2]);
    py_text text = mr_py_operate(run, PY_ADD, call->self, py_word("\n")).text;
    const py_list *lines = mr_py_split_lines(run, text, false).list;
    py_writer out = {.run = run};
    for (size_t i = 0; i < lines->count; i++) {
        py_text line = lines->items[i].text;
        if (i) py_put(&out, "\n");
        if (i ? blank || line.length : first) mr_py_write(&out, margin.text);
        mr_py_write(&out, line);
    }
    return py_string_like(call->self, py_written(&out));
}

static py_value truncate_text(jinja_run *run, const jinja_call *call)
{
    int64_t length = mr_py_as_integer(run, py_or(call->arg[0], py_int(255)));
    int64_t leeway = py_given(call->arg[3]) ? mr_py_as_integer(run, call->arg[3]) : 5;
    py_value end = py_or(call->arg[2], py_word("..."));
    int64_t end_length = (int64_t)mr_py_length(run, end);
    if (length < end_length || leeway < 0)
        jinja_raise(run, "'truncate' has no room for its ending");
    if ((int64_t)mr_py_length(run, call->self) - leeway <= length) return call->self;
    py_text text = mr_py_as_text(run, call->self);
    text.length = mr_py_offset(text, length - end_length);
    if (!mr_py_truth(call->arg[1])) {
        size_t space = mr_py_find_last(run, text, py_text_of(" "));
        text.length = MR_MIN(text.length, space);
    }
    return mr_py_operate(run, PY_ADD, py_string_like(call->self, text), end);
}

static py_value word_wrap(jinja_run *run, const jinja_call *call)
{
    py_wrapping rules = {
        .width = mr_py_as_integer(run, py_or(call->arg[0], py_int(79))),
        .break_long_words = mr_py_truth(py_or(call->arg[1], py_bool(true))),
        .break_on_hyphens = mr_py_truth(py_or(call->arg[3], py_bool(true))),
    };
    py_text newline = py_given(call->arg[2]) ? mr_py_as_text(run, call->arg[2]) : py_text_of("\n");
    py_list *lines = mr_py_split_lines(run, mr_py_as_text(run, call->self), false).list;
    for (size_t i = 0; i < lines->count; i++) {
        py_list wrapped = mr_py_wrap(run, lines->items[i].text, &rules);
        lines->items[i] = py_string(mr_py_join(run, newline, &wrapped));
    }
    return py_string(mr_py_join(run, newline, lines));
}

static py_value word_count(jinja_run *run, const jinja_call *call)
{
    py_text text = mr_py_str(run, call->self);
    int64_t count = 0;
    mr_jinja_count_steps(run, text.length);
    for (size_t at = 0; at < text.length;) {
        if (!mr_py_in_class(mr_py_next(text, &at), PY_WORD)) continue;
        at = mr_py_skip(run, text, at, PY_WORD);
        count++;
    }
    return py_int(count);
}

const jinja_builtin mr_jinja_text_filters[] = {
    {"string", string, "", 0},
    {"lower", change_case, "", PY_LOWER},
    {"upper", change_case, "", PY_UPPER},
    {"capitalize", change_case, "", PY_CAPITALIZE},
    {"title", title, "", 0},
    {"trim", trim, "chars?", 0},
    {"center", center, "width?", 0},
    {"replace", replace, "old new count?", 0},
    {"format", format, "*", 0},
    {"indent", indent, "width? first? blank?", 0},
    {"truncate", truncate_text, "length? killwords? end? leeway?", 0},
    {"wordwrap", word_wrap, "width? break_long_words? wrapstring? break_on_hyphens?", 0},
    {"wordcount", word_count, "", 0},
    {0},
};
