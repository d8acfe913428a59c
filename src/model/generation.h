/* How a model's authors want it sampled, and which tokens end its replies. */
#pragma once

#include "base/json.h"
#include "base/memory.h"

/* The sampling fields mean what they do in mr_request_options. */
typedef struct mr_generation {
    float temperature, top_p, min_p, repetition_penalty;
    int32_t top_k;
    const int32_t *end_tokens;
    int32_t n_end_tokens;
} mr_generation;

/* Reads the folder's generation_config.json, or in its absence the same keys in `config`. The end
 * tokens are those of both files that lie in the vocabulary, and are put in `arena`. */
mr_status mr_generation_read(mr_generation *generation, const char *folder, const json_t *config,
                             int32_t vocabulary, mr_arena *arena, mr_error *err);
