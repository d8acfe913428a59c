#include "program/operators/latent_attention.h"

int32_t mr_latent_attention_weights(mr_weight_field *fields, const mr_latent_attention_op *op)
{
    fields[0] = (mr_weight_field){&op->up_projection, 1};
    return op->n_heads ? 1 : 0;
}

size_t mr_latent_attention_gathered(const mr_latent_attention_op *op, const mr_step_shape *shape)
{
    size_t n_read = op->n_heads ? shape->n_attended : shape->n_tokens;
    return n_read * mr_latent_width(op) * mr_float_size(op->cache.type);
}
