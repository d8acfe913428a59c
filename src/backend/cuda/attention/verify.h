/* Attention in a round of speculation, where every sequence has a run of the same few tokens. */
#pragma once

#include "backend/cuda/attention/arguments.h"
#include "backend/cuda/runtime/compiler.h"

#define MR_VERIFY_VARIANTS 3

/* All zero for an operator that has no such kernels. */
typedef struct mr_verify_plan {
    /* Each has blocks of twice the query rows of the one before. */
    struct mr_verify_variant {
        mr_kernel *kernel;
        int32_t block_rows, min_split_tokens;
    } variants[MR_VERIFY_VARIANTS];
    int32_t n_variants;
    mr_kernel *merge;
    int32_t max_partials; /* that the scratch buffer holds */
} mr_verify_plan;

/* Requests the kernels for runs of up to the operator's round_tokens. */
mr_status mr_verify_request(mr_verify_plan *plan, mr_gpu *gpu, const mr_op *op, bool optional,
                            mr_error *err);

/* As mr_kernel_failed(), for any of them. */
bool mr_verify_failed(const mr_verify_plan *plan);

/* Follows the launch of cache_write for all the batch's tokens. */
mr_status mr_verify_launch(mr_gpu *gpu, const mr_verify_plan *plan, const mr_attention_op *op,
                           mr_attention_arguments a, const mr_batch *batch, mr_error *err);
