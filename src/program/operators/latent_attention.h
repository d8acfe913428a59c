/* Multi-head latent attention (MLA). */
#pragma once

#include "program/operators/common.h"

typedef struct mr_latent_attention_op {
    mr_cache_layout cache;
} mr_latent_attention_op;

int32_t mr_latent_attention_weights(mr_weight_field *fields, const mr_latent_attention_op *op);
/* As mr_cost.gathered. */
size_t mr_latent_attention_gathered(const mr_latent_attention_op *op, const mr_step_shape *shape);
