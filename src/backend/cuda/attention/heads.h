/* The host side of heads.cuh. */
#pragma once

#include "backend/cuda/runtime/compiler.h"

/* The defines that describe the operator to every attention kernel. */
mr_buffer mr_head_defines(const mr_op *op);

/* The bytes of a tile of 16 cached keys or values in shared memory: decode.cuh's Stage. */
static inline int32_t mr_kv_stage_bytes(const mr_attention_op *op)
{
    return 16 * (op->head_size * (int32_t)mr_float_size(op->cache.type) | 16);
}

/* The bytes of split_kv.cuh's Partial. */
static inline int32_t mr_partial_bytes(const mr_attention_op *op)
{
    return (op->head_size + 4) * (int32_t)sizeof(float);
}
