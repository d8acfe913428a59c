/* From a config's RoPE settings, in their old or new spelling, to a list of frequencies. */
#pragma once

#include "model/families/families.h"

typedef struct mr_rope_request {
    const mr_family *family;
    bool windowed;   /* the layer's type */
    int32_t size;    /* of a head, or of the part that latent attention rotates */
    int32_t context; /* max_position_embeddings */
} mr_rope_request;

/* Gives a shape its frequencies, in `arena`, and sets the architecture's
 * `rope_kind`. A kind that stretches the positions also raises its `max_context`, and one that has
 * two lists lowers its `short_context`. Faults go to the config. */
void mr_rope_read(mr_attention_shape *shape, mr_architecture *architecture, mr_config config,
                  const mr_rope_request *request, mr_arena *arena);

/* What latent attention multiplies its scores by, where RoPE is scaled. */
float mr_rope_score_factor(mr_config config);

/* Mistral keeps this among RoPE's settings. */
mr_query_scaling mr_rope_query_scaling(mr_config config);
