/* Wherever the reply parser would begin a call to a strict tool, the mask must have left its free
 * text for the grammar of that call. So each such place is a trigger here, or else the parser
 * refuses strict tools there (reply/detector.c). */
#include "text/constraint/reply.h"

#include "text/constraint/calls.h"
#include "text/constraint/triggers.h"

enum { MAX_NEWLINES = 2 }; /* that templates put around reasoning */

typedef struct writer {
    mr_schema_compiler *compiler;
    mr_grammar *g;
    const mr_demands *demands;
    const mr_call_syntax *syntax;
    mr_arena arena;
    mr_calls calls;
} writer;

/* The parser drops these, unless every byte of the content counts. */
static int32_t write_newlines(writer *w, int32_t next)
{
    if (w->demands->form.answer == MR_ANSWER_EXACT || w->syntax->messages) return next;
    return mr_grammar_repeat(w->g, mr_grammar_text(w->g, "\n", MR_RETURN), 0, MAX_NEWLINES, next);
}

/* ---- Free text ------------------------------------------------------------------------------- */

/* The body of a message, then `after_end`; or a last one, then `otherwise`. */
static int32_t write_message_body(writer *w, int32_t after_end, int32_t otherwise)
{
    const mr_message_syntax *messages = w->syntax->messages;
    const char *reserved[] = {messages->starts[0], messages->starts[1], messages->last_ends[0],
                              messages->last_ends[1]};
    mr_literal triggers[1 + MR_COUNT(reserved)] = {{mr_slice_of(messages->end), after_end}};
    size_t count = 1;
    for (size_t i = 0; i < MR_COUNT(reserved); i++)
        if (reserved[i]) triggers[count++] = (mr_literal){mr_slice_of(reserved[i]), MR_DEAD};
    return mr_grammar_until(w->g, triggers, count, otherwise);
}

/* Messages of free text, from the body of the first. A call may follow each. */
static int32_t write_free_messages(writer *w)
{
    mr_grammar *g = w->g;
    int32_t header = mr_grammar_label(g);
    int32_t another = mr_grammar_marker(g, w->syntax->messages->next, header);
    int32_t body = write_message_body(w, mr_grammar_either(g, another, MR_RETURN), MR_RETURN);
    mr_grammar_link(g, header, w->calls.all);
    mr_grammar_link(g, header, mr_grammar_marker(g, w->syntax->forced.before_content, body));
    mr_grammar_link(g, header, mr_grammar_marker(g, w->syntax->messages->preamble, body));
    return body;
}

/* The trigger `opener`, which leads to the first name by the rest of the text that comes before. */
static mr_literal write_opener(writer *w, const char *opener)
{
    const mr_forced_text *text = &w->syntax->forced;
    mr_slice marker = mr_slice_of(opener);
    if (w->syntax->bare) {
        int32_t closed = opener == w->syntax->group_open
                             ? mr_grammar_marker(w->g, w->syntax->open, w->calls.all)
                             : MR_DEAD;
        return (mr_literal){marker, mr_grammar_either(w->g, w->calls.all, closed)};
    }
    const char *lead = text->before_name;
    int32_t next = w->calls.at_name;
    if (mr_slice_starts(mr_slice_of(text->before_calls), marker)) {
        next = mr_grammar_marker(w->g, lead, next);
        lead = text->before_calls;
    }
    if (mr_slice_starts(mr_slice_of(lead), marker)) lead += marker.length;
    return (mr_literal){marker, mr_grammar_marker(w->g, lead, next)};
}

/* Free text, which switches to the calls once it opens one. */
static int32_t write_free_text(writer *w, bool at_start)
{
    mr_grammar *g = w->g;
    const mr_call_syntax *syntax = w->syntax;
    if (syntax->messages) return write_free_messages(w);
    size_t count = w->calls.n_heads;
    mr_literal *triggers = mr_arena_alloc(&w->arena, count + 2, sizeof *triggers);
    if (!triggers) return mr_grammar_fail_memory(g);
    if (count) memcpy(triggers, w->calls.heads, count * sizeof *triggers);
    triggers[count++] = write_opener(w, syntax->open);
    if (syntax->group_open) triggers[count++] = write_opener(w, syntax->group_open);
    int32_t text = mr_grammar_until(g, triggers, count, MR_RETURN);
    if (syntax->text_follows && w->calls.after != MR_DEAD && !w->demands->single_call)
        mr_grammar_link(g, w->calls.after, text);
    if (!syntax->bare || !at_start) return text;

    /* In this syntax a leading bracket opens a call too, so free text may not begin with one. */
    int32_t start = MR_DEAD;
    for (int byte = '!'; byte < 256; byte++) {
        mr_node step = {byte == *syntax->open ? MR_NODE_MARKER : MR_NODE_BYTE, byte, byte,
                        mr_grammar_after_byte(g, text, byte), MR_DEAD};
        if (byte != *mr_bare_head(syntax))
            start = mr_grammar_either(g, start, mr_grammar_add(g, step));
    }
    return start;
}

