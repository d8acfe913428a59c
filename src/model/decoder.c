/* A causal decoder:
 *
 *     x = embedding(tokens)
 *     for each layer:  x += mixer(norm(x))     attention, or the gated delta rule
 *                      x += ffn(norm(x))       an MLP, a mixture of experts, or both
 *     logits = lm_head(norm(x))
 */
#include "model/decoder.h"

#include <assert.h>

#include "model/blocks/blocks.h"

static mr_status add_mixer(mr_builder *b, const mr_layer *layer, mr_view residual)
{
    mr_branch x;
    MR_TRY(mr_open_branch(&x, b, residual, "input_layernorm",
                          b->architecture->output_norms ? "post_attention_layernorm" : NULL));
    MR_TRY(layer->attention.n_heads ? mr_block_attention(b, &layer->attention, &x)
                                    : mr_block_gated_delta(b, &layer->delta, &x));
    mr_close_branch(b, "mixer_merge", &x);
    return MR_OK;
}

static mr_status add_ffn(mr_builder *b, const mr_layer *layer, mr_view residual)
{
    mr_branch x;
    MR_TRY(b->architecture->output_norms
               ? mr_open_branch(&x, b, residual, "pre_feedforward_layernorm",
                                "post_feedforward_layernorm")
               : mr_open_branch(&x, b, residual, "post_attention_layernorm", NULL));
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

mr_status mr_build_decoder(mr_builder *b)
{
    const mr_architecture *model = b->architecture;
    mr_view x = mr_declare(b, "residual", model->width, MR_F32);
    mr_per_layer_inputs inputs = {0};

    b->path = mr_make_name("model.");
    MR_TRY(mr_block_embedding(b, x));
    if (model->layer_input_width) MR_TRY(mr_block_per_layer_embedding(&inputs, b, x));
    for (b->layer = 0; b->layer < model->n_layers; b->layer++) {
        b->path = mr_make_name("model.layers.%d.", b->layer);
        MR_TRY(add_mixer(b, &model->layers[b->layer], x));
        MR_TRY(add_ffn(b, &model->layers[b->layer], x));
        if (model->layer_input_width) MR_TRY(mr_block_per_layer_input(b, &inputs, x));
        if (model->layer_scalars) MR_TRY(scale_layer(b));
    }
    mr_end_pass(b, MR_PASS_BODY, x, MR_TOKEN_ROWS);

    b->path = mr_make_name("model.");
    mr_view logits = mr_declare(b, "logits", model->vocabulary, MR_F32);
    MR_TRY(mr_block_lm_head(b, x, logits));
    mr_end_pass(b, MR_PASS_HEAD, logits, MR_LOGIT_ROWS);
    return MR_OK;
}
