/* Latent attention's kv_b_proj, as mr_latent_attention_op.up_projection. */
#pragma once

#include "model/builder.h"

/* Loads some of the layer's heads. A source has either "self_attn.kv_b_proj", or as GGUF files may,
 * its two parts:
 *
 *     self_attn.k_b_proj    [n_heads * kv_rank][plain size]    each head's K, transposed
 *     self_attn.v_b_proj    [n_heads * value_size][kv_rank]
 *
 * Those, and a matrix that is quantised, become one matrix in the activation type. */
mr_status mr_load_up_projection(const mr_weight **out, mr_builder *b,
                                const mr_attention_shape *shape, mr_interval heads);
