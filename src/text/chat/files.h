/* Finds the chat templates and special tokens in a model's folder, where transformers looks for
 * them. */
#pragma once

#include "base/json.h"

/* `templates` maps names such as "default" and "tool_use" to Jinja source, and is empty if the
 * folder has none. `tokens` holds the variables bos_token, eos_token and so on. The caller releases
 * both, even after a failure. */
mr_status mr_chat_files_read(json_t **templates, json_t **tokens, const char *folder,
                             mr_error *err);
