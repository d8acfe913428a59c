/* What drafters have in common: the target's embedding and LM head, the hidden state of the
 * position before, and the sampling of a draft. */
#include "model/blocks/blocks.h"

/* An autoregressive drafter reads its LM head once for each draft, and a large vocabulary makes
 * that most of its cost. So above this size a GPU gets a copy in FP8. int4 would save a little more
 * time, but loses more drafts than that is worth; docs/models.md has the figures. */
#define LARGE_HEAD_BYTES ((size_t)256 << 20)

void mr_block_target_embedding(mr_builder *b, mr_view dst, float scale)
{
    mr_emit_embedding(b, "draft_embed", &b->target->embedding, scale, dst);
}

mr_status mr_block_target_head(mr_builder *b, mr_rmsnorm norm, float cap, mr_view src)
{
    const mr_builder *target = b->target;
    mr_linear_op head = target->head->linear;
    head.norm = norm, head.cap = cap;
    return mr_emit_head(b, "draft_head", &head, &target->embedding.ids, src, target->logits);
}

mr_status mr_block_shrink_head(mr_builder *b)
{
    mr_source *source = b->source;
    const mr_weight **head = &mr_last_head(b)->linear.parts[0], *plain = *head;
    if (!b->options->for_gpu || mr_code_is_quantized(plain->code) ||
        (size_t)plain->rows * plain->columns * 2 <= LARGE_HEAD_BYTES)
        return MR_OK;
    mr_weight *copy = mr_source_alloc(source, 1, sizeof *copy);
    if (!copy) return MR_ERR_MEMORY;
    *copy = *plain;
    MR_TRY(mr_weight_quantize(copy, MR_QUANTIZE_FP8, &source->context, source->err));
    copy->input = plain->input; /* only the weights */
    *head = copy;
    source->bytes += mr_weight_bytes(copy);
    if (!mr_weights_are_used(plain, b->ops, b->program->n_ops))
        source->bytes -= mr_weight_bytes(plain);
    return MR_OK;
}

mr_status mr_block_sample_draft(mr_builder *b)
{
    mr_program *program = b->program;
    mr_view logits = mr_last_op(b)->dst;
    if (!program->drafter.block_tokens && mr_last_head(b)->kind == MR_OP_LINEAR)
        MR_TRY(mr_block_shrink_head(b));
    mr_emit(b, MR_OP_SAMPLE, "draft_sample", logits, (mr_view){0})->sample =
        (mr_sample_op){MR_MIN(logits.width, program->vocabulary)};
    mr_end_pass(b, MR_PASS_DRAFT, logits, MR_LOGIT_ROWS);
    return MR_OK;
}

/* A sliding window's pages would serve too, but the prefix cache keeps only some of those. */
mr_shift_op mr_place_shift(mr_builder *b, int32_t width)
{
    const mr_program *program = b->program;
    int32_t window = program->groups[0].window;
    for (int32_t i = 0; i < program->n_groups; i++)
        if (!program->groups[i].window) window = 0;
    mr_float_type type = program->activation_type;
    return (mr_shift_op){
        width, .cache = mr_place_in_cache(b, window, type, mr_shift_slice_bytes(width, type))};
}

void mr_block_shift_passes(mr_builder *b, mr_shift_op shift, mr_view state, mr_view previous)
{
    mr_emit(b, MR_OP_SHIFT, "draft_shift", (mr_view){0}, previous)->shift = shift;
    mr_end_pass(b, MR_PASS_DRAFT_START, previous, MR_TOKEN_ROWS);
    shift.stores = true;
    mr_emit(b, MR_OP_SHIFT, "draft_store", state, (mr_view){0})->shift = shift;
    mr_end_pass(b, MR_PASS_DRAFT_STORE, state, MR_TOKEN_ROWS);
}
