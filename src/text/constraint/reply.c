#include "text/constraint/reply.h"

#include "text/constraint/literals.h"

int32_t mr_reply_write_arguments(mr_schema_compiler *compiler, const mr_demands *demands,
                                 const char *tool, int32_t next)
{
    compiler->best_effort = !json_object_get(demands->strict, tool);
    int32_t start =
        mr_content_write_json(compiler, json_object_get(demands->tools, tool), true, next);
    compiler->best_effort = false;
    return mr_grammar_require(compiler->grammar, start, tool);
}

/* Whether the parser is sure to find the end of a name that stands between markers. */
static bool is_plain_name(const char *name)
{
    for (const uint8_t *c = (const uint8_t *)name; *c; c++)
        if (*c <= ' ' || strchr("\"\\<>[]{}", *c)) return false;
    return true;
}

/* A tool's name as a call spells it, in `arena`. */
static mr_slice spell_name(mr_grammar *g, mr_arena *arena, const mr_demands *demands,
                           const char *name)
{
    if (is_plain_name(name)) return mr_slice_of(name);
    if (demands->form.calls->style != MR_CALL_OBJECT) {
        if (json_object_get(demands->strict, name))
            mr_grammar_fail(g, MR_ERR_ARGUMENT,
                            "a strict tool's name cannot have a space, quote or bracket in this "
                            "model's calls");
        return mr_slice_of(name);
    }
    mr_buffer quoted = {0};
    mr_json_append_string(&quoted, name, strlen(name));
    const char *copy = quoted.failed ? NULL : mr_arena_copy(arena, quoted.data, quoted.length);
    mr_slice spelling = copy ? (mr_slice){copy + 1, quoted.length - 2} : mr_slice_of("");
    if (!copy) mr_grammar_fail_memory(g);
    mr_buffer_release(&quoted);
    return spelling;
}

/* Any tool's name and its arguments, then `next`. */
static int32_t write_tools(mr_schema_compiler *compiler, const mr_demands *demands, int32_t next)
{
    mr_grammar *g = compiler->grammar;
    mr_arena arena = {0};
    mr_literal *names = mr_arena_alloc(&arena, json_object_size(demands->tools), sizeof *names);
    if (!names) return mr_grammar_fail_memory(g);
    size_t count = 0;
    for (void *at = json_object_iter(demands->tools); at && !mr_grammar_failed(g);
         at = json_object_iter_next(demands->tools, at)) {
        const char *name = json_object_iter_key(at);
        int32_t arguments = mr_reply_write_arguments(compiler, demands, name, next);
        arguments = mr_grammar_marker(g, demands->form.calls->forced.after_name, arguments);
        names[count++] = (mr_literal){spell_name(g, &arena, demands, name), arguments};
        if (mr_grammar_failed(g)) mr_error_prefix(&g->failure, "tool \"%.100s\"", name);
    }
    int32_t start = mr_grammar_literals(g, names, count);
    mr_arena_release(&arena);
    return start;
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
    mr_grammar_link(g, start, write_tools(compiler, demands, rest));
    return start;
}

/* Free text, which switches to the `calls` grammar once it opens a tool call. XGrammar calls this a
 * structural tag with a trigger. */
static int32_t write_free_text(mr_grammar *g, const mr_call_syntax *syntax, bool at_start,
                               int32_t calls)
{
    const mr_forced_text *text = &syntax->forced;
    const char *opener = syntax->open ? syntax->open : text->before_name;
    const char *lead = *text->before_calls ? text->before_calls : text->before_name;
    if (*text->before_calls) calls = mr_grammar_marker(g, text->before_name, calls);
    if (syntax->group_open) opener = syntax->group_open;
    if (!strncmp(lead, opener, strlen(opener))) lead += strlen(opener);
    int32_t start = mr_grammar_until(g, opener, mr_grammar_marker(g, lead, calls), MR_RETURN);
    if (!syntax->bare || !at_start) return start;

    /* In this syntax a leading "{" opens a call too, so free text may not begin with one. */
    int32_t opened = mr_grammar_marker(g, (char[]){opener[0], '\0'}, start + 1);
    for (int byte = '!'; byte < 256; byte++)
        if (byte != '{' && byte != (uint8_t)opener[0])
            opened = mr_grammar_either(g, opened, mr_grammar_range(g, byte, byte, start));
    return opened;
}

/* With `continues`, the prompt has begun the content. */
static int32_t write_answer(mr_schema_compiler *compiler, const mr_demands *demands, bool continues)
{
    mr_grammar *g = compiler->grammar;
    const mr_call_syntax *syntax = demands->form.calls;
    if (!syntax) {
        int32_t content = mr_content_write(compiler, &demands->content);
        return demands->content.kind == MR_CONTENT_JSON ? mr_schema_space(compiler, content)
                                                        : content;
    }
    bool calls_come_first = *syntax->forced.before_content || syntax->bare;
    if (continues && calls_come_first && demands->must_call)
        return mr_grammar_fail(g, MR_ERR_ARGUMENT,
                               "\"tool_choice\" requires a call, which in this model's syntax "
                               "cannot follow the text of \"continue_final_message\"");

    int32_t calls = write_calls(compiler, demands), content = MR_DEAD;
    if (!demands->must_call)
        content = demands->content.source ? mr_content_write(compiler, &demands->content)
                                          : write_free_text(g, syntax, !continues, calls);
    if (continues && calls_come_first) return content;
    calls = mr_grammar_marker(g, syntax->forced.before_name, calls);
    calls = mr_grammar_marker(g, syntax->forced.before_calls, calls);
    return mr_grammar_either(g, calls,
                             mr_grammar_marker(g, syntax->forced.before_content, content));
}

int32_t mr_reply_write(mr_schema_compiler *compiler, const mr_demands *demands)
{
    mr_grammar *g = compiler->grammar;
    const mr_reasoning_syntax *syntax = demands->form.reasoning;
    mr_reasoning_state state = demands->form.reasoning_state;
    if (demands->content.is_compact) compiler->space = MR_RETURN;
    bool continues = demands->form.continues && state == MR_REASONING_NONE;
    int32_t answer = write_answer(compiler, demands, continues);
    if (state == MR_REASONING_NONE) return answer;
    int32_t inside =
        mr_grammar_until(g, syntax->close, mr_grammar_text(g, syntax->gap, answer), MR_DEAD);
    if (state == MR_REASONING_OPEN) return inside;
    /* The parser takes `open` for reasoning even where the answer could begin with it. */
    g->cut = mr_grammar_label(g);
    mr_grammar_link(g, g->cut, inside);
    return mr_grammar_either(g, answer, mr_grammar_marker(g, syntax->open, g->cut));
}
