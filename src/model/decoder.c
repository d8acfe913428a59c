/* A causal decoder:  logits = lm_head(norm(layers(embedding(tokens)))) */
#include "model/decoder.h"

#include "model/blocks/blocks.h"
#include "model/stages.h"

/* Copies the input of layer b->layer to wherever a drafter's features have it. */
static void copy_features(mr_builder *b, mr_view x)
{
    mr_features *features = &b->features;
    for (int32_t i = 0; i < features->count; i++) {
        if (features->states[i] != b->layer) continue;
        features->view = mr_declare(b, "features", features->count * x.width,
                                    features->in_f32 ? MR_F32 : b->program->activation_type);
        mr_op *copy = mr_emit(b, MR_OP_CONCAT, "features", x, features->view);
        copy->dst.column = i * x.width;
        copy->concat = (mr_concat_op){.widths = {x.width}};
        features->norms[i] = &copy->concat.norms[0];
    }
}

/* MTP heads that are stored as further layers are no part of the decoder. */
static void skip_next_layers(const mr_builder *b)
{
    mr_source *source = b->source;
    for (int32_t i = b->layer;
         source->type->has(source, mr_make_name("model.layers.%d.eh_proj.", i), false); i++)
        source->type->has(source, mr_make_name("model.layers.%d.", i), true);
}

mr_status mr_build_body(mr_builder *b, mr_view x)
{
    const mr_architecture *model = b->architecture;
    mr_per_layer_inputs inputs = {0};

    b->path = mr_make_name("model.");
    MR_TRY(mr_block_embedding(b, x));
    b->injection = MR_INJECT_FIRST;
    if (!b->target) mr_build_elsewhere(b, b->program->place.stage > 0);
    if (model->layer_input_width) MR_TRY(mr_block_per_layer_embedding(&inputs, b, x));
    for (b->layer = 0; b->layer < model->n_layers; b->layer++) {
        const mr_view carried[] = {x, inputs.embedded, inputs.projected, b->features.view,
                                   mr_streams(b)};
        if (!b->target) mr_cross_stages(b, carried, MR_COUNT(carried));
        copy_features(b, x);
        b->path = mr_make_name("model.layers.%d.", b->layer);
        MR_TRY(mr_block_layer(b, &inputs, x));
    }
    copy_features(b, x);
    if (model->mtp == MR_MTP_AS_NEXT_LAYER) skip_next_layers(b);
    b->path = mr_make_name("model.");
    return MR_OK;
}

mr_status mr_build_decoder(mr_builder *b)
{
    mr_view x = mr_declare(b, "residual", b->architecture->width, MR_F32);
    const mr_place *place = &b->program->place;
    /* The last stage may need the embedding too, for a tied head or a drafter. */
    mr_build_elsewhere(b, place->stage > 0 && !mr_is_last_stage(place));
    MR_TRY(mr_build_body(b, x));
    mr_end_pass(b, MR_PASS_BODY, x, MR_TOKEN_ROWS);

    mr_view logits = mr_declare(b, "logits", b->architecture->vocabulary, MR_F32);
    MR_TRY(mr_block_lm_head(b, x, logits));
    mr_end_pass(b, MR_PASS_HEAD, logits, MR_LOGIT_ROWS);
    return MR_OK;
}
