/* From a config's RoPE settings, in their old or new spelling, to a list of frequencies. */
#pragma once

#include "model/families/families.h"

typedef struct mr_rope_request {
    uint32_t traits; /* the family's */
    bool windowed;   /* the layer's type */
    int32_t context; /* max_position_embeddings */
} mr_rope_request;

/* Gives a shape that has its head size its frequencies, in `arena`, and sets the architecture's
 * `rope_kind`. A kind that stretches the positions also raises its `max_context`, and one that has
 * two lists lowers its `short_context`. Faults go to the config. */
void mr_rope_read(mr_attention_shape *shape, mr_architecture *architecture, mr_config config,
                  const mr_rope_request *request, mr_arena *arena);
