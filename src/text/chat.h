/* A model's chat template, applied as transformers' apply_chat_template() applies it. It is
 * immutable once loaded, and may be used from any number of threads.
 *
 * We differ from transformers in one way: a conversation is rendered without loss, or refused. Many
 * templates silently drop parts of it, such as a second system message or the text beside a tool
 * call. So a template is probed when it is loaded (chat/probes.h), and each rendering is checked
 * for dropped text (chat/trace.h) and retried with the messages rewritten (chat/repairs.h). */
#pragma once

#include "text/marks.h"
#include "text/tokenizer.h"
#include "text/tools.h"

typedef struct mr_chat_template mr_chat_template;

/* Reads the template and special tokens of the folder, or of `gguf` if that is not NULL. `source`,
 * if given, replaces the template. If there is no template, succeeds with `*out` NULL; a failure is
 * a template that is unusable. `tokenizer` is NULL if the model has none. */
mr_status mr_chat_template_load(mr_chat_template **out, const char *folder, const mr_gguf *gguf,
                                const char *source, const mr_tokenizer *tokenizer, mr_error *err);
void mr_chat_template_free(mr_chat_template *chat_template);

/* The added tokens that delimit the template's turns but are not flagged special. They count as
 * control tokens too. */
const int32_t *mr_chat_turn_tokens(size_t *count, const mr_chat_template *chat_template);

typedef struct mr_prompt {
    mr_marked_text marked;
    const char *source; /* source of the template used; a model may have a second one for tools */
} mr_prompt;

/* Renders `chat`, whose format mr_chat_create() describes. Gives MR_ERR_ARGUMENT if the
 * conversation is malformed, or if the template rejects it or would drop part of it. The caller
 * releases `marked`, even after a failure. */
mr_status mr_chat_render(mr_prompt *prompt, const mr_chat_template *chat_template,
                         const json_t *chat, mr_error *err);

/* The prompt's trusted tail: the text after the last byte that came from the request. */
static inline mr_slice mr_prompt_ending(const mr_prompt *prompt)
{
    const mr_marked_text *marked = &prompt->marked;
    size_t start = marked->n_marks ? marked->marks[marked->n_marks - 1].end : 0;
    return mr_slice_part(mr_slice_buffer(&marked->text), start, marked->text.length);
}
