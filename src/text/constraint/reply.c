/* The grammar of a whole reply: reasoning, then content or calls. */
#include <string.h>

#include "text/constraint/demands.h"

/* A tool's name is emitted unescaped, inside JSON or between markers, so it must not need
 * escaping. */
static bool is_plain_name(const char *name)
{
    for (const uint8_t *c = (const uint8_t *)name; *c; c++)
        if (*c <= ' ' || strchr("\"\\<>[]{}", *c)) return false;
    return true;
}

/* From the name of the first call to the end of the reply. */
static int32_t write_calls(mr_schema_compiler *compiler, const mr_demands *demands)
{
    mr_grammar *g = compiler->grammar;
    const mr_forced_text *text = &demands->form.calls->forced;
    int32_t start = mr_grammar_label(g), rest = mr_grammar_marker(g, text->after_calls, MR_RETURN);
    if (text->between_calls && !demands->single_call) {
        int32_t another = mr_grammar_marker(g, text->before_name, start);
        rest = mr_grammar_either(g, rest, mr_grammar_marker(g, text->between_calls, another));
    }
    rest = mr_grammar_marker(g, text->after_arguments, rest);

    const char *name;
    json_t *schema;
    json_object_foreach(demands->tools, name, schema)
    {
        if (!is_plain_name(name))
            return mr_grammar_fail(g, MR_ERR_ARGUMENT,
                                   "the tool \"%.100s\" has a space, quote or bracket in its name",
                                   name);
        int32_t arguments =
            mr_grammar_require(g, mr_schema_compile(compiler, schema, true, rest), name);
        mr_grammar_link(
            g, start, mr_grammar_text(g, name, mr_grammar_marker(g, text->after_name, arguments)));
        if (mr_grammar_failed(g)) {
            mr_error_prefix(&g->failure, "tool \"%.100s\"", name);
            break;
        }
    }
    return start;
}

/* Free text, which switches to the `calls` grammar once it opens a tool call. XGrammar calls this a
 * structural tag with a trigger. */
static int32_t write_free_text(mr_grammar *g, const mr_call_syntax *syntax, int32_t calls)
{
    const mr_forced_text *text = &syntax->forced;
    const char *opener = syntax->open ? syntax->open : text->before_name;
    const char *lead = *text->before_calls ? text->before_calls : text->before_name;
    if (*text->before_calls) calls = mr_grammar_marker(g, text->before_name, calls);
    if (syntax->group_open) opener = syntax->group_open;
    if (!strncmp(lead, opener, strlen(opener))) lead += strlen(opener);
    int32_t start = mr_grammar_until(g, opener, mr_grammar_marker(g, lead, calls), MR_RETURN);
    if (!syntax->bare) return start;

    /* In this syntax a leading "{" opens a call too, so free text may not begin with one. The
     * opener's first byte is not consumed here on its own, or the search above would miss the
     * opener. */
    int32_t opened = mr_grammar_marker(g, opener, mr_grammar_marker(g, lead, calls));
    for (int byte = '!'; byte < 256; byte++)
        if (byte != '{' && byte != (uint8_t)opener[0])
            opened = mr_grammar_either(g, opened, mr_grammar_range(g, byte, byte, start));
    return opened;
}

static int32_t write_content(mr_schema_compiler *compiler, const json_t *schema)
{
    int32_t value = mr_schema_compile(compiler, schema, false, MR_RETURN);
    return mr_grammar_require(compiler->grammar, value, NULL);
}

static int32_t write_answer(mr_schema_compiler *compiler, const mr_demands *demands)
{
    mr_grammar *g = compiler->grammar;
    const mr_call_syntax *syntax = demands->form.calls;
    if (!syntax) return mr_schema_space(compiler, write_content(compiler, demands->content));

    int32_t calls = write_calls(compiler, demands), content = MR_DEAD;
    if (!demands->must_call)
        content = demands->content ? write_content(compiler, demands->content)
                                   : write_free_text(g, syntax, calls);
    calls = mr_grammar_marker(g, syntax->forced.before_name, calls);
    calls = mr_grammar_marker(g, syntax->forced.before_calls, calls);
    return mr_grammar_either(g, calls,
                             mr_grammar_marker(g, syntax->forced.before_content, content));
}

int32_t mr_demands_write(mr_schema_compiler *compiler, const mr_demands *demands)
{
    mr_grammar *g = compiler->grammar;
    const mr_reasoning_syntax *syntax = demands->form.reasoning;
    int32_t answer = write_answer(compiler, demands);
    if (demands->form.reasoning_state == MR_REASONING_NONE) return answer;
    int32_t inside =
        mr_grammar_until(g, syntax->close, mr_grammar_text(g, syntax->gap, answer), MR_DEAD);
    if (demands->form.reasoning_state == MR_REASONING_OPEN) return inside;
    /* The parser takes `open` for reasoning even where the answer could begin with it. */
    g->cut = mr_grammar_label(g);
    mr_grammar_link(g, g->cut, inside);
    return mr_grammar_either(g, answer, mr_grammar_marker(g, syntax->open, g->cut));
}
