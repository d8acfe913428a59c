/* Gated DeltaNet, the linear attention of Qwen3.5: one GEMM for q | k | v | z | b | a, the gated
 * delta rule over the sequence's recurrent state, and the output projection. */
#include <math.h>

#include "model/blocks/blocks.h"

static mr_status load_vectors(mr_delta_op *op, mr_builder *b)
{
    float *taps, *decay, *bias, *norm;
    int32_t heads = op->n_value_heads;
    MR_TRY(mr_load_vector(&taps, b, "linear_attn.conv1d.weight", MR_VECTOR_BIAS,
                          mr_delta_channels(op), op->taps));
    MR_TRY(mr_load_vector(&decay, b, "linear_attn.A_log", MR_VECTOR_BIAS, 1, heads));
    MR_TRY(mr_load_vector(&bias, b, "linear_attn.dt_bias", MR_VECTOR_BIAS, 1, heads));
    /* Unlike the family's other norms, this one is stored with its 1. */
    MR_TRY(mr_load_vector(&norm, b, "linear_attn.norm.weight", MR_VECTOR_SCALE, 1, op->value_size));
    for (int32_t head = 0; head < heads; head++) decay[head] = -expf(decay[head]);
    op->convolution = taps, op->decay = decay, op->a_bias = bias;
    op->norm = (mr_rmsnorm){norm, b->architecture->norm_epsilon};
    return MR_OK;
}

mr_status mr_block_gated_delta(mr_builder *b, const mr_delta_op *shape, const mr_branch *x)
{
    int32_t heads = shape->n_value_heads, size = shape->value_size;
    int32_t channels = mr_delta_channels(shape), values = heads * size;
    const mr_linear_spec in = {
        "delta_in",
        {{"linear_attn.in_proj_qkv", channels, MR_TP_COLUMN_PARALLEL, shape->key_size},
         {"linear_attn.in_proj_z", values, MR_TP_COLUMN_PARALLEL, size},
         {"linear_attn.in_proj_b", heads, MR_TP_COLUMN_PARALLEL, 1},
         {"linear_attn.in_proj_a", heads, MR_TP_COLUMN_PARALLEL, 1}},
        .norm = x->pre_norm};
    const mr_linear_spec out = {
        "delta_out",
        {{"linear_attn.out_proj", x->output.width, MR_TP_ROW_PARALLEL, size}},
        .epilogue = x->epilogue};
    mr_program *program = b->program;
    mr_view projected = mr_declare(b, "projected", mr_linear_rows(&in), program->activation_type);
    mr_view mixed = mr_declare(b, "mixed", values, program->activation_type);

    MR_TRY(mr_emit_linear(b, &in, x->input, projected));
    mr_delta_op *op = &mr_emit(b, MR_OP_DELTA, "delta", projected, mixed)->delta;
    *op = *shape;
    op->z_column = channels, op->b_column = channels + values, op->a_column = op->b_column + heads;
    op->round_tokens = mr_round_tokens(b);
    op->cache = (mr_cache_layout){MR_STATE_POOL, MR_F32, .layer_offset = program->state_bytes};
    program->state_bytes += mr_delta_state_bytes(op);
    MR_TRY(load_vectors(op, b));
    return mr_emit_linear(b, &out, mixed, x->output);
}
