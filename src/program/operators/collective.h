/* Communication among ranks. */
#pragma once

#include "program/operators/common.h"

/* Exchanges among the ranks of a pipeline stage, or with the same rank of the next or the previous
 * stage. Every view starts at column 0, so its rows are contiguous. */
typedef enum mr_collective {
    /* dst = the sum of all ranks' dst, in f32, and with the same bits on every rank. */
    MR_ALL_REDUCE,
    /* A row of dst = all ranks' rows of src[0], side by side. Both have the same type. The memory
     * of src[0] has room for rows as wide as the widest rank's. */
    MR_ALL_GATHER,
    MR_SEND,    /* src[0], to the next stage */
    MR_RECEIVE, /* dst, from the previous stage */
} mr_collective;

typedef struct mr_collective_op {
    mr_collective kind;
    /* Only for MR_ALL_GATHER. */
    bool logit_rows; /* there is a row for each row of logits, and not for each token */
    int32_t n_ranks;
    const int32_t *starts; /* [n_ranks + 1] where each rank's columns start in dst */
} mr_collective_op;
