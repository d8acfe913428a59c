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
static mr_float_type sixteen_bit_type(const mr_weight *embedding, mr_float_type declared)
{
    bool quantized = mr_code_is_quantized(embedding->code);
    return (quantized ? declared == MR_F16 : embedding->code == MR_CODE_F16) ? MR_F16 : MR_BF16;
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
    mr_weight *table = mr_source_alloc(source, 1, sizeof *table);
    if (!table) return MR_ERR_MEMORY;
    MR_TRY(mr_source_matrix(table, source, &request));
    b->embedding = table;

    mr_program *program = b->program;
    if (!b->target)
        program->activation_type =
            b->options->for_gpu ? sixteen_bit_type(table, architecture->declared_type) : MR_F32;
    program->cache_type = b->options->kv_dtype == MR_KV_FP8 ? MR_E4M3 : program->activation_type;

    float scale = architecture->scaled_embedding ? mr_embedding_scale(b, residual.width) : 1;
    if (source->embedding_scale != 0) scale = source->embedding_scale;
    b->embedding_scale = scale;
    mr_emit(b, MR_OP_EMBED, "embed", (mr_view){0}, residual)->embed =
        (mr_embed_op){table, .scale = scale};
    return MR_OK;
}
