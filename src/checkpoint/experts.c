#include "checkpoint/experts.h"

#include <math.h>

/* ---- Reading --------------------------------------------------------------------------------- */

mr_matrix_request mr_expert_request(mr_name module, mr_expert_part part, int32_t inner,
                                    int32_t width)
{
    return (mr_matrix_request){module, MR_ROLE_LAYER, .rows = part == MR_DOWN ? width : inner,
                               .columns = part == MR_DOWN ? inner : width};
}

float *mr_expert_bias(const mr_experts *experts, mr_expert_part part, size_t expert)
{
    if (part == MR_DOWN) return experts->down_bias + expert * experts->width;
    return experts->gate_up_bias + (2 * expert + part) * experts->inner;
}

/* Spares the source from repacking or quantising what the rank will not keep of one matrix. The
 * caller restores the context. */
static void narrow_reading(mr_load_context *context, const mr_experts *experts, mr_expert_part part,
                           int32_t expert)
{
    mr_interval kept = experts->kept_experts;
    if (!context->tensors) return; /* random experts share the arrays of the first */
    context->sizes_only |= kept.count && (expert < kept.first || expert >= kept.first + kept.count);
    *(part == MR_DOWN ? &context->kept_columns : &context->kept_rows) = experts->kept_hidden;
}

static mr_status read_one_by_one(mr_experts *experts, mr_source *source, mr_expert_part part)
{
    for (int32_t e = 0; e < experts->count; e++) {
        mr_name module = mr_make_name("%s%s.%d.%s", experts->layer.text, experts->names->experts, e,
                                      experts->names->parts[part]);
        mr_matrix_request matrix = mr_expert_request(module, part, experts->inner, experts->width);
        if (e > 0) matrix.like = experts->parts[part];
        const mr_load_context whole = source->context;
        narrow_reading(&source->context, experts, part, e);
        MR_TRY(source->type->matrix(&experts->parts[part][e], source, &matrix));
        source->context = whole;
        if (!experts->biased) continue;
        mr_vector_request bias = {mr_make_name("%s.bias", module.text), MR_VECTOR_BIAS, 1,
                                  matrix.rows};
        MR_TRY(mr_source_vector(mr_expert_bias(experts, part, e), source, &bias));
    }
    return MR_OK;
}

mr_status mr_experts_load(mr_experts *experts, mr_source *source)
{
    size_t count = experts->count;
    for (int part = experts->first_part; part < MR_EXPERT_PARTS; part++) {
        experts->parts[part] =
            mr_source_alloc(source, count + experts->n_shared, sizeof(mr_weight));
        if (!experts->parts[part]) return MR_ERR_MEMORY;
    }
    if (experts->biased) {
        experts->gate_up_bias = mr_source_alloc(source, count * 2 * experts->inner, sizeof(float));
        experts->down_bias = mr_source_alloc(source, count * experts->width, sizeof(float));
        if (!experts->gate_up_bias || !experts->down_bias) return MR_ERR_MEMORY;
    }
    bool stacked = false;
    if (source->type->expert_stacks) MR_TRY(source->type->expert_stacks(&stacked, source, experts));
    for (int part = experts->first_part; !stacked && part < MR_EXPERT_PARTS; part++)
        MR_TRY(read_one_by_one(experts, source, part));
    const mr_load_context whole = source->context;
    for (int32_t e = 0; e < experts->count; e++) {
        for (int part = experts->first_part; part < MR_EXPERT_PARTS; part++) {
            narrow_reading(&source->context, experts, part, e);
            MR_TRY(mr_source_finish_matrix(&experts->parts[part][e], source, MR_ROLE_LAYER));
            source->context = whole;
        }
    }
    return MR_OK;
}

/* ---- The shared expert ----------------------------------------------------------------------- */

bool mr_stores_gate_with_up(mr_source *source, mr_name module)
{
    return source->type->has(source, mr_make_name("%s.gate_up_proj.", module.text), false) &&
           !source->type->has(source, mr_make_name("%s.gate_proj.", module.text), false);
}

/* Makes one part of a shared expert from the `hidden` rows, or for down the columns, of `whole`. */
static mr_status cut_shared(mr_weight *out, mr_source *source, const mr_weight *whole,
                            mr_expert_part part, mr_interval hidden, bool cut_again)
{
    const mr_load_context *context = &source->context;
    mr_interval rows = {0, whole->rows}, columns = {0, whole->columns};
    *(part == MR_DOWN ? &columns : &rows) = hidden;
    *out = *whole;
    if (rows.count < whole->rows || columns.count < whole->columns)
        MR_TRY(mr_weight_cut(out, whole, rows, columns, context, source->err));
    /* Some columns of an array in a file are a strided span, which cannot be cut once more. */
    if (cut_again && columns.count < whole->columns && !context->sizes_only)
        MR_TRY(mr_weight_make_resident(out, context->arena, context->pool, source->err));
    return mr_source_finish_matrix(out, source, MR_ROLE_LAYER);
}

