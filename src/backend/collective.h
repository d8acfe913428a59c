/* What both back ends ask about MR_OP_COLLECTIVE. */
#pragma once

#include "backend/backend.h"

/* Refuses a collective whose views do not fit it or, unless `links` is NULL, this rank. */
mr_status mr_check_collective(const mr_op *op, const mr_links *links, mr_error *err);

/* The rows that it moves in a step, and at most. */
static inline size_t mr_collective_rows(const mr_collective_op *op, const mr_batch *batch)
{
    return op->kind == MR_ALL_GATHER && op->logit_rows ? batch->n_logit_rows : batch->n_tokens;
}

static inline size_t mr_collective_max_rows(const mr_collective_op *op, const mr_limits *limits)
{
    return op->kind == MR_ALL_GATHER && op->logit_rows ? limits->logit_rows : limits->tokens;
}

/* The columns that a rank gives to MR_ALL_GATHER. */
static inline int32_t mr_gathered_width(const mr_collective_op *op, int32_t rank)
{
    return op->starts[rank + 1] - op->starts[rank];
}
