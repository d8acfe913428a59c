#include "model/stages.h"

mr_cut_limits mr_find_cut_limits(const mr_architecture *target, const mr_architecture *drafter,
                                 const mr_features *features)
{
    int32_t n_layers = target->n_layers;
    mr_cut_limits limits = {mr_most_ranks(target), n_layers, MR_MAX(features->cached_layers, 1)};
    for (int32_t i = 0; i < n_layers; i++) {
        const mr_attention_shape *shape = &target->layers[i].attention;
        if (shape->n_heads && shape->kv_layer != i)
            limits.last_layers = MR_MAX(limits.last_layers, n_layers - shape->kv_layer);
    }
    /* Any other drafter that is too small to divide runs whole on each rank. */
    if (features->cached_layers)
        limits.most_ranks = MR_MIN(limits.most_ranks, mr_most_ranks(drafter));
    return limits;
}

mr_status mr_check_place(const mr_place *place, const mr_cut_limits *limits, mr_error *err)
{
    MR_TRY(mr_check_cut(limits, place->n_ranks, place->n_stages, err));
    int32_t boundary = mr_is_last_stage(place) ? place->first_layer : place->end_layer;
    if (place->first_layer >= 0 && place->first_layer < place->end_layer &&
        (place->first_layer == 0) == (place->stage == 0) &&
        (place->end_layer == limits->n_layers) == mr_is_last_stage(place) &&
        boundary <= limits->n_layers - limits->last_layers)
        return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT, "stage %d of %d cannot have layers %d to %d", place->stage,
                   place->n_stages, place->first_layer, place->end_layer - 1);
}

void mr_build_elsewhere(mr_builder *b, bool elsewhere)
{
    b->elsewhere = elsewhere;
    b->source->context.sizes_only = elsewhere || b->options->sizes_only;
}

static void emit_transfers(mr_builder *b, mr_collective kind, const mr_view *views, size_t count)
{
    for (const mr_view *view = views; view < views + count; view++) {
        if (!view->width) continue;
        mr_op *op = kind == MR_SEND ? mr_emit(b, MR_OP_COLLECTIVE, "send", *view, (mr_view){0})
                                    : mr_emit(b, MR_OP_COLLECTIVE, "receive", (mr_view){0}, *view);
        op->collective = (mr_collective_op){.kind = kind};
    }
}

void mr_cross_stages(mr_builder *b, const mr_view *carried, size_t n_carried)
{
    const mr_place *place = &b->program->place;
    if (b->layer == place->first_layer && place->stage > 0) {
        b->stage_ops.first = b->program->n_ops;
        emit_transfers(b, MR_RECEIVE, carried, n_carried);
    } else if (b->layer == place->end_layer) {
        emit_transfers(b, MR_SEND, carried, n_carried);
        b->stage_ops.end = b->program->n_ops;
    }
    mr_build_elsewhere(b, b->layer < place->first_layer || b->layer >= place->end_layer);
}

static bool is_used(const mr_program *program, int32_t value)
{
    for (const mr_op *op = program->ops; op < program->ops + program->n_ops; op++)
        for (int32_t i = 0; i <= MR_MAX_SRC; i++) {
            const mr_view *view = i < MR_MAX_SRC ? &op->src[i] : &op->dst;
            if (view->width && view->value == value) return true;
        }
    return false;
}

mr_status mr_keep_stage(const mr_builder *b)
{
    mr_program *program = b->program;
    if (program->place.n_stages == 1) return MR_OK;
    int32_t first = b->stage_ops.first;
    int32_t end = mr_is_last_stage(&program->place) ? program->n_ops : b->stage_ops.end;
    uint64_t vectors =
        program->stored_bytes + program->drafter.stored_bytes - mr_program_matrix_bytes(program);

    program->ops += first, program->n_ops = end - first;
    for (mr_pass *pass = program->passes; pass < program->passes + MR_N_PASSES; pass++) {
        pass->first = MR_MIN(MR_MAX(pass->first, first), end) - first;
        pass->end = MR_MIN(MR_MAX(pass->end, first), end) - first;
    }
    for (int32_t v = 0; v < program->n_values; v++)
        if (!is_used(program, v)) program->values[v].row_bytes = 0;
    MR_TRY(mr_program_list_weights(program, b->source->err));
    program->stored_bytes = vectors + mr_program_matrix_bytes(program);
    program->drafter.stored_bytes = program->idle_bytes = 0;
    return MR_OK;
}
