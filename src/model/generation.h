/* generation_config.json: a model's default sampling settings, and its end-of-sequence tokens. */
#pragma once

#include "base/json.h"
#include "checkpoint/gguf.h"

typedef struct mr_generation {
    mr_request_options defaults; /* those of mr_model_default_sampling() */
    int32_t vocabulary;
    int32_t *end_tokens; /* with room for the tokenizer's */
    int32_t n_end_tokens;
} mr_generation;

/* Reads the folder's generation_config.json, or in its absence the same keys in `config`; or the
 * keys of `gguf`, if that is not NULL. A setting that would change a reply is obeyed or refused.
 * The end tokens are those of both files. Lists are put in `arena`. The keys of `overrides`, which
 * may be NULL, replace the file's. */
mr_status mr_generation_read(mr_generation *generation, const char *folder, const mr_gguf *gguf,
                             const json_t *config, json_t *overrides, int32_t vocabulary,
                             mr_arena *arena, mr_error *err);

/* Passes over an id that is an end token already, or that the model cannot generate. */
void mr_generation_add_end_token(mr_generation *generation, int64_t id);
