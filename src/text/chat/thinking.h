/* Applies a request's hints about reasoning: its fields "enable_thinking", "reasoning_effort" and
 * "verbosity", or those and "thinking" in "chat_template_kwargs". Agents send them to any model, so
 * a hint is obeyed wherever there is a way, and accepted where it cannot change the answer. */
#pragma once

#include "text/chat/variant.h"

/* Finds the levels of effort that the template takes. `rendering` is of `variant`. */
mr_status mr_thinking_probe(mr_variant *variant, mr_rendering *rendering, mr_error *err);

/* Sets the template variables, under the names and to the levels that this template reads. */
mr_status mr_thinking_translate(mr_rendering *rendering, const json_t *chat, mr_error *err);

/* If reasoning is to be off and the template has left it on, closes it at the end of `prompt`, the
 * last output of `rendering`. This overwrites the rendering's variables. */
mr_status mr_thinking_enforce(mr_prompt *prompt, mr_rendering *rendering, mr_error *err);
