/* The LM head: logits = softcap(W RMSNorm(residual)), in one GEMM. */
#include "model/blocks/blocks.h"

/* A tied head may be stored as a second copy. Like transformers, we untie two copies that differ;
 * that is the one case in which loading reads a plain matrix. */
static mr_status load_head(const mr_weight **out, mr_builder *b)
{
    mr_source *source = b->source;
    const mr_weight *embedding = *out = b->embedding;
    bool tied = b->architecture->tied_head;
    if (tied && !(source->type->has(source, mr_make_name("lm_head."), false) &&
                  source->type->has(source, mr_make_name("model.embed_tokens."), false)))
        return MR_OK;

    mr_weight *head = mr_source_alloc(source, 1, sizeof *head);
    if (!head) return MR_ERR_MEMORY;
    mr_matrix_request request = {mr_make_name("lm_head"), MR_ROLE_HEAD, embedding->rows,
                                 .columns = embedding->columns};
    MR_TRY(source->type->matrix(head, source, &request));
    bool same = false;
    if (tied && head->code == embedding->code && !mr_code_is_quantized(head->code))
        MR_TRY(mr_spans_compare(&same, embedding->elements, head->elements, source->context.pool,
                                source->err));
    if (same) return MR_OK;
    *out = head;
    b->idle_bytes += mr_weight_bytes(embedding);
    return mr_source_finish_matrix(head, source, MR_ROLE_HEAD);
}

mr_status mr_block_lm_head(mr_builder *b, mr_view residual, mr_view logits)
{
    const mr_weight *head;
    mr_rmsnorm norm;
    MR_TRY(load_head(&head, b));
    MR_TRY(mr_load_final_norm(&norm, b, residual.width));
    mr_emit(b, MR_OP_LINEAR, "head", residual, logits)->linear = (mr_linear_op){
        .parts = {head},
        .n_parts = 1,
        .norm = norm,
        .logit_rows = true,
        .quantize_input = mr_builder_quantizes(b, &head->input),
        .cap = b->architecture->logit_cap,
    };
    b->head = mr_last_op(b);
    return MR_OK;
}
