/* A decoder layer:  x += mixer(norm(x))     attention, or a recurrence
 *                   x += ffn(norm(x))       an MLP, a mixture of experts, or both */
#include <assert.h>

#include "model/blocks/blocks.h"

static mr_status attention(mr_builder *b, const mr_layer *layer, const mr_branch *x)
{
    return mr_block_attention(b, &layer->attention, x);
}

static mr_status (*const MIXERS[])(mr_builder *b, const mr_layer *layer, const mr_branch *x) = {
    [MR_MIXER_ATTENTION] = attention,
    [MR_MIXER_LATENT_ATTENTION] = mr_block_latent_attention,
    [MR_MIXER_GATED_DELTA] = mr_block_gated_delta,
    [MR_MIXER_MAMBA] = mr_block_mamba,
    [MR_MIXER_SHORT_CONVOLUTION] = mr_block_short_convolution,
};

/* With hyper-connections a branch has no norms, and leaves its output in place of the residual. */
static mr_status open_branch(mr_branch *x, mr_builder *b, mr_view residual, mr_stream_reader reader,
                             const char *pre_norm, const char *post_norm)
{
    if (!b->architecture->n_streams) return mr_open_branch(x, b, residual, pre_norm, post_norm);
    *x = (mr_branch){.output = residual, .epilogue = MR_EPILOGUE_STORE};
    MR_TRY(mr_block_hyper_connection(&x->input, b, reader, residual));
    x->residual = x->input;
    return MR_OK;
}

static mr_status add_mixer(mr_builder *b, const mr_layer *layer, mr_view residual)
{
    mr_branch x;
    MR_TRY(open_branch(&x, b, residual, MR_FOR_MIXER, "input_layernorm",
                       b->architecture->output_norms ? "post_attention_layernorm" : NULL));
    MR_TRY(MIXERS[layer->mixer](b, layer, &x));
    mr_close_branch(b, "mixer_merge", &x);
    return MR_OK;
}

mr_status mr_block_ffn(mr_builder *b, const mr_layer *layer, mr_view residual)
{
    mr_branch x;
    bool output_norms = b->architecture->output_norms;
    MR_TRY(open_branch(&x, b, residual, layer->ffn_width ? MR_FOR_MLP : MR_FOR_EXPERTS,
                       output_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm",
                       output_norms ? "post_feedforward_layernorm" : NULL));
    if (layer->ffn_width && layer->experts.n_routed) return mr_block_mlp_and_moe(b, layer, &x);
    MR_TRY(layer->ffn_width ? mr_block_mlp(b, layer, &x) : mr_block_moe(b, layer, &x));
    mr_close_branch(b, "ffn_merge", &x);
    return MR_OK;
}

/* x *= layer_scalar. A family that has it also has post-norms, so a merge ends each layer. */
static mr_status scale_layer(mr_builder *b)
{
    float *scalar;
    MR_TRY(mr_load_vector(&scalar, b, "layer_scalar", MR_VECTOR_LAYER_SCALAR, 1, 1));
    assert(mr_last_op(b)->kind == MR_OP_MERGE);
    mr_last_op(b)->merge.scale = *scalar;
    return MR_OK;
}

mr_status mr_block_layer(mr_builder *b, const mr_per_layer_inputs *inputs, mr_view residual)
{
    const mr_architecture *model = b->architecture;
    const mr_layer *layer = &model->layers[b->layer];
    if (layer->ngrams.width) MR_TRY(mr_block_ngrams(b, &layer->ngrams, residual));
    if (layer->mixer) MR_TRY(add_mixer(b, layer, residual));
    if (layer->ffn_width || layer->experts.n_routed) MR_TRY(mr_block_ffn(b, layer, residual));
    if (model->layer_input_width) MR_TRY(mr_block_per_layer_input(b, inputs, residual));
    return model->layer_scalars ? scale_layer(b) : MR_OK;
}
