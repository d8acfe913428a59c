/* Block-sparse attention, for tokens whose queries and KV cache_write has left. */
#pragma once

#include "backend/cuda/attention/arguments.h"
#include "backend/cuda/runtime/compiler.h"

typedef struct mr_sparse_plan {
    mr_kernel *attend, *merge; /* no merge in deterministic mode, which does not split */
} mr_sparse_plan;

mr_status mr_sparse_check(const mr_attention_op *op, mr_error *err);
mr_status mr_sparse_request(mr_sparse_plan *plan, mr_gpu *gpu, const mr_op *op, mr_error *err);

/* Takes the batch's first `n_tokens` tokens. */
mr_status mr_sparse_launch(mr_gpu *gpu, const mr_sparse_plan *plan, const mr_attention_op *op,
                           mr_attention_arguments a, int32_t n_tokens, mr_error *err);
