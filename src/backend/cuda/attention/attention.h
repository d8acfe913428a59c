/* The attention operator's host state, which the tuner also reads. */
#pragma once

#include "backend/cuda/attention/sparse.h"
#include "backend/cuda/attention/verify.h"

/* The kernels and tile sizes that all attention operators of one shape share. Without `decode`, the
 * prefill kernel takes single tokens too. Operators with a drafter's mask have no `prefill`. */
typedef struct mr_attention_plan {
    struct mr_attention_plan *next;
    mr_kernel *decode, *write, *prefill;
    int32_t head_tiles;       /* decode: blocks of up to 8 query heads that cover a sequence */
    int32_t prefill_rows;     /* prefill: query rows in a block (BLOCK_M) */
    int32_t v_slices;         /* prefill: blocks among which a head's value columns are divided */
    int32_t min_split_tokens; /* decode: the fewest tokens that are worth a split; tuned */
    struct mr_attention *users;
    bool tuned;
} mr_attention_plan;

typedef struct mr_attention {
    mr_prepared base;
    struct mr_attention *next; /* among its plan's users */
    mr_attention_plan *plan;
    mr_verify_plan verify;
    mr_sparse_plan sparse;
    mr_op op;
    mr_limits limits;
    /* The arguments that are the same in every step. */
    mr_attention_arguments constants;
} mr_attention;
