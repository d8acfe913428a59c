/* A plain model as a drafter: a smaller one with the same token ids, and a cache of its own. */
#include "model/blocks/blocks.h"
#include "model/decoder.h"
#include "model/drafters/drafter.h"

static bool writes_cache(const mr_op *op)
{
    return mr_op_cache(op) && !(op->kind == MR_OP_ATTENTION && op->attention.reads_only);
}

/* Both passes start with the same operators. The context needs none after the last cache write. */
static mr_status build(mr_builder *b, const mr_drafter *drafter)
{
    const mr_architecture *model = &drafter->architecture;
    mr_view x = mr_declare(b, "residual", model->width, MR_F32);
    MR_TRY(mr_build_body(b, x));
    mr_pass context = {b->pass_start, b->program->n_ops, x.value};
    while (!writes_cache(&b->ops[context.end - 1])) context.end--;
    b->program->passes[MR_PASS_DRAFT_CONTEXT] = context;

    MR_TRY(mr_block_lm_head(b, x, mr_declare(b, "logits", model->vocabulary, MR_F32)));
    return mr_block_sample_draft(b);
}

mr_drafter mr_draft_model(const mr_architecture *architecture)
{
    static const mr_drafter_kind KIND = {MR_PART_DECODER, .build = build};
    return (mr_drafter){&KIND, {.name = "draft model"}, .architecture = *architecture};
}
