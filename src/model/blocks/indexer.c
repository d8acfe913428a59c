/* The indexer of a sparse attention layer. Its projection is one more part of the QKV GEMM, and its
 * choice goes into the same rows. Every rank runs it whole. */
#include "model/blocks/blocks.h"

mr_matrix_spec mr_indexer_projection(const mr_attention_shape *shape)
{
    return (mr_matrix_spec){"self_attn.indexer.index_qk_proj",
                            .rows = (shape->indexer.n_heads + 1) * shape->indexer.head_size};
}

mr_status mr_block_indexer(mr_builder *b, const mr_attention_shape *shape, mr_rope rope,
                           mr_view projected, mr_view chosen)
{
    int32_t block_size = b->program->block_size, unit = shape->indexer.sparsity.block_tokens;
    if (block_size % unit != 0)
        return mr_fail(b->source->err, MR_ERR_ARGUMENT,
                       "a KV block of %d tokens does not hold whole blocks of the model's "
                       "indexer; give a --block-size that is a multiple of %d",
                       block_size, unit);
    mr_indexer_op *op = &mr_emit(b, MR_OP_INDEXER, "indexer", projected, chosen)->indexer;
    *op = shape->indexer;
    op->rope = rope;
    size_t elements = (size_t)mr_indexer_page_keys(op, block_size) * op->head_size;
    op->cache = mr_place_in_cache(b, 0, projected.type, elements * mr_float_size(projected.type));
    MR_TRY(mr_load_norm(&op->query_norm, b, "self_attn.indexer.q_layernorm", op->head_size));
    return mr_load_norm(&op->key_norm, b, "self_attn.indexer.k_layernorm", op->head_size);
}
