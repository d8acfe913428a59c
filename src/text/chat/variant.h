/* One compiled chat template, with what examples have shown of it. A model may have two. */
#pragma once

#include "text/chat/messages.h"
#include "text/chat/repairs.h"
#include "text/chat/trace.h"
#include "text/jinja/jinja.h"

typedef struct mr_variant {
    char *source; /* NULL if the model lacks this variant */
    mr_jinja *jinja;
    json_t *defaults;   /* the variables that a chat may override, such as bos_token */
    json_t *trusted;    /* the string nodes that count as the template's text, such as roles */
    mr_reply_form form; /* its syntaxes of calls and of reasoning */

    mr_message_style style;
    unsigned usual_repairs; /* for every chat, since the template would mislabel and not lose */
    unsigned all_repairs;   /* for a chat that it would otherwise refuse or lose some of */
} mr_variant;

/* Compiles `source`. `tokens` are the special tokens by name. Release `out` after a failure too. */
mr_status mr_variant_compile(mr_variant *out, mr_slice source, json_t *tokens, mr_error *err);
void mr_variant_release(mr_variant *variant);

/* One conversation on its way through a variant. */
typedef struct mr_rendering {
    const mr_variant *variant;
    json_t *variables; /* whose "messages" are those last rendered */
    size_t steps;      /* shared by all attempts, as in mr_jinja_render() */
} mr_rendering;

/* Sets the variables from `chat`, which may be NULL. The caller releases `variables`. */
mr_status mr_rendering_init(mr_rendering *out, const mr_variant *variant, const json_t *chat,
                            mr_error *err);

/* Renders adapted `messages`, with `repairs`, in place of what `out` held. */
mr_status mr_rendering_run(mr_marked_text *out, mr_rendering *rendering, json_t *messages,
                           unsigned repairs, mr_error *err);

/* The same for a lone user message. */
mr_status mr_rendering_run_plain(mr_marked_text *out, mr_rendering *rendering, mr_error *err);
