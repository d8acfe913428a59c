/* Multi-head latent attention (MLA). */
#pragma once

#include "program/operators/common.h"

/* Causal attention whose keys and values are linear functions of one short vector for each token,
 * its latent. A row of src[0] is the latent c, and then a key r that all heads share. A row of
 * src[1] has each head's query: `plain_size` elements q, and then rope.width elements s. With c
 * normed, r and s rotated, and the head's matrices K and V,
 *
 *                  a token's score          the head's result
 *     expanded     q . (K c) + s . r        sum of p (V c)
 *     absorbed     (K^T q) . c + s . r      V (sum of p c)
 *
 * The forms are equal, and a back end may use either. Only c and r are cached: the layer's slice of
 * a page is [block_size][rank + rope.width], with the two elements of each rotated pair adjacent.
 */
typedef struct mr_latent_attention_op {
    int32_t n_heads; /* 0 only writes the cache, and has neither src[1] nor `up_projection` */
    int32_t rank, plain_size, value_size;
    /* [n_heads][plain_size + value_size][rank]: K, then V. It is never quantised, since the
     * absorbed form multiplies by K across its scale groups. */
    const mr_weight *up_projection;
    mr_rmsnorm latent_norm;
    mr_rope rope;
    mr_query_scaling query_scaling;
    float scale;      /* multiplies the scores */
    bool skips_first; /* position 0 is never seen, and so gives zeros itself */
    mr_cache_layout cache;
} mr_latent_attention_op;

/* The elements that a token has in the cache. */
static inline int32_t mr_latent_width(const mr_latent_attention_op *op)
{
    return op->rank + op->rope.width;
}

int32_t mr_latent_attention_weights(mr_weight_field *fields, const mr_latent_attention_op *op);
/* As mr_cost.gathered. */
size_t mr_latent_attention_gathered(const mr_latent_attention_op *op, const mr_step_shape *shape);
