/* The arguments of the latent attention kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/runtime/arguments.h"

/* Tile sizes that no shape changes. */
enum {
    MR_LATENT_KV_TILE = 32,         /* positions in a stage of latent_absorbed */
    MR_LATENT_ABSORB_COLUMNS = 128, /* of a head's K, in a block of latent_prologue */
    MR_LATENT_ABSORB_TOKENS = 16,
    MR_LATENT_OUTPUT_ROWS = 64, /* of a head's V, in a block of latent_output */
    MR_LATENT_OUTPUT_TOKENS = 8,
    MR_LATENT_EXPAND_TILE = 128, /* both sides of a block of latent_expand, and an expanded page */
};

/* Where a token's split-KV partials lie. */
typedef struct mr_latent_splits {
    alignas(8) int first;
    int count;
} mr_latent_splits;

typedef struct mr_latent_arguments {
    const unsigned short *latents, *queries, *up_projection;
    unsigned short *output;
    unsigned char *cache; /* this layer's part of page 0 */
    unsigned long long page_bytes;
    const int *positions, *sequences, *first_token, *first_page, *pages;
    const float *frequencies;
    mr_rmsnorm_arguments latent_norm;
    float rope_gain, scale;
    float query_strength; /* with the next two, an mr_query_scaling */
    int query_period, query_offset;
    int first_seen;    /* the first position that tokens attend to */
    int in_model_step; /* part of a model's step, so the next kernel is triggered at once (PDL) */
    int n_sequences;

    /* The absorbed form takes the first so many sequences and tokens. */
    int n_absorbed_sequences, n_absorbed_tokens;
    unsigned short *absorbed_queries; /* [tokens][heads][rank + rotated] */
    /* A partial is one split's average of the latents, for each head of a token. */
    unsigned short *partials; /* [partials][heads][rank] */
    float *log_sums;          /* [partials][heads] log2 of the softmax's denominator */
    mr_latent_splits *splits; /* [tokens] */
    int blocks_to_fill, min_split_tiles, max_splits; /* see splits.cuh */
    /* The blocks that share a slice of K or V, and take turns at the tiles of tokens. */
    int token_groups;
    int tile_tokens, merge_lanes; /* of latent_output */

    /* The expanded form takes the others. Its heads are padded to one size. */
    unsigned short *expanded_queries, *padded_output; /* [tokens][heads][size] */
    /* A paged KV cache for the heads of one pass. A plane, [MR_LATENT_EXPAND_TILE][size], is one
     * head's keys or values for a page. The prefill kernels take a page's values to lie one plane
     * for each of all the heads after its keys. So the memory is [slabs][keys, values][heads]
     * planes, a slab holds as many pages as fit side by side, and a page's number is that of its
     * first plane. */
    unsigned short *expanded_kv;
    int first_head, n_pass_heads;
    int *expanded_first_page, *expanded_pages;
} mr_latent_arguments;