mr_status mr_experts_load_shared(bool *alike, mr_experts *experts, mr_source *source,
                                 mr_name module, int32_t inner, bool cut_again)
{
    static const char *const PARTS[] = {"gate_proj", "up_proj", "down_proj"};
    int32_t each = inner / experts->n_shared;
    bool fused = experts->first_part == MR_GATE && mr_stores_gate_with_up(source, module);
    mr_weight whole;
    *alike = true;
    for (int part = experts->first_part; part < MR_EXPERT_PARTS; part++) {
        bool is_half = fused && part != MR_DOWN, is_second_half = fused && part == MR_UP;
        mr_matrix_request request = mr_expert_request(
            mr_make_name("%s.%s", module.text, is_half ? "gate_up_proj" : PARTS[part]), part,
            is_half ? 2 * inner : inner, source->width);
        if (!is_second_half) MR_TRY(source->type->matrix(&whole, source, &request));
        for (int32_t i = 0; i < experts->n_shared; i++) {
            mr_weight *weight = &experts->parts[part][experts->count + i];
            if (experts->n_shared > 1 && (whole.permutation || each % mr_codes[whole.code].run))
                *alike = false;
            if (experts->n_shared > 1 && !*alike) return MR_OK;
            mr_interval hidden = {(is_second_half ? inner : 0) + i * each, each};
            MR_TRY(cut_shared(weight, source, &whole, part, hidden, cut_again));
            *alike &= mr_weights_are_alike(weight, experts->parts[part]);
        }
    }
    return MR_OK;
}

/* ---- One format for all ---------------------------------------------------------------------- */

bool mr_weights_are_alike(const mr_weight *a, const mr_weight *b)
{
    return a->rows == b->rows && a->columns == b->columns && a->code == b->code &&
           a->group_rows == b->group_rows && a->group_columns == b->group_columns &&
           a->scale_type == b->scale_type && a->subscale_type == b->subscale_type &&
           a->subgroup_columns == b->subgroup_columns &&
           mr_span_exists(a->scales) == mr_span_exists(b->scales) &&
           mr_span_exists(a->offsets) == mr_span_exists(b->offsets) &&
           !a->row_factors == !b->row_factors && !a->permutation && !b->permutation &&
           mr_same_bytes(a->table, b->table, sizeof a->table) &&
           a->input.scheme == b->input.scheme && a->input.zero == b->input.zero &&
           (a->group_rows || a->zero == b->zero);
}

/* A matrix whose zero points happen to be equal was read as having only one. */
static mr_status spell_out_zeros(mr_weight *weights, size_t count, mr_source *source)
{
    size_t groups = mr_weight_grid_rows(weights) * mr_weight_grid_columns(weights);
    for (mr_weight *weight = weights; weight < weights + count; weight++) {
        if (weight->zeros) continue;
        uint8_t *zeros = mr_source_alloc(source, groups, 1);
        if (!zeros) return MR_ERR_MEMORY;
        weight->zeros = memset(zeros, weight->zero, groups);
        weight->zero = 0;
    }
    return MR_OK;
}

static mr_status refuse_unlike(const mr_weight *weight, const mr_weight *first, mr_error *err)
{
    if (weight->permutation)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "%s has reordered inputs (act-order), which experts may not have; use a "
                       "release without it",
                       weight->name);
    char own[64], usual[64];
    mr_weight_format_name(own, weight);
    mr_weight_format_name(usual, first);
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "%s (%s) and %s (%s) differ in their format or their input scales, but a "
                   "layer's experts must be stored alike",
                   weight->name, own, first->name, usual);
}

mr_status mr_experts_unify(mr_input_format *input, const mr_experts *experts, mr_source *source,
                           mr_expert_part from, mr_expert_part to, int32_t first, int32_t count)
{
    const mr_weight *model = &experts->parts[from][first];
    bool zeros_differ = false;
    *input = model->input;
    for (mr_expert_part part = from; part <= to; part++) {
        for (int32_t e = first; e < first + count; e++) {
            const mr_weight *weight = &experts->parts[part][e];
            if (!mr_weights_are_alike(weight, model))
                return refuse_unlike(weight, model, source->err);
            zeros_differ |= !weight->zeros != !model->zeros || weight->zero != model->zero;
            input->scale = fmaxf(input->scale, weight->input.scale);
        }
    }
    for (mr_expert_part part = from; zeros_differ && part <= to; part++)
        MR_TRY(spell_out_zeros(&experts->parts[part][first], count, source));
    return MR_OK;
}
