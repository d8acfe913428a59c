/* Translates a GGUF file's tokenizer keys to the settings of a tokenizer.json. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/gguf/tokens.h"

/* Every stage, and the "model" without its vocabulary and merges. The caller releases `*out`. */
mr_status mr_gguf_tokenizer_settings(json_t **out, const mr_gguf_tokens *tokens,
                                     const mr_gguf *gguf, mr_error *err);
