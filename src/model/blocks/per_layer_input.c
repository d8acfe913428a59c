/* Gemma 4's per-layer embeddings (PLE). Each layer gets an input of its own, the scaled sum of a
 * row of a second embedding table and a projection of the first embedding. After its MLP the layer
 * adds it in: residual += post_norm(projection(act(gate(residual)) * input)). */
#include <math.h>

#include "model/blocks/blocks.h"

mr_status mr_block_per_layer_embedding(mr_per_layer_inputs *out, mr_builder *b, mr_view residual)
{
    const mr_architecture *architecture = b->architecture;
    int32_t each = architecture->layer_input_width, all = architecture->n_layers * each;
    out->embedded = mr_declare(b, "embedded_inputs", all, MR_F32);
    out->projected = mr_declare(b, "projected_inputs", all, MR_F32);

    mr_matrix_request request = {mr_make_name("model.embed_tokens_per_layer"), MR_ROLE_EMBEDDING,
                                 architecture->layer_input_vocabulary, .columns = all};
    mr_table table;
    MR_TRY(mr_load_table(&table, b, &request, b->n_ranks, NULL));
    b->idle_bytes += mr_weight_bytes(table.weight);
    mr_emit_embedding(b, "embed_inputs", &table, mr_embedding_scale(b, each), out->embedded);

    const mr_linear_spec project = {"project_inputs",
                                    .parts = {{"per_layer_model_projection", .rows = all}}};
    MR_TRY(mr_emit_linear(b, &project, residual, out->projected));
    MR_TRY(mr_load_norm(&out->norm, b, "per_layer_projection_norm", each));
    /* The projection should be divided by sqrt(width) before its norm, which is the same as this.
     */
    out->norm.epsilon *= (float)residual.width;
    return MR_OK;
}

mr_status mr_block_per_layer_input(mr_builder *b, const mr_per_layer_inputs *inputs,
                                   mr_view residual)
{
    int32_t width = b->architecture->layer_input_width;
    mr_view gate = mr_declare(b, "branch", width, MR_F32);
    mr_view input = mr_declare(b, "second_branch", width, MR_F32);
    mr_view hidden = mr_declare(b, "hidden", width, b->program->activation_type);
    mr_branch x;
    MR_TRY(mr_open_branch(&x, b, residual, NULL, "post_per_layer_input_norm"));

    mr_op *sum = mr_emit(b, MR_OP_MERGE, "layer_input", inputs->projected, input);
    sum->src[1] = inputs->embedded;
    sum->src[0].column = sum->src[1].column = b->layer * width;
    sum->merge =
        (mr_merge_op){.input_norm = inputs->norm, .scale = (float)M_SQRT1_2, .replaces = true};

    const mr_linear_spec in = {"input_gate", .parts = {{"per_layer_input_gate", .rows = width}}};
    MR_TRY(mr_emit_linear(b, &in, residual, gate));
    mr_op *glu = mr_emit(b, MR_OP_ROWS, "input_gated", gate, hidden);
    glu->src[1] = input;
    glu->rows = (mr_rows_op){.gated = true, .glu = b->architecture->layers[b->layer].glu};

    const mr_linear_spec out = {
        "input_out", {{"per_layer_projection", .rows = residual.width}}, .epilogue = x.epilogue};
    MR_TRY(mr_emit_linear(b, &out, hidden, x.output));
    mr_close_branch(b, "input_merge", &x);
    return MR_OK;
}
