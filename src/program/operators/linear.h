/* The operators on one matrix: a look-up of its rows, and a GEMM. */
#pragma once

#include "program/operators/common.h"

/* dst[token] = table[id] * scale, in f32. It has no source: the ids come from the batch. An id past
 * the table reads its last row, since a draft model's table may have less padding than the
 * target's.
 *
 * A rank may hold only the rows from `first_id` on of a table of `n_ids`. Other ids give zeros. */
typedef struct mr_embed_op {
    const mr_weight *table;
    float scale;
    int32_t first_id, n_ids; /* both 0 if the table is whole */
} mr_embed_op;

/* A GEMM with a prologue and an epilogue: y = W norm(src[0]) + bias. W is the parts stacked by
 * rows, as in a fused QKV projection. */
typedef struct mr_linear_op {
    const mr_weight *parts[MR_MAX_PARTS]; /* a weight that two operators share is stored once */
    int32_t n_parts;
    const float *bias; /* for the rows of all parts, or NULL */
    mr_rmsnorm norm;
    bool logit_rows; /* gathers: row i of dst comes from row batch->logit_rows[i] of src[0] */
    /* Quantises x as each part's `input` says, after rounding x to the activation type. */
    bool quantize_input;
    /* src[0] is the codes and scales that an mr_rows_op wrote in the format parts[0]->input, which
     * all parts share. The result equals that of quantize_input. Excludes the three fields above.
     */
    bool prequantized;
    /* Takes no part in L2 prefetch. The GEMM before an MoE router should prefetch a large matrix,
     * and not the router's few rows. */
    bool skips_prefetch;
    /* Its result does not depend on tuning, so that alike ranks that each run it get the same bits.
     */
    bool repeatable;
    mr_epilogue epilogue;
    mr_glu glu;
    float cap; /* soft-capping, if not 0: y = cap * tanh(y / cap); only with MR_EPILOGUE_STORE */
} mr_linear_op;
