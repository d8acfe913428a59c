/* Filters for HTML and URLs. */
#include <ctype.h>

#include "text/jinja/builtins/builtins.h"
#include "text/jinja/values/unicode.h"

static py_value safe(jinja_run *run, const jinja_call *call)
{
    return (py_value){.kind = PY_STRING, .markup = true, .text = mr_py_str(run, call->self)};
}

/* The variant says whether markup is escaped again. */
static py_value escape(jinja_run *run, const jinja_call *call)
{
    return mr_py_escape(run, call->variant ? py_string(mr_py_str(run, call->self)) : call->self);
}

static py_text remove_between(jinja_run *run, py_text text, py_text open, py_text close)
{
    py_writer out = {.run = run};
    for (size_t start; (start = mr_py_find(run, text, open, 0)) != PY_NOT_FOUND;) {
        size_t end = mr_py_find(run, text, close, start);
        if (end == PY_NOT_FOUND) break;
        mr_py_write(&out, py_span(text, 0, start));
        text = py_span(text, end + close.length, text.length);
    }
    mr_py_write(&out, text);
    return py_written(&out);
}

/* Undoes the entities that escaping makes. HTML has two thousand more. */
static size_t write_entity(py_writer *out, py_text text)
{
    static const char *const entities[][2] = {{"&amp;", "&"},   {"&lt;", "<"},   {"&gt;", ">"},
                                              {"&quot;", "\""}, {"&#34;", "\""}, {"&#39;", "'"}};
    for (size_t i = 0; i < MR_COUNT(entities); i++) {
        if (!py_starts(text, py_text_of(entities[i][0]))) continue;
        py_put(out, entities[i][1]);
        return strlen(entities[i][0]);
    }
    if (text.length > 2 && (text.data[1] == '#' || (isalpha((unsigned char)text.data[1]) &&
                                                    isalpha((unsigned char)text.data[2]))))
        jinja_unsupported(out->run, "'striptags' does not support the entity at '%.*s'",
                          PY_SHOW(py_span(text, 0, mr_py_offset(text, 10))));
    py_put(out, "&");
    return 1;
}

static py_value strip_tags(jinja_run *run, const jinja_call *call)
{
    py_text text =
        remove_between(run, mr_py_str(run, call->self), py_text_of("<!--"), py_text_of("-->"));
    text = mr_py_strip(run, remove_between(run, text, py_text_of("<"), py_text_of(">")), PY_BOTH,
                       NULL);
    py_writer out = {.run = run};
    for (size_t at = 0; at < text.length;) {
        size_t after_space = mr_py_skip(run, text, at, PY_SPACE);
        if (after_space > at) py_put(&out, " ");
        at = after_space;
        if (text.data[at] == '&')
            at += write_entity(&out, py_span(text, at, text.length));
        else
            mr_py_write_code(&out, mr_py_next(text, &at));
    }
    return py_string(py_written(&out));
}

static py_value xml_attributes(jinja_run *run, const jinja_call *call)
{
    if (call->self.kind != PY_DICT) mr_py_type_error(run, call->self, "a dict");
    py_writer out = {.run = run};
    for (size_t i = 0; i < call->self.dict->count; i++) {
        const py_entry *entry = &call->self.dict->entries[i];
        if (entry->value.kind == PY_NONE || entry->value.kind == PY_UNDEFINED) continue;
        if (strpbrk(mr_py_c_string(run, mr_py_as_text(run, entry->key)), " \t\n\r\f\v/>="))
            jinja_raise(run, "'%.*s' cannot name an attribute", PY_SHOW(entry->key.text));
        if (out.length || mr_py_truth(py_or(call->arg[0], py_bool(true)))) py_put(&out, " ");
        mr_py_write(&out, mr_py_escape(run, entry->key).text);
        py_put(&out, "=\"");
        mr_py_write(&out, mr_py_escape(run, entry->value).text);
        py_put(&out, "\"");
    }
    return py_string(py_written(&out));
}

static void write_url_part(py_writer *out, py_value value, bool in_query)
{
    py_text text = mr_py_str(out->run, value);
    for (size_t i = 0; i < text.length; i++) {
        unsigned char byte = text.data[i];
        if (isalnum(byte) || (byte && strchr(in_query ? "_.-~" : "_.-~/", byte)))
            mr_py_write_code(out, byte);
        else
            mr_py_printf(out, in_query && byte == ' ' ? "+" : "%%%02X", byte);
    }
}

static py_value url_encode(jinja_run *run, const jinja_call *call)
{
    py_writer out = {.run = run};
    py_value value =
        call->self.kind == PY_DICT ? mr_py_pairs(run, PY_LIST, call->self.dict) : call->self;
    if (!py_has_items(value)) {
        write_url_part(&out, value, false);
        return py_string(py_written(&out));
    }
    py_list pairs = mr_py_iterate(run, value);
    for (size_t i = 0; i < pairs.count; i++) {
        py_list pair = mr_py_iterate(run, pairs.items[i]);
        if (pair.count != 2) jinja_raise(run, "'urlencode' needs pairs");
        if (i) py_put(&out, "&");
        write_url_part(&out, pair.items[0], true);
        py_put(&out, "=");
        write_url_part(&out, pair.items[1], true);
    }
    return py_string(py_written(&out));
}

const jinja_builtin mr_jinja_web_filters[] = {
    {"safe", safe, "", 0},
    {"e", escape, "", false},
    {"escape", escape, "", false},
    {"forceescape", escape, "", true},
    {"urlencode", url_encode, "", 0},
    {"striptags", strip_tags, "", 0},
    {"xmlattr", xml_attributes, "autospace?", 0},
    {0},
};
