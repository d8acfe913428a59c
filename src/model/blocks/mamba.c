/* Mamba-2: one GEMM for z | x | B | C | dt, the recurrence with its gated norm, and the output
 * projection. Ranks divide the heads, and each has the B and C of its own heads' groups. */
#include <assert.h>
#include <math.h>

#include "model/blocks/blocks.h"

/* What this rank has of a layer. */
typedef struct share {
    mr_partition all_columns; /* every rank's columns of z, of x and of the output */
    mr_interval heads, groups, columns;
    mr_interval channels[3];               /* of the convolution: x, B and C */
    int32_t width, n_channels, norm_width; /* in the whole layer */
} share;

static share find_share(const mr_builder *b, const mr_mamba_shape *shape)
{
    mr_partition heads = mr_partition_heads(shape->n_heads, shape->n_groups, b->n_ranks);
    share s = {mr_partition_times(heads, shape->head_size), .heads = mr_part(&heads, b->rank)};
    int32_t b_width = shape->n_groups * shape->state_size;
    s.width = shape->n_heads * shape->head_size, s.n_channels = s.width + 2 * b_width;
    s.norm_width = s.width / shape->n_norm_groups;
    s.groups = mr_groups_of(s.heads, shape->n_heads, shape->n_groups);
    s.channels[0] = s.columns = mr_part(&s.all_columns, b->rank);
    s.channels[1] = mr_elements_of(s.groups, shape->state_size, s.width);
    s.channels[2] = mr_elements_of(s.groups, shape->state_size, s.width + b_width);
    return s;
}

/* Whether any rank has only a part of what one norm spans. */
static bool cuts_norm(const share *s)
{
    for (int32_t r = 0; r < s->all_columns.n_ranks; r++)
        if (s->all_columns.starts[r] % s->norm_width) return true;
    return false;
}

/* Keeps this rank's channels of a tensor that has `size` values for each. NULL gives zeros. */
static mr_status keep_channels(const float **out, mr_builder *b, const float *whole, const share *s,
                               int32_t size)
{
    size_t count = s->channels[0].count + 2 * (size_t)s->channels[1].count;
    float *next = mr_source_alloc(b->source, count, size * sizeof *next);
    *out = next;
    if (!next) return MR_ERR_MEMORY;
    for (size_t i = 0; whole && i < MR_COUNT(s->channels); i++)
        next = mr_copy_range(next, whole, mr_elements_of(s->channels[i], size, 0));
    return MR_OK;
}

static mr_status load_vectors(mr_mamba_op *op, mr_builder *b, const mr_mamba_shape *shape,
                              const share *s)
{
    float *taps, *bias = NULL, *decay, *dt_bias, *skip;
    MR_TRY(
        mr_load_vector(&taps, b, "mamba.conv1d.weight", MR_VECTOR_BIAS, s->n_channels, op->taps));
    if (shape->convolution_bias)
        MR_TRY(mr_load_vector(&bias, b, "mamba.conv1d.bias", MR_VECTOR_BIAS, 1, s->n_channels));
    MR_TRY(keep_channels(&op->convolution, b, taps, s, op->taps));
    MR_TRY(keep_channels(&op->convolution_bias, b, bias, s, 1));
    MR_TRY(mr_load_vector(&decay, b, "mamba.A_log", MR_VECTOR_BIAS, 1, shape->n_heads));
    MR_TRY(mr_load_vector(&dt_bias, b, "mamba.dt_bias", MR_VECTOR_BIAS, 1, shape->n_heads));
    MR_TRY(mr_load_vector(&skip, b, "mamba.D", MR_VECTOR_SCALE, 1, shape->n_heads));
    for (int32_t head = 0; head < shape->n_heads; head++) decay[head] = -expf(decay[head]);
    op->decay = decay + s->heads.first, op->dt_bias = dt_bias + s->heads.first;
    op->skip = skip + s->heads.first;
    return MR_OK;
}

