/* The token embedding. */
#include <math.h>

#include "model/blocks/blocks.h"

float mr_embedding_scale(const mr_builder *b, int32_t width)
{
    float root = sqrtf((float)width), rounded;
    mr_narrow(&rounded, b->program->activation_type, &root, 1);
    return mr_float_at(&rounded, b->program->activation_type, 0);
}

/* The stored matrix knows better than the config, which conversions often leave as it was. */
static mr_float_type sixteen_bit_type(const mr_source *source, const mr_weight *embedding,
                                      mr_float_type declared)
{
    if (source->overflows_f16) return MR_BF16;
    bool quantized = mr_code_is_quantized(embedding->code);
    return (quantized ? declared == MR_F16 : embedding->code == MR_CODE_F16) ? MR_F16 : MR_BF16;
}

mr_status mr_load_table(mr_table *out, mr_builder *b, const mr_matrix_request *request,
                        int32_t n_ranks, const mr_weight *twin)
{
    mr_source *source = b->source;
    mr_weight *table = mr_source_alloc(source, 1, sizeof *table), whole;
    if (!table) return MR_ERR_MEMORY;
    *out = (mr_table){table, mr_partition_evenly(request->rows, MR_QUANTIZED_UNIT, n_ranks)};
    if (n_ranks == 1) {
        MR_TRY(source->type->matrix(table, source, request));
    } else {
        MR_TRY(source->type->matrix(&whole, mr_whole_source(b), request));
        MR_TRY(mr_weight_cut(table, &whole, mr_part(&out->ids, b->program->place.rank),
                             (mr_interval){0, whole.columns}, &source->context, source->err));
    }
    bool same = false;
    if (twin && twin->code == table->code && !mr_code_is_quantized(table->code))
        MR_TRY(mr_spans_compare(&same, twin->elements, table->elements, source->context.pool,
                                source->err));
    if (!same) return mr_source_finish_matrix(table, source, request->role);
    out->weight = twin;
    return MR_OK;
}

void mr_emit_embedding(mr_builder *b, const char *name, const mr_table *table, float scale,
                       mr_view dst)
{
    const mr_place *place = &b->program->place;
    mr_embed_op *op = &mr_emit(b, MR_OP_EMBED, name, (mr_view){0}, dst)->embed;
    *op = (mr_embed_op){table->weight, .scale = scale};
    /* A rank that is timed alone must not compute on zeros. */
    if (table->ids.n_ranks > 1 && !place->alone) {
        op->first_id = mr_part(&table->ids, place->rank).first;
        op->n_ids = mr_partition_size(&table->ids);
    }
    mr_emit_all_reduce(b, table->ids.n_ranks, dst);
}

mr_status mr_block_embedding(mr_builder *b, mr_view residual)
{
    const mr_architecture *architecture = b->architecture;
    mr_source *source = b->source;
    mr_matrix_request request = {mr_make_name("model.embed_tokens"), MR_ROLE_EMBEDDING,
                                 architecture->vocabulary, .columns = residual.width};
    /* A tied matrix may be stored under either name. */
    if (architecture->tied_head && source->type->has(source, mr_make_name("lm_head."), false) &&
        !source->type->has(source, mr_make_name("model.embed_tokens."), false))
        request.module = mr_make_name("lm_head");
    MR_TRY(mr_load_table(&b->embedding, b, &request, b->n_ranks, NULL));

    mr_program *program = b->program;
    if (!b->target)
        program->activation_type =
            b->options->for_gpu
                ? sixteen_bit_type(b->source, b->embedding.weight, architecture->declared_type)
                : MR_F32;
    program->cache_type = b->options->kv_dtype == MR_KV_FP8 ? MR_E4M3 : program->activation_type;

    float scale = architecture->scaled_embedding ? mr_embedding_scale(b, residual.width) : 1;
    scale *= architecture->embedding_multiplier / architecture->residual_multiplier;
    if (source->embedding_scale != 0) scale = source->embedding_scale;
    b->embedding_scale = scale;
    if (!architecture->normed_embedding) {
        mr_emit_embedding(b, "embed", &b->embedding, scale, residual);
        return MR_OK;
    }
    mr_view embedded = mr_declare(b, "branch", residual.width, MR_F32);
    mr_emit_embedding(b, "embed", &b->embedding, scale, embedded);
    mr_merge_op *norm = &mr_emit(b, MR_OP_MERGE, "embed_norm", embedded, residual)->merge;
    *norm = (mr_merge_op){.scale = 1, .replaces = true};
    return mr_weightless_norm(&norm->input_norm, b, residual.width);
}
