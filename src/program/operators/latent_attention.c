#include "program/operators/latent_attention.h"

int32_t mr_latent_attention_weights(mr_weight_field *fields, const mr_latent_attention_op *op)
{
    return (void)fields, (void)op, 0;
}

size_t mr_latent_attention_gathered(const mr_latent_attention_op *op, const mr_step_shape *shape)
{
    return (void)op, (void)shape, 0;
}