static mr_status emit_projection(mr_view *projected, mr_builder *b, const mr_mamba_shape *shape,
                                 const share *s, const mr_branch *x)
{
    const char *module = "mamba.in_proj";
    int32_t dt_row = s->width + s->n_channels, rows = dt_row + shape->n_heads;
    mr_linear_spec in = {
        "mamba_in", {{module, .rows = rows}}, .biased = shape->biased, .norm = x->pre_norm};
    if (b->n_ranks > 1) { /* five ranges of rows take two parts */
        in.parts[0] = (mr_matrix_spec){module,
                                       rows,
                                       {s->columns, mr_elements_of(s->channels[0], 1, s->width),
                                        mr_elements_of(s->channels[1], 1, s->width)}};
        in.parts[1] = (mr_matrix_spec){
            module,
            rows,
            {mr_elements_of(s->channels[2], 1, s->width), mr_elements_of(s->heads, 1, dt_row)}};
    }
    /* The dt of a few heads must not spoil the alignment of the GEMM's vector stores. */
    int32_t pitch = MR_ROUND_UP(mr_linear_rows(&in), 8);
    *projected = mr_declare(b, "projected", pitch, b->program->activation_type);
    return mr_emit_linear(b, &in, x->input, *projected);
}

/* Applies a norm that spans several ranks, as Granite's does: each gathers all heads, normalises
 * the group that its own lie in, and takes those back. */
static mr_status emit_norm_across_ranks(mr_builder *b, const share *s, mr_rmsnorm norm,
                                        mr_view mixed)
{
    mr_view whole = mr_declare(b, "whole_input", s->width, mixed.type);
    mr_view group = mr_declare(b, "norm_group", s->norm_width, mixed.type);
    MR_TRY(mr_emit_all_gather(b, &s->all_columns, mixed, whole, MR_TOKEN_ROWS));
    whole.column = s->columns.first / s->norm_width * s->norm_width;
    norm.weight += whole.column;
    mr_emit(b, MR_OP_ROWS, "mamba_norm", whole, group)->rows = (mr_rows_op){.norm = norm};
    group.column = s->columns.first - whole.column;
    assert(group.column + mixed.width <= group.width); /* there is one norm, or one for each B */
    mr_emit(b, MR_OP_ROWS, "mamba_share", group, mixed);
    return MR_OK;
}

mr_status mr_block_mamba(mr_builder *b, const mr_layer *layer, const mr_branch *x)
{
    const mr_mamba_shape *shape = &layer->mamba;
    const share s = find_share(b, shape);
    float *norm;
    mr_mamba_op op = {
        s.groups.count, s.heads.count,      shape->state_size, shape->head_size,
        shape->taps,    mr_round_tokens(b), shape->least_step, .most_step = shape->most_step};
    op.cache = mr_place_in_state(b, mr_state_bytes(mr_mamba_recurrence(&op)));
    MR_TRY(load_vectors(&op, b, shape, &s));
    MR_TRY(mr_load_vector(&norm, b, "mamba.norm.weight", MR_VECTOR_SCALE, 1, s.width));
    op.norm = (mr_rmsnorm){cuts_norm(&s) ? NULL : norm + s.columns.first, shape->norm_epsilon};
    op.norm_width = op.norm.weight ? s.norm_width : s.columns.count;

    mr_view projected, mixed = mr_declare(b, "mixed", s.columns.count, b->program->activation_type);
    MR_TRY(emit_projection(&projected, b, shape, &s, x));
    mr_emit(b, MR_OP_MAMBA, "mamba", projected, mixed)->mamba = op;
    if (!op.norm.weight)
        MR_TRY(emit_norm_across_ranks(b, &s, (mr_rmsnorm){norm, shape->norm_epsilon}, mixed));
    const mr_linear_spec out = {"mamba_out",
                                {{"mamba.out_proj", .rows = x->output.width}},
                                .biased = shape->biased,
                                .epilogue = x->epilogue,
                                .inputs = &s.all_columns};
    return mr_emit_linear(b, &out, mixed, x->output);
}
