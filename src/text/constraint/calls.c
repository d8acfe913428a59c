#include "text/constraint/calls.h"

#include "text/reply/muse.h"

enum { MAX_ID_BYTES = 32 };

static const char *label_of(const mr_demands *demands, const char *tool)
{
    return json_string_value(json_object_get(demands->labels, tool));
}

int32_t mr_calls_write_arguments(mr_schema_compiler *compiler, const mr_demands *demands,
                                 const char *tool)
{
    compiler->best_effort = !json_object_get(demands->strict, tool);
    int32_t start = mr_content_write_json(compiler, json_object_get(demands->tools, tool),
                                          demands->form.calls, MR_RETURN);
    compiler->best_effort = false;
    return mr_grammar_require(compiler->grammar, start, label_of(demands, tool));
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

/* Each tool's name, with the rule for its arguments as `next`. */
static mr_literal *write_tools(mr_schema_compiler *compiler, mr_arena *arena,
                               const mr_demands *demands)
{
    mr_grammar *g = compiler->grammar;
    mr_literal *tools = mr_arena_alloc(arena, json_object_size(demands->tools), sizeof *tools);
    if (!tools) mr_grammar_fail_memory(g);
    size_t count = 0;
    for (void *at = json_object_iter(demands->tools); tools && at && !mr_grammar_failed(g);
         at = json_object_iter_next(demands->tools, at)) {
        const char *name = json_object_iter_key(at);
        int32_t arguments = mr_calls_write_arguments(compiler, demands, name);
        tools[count++] = (mr_literal){spell_name(g, arena, demands, name), arguments};
        if (mr_grammar_failed(g)) mr_error_prefix(&g->failure, "%s", label_of(demands, name));
    }
    return mr_grammar_failed(g) ? NULL : tools;
}

/* Any tool's name, the rule `after_name` and its arguments, then `next`. */
static int32_t write_names(mr_grammar *g, const mr_literal *tools, size_t count, int32_t after_name,
                           int32_t next)
{
    mr_literal *names = mr_alloc(count, sizeof *names);
    if (!names) return mr_grammar_fail_memory(g);
    for (size_t i = 0; i < count; i++) {
        int32_t arguments = mr_grammar_call(g, tools[i].next, next);
        names[i] = (mr_literal){tools[i].text, mr_grammar_call(g, after_name, arguments)};
    }
    int32_t start = mr_grammar_literals(g, names, count);
    mr_free(names);
    return start;
}

/* An id between two markers, or nothing, then `next`. The parser drops the id. */
static int32_t write_optional_id(mr_grammar *g, const char *before, const char *after, int32_t next)
{
    if (!before) return next;
    int32_t letter = mr_grammar_either(g, mr_grammar_range(g, 'a', 'z', MR_RETURN),
                                       mr_grammar_range(g, 'A', 'Z', MR_RETURN));
    int32_t character = mr_grammar_either(g, letter, mr_grammar_range(g, '0', '9', MR_RETURN));
    int32_t id =
        mr_grammar_repeat(g, character, 1, MAX_ID_BYTES, mr_grammar_marker(g, after, next));
    return mr_grammar_either(g, next, mr_grammar_marker(g, before, id));
}

/* A message to a tool, in each order of its header, to the end of the reply. */
static int32_t write_message(mr_grammar *g, const mr_message_syntax *syntax,
                             const mr_literal *tools, size_t count)
{
    int32_t body = mr_grammar_marker(g, syntax->body_open, MR_RETURN), type = MR_DEAD,
            start = MR_DEAD;
    for (size_t i = 0; i < MR_COUNT(syntax->content_types); i++)
        type = mr_grammar_either(g, type, mr_grammar_marker(g, syntax->content_types[i], body));
    for (size_t i = 0; i < MR_COUNT(syntax->headers); i++) {
        const mr_call_header *header = &syntax->headers[i];
        int32_t names =
            write_names(g, tools, count, mr_grammar_marker(g, header->after_name, type), MR_RETURN);
        start = mr_grammar_either(g, start, mr_grammar_marker(g, header->before_name, names));
    }
    return start;
}

/* Muse Glimmer's calls, to the end of the reply. Each is a message, and names its tool twice. */
static int32_t write_addressed_calls(mr_grammar *g, const mr_demands *demands, mr_literal *tools,
                                     size_t count)
{
    const mr_forced_text *text = &demands->form.calls->forced;
    const mr_message_syntax *messages = demands->form.calls->messages;
    int32_t before = mr_grammar_marker(g, messages->body_open,
                                       mr_grammar_marker(g, text->before_name, MR_RETURN));
    int32_t after = mr_grammar_marker(g, text->after_name, MR_RETURN);
    int32_t rest = mr_grammar_label(g), tail = mr_grammar_marker(g, text->after_arguments, rest);
    for (mr_literal *tool = tools; tool < tools + count; tool++) {
        if (mr_is_muse_channel(tool->text))
            return mr_grammar_fail(g, MR_ERR_ARGUMENT,
                                   "this model cannot call a tool named \"self\" or \"user\"");
        int32_t arguments = mr_grammar_call(g, after, mr_grammar_call(g, tool->next, tail));
        tool->next = mr_grammar_call(
            g, before, mr_grammar_bytes(g, tool->text.data, tool->text.length, arguments));
    }
    int32_t start = mr_grammar_marker(g, messages->headers[0].before_name,
                                      mr_grammar_literals(g, tools, count));
    mr_grammar_link(g, rest, MR_RETURN);
    if (!demands->single_call)
        mr_grammar_link(g, rest, mr_grammar_marker(g, text->between_calls, start));
    return start;
}

/* A piece of the forced text, then `next`. */
static int32_t write_piece(mr_grammar *g, const mr_call_syntax *syntax, const char *piece,
                           int32_t next)
{
    bool is_optional = syntax->optional_newlines && strcmp(piece, "\n") == 0;
    return mr_grammar_either(g, mr_grammar_marker(g, piece, next), is_optional ? next : MR_DEAD);
}

/* What may stand after `after_calls`. Some templates end every call with the newline that others
 * put between calls; a model that wrote it would otherwise have to call again, and for ever. */
static int32_t write_ending(mr_grammar *g, const mr_call_syntax *syntax)
{
    const mr_forced_text *text = &syntax->forced;
    bool has_lines =
        text->between_calls && strcmp(text->between_calls, "\n") == 0 && !*text->after_calls;
    const char *last = has_lines ? "\n" : syntax->bare ? syntax->close : NULL;
    return mr_grammar_either(g, last ? mr_grammar_marker(g, last, MR_RETURN) : MR_DEAD, MR_RETURN);
}

/* Only a strict tool needs one: the parser recovers calls to the others without a mask. */
static void add_heads(mr_calls *calls, mr_grammar *g, mr_arena *arena, const mr_demands *demands,
                      const mr_literal *tools, int32_t next)
{
    const char *before = mr_masked_head_without_opener(&demands->form);
    const char *after = demands->form.calls->forced.after_name;
    if (!before || demands->must_call) return;
    size_t count = json_object_size(demands->tools);
    calls->heads = mr_arena_alloc(arena, count, sizeof *calls->heads);
    for (size_t i = 0; i < count; i++) {
        mr_slice name = tools[i].text;
        if (!json_object_getn(demands->strict, name.data, name.length)) continue;
        char *text = mr_format("%s%s%s", before, name.data, after);
        const char *head = text ? mr_arena_copy(arena, text, strlen(text)) : NULL;
        if (head && calls->heads)
            calls->heads[calls->n_heads++] =
                (mr_literal){{head, strlen(text)}, mr_grammar_call(g, tools[i].next, next)};
        else
            mr_grammar_fail_memory(g);
        mr_free(text);
    }
}

mr_calls mr_calls_write(mr_schema_compiler *compiler, mr_arena *arena, const mr_demands *demands)
{
    mr_grammar *g = compiler->grammar;
    const mr_call_syntax *syntax = demands->form.calls;
    const mr_forced_text *text = &syntax->forced;
    size_t count = json_object_size(demands->tools);
    mr_literal *tools = count ? write_tools(compiler, arena, demands) : NULL;
    if (!tools) return (mr_calls){0};
    if (syntax->style == MR_CALL_HARMONY)
        return (mr_calls){.all = write_message(g, syntax->messages, tools, count)};
    if (syntax->messages) return (mr_calls){.all = write_addressed_calls(g, demands, tools, count)};

    /* Where a call needs no opener, the parser takes content that begins like one for a call. */
    int32_t arguments = MR_RETURN;
    if (syntax->bare) arguments = mr_grammar_cut(g, MR_RETURN);
    int32_t after_name = write_optional_id(g, syntax->id_open, "",
                                           write_piece(g, syntax, text->after_name, arguments));
    int32_t tail = write_optional_id(g, text->before_id, text->after_id,
                                     mr_grammar_marker(g, text->after_arguments, MR_RETURN));
    int32_t rest = mr_grammar_label(g);
    mr_calls calls = {.one = write_names(g, tools, count, after_name, tail), .after = rest};
    calls.at_name = mr_grammar_call(g, calls.one, rest);
    int32_t first = mr_grammar_marker(g, text->before_name, calls.at_name);
    calls.all = mr_grammar_marker(g, text->before_calls, first);
    mr_grammar_link(g, rest, mr_grammar_marker(g, text->after_calls, write_ending(g, syntax)));
    if (text->between_calls && !demands->single_call)
        mr_grammar_link(g, rest, write_piece(g, syntax, text->between_calls, first));
    add_heads(&calls, g, arena, demands, tools, mr_grammar_call(g, tail, rest));
    return calls;
}
