/* Hyper-connections, in place of a branch's norm and its residual add. What other models call the
 * residual holds only the last branch's output, until the next operator here injects it into the
 * streams. So that output is all that ranks have to sum, and each runs these operators whole. */
#include "model/blocks/blocks.h"

mr_view mr_streams(mr_builder *b)
{
    const mr_architecture *model = b->architecture;
    if (!model->n_streams) return (mr_view){0};
    return mr_declare(b, "streams", mr_streams_pitch(model->n_streams, model->width), MR_F32);
}

static mr_hyper_connection_op *emit(mr_builder *b, mr_view output, mr_view dst)
{
    mr_op *op =
        mr_emit(b, MR_OP_HYPER_CONNECTION, dst.width ? "hyper_connection" : "inject", output, dst);
    op->src[1] = mr_streams(b);
    /* Ranks that disagreed by a bit could choose different experts. */
    op->hyper_connection = (mr_hyper_connection_op){b->architecture->n_streams, b->injection,
                                                    .repeatable = b->n_ranks > 1 && !b->target};
    b->injection = dst.width ? MR_INJECT_GATED : MR_INJECT_NOTHING;
    return &op->hyper_connection;
}

static mr_status load_matrix(const mr_weight **out, mr_hyper_connection_op *op, mr_builder *b,
                             mr_name module, int32_t rows, int32_t columns)
{
    mr_weight *weight = mr_source_alloc(b->source, 1, sizeof *weight);
    if (!weight) return MR_ERR_MEMORY;
    mr_matrix_request request = {mr_make_name("%s%s", b->path.text, module.text), MR_ROLE_GATES,
                                 rows, .columns = columns};
    MR_TRY(mr_source_matrix(weight, b->source, &request));
    op->quantize_input |= mr_builder_quantizes(b, &weight->input);
    *out = weight;
    return MR_OK;
}

mr_status mr_block_hyper_connection(mr_view *input, mr_builder *b, mr_stream_reader reader,
                                    mr_view output)
{
    bool is_final = reader == MR_FOR_HEAD;
    const char *module = is_final                 ? "hyper_connection_mixer"
                         : reader == MR_FOR_MIXER ? "attn_hyper_connection"
                                                  : "mlp_hyper_connection";
    const mr_architecture *model = b->architecture;
    int32_t all = model->n_streams * model->width, rank = model->stream_rank;
    /* A GEMM takes 16 bits with no prologue. Experts fuse theirs, and run it during the router. */
    *input = mr_declare(b, "branch_input", model->width,
                        reader == MR_FOR_EXPERTS ? MR_F32 : b->program->activation_type);
    mr_hyper_connection_op *op = emit(b, output, *input);

    float *norm;
    MR_TRY(mr_load_vector(&norm, b, mr_make_name("%s.hc_norm.weight", module).text,
                          is_final ? MR_VECTOR_FINAL_NORM : MR_VECTOR_NORM, 1, all));
    op->norm = (mr_rmsnorm){norm, model->norm_epsilon};
    MR_TRY(
        load_matrix(&op->down, op, b, mr_make_name("%s.input_mix_weight_down", module), rank, all));
    MR_TRY(load_matrix(&op->up, op, b, mr_make_name("%s.input_mix_weight_up", module), all, rank));
    if (is_final) return MR_OK;
    return load_matrix(&op->inject, op, b, mr_make_name("%s.block_inject_weight", module),
                       model->n_streams, all);
}

void mr_block_inject(mr_builder *b, mr_view output)
{
    emit(b, output, (mr_view){0});
}
