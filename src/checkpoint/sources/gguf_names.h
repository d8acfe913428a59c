/* Where a GGUF file keeps each of Hugging Face's tensors, and how the converter has changed it. */
#pragma once

#include "checkpoint/tensor.h"

typedef enum mr_gguf_change {
    MR_GGUF_UNCHANGED,
    MR_GGUF_ROPE_PAIRS, /* in each head, rows i and i + size / 2 have become neighbours */
    MR_GGUF_DECAYS,     /* stored as -exp(x) */
    /* Qwen3.5's value heads are tiled: stored head p belongs to key head p % n_key_heads. */
    MR_GGUF_TILED_ROWS,    /* the last rows, a head's size for each */
    MR_GGUF_TILED_SCALARS, /* one row for each */
    MR_GGUF_TILED_DECAYS,  /* likewise, and stored as -exp(x) */
    MR_GGUF_TILED_COLUMNS,
    /* Qwen3-Next's fused tensors are grouped by key head: its q, k, v and z; or its b and a. */
    MR_GGUF_GROUPED_QKV,
    MR_GGUF_GROUPED_Z,
    MR_GGUF_GROUPED_B,
    MR_GGUF_GROUPED_A,
} mr_gguf_change;

typedef struct mr_gguf_location {
    mr_name name;
    mr_gguf_change change;
    int32_t expert; /* its index in a stack of experts, or -1 */
    /* The tensor that may hold it together with others instead; empty if there is none. There it
     * starts `from_end` times its own rows before the end, or at the start if that is 0. */
    mr_name fused;
    int32_t from_end;
} mr_gguf_location;

/* What the names depend on. */
typedef struct mr_gguf_naming {
    char architecture[16];
    int32_t mtp_layer; /* the index of the first block after the decoder's */
} mr_gguf_naming;

/* `name` is a whole one, such as "model.layers.0.mlp.up_proj.weight". False if GGUF has none. */
bool mr_gguf_locate(mr_gguf_location *out, const mr_gguf_naming *naming, const char *name);

/* Goes through the modules whose names start with `prefix`, other than experts. `*cursor` starts at
 * 0. The location's names lack their ".weight" or ".bias". */
bool mr_gguf_next_under(mr_gguf_location *out, size_t *cursor, const mr_gguf_naming *naming,
                        const char *prefix);
