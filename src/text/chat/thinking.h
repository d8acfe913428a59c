/* Turns reasoning on or off as a request asks. It asks through its fields "enable_thinking" and
 * "reasoning_effort", or through those or "thinking" in "chat_template_kwargs". */
#pragma once

#include "text/chat/variant.h"

/* Sets the template variables, under the names that this template reads. */
mr_status mr_thinking_translate(mr_rendering *rendering, const json_t *chat, mr_error *err);

/* Checks that the setting took effect in `prompt`, the last output of `rendering`. If it did not,
 * edits the prompt or gives MR_ERR_ARGUMENT. The check overwrites the rendering's variables. */
mr_status mr_thinking_enforce(mr_prompt *prompt, mr_rendering *rendering, const json_t *chat,
                              mr_error *err);
