#include "model/builder.h"

#include <assert.h>

/* ---- Values and operators -------------------------------------------------------------------- */

mr_view mr_declare(mr_builder *b, const char *name, int32_t width, mr_float_type type)
{
    mr_program *program = b->program;
    int32_t index = 0;
    while (index < program->n_values && strcmp(program->values[index].name, name) != 0) index++;
    assert(index < MR_MAX_VALUES);
    program->n_values = MR_MAX(program->n_values, index + 1);
    mr_value *value = &program->values[index];
    value->name = name;
    value->row_bytes = MR_MAX(value->row_bytes, width * mr_float_size(type));
    return (mr_view){width, type, .value = index};
}

mr_view mr_declare_logit_rows(mr_builder *b, const char *name, int32_t width)
{
    mr_view view = mr_declare(b, name, width, MR_F32);
    b->program->values[view.value].rows = MR_LOGIT_ROWS;
    return view;
}

mr_op *mr_emit(mr_builder *b, mr_op_kind kind, const char *name, mr_view src, mr_view dst)
{
    mr_op *op = &b->ops[b->program->n_ops++];
    *op = (mr_op){kind, name, b->program->activation_type, .src = {src}, .dst = dst};
    return op;
}

void mr_emit_again(mr_builder *b, mr_pass ops)
{
    for (int32_t i = ops.first; i < ops.end; i++) b->ops[b->program->n_ops++] = b->ops[i];
}

void mr_end_pass(mr_builder *b, mr_pass_id id, mr_view output, mr_extent rows)
{
    mr_program *program = b->program;
    program->passes[id] = (mr_pass){b->pass_start, program->n_ops, output.value};
    program->values[output.value].rows = rows;
    b->pass_start = program->n_ops;
}

/* ---- Tensor parallelism ---------------------------------------------------------------------- */

bool mr_layers_are_quantized(const mr_builder *b)
{
    return b->source->quantize != MR_QUANTIZE_NONE || b->source->is_quantized ||
           mr_dialect_quantizes(b->source->context.dialect);
}

mr_partition mr_partition_width(const mr_builder *b, int32_t width)
{
    enum { PLAIN_UNIT = 64 }; /* a GEMM's tile of 16-bit inputs */
    int32_t unit = mr_layers_are_quantized(b) ? MR_QUANTIZED_UNIT : PLAIN_UNIT;
    return mr_partition_evenly(width, unit, b->n_ranks);
}

mr_source *mr_whole_source(mr_builder *b)
{
    mr_arena_release(b->whole_arena);
    b->whole = *b->source;
    /* Random weights share their arrays, which must therefore last. */
    if (b->source->context.tensors) b->whole.context.arena = b->whole_arena;
    return &b->whole;
}

void mr_emit_all_reduce(mr_builder *b, int32_t n_ranks, mr_view sum)
{
    if (n_ranks == 1) return;
    mr_emit(b, MR_OP_COLLECTIVE, "all_reduce", (mr_view){0}, sum)->collective =
        (mr_collective_op){.kind = MR_ALL_REDUCE};
}

mr_status mr_emit_all_gather(mr_builder *b, const mr_partition *columns, mr_view part,
                             mr_view whole, mr_extent rows)
{
    mr_partition *kept = mr_source_alloc(b->source, 1, sizeof *kept);
    if (!kept) return MR_ERR_MEMORY;
    *kept = *columns;
    for (int32_t r = 0; r < kept->n_ranks; r++)
        mr_declare(b, b->program->values[part.value].name, mr_part(kept, r).count, part.type);
    mr_emit(b, MR_OP_COLLECTIVE, "all_gather", part, whole)->collective =
        (mr_collective_op){MR_ALL_GATHER, rows == MR_LOGIT_ROWS, kept->n_ranks, kept->starts};
    return MR_OK;
}

/* ---- The cache ------------------------------------------------------------------------------- */

