/* One compiled chat template, with the results of probing it. A model has up to two such variants:
 * "default" and "tool_use". */
#pragma once

#include "text/chat/messages.h"
#include "text/chat/repairs.h"
#include "text/chat/trace.h"
#include "text/jinja/jinja.h"

typedef struct mr_variant {
    char *source; /* NULL if the model lacks this variant */
    mr_jinja *jinja;
    json_t *defaults;   /* the variables that a chat may override, such as bos_token */
    json_t *trusted;    /* strings that count as template text, such as the roles */
    mr_reply_form form; /* its tool-call and reasoning syntaxes */

    mr_message_style style;
    unsigned usual_repairs; /* always applied: they fix mislabelling, which no trace detects */
    unsigned all_repairs;   /* applied if the chat is otherwise rejected or loses text */
    /* The levels of reasoning_effort, as bits from "none" up, that the template renders without an
     * error; and those of them that its model knows. */
    unsigned rendered_efforts, known_efforts;
    bool defaults_to_no_effort; /* without a level it renders as with "none" */
} mr_variant;

/* Compiles `source`. `tokens` are the special tokens by name. Release `out` after a failure too. */
mr_status mr_variant_compile(mr_variant *out, mr_slice source, json_t *tokens, mr_error *err);
void mr_variant_release(mr_variant *variant);

/* The state of rendering one conversation, which may take several attempts. */
typedef struct mr_rendering {
    const mr_variant *variant;
    json_t *variables; /* whose "messages" are those last rendered */
    size_t steps;      /* shared by all attempts, as in mr_jinja_render() */
    bool continues;    /* the prompt is to end inside the last message */
} mr_rendering;

/* Sets the variables from `chat`, which may be NULL. The caller releases `variables`. */
mr_status mr_rendering_init(mr_rendering *out, const mr_variant *variant, const json_t *chat,
                            mr_error *err);

/* Makes a variable of the field `name` of `chat`, unless "chat_template_kwargs" contradicts it. */
mr_status mr_rendering_adopt(mr_rendering *rendering, const json_t *chat, const char *name,
                             mr_error *err);

/* Renders adapted `messages`, with `repairs`, in place of what `out` held. */
mr_status mr_rendering_run(mr_marked_text *out, mr_rendering *rendering, json_t *messages,
                           unsigned repairs, mr_error *err);

/* The same for a lone user message. */
mr_status mr_rendering_run_plain(mr_marked_text *out, mr_rendering *rendering, mr_error *err);
