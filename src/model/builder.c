#include "model/builder.h"

#include <assert.h>

#include "checkpoint/slice.h"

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
    group->page_bytes += MR_ROUND_UP(bytes, 16);
    group->window = window;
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

mr_status mr_load_final_norm(mr_rmsnorm *out, mr_builder *b, int32_t width)
{
    float *weight;
    MR_TRY(mr_load_vector(&weight, b, "norm.weight", MR_VECTOR_FINAL_NORM, 1, width));
    *out = (mr_rmsnorm){weight, b->architecture->norm_epsilon};
    return MR_OK;
}

bool mr_builder_quantizes(const mr_builder *b, const mr_input_format *format)
{
    return mr_input_is_quantized(format, b->options->activations, b->options->has_fp8);
}

/* ---- Linears --------------------------------------------------------------------------------- */

int32_t mr_linear_rows(const mr_linear_spec *spec)
{
    int32_t rows = 0;
    for (int32_t i = 0; i < MR_MAX_PARTS; i++) rows += spec->parts[i].rows;
    return rows;
}

static mr_status load_parts(mr_linear_op *linear, mr_builder *b, const mr_linear_spec *spec,
                            int32_t columns)
{
    mr_source *source = b->source;
    mr_weight *weights = mr_source_alloc(source, MR_MAX_PARTS, sizeof *weights);
    if (!weights) return MR_ERR_MEMORY;
    int32_t n = 0;
    for (; n < MR_MAX_PARTS && spec->parts[n].module; n++) {
        mr_matrix_request request = {mr_make_name("%s%s", b->path.text, spec->parts[n].module),
                                     spec->role, spec->parts[n].rows, .columns = columns};
        MR_TRY(source->type->matrix(&weights[n], source, &request));
    }
    if (spec->epilogue == MR_EPILOGUE_GLU && n == 1) {
        mr_weight whole = weights[0];
        MR_TRY(
            mr_weight_split(weights, &weights[n++], &whole, false, &source->context, source->err));
    }
    for (; linear->n_parts < n; weights++) {
        MR_TRY(mr_source_finish_matrix(weights, source, spec->role));
        linear->parts[linear->n_parts++] = weights;
        linear->quantize_input |= mr_builder_quantizes(b, &weights->input);
    }
    return MR_OK;
}

static mr_status load_biases(mr_linear_op *linear, mr_builder *b, const mr_linear_spec *spec)
{
    float *bias = mr_source_alloc(b->source, mr_linear_rows(spec), sizeof *bias);
    if (!bias) return MR_ERR_MEMORY;
    linear->bias = bias;
    mr_vector_role role = spec->role == MR_ROLE_ROUTER ? MR_VECTOR_ROUTER_BIAS : MR_VECTOR_BIAS;
    for (int32_t i = 0; i < MR_MAX_PARTS && spec->parts[i].module; bias += spec->parts[i++].rows) {
        mr_vector_request request = {mr_make_name("%s%s.bias", b->path.text, spec->parts[i].module),
                                     role, 1, spec->parts[i].rows};
        MR_TRY(mr_source_vector(bias, b->source, &request));
    }
    return MR_OK;
}

mr_status mr_emit_linear(mr_builder *b, const mr_linear_spec *spec, mr_view src, mr_view dst)
{
    mr_linear_op *linear = &mr_emit(b, MR_OP_LINEAR, spec->name, src, dst)->linear;
    *linear = (mr_linear_op){.norm = spec->norm, .epilogue = spec->epilogue, .glu = spec->glu};
    MR_TRY(load_parts(linear, b, spec, src.width));
    return spec->biased ? load_biases(linear, b, spec) : MR_OK;
}

/* ---- Residual branches ----------------------------------------------------------------------- */

mr_status mr_open_branch(mr_branch *out, mr_builder *b, mr_view residual, const char *pre_norm,
                         const char *post_norm)
{
    out->residual = out->input = residual;
    out->output = post_norm ? mr_declare(b, "branch", residual.width, MR_F32) : residual;
    out->epilogue = post_norm ? MR_EPILOGUE_STORE : MR_EPILOGUE_ADD;
    MR_TRY(mr_load_norm(&out->pre_norm, b, pre_norm, residual.width));
    return mr_load_norm(&out->post_norm, b, post_norm, residual.width);
}

void mr_close_branch(mr_builder *b, const char *name, const mr_branch *branch)
{
    if (branch->epilogue == MR_EPILOGUE_ADD) return;
    mr_emit(b, MR_OP_MERGE, name, branch->output, branch->residual)->merge =
        (mr_merge_op){.input_norm = branch->post_norm, .scale = 1};
}