/* ---- The answer and the reasoning ------------------------------------------------------------ */

/* Content, with its header unless the prompt `continues` it. */
static int32_t write_content(writer *w, bool continues)
{
    mr_grammar *g = w->g;
    const mr_content *content = &w->demands->content;
    if (w->demands->must_call) return MR_DEAD;
    int32_t body =
        content->source ? mr_content_write(w->compiler, content) : write_free_text(w, !continues);
    if (continues) return body;
    int32_t start = mr_grammar_marker(g, w->syntax->forced.before_content, body);
    if (content->source || !w->syntax->messages) return start;
    return mr_grammar_either(g, start, mr_grammar_marker(g, w->syntax->messages->preamble, body));
}

/* From inside the reasoning. A call in it is held to its schema, and the reply may end with it,
 * before or after the closing marker. The parser then takes it for a call of the answer. */
static int32_t write_reasoning(writer *w, int32_t answer)
{
    mr_grammar *g = w->g;
    const mr_reply_form *form = &w->demands->form;
    if (w->syntax->messages)
        return write_message_body(w, mr_grammar_marker(g, w->syntax->messages->next, answer),
                                  MR_DEAD);
    const char *close = form->reasoning->close;
    int32_t after_call = mr_grammar_label(g);
    mr_literal triggers[] = {
        {mr_slice_of(close), answer},
        {mr_slice_of(w->syntax->forced.before_name), mr_grammar_call(g, w->calls.one, after_call)}};
    int32_t text = mr_grammar_until(g, triggers, 1 + mr_masks_calls_in_reasoning(form), MR_DEAD);
    int32_t closed = mr_grammar_marker(g, close, write_newlines(w, MR_RETURN));
    mr_grammar_link(g, after_call, text);
    mr_grammar_link(g, after_call, write_newlines(w, mr_grammar_either(g, closed, MR_RETURN)));
    return text;
}

static int32_t write_reply(writer *w)
{
    mr_grammar *g = w->g;
    const mr_reply_form *form = &w->demands->form;
    bool continues = form->continues && form->reasoning_state == MR_REASONING_NONE;
    bool calls_come_first = *w->syntax->forced.before_content || w->syntax->bare;
    if (continues && calls_come_first && w->demands->must_call)
        return mr_grammar_fail(g, MR_ERR_ARGUMENT,
                               "\"tool_choice\" requires a call, which in this model's syntax "
                               "cannot follow the text of \"continue_final_message\"");
    w->calls = mr_calls_write(w->compiler, &w->arena, w->demands);
    int32_t content = write_content(w, continues);
    if (continues && calls_come_first) return content;
    int32_t calls = write_newlines(w, w->calls.all), answer = mr_grammar_either(g, calls, content);
    if (form->reasoning_state == MR_REASONING_NONE) return answer;

    const char *gap = form->reasoning->gap;
    if (form->answer == MR_ANSWER_EXACT) calls = mr_grammar_text(g, gap, calls);
    if (w->demands->content.source || w->syntax->bare) content = mr_grammar_text(g, gap, content);
    int32_t inside = write_reasoning(w, mr_grammar_either(g, calls, content));
    if (form->reasoning_state == MR_REASONING_OPEN) return inside;
    /* The parser takes `open` for reasoning even where the answer could begin with it. */
    int32_t open =
        write_newlines(w, mr_grammar_marker(g, form->reasoning->open, mr_grammar_cut(g, inside)));
    return mr_grammar_either(g, answer, open);
}

int32_t mr_reply_write(mr_schema_compiler *compiler, const mr_demands *demands)
{
    if (demands->content.is_compact) compiler->space = MR_RETURN;
    if (!demands->form.calls) { /* a raw prompt */
        int32_t content = mr_content_write(compiler, &demands->content);
        return demands->content.kind == MR_CONTENT_JSON ? mr_schema_space(compiler, content)
                                                        : content;
    }
    writer w = {compiler, compiler->grammar, demands, .syntax = demands->form.calls};
    int32_t start = write_reply(&w);
    mr_arena_release(&w.arena);
    return start;
}
