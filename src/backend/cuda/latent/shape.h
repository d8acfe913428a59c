/* The host side of latent.cuh. */
#pragma once

#include "backend/cuda/latent/arguments.h"
#include "backend/cuda/runtime/compiler.h"

/* The defines that describe the operator to every latent attention kernel. */
static inline mr_buffer mr_latent_defines(const mr_op *op)
{
    const mr_latent_attention_op *l = &op->latent_attention;
    mr_buffer defines = {0};
    mr_buffer_printf(
        &defines,
        "ACTIVATION=%s HEADS=%d RANK=%d PLAIN_SIZE=%d VALUE_SIZE=%d ROPE_WIDTH=%d BLOCK_SIZE=%d ",
        mr_type_define(op->activation_type), l->n_heads, l->rank, l->plain_size, l->value_size,
        l->rope.width, l->cache.block_size);
    return defines;
}
