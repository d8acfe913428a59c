/* Cases of the latent attention operator. */
#pragma once

#include "step.h"

typedef struct latent_spec {
    const char *name;
    int32_t n_heads, rank, plain_size, rope_width, value_size;
    mr_float_type type; /* of activations, weights and the cache */
    bool rotate_half, query_scaling, skips_first;
    int32_t block_size;     /* 0 for 16 */
    const step_spec *steps; /* ends at one without a name */
} latent_spec;

void prepare_latent(trial *t);

/* The tested sides against the reference. */
void check_latent(trial *t);

/* The same for steps whose runs are alike in length and number, by replaying one CUDA graph. */
void check_latent_replays(trial *t);

/* The reference against the expanded form's definition, in double. */
void check_latent_definition(trial *t);

/* For a deterministic device: each run's last token gets the same bits when it decodes alone. */
void check_latent_runs_change_no_bit(trial *t);
