/* What attention operators of one shape share: their kernels, and how a context is split. */
#pragma once

#include "backend/cuda/attention/arguments.h"
#include "backend/cuda/runtime/compiler.h"

typedef struct mr_attention_plan {
    struct mr_attention_plan *next;
    mr_kernel *decode, *write, *prefill;
    int32_t head_tiles;       /* blocks that share a sequence's heads */
    int32_t prefill_rows;     /* in a block */
    int32_t v_slices;         /* blocks that share a head's values in a prefill */
    int32_t min_split_tokens; /* the fewest tokens that are worth a split */
    struct mr_attention *users;
    bool tuned;
} mr_attention_plan;

typedef struct mr_attention {
    mr_prepared base;
    struct mr_attention *next; /* in its plan */
    mr_attention_plan *plan;
    mr_op op;
    mr_limits limits;
    mr_attention_arguments constants;
} mr_attention;
