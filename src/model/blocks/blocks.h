/* The blocks that models are made of. Each loads its own weights and emits its own operators. */
#pragma once

#include "model/builder.h"

/* Starts the residual stream, and gives the program its activation type, which follows the
 * target's embedding. So this block comes first. */
mr_status mr_block_embedding(mr_builder *b, mr_view residual);

/* Reads a table, and gives this rank's rows of it, which are cut for `n_ranks`. If they are plain
 * and equal `twin`, which may be NULL, it gives that instead. */
mr_status mr_load_table(mr_table *out, mr_builder *b, const mr_matrix_request *request,
                        int32_t n_ranks, const mr_weight *twin);
void mr_emit_embedding(mr_builder *b, const char *name, const mr_table *table, float scale,
                       mr_view dst);

/* The final norm and the LM head, for the rows that need logits. */
mr_status mr_block_lm_head(mr_builder *b, mr_view residual, mr_view logits);

/* Emits an LM head whose rows are cut by `ids`, and gathers the logits. */
mr_status mr_emit_head(mr_builder *b, const char *name, const mr_linear_op *head,
                       const mr_partition *ids, mr_view src, mr_view logits);

/* The last operator, or the one before it if that only gathers its logits. */
static inline mr_op *mr_last_head(const mr_builder *b)
{
    return mr_last_op(b) - (mr_last_op(b)->kind == MR_OP_COLLECTIVE);
}

/* Token mixers. */
mr_status mr_block_attention(mr_builder *b, const mr_attention_shape *shape, const mr_branch *x);
mr_status mr_block_gated_delta(mr_builder *b, const mr_layer *layer, const mr_branch *x);
mr_status mr_block_latent_attention(mr_builder *b, const mr_layer *layer, const mr_branch *x);
mr_status mr_block_mamba(mr_builder *b, const mr_layer *layer, const mr_branch *x);
mr_status mr_block_short_convolution(mr_builder *b, const mr_layer *layer, const mr_branch *x);

/* Sparse attention's indexer: its part of the QKV GEMM, and then its operator. */
mr_matrix_spec mr_indexer_projection(const mr_attention_shape *shape);
mr_status mr_block_indexer(mr_builder *b, const mr_attention_shape *shape, mr_rope rope,
                           mr_view projected, mr_view chosen);

/* Only fills the KV cache of a layer that has been built, with that layer's weights: a GEMM for K
 * and V, with the same prologue as its QKV projection, and then the write. */
void mr_block_cache_write(mr_builder *b, int32_t layer, mr_view src);

void mr_block_latent_cache_write(mr_builder *b, int32_t layer, mr_view src);

/* The same for all layers, which have heads of one shape, from one input and with no prologue.
 * Every two layers share a GEMM. */
mr_status mr_block_all_cache_writes(mr_builder *b, mr_view src);

/* Feed-forward networks. The last is Gemma 4's: it runs both, and closes the branch itself. */
mr_status mr_block_mlp(mr_builder *b, const mr_layer *layer, const mr_branch *x);
mr_status mr_block_moe(mr_builder *b, const mr_layer *layer, const mr_branch *x);
mr_status mr_block_mlp_and_moe(mr_builder *b, const mr_layer *layer, const mr_branch *x);

/* Whether each rank has whole experts of such a layer. */
bool mr_keeps_whole_experts(const mr_builder *b, const mr_moe_shape *shape);
/* The routed experts that this rank has, and the part of each expert's hidden layer. */
typedef struct mr_expert_share {
    mr_interval routed, hidden;
} mr_expert_share;

mr_expert_share mr_share_of_experts(const mr_builder *b, int32_t n_routed, int32_t inner,
                                    bool whole_experts);

/* Cuts an operator, whose experts come from mr_whole_source(), down to this rank's share. */
mr_status mr_keep_expert_share(mr_moe_op *op, mr_builder *b, bool whole_experts);

/* Gemma 4's per-layer embeddings (PLE). The first function computes them for all layers at once,
 * and the second gates one layer's slice into the residual stream. */
typedef struct mr_per_layer_inputs {
    mr_view embedded, projected; /* [tokens][n_layers][layer_input_width] */
    mr_rmsnorm norm;             /* of a slice of `projected` */
} mr_per_layer_inputs;

mr_status mr_block_per_layer_embedding(mr_per_layer_inputs *out, mr_builder *b, mr_view residual);
mr_status mr_block_per_layer_input(mr_builder *b, const mr_per_layer_inputs *inputs,
                                   mr_view residual);

/* What takes its input from the residual streams of hyper-connections. */
typedef enum mr_stream_reader {
    MR_FOR_MIXER,
    MR_FOR_MLP,
    MR_FOR_EXPERTS,
    MR_FOR_HEAD
} mr_stream_reader;

/* `output` is the last branch's, or at first the embedding. The first function injects it into the
 * streams, and gives the reader's input. The second only injects it. */
mr_status mr_block_hyper_connection(mr_view *input, mr_builder *b, mr_stream_reader reader,
                                    mr_view output);
void mr_block_inject(mr_builder *b, mr_view output);
mr_view mr_streams(mr_builder *b); /* empty in any other model */

/* Injects `output` likewise, and adds the layer's n-gram embeddings to the streams. */
mr_status mr_block_ngrams(mr_builder *b, const mr_ngram_shape *shape, mr_view output);

/* sqrt(width), rounded to the activation type as it was when the model was trained. */
float mr_embedding_scale(const mr_builder *b, int32_t width);

/* Layer b->layer, with its norms; `inputs` is read only if the architecture has PLE. And the second
 * half of a layer alone. */
mr_status mr_block_layer(mr_builder *b, const mr_per_layer_inputs *inputs, mr_view residual);
mr_status mr_block_ffn(mr_builder *b, const mr_layer *layer, mr_view residual);

/* ---- For drafters ---------------------------------------------------------------------------- */

/* The target's embedding of the batch's tokens. The target itself has b->target->embedding_scale.
 */
void mr_block_target_embedding(mr_builder *b, mr_view dst, float scale);

/* The target's LM head, after another norm and with soft-capping by `cap`. It writes "logits". */
mr_status mr_block_target_head(mr_builder *b, mr_rmsnorm norm, float cap, mr_view src);

/* mr_last_head() is a linear. On a GPU, a large 16-bit one gives way to a quantised copy,
 * which changes how often drafts hold but never the reply. */
mr_status mr_block_shrink_head(mr_builder *b);

/* Samples drafts from the last operator's logits, and ends MR_PASS_DRAFT. If mr_last_head() is a
 * linear and the drafter is autoregressive, the head is first shrunk. */
mr_status mr_block_sample_draft(mr_builder *b);

/* Describes a shift that loads, and gives it a slice of KV pages. Some layer must have those. */
mr_shift_op mr_place_shift(mr_builder *b, int32_t width);

/* Makes MR_PASS_DRAFT_START, which loads the state before the anchor into `previous`, and
 * MR_PASS_DRAFT_STORE, which stores `state`. */
void mr_block_shift_passes(mr_builder *b, mr_shift_op shift, mr_view state, mr_view previous);
