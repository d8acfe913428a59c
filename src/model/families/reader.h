/* What the readers of a layer's parts share. Faults go to the config. */
#pragma once

#include "model/families/layers.h"

#define MR_MAX_TAPS 64

typedef struct mr_layer_reader {
    mr_architecture *architecture;
    mr_config config;
    const mr_family *family;
    mr_arena *arena;
    int32_t context; /* the config's own, which RoPE may stretch */
    int32_t index;   /* of the layer */
} mr_layer_reader;

/* ---- attention.c ----------------------------------------------------------------------------- */

/* The size of the sliding window or of the chunks, or 0. */
int32_t mr_read_window(const mr_layer_reader *read);

bool mr_has_rope(const mr_layer_reader *read);

/* `last` is the previous attention layer that is as `local`, or NULL. */
mr_attention_shape mr_read_attention(const mr_layer_reader *read, bool local,
                                     const mr_attention_shape *last);

/* ---- recurrence.c ---------------------------------------------------------------------------- */

/* Makes the family's recurrence the layer's mixer. */
void mr_read_recurrence(mr_layer *layer, const mr_layer_reader *read);

/* ---- ngrams.c -------------------------------------------------------------------------------- */

/* Zeros if the layer has none. */
mr_ngram_shape mr_read_ngrams(const mr_layer_reader *read);

/* ---- ffn.c ----------------------------------------------------------------------------------- */

bool mr_has_experts(const mr_layer_reader *read);
void mr_read_ffn(mr_layer *layer, const mr_layer_reader *read, bool with_experts);
