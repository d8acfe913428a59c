/* A model's chat template, applied as transformers' apply_chat_template() applies it. It does not
 * change once loaded, and may be used from any number of threads. */
#pragma once

#include "text/marks.h"
#include "text/tokenizer.h"
#include "text/tools.h"

typedef struct mr_chat_template mr_chat_template;

/* Reads the folder's template and special tokens. `source`, if given, replaces the template.
 * If there is no template, succeeds with `*out` NULL; a failure is a template that is unusable.
 * `tokenizer` is NULL if the model has none. */
mr_status mr_chat_template_load(mr_chat_template **out, const char *folder, const char *source,
                                const mr_tokenizer *tokenizer, mr_error *err);
void mr_chat_template_free(mr_chat_template *chat_template);

/* The added tokens that are not flagged special, but set off the template's turns. */
const int32_t *mr_chat_turn_tokens(size_t *count, const mr_chat_template *chat_template);

typedef struct mr_prompt {
    mr_marked_text marked;
    const char *source; /* the Jinja that rendered it; a model may have another one for tools */
} mr_prompt;

/* Renders `chat`, which is as mr_chat_create() describes. A conversation that is malformed, or that
 * the template refuses or would leave some of out, gives MR_ERR_ARGUMENT. The caller releases
 * `marked`, even after a failure. */
mr_status mr_chat_render(mr_prompt *prompt, const mr_chat_template *chat_template,
                         const json_t *chat, mr_error *err);

/* What the template wrote after the last of the request's text. */
static inline mr_slice mr_prompt_ending(const mr_prompt *prompt)
{
    const mr_marked_text *marked = &prompt->marked;
    size_t start = marked->n_marks ? marked->marks[marked->n_marks - 1].end : 0;
    return mr_slice_part(mr_slice_buffer(&marked->text), start, marked->text.length);
}
