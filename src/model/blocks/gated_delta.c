/* Gated DeltaNet, the linear attention of Qwen3.5: one GEMM for q | k | v | z | b | a, the gated
 * delta rule over the sequence's recurrent state, and the output projection. */
#include <math.h>

#include "model/blocks/blocks.h"

/* `qkv` has this rank's channels, and `heads` its value heads. */
static mr_status load_vectors(mr_delta_op *op, mr_builder *b, const mr_delta_op *shape,
                              const mr_matrix_spec *qkv, mr_interval heads)
{
    float *taps, *decay, *bias, *norm;
    int32_t n_heads = shape->n_value_heads;
    MR_TRY(
        mr_load_vector(&taps, b, "linear_attn.conv1d.weight", MR_VECTOR_BIAS, qkv->rows, op->taps));
    MR_TRY(mr_load_vector(&decay, b, "linear_attn.A_log", MR_VECTOR_BIAS, 1, n_heads));
    MR_TRY(mr_load_vector(&bias, b, "linear_attn.dt_bias", MR_VECTOR_BIAS, 1, n_heads));
    /* Unlike the family's other norms, this one is stored with its 1. */
    MR_TRY(mr_load_vector(&norm, b, "linear_attn.norm.weight", MR_VECTOR_SCALE, 1, op->value_size));
    for (int32_t head = 0; head < n_heads; head++) decay[head] = -expf(decay[head]);
    op->decay = decay + heads.first, op->a_bias = bias + heads.first;
    op->norm = (mr_rmsnorm){norm, b->architecture->norm_epsilon};

    float *next = mr_source_alloc(b->source, mr_delta_channels(op), op->taps * sizeof *next);
    if (!next) return MR_ERR_MEMORY;
    op->convolution = next;
    for (size_t i = 0; i < MR_COUNT(qkv->kept); i++)
        next = mr_copy_range(next, taps, mr_elements_of(qkv->kept[i], op->taps, 0));
    return MR_OK;
}

mr_status mr_block_gated_delta(mr_builder *b, const mr_layer *layer, const mr_branch *x)
{
    const mr_delta_op *shape = &layer->delta;
    int32_t n_heads = shape->n_value_heads, size = shape->value_size;
    int32_t all_keys = shape->n_key_heads * shape->key_size;
    mr_partition parts = mr_partition_heads(n_heads, shape->n_key_heads, b->n_ranks);
    mr_partition columns = mr_partition_times(parts, size);
    mr_interval heads = mr_part(&parts, b->rank), values = mr_part(&columns, b->rank);
    mr_interval key_heads = mr_groups_of(heads, n_heads, shape->n_key_heads);
    mr_interval keys = mr_elements_of(key_heads, shape->key_size, 0);

    const mr_linear_spec in = {
        "delta_in",
        {{"linear_attn.in_proj_qkv",
          mr_delta_channels(shape),
          {keys, mr_elements_of(keys, 1, all_keys), mr_elements_of(values, 1, 2 * all_keys)}},
         {"linear_attn.in_proj_z", n_heads * size, {values}},
         {"linear_attn.in_proj_b", n_heads, {heads}},
         {"linear_attn.in_proj_a", n_heads, {heads}}},
        .norm = x->pre_norm};
    const mr_linear_spec out = {"delta_out",
                                {{"linear_attn.out_proj", .rows = x->output.width}},
                                .epilogue = x->epilogue,
                                .inputs = &columns};
    mr_program *program = b->program;
    /* The gates of a few heads must not spoil the alignment of the GEMM's vector stores. */
    int32_t pitch = MR_ROUND_UP(mr_linear_rows(&in), 8);
    mr_view projected = mr_declare(b, "projected", pitch, program->activation_type);
    mr_view mixed = mr_declare(b, "mixed", values.count, program->activation_type);

    MR_TRY(mr_emit_linear(b, &in, x->input, projected));
    mr_delta_op *op = &mr_emit(b, MR_OP_DELTA, "delta", projected, mixed)->delta;
    *op = *shape;
    op->n_key_heads = key_heads.count, op->n_value_heads = heads.count;
    op->z_column = mr_delta_channels(op), op->b_column = op->z_column + values.count;
    op->a_column = op->b_column + heads.count;
    op->round_tokens = mr_round_tokens(b);
    op->cache = mr_place_in_state(b, mr_state_bytes(mr_delta_recurrence(op)));
    MR_TRY(load_vectors(op, b, shape, &in.parts[0], heads));
    return mr_emit_linear(b, &out, mixed, x->output);
}
