/* The blocks that models are made of. Each loads its own weights and emits its own operators. */
#pragma once

#include "model/builder.h"

/* Starts the residual stream, and gives the program its activation type, which follows the
 * embedding's. So this block comes first. */
mr_status mr_block_embedding(mr_builder *b, mr_view residual);

/* The final norm and the LM head, for the rows that need logits. */
mr_status mr_block_lm_head(mr_builder *b, mr_view residual, mr_view logits);

/* Token mixers. */
mr_status mr_block_attention(mr_builder *b, const mr_attention_shape *shape, const mr_branch *x);
mr_status mr_block_gated_delta(mr_builder *b, const mr_delta_op *shape, const mr_branch *x);

/* Feed-forward networks. The last is Gemma 4's: it runs both, and closes the branch itself. */
mr_status mr_block_mlp(mr_builder *b, const mr_layer *layer, const mr_branch *x);
mr_status mr_block_moe(mr_builder *b, const mr_layer *layer, const mr_branch *x);
mr_status mr_block_mlp_and_moe(mr_builder *b, const mr_layer *layer, const mr_branch *x);

/* Gemma 4's per-layer embeddings (PLE). The first function computes them for all layers at once,
 * and the second gates one layer's slice into the residual stream. */
typedef struct mr_per_layer_inputs {
    mr_view embedded, projected; /* [tokens][n_layers][layer_input_width] */
    mr_rmsnorm norm;             /* of a slice of `projected` */
} mr_per_layer_inputs;

mr_status mr_block_per_layer_embedding(mr_per_layer_inputs *out, mr_builder *b, mr_view residual);
mr_status mr_block_per_layer_input(mr_builder *b, const mr_per_layer_inputs *inputs,
                                   mr_view residual);

/* sqrt(width), rounded to the activation type as it was when the model was trained. */
float mr_embedding_scale(const mr_builder *b, int32_t width);