mr_cache_layout mr_place_in_cache(mr_builder *b, int32_t window, mr_float_type type, size_t bytes)
{
    mr_program *program = b->program;
    int32_t pool = 0;
    while (pool < program->n_groups && program->groups[pool].window != window) pool++;
    assert(pool < MR_MAX_CACHE_GROUPS); /* a config has one window, and a program two configs */
    program->n_groups = MR_MAX(program->n_groups, pool + 1);

    mr_cache_group *group = &program->groups[pool];
    mr_cache_layout layout = {pool, type, program->block_size, .layer_offset = group->page_bytes};
    if (!b->elsewhere) group->page_bytes += MR_ROUND_UP(bytes, 16);
    group->window = window;
    return layout;
}

mr_cache_layout mr_place_in_state(mr_builder *b, size_t bytes)
{
    mr_cache_layout layout = {MR_STATE_POOL, MR_F32, .layer_offset = b->program->state_bytes};
    if (!b->elsewhere) b->program->state_bytes += bytes;
    return layout;
}

/* ---- Weights --------------------------------------------------------------------------------- */

mr_status mr_load_vector(float **out, mr_builder *b, const char *name, mr_vector_role role,
                         int32_t rows, int32_t columns)
{
    mr_vector_request request = {mr_make_name("%s%s", b->path.text, name), role, rows, columns};
    return mr_source_new_vector(out, b->source, &request);
}

mr_status mr_load_norm(mr_rmsnorm *out, mr_builder *b, const char *module, int32_t width)
{
    float *weight = NULL;
    mr_name name = mr_make_name("%s.weight", module ? module : "");
    if (module) MR_TRY(mr_load_vector(&weight, b, name.text, MR_VECTOR_NORM, 1, width));
    *out = (mr_rmsnorm){weight, b->architecture->norm_epsilon};
    return MR_OK;
}

mr_status mr_weightless_norm(mr_rmsnorm *out, mr_builder *b, int32_t width)
{
    float *ones = mr_source_alloc(b->source, width, sizeof *ones);
    if (!ones) return MR_ERR_MEMORY;
    for (int32_t i = 0; i < width && !b->source->context.sizes_only; i++) ones[i] = 1;
    *out = (mr_rmsnorm){ones, b->architecture->norm_epsilon};
    return MR_OK;
}

mr_status mr_load_final_norm(mr_rmsnorm *out, mr_builder *b, int32_t width)
{
    const mr_architecture *model = b->architecture;
    float *weight;
    mr_vector_role role = model->plain_final_norm ? MR_VECTOR_SCALE : MR_VECTOR_FINAL_NORM;
    MR_TRY(mr_load_vector(&weight, b, "norm.weight", role, 1, width));
    for (int32_t i = 0; i < width && !b->source->context.sizes_only; i++)
        weight[i] *= model->logit_multiplier;
    *out = (mr_rmsnorm){weight, mr_stream_epsilon(model)};
    return MR_OK;
}

bool mr_builder_quantizes(const mr_builder *b, const mr_input_format *format)
{
    return mr_input_is_quantized(format, b->options->activations, b->options->has_fp8);
}

/* ---- Residual branches ----------------------------------------------------------------------- */

mr_status mr_open_branch(mr_branch *out, mr_builder *b, mr_view residual, const char *pre_norm,
                         const char *post_norm)
{
    out->residual = out->input = residual;
    out->output = post_norm ? mr_declare(b, "branch", residual.width, MR_F32) : residual;
    out->epilogue = post_norm ? MR_EPILOGUE_STORE : MR_EPILOGUE_ADD;
    MR_TRY(mr_load_norm(&out->pre_norm, b, pre_norm, residual.width));
    MR_TRY(mr_load_norm(&out->post_norm, b, post_norm, residual.width));
    out->pre_norm.epsilon = mr_stream_epsilon(b->architecture);
    out->post_norm.epsilon = b->architecture->post_norm_epsilon;
    return MR_OK;
}

void mr_close_branch(mr_builder *b, const char *name, const mr_branch *branch)
{
    if (!branch->post_norm.weight) return;
    mr_emit(b, MR_OP_MERGE, name, branch->output, branch->residual)->merge =
        (mr_merge_op){.input_norm = branch->post_norm, .scale = 1};
}
