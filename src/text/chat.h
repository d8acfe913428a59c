/* A model's chat template, applied as transformers' apply_chat_template() applies it. It does not
 * change once loaded, and may be used from any number of threads. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "text/slice.h"

typedef struct mr_chat_template mr_chat_template;

/* Reads the folder's template and special tokens. `source`, if given, replaces the template.
 * A folder without one gives MR_ERR_UNSUPPORTED. */
mr_status mr_chat_template_load(mr_chat_template **out, const char *folder, const char *source,
                                mr_error *err);
void mr_chat_template_free(mr_chat_template *chat_template);

/* Appends the prompt for `chat`, which is as mr_model_render_chat() describes. A conversation that
 * is malformed, or that the template refuses, gives MR_ERR_ARGUMENT. */
mr_status mr_chat_render(mr_buffer *prompt, const mr_chat_template *chat_template,
                         const json_t *chat, mr_error *err);

/* The Jinja source that would render `chat`; a model may have another one for tools. */
const char *mr_chat_template_source(const mr_chat_template *chat_template, const json_t *chat);

/* The "tools" of `chat`, or NULL if it has none or its "tool_choice" is "none". */
json_t *mr_chat_tools(const json_t *chat);

/* A tool's description, which transformers also takes without OpenAI's wrapper; and its name. */
const json_t *mr_tool_function(const json_t *tool);
const char *mr_tool_name(const json_t *tool);

/* The description of the tool so named, or NULL. */
const json_t *mr_tools_find(const json_t *tools, mr_slice name);
