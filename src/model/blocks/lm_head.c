/* The LM head: logits = softcap(W RMSNorm(residual)), in one GEMM. Hyper-connections
 * have a last mix of their streams in place of the norm. */
#include "model/blocks/blocks.h"

/* A tied head may be stored as a second copy. Like transformers, we untie two copies that differ;
 * that is the one case in which loading reads a plain matrix. */
static mr_status load_head(mr_table *out, mr_builder *b)
{
    mr_source *source = b->source;
    const mr_weight *embedding = b->embedding.weight;
    bool stored = source->type->has(source, mr_make_name("lm_head."), false);
    bool tied = b->architecture->tied_head ||
                (b->architecture->ties_absent_head && source->context.tensors && !stored);
    *out = b->embedding;
    if (tied && !(stored && source->type->has(source, mr_make_name("model.embed_tokens."), false)))
        return MR_OK;

    mr_matrix_request request = {mr_make_name("lm_head"), MR_ROLE_HEAD, b->architecture->vocabulary,
                                 .columns = embedding->columns};
    MR_TRY(mr_load_table(out, b, &request, b->n_ranks, tied ? embedding : NULL));
    if (out->weight != embedding) b->idle_bytes += mr_weight_bytes(embedding);
    return MR_OK;
}

mr_status mr_emit_head(mr_builder *b, const char *name, const mr_linear_op *head,
                       const mr_partition *ids, mr_view src, mr_view logits)
{
    bool is_cut = ids->n_ranks > 1;
    mr_view part = is_cut ? mr_declare_logit_rows(b, "logits_part", head->parts[0]->rows) : logits;
    mr_emit(b, MR_OP_LINEAR, name, src, part)->linear = *head;
    return is_cut ? mr_emit_all_gather(b, ids, part, logits, MR_LOGIT_ROWS) : MR_OK;
}

mr_status mr_block_lm_head(mr_builder *b, mr_view residual, mr_view logits)
{
    mr_table table;
    mr_rmsnorm norm = {0};
    MR_TRY(load_head(&table, b));
    if (b->architecture->n_streams)
        MR_TRY(mr_block_hyper_connection(&residual, b, MR_FOR_HEAD, residual));
    else
        MR_TRY(mr_load_final_norm(&norm, b, residual.width));
    const mr_linear_op head = {
        .parts = {table.weight},
        .n_parts = 1,
        .norm = norm,
        .logit_rows = true,
        .quantize_input = mr_builder_quantizes(b, &table.weight->input),
        .cap = b->architecture->logit_cap,
    };
    MR_TRY(mr_emit_head(b, "head", &head, &table.ids, residual, logits));
    b->head = mr_last_head(b), b->logits = logits;
    return MR_OK;
}
