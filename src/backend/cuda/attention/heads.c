#include "backend/cuda/attention/heads.h"

mr_buffer mr_head_defines(const mr_op *op)
{
    const mr_attention_op *a = &op->attention;
    mr_buffer defines = {0};
    mr_buffer_printf(
        &defines, "ACTIVATION=%s HEADS=%d KV_HEADS=%d HEAD_SIZE=%d INPUT_PITCH=%d READS_ONLY=%d ",
        mr_type_define(op->activation_type), a->n_heads, a->n_kv_heads, a->head_size,
        op->src[0].width, a->reads_only);
    mr_buffer_printf(
        &defines, "QUERY_NORM=%d KEY_NORM=%d ROPE_WIDTH=%d WINDOW=%d CACHE_TYPE=%s BLOCK_SIZE=%d ",
        a->query_norm.weight != NULL, a->key_norm.weight != NULL, a->rope.width, a->window,
        mr_type_define(a->cache.type), a->cache.block_size);
    mr_buffer_printf(&defines, "VALUE_NORM=%d SOFTCAP=%d SINKS=%d CHUNKED=%d ",
                     a->value_norm.weight != NULL, a->cap != 0, a->sinks != NULL, a->chunked);
    mr_buffer_printf(&defines, "ROPE_NEIGHBOURS=%d QUERY_SCALING=%d QUERY_PITCH=%d ",
                     a->rope.pairs_neighbours, a->query_scaling.strength != 0, mr_query_pitch(a));
    mr_buffer_printf(&defines, "OUTPUT_GATES=%d SOFTPLUS_GATES=%d HEAD_GATES=%d GATE_COLUMN=%d ",
                     a->gates.function != MR_GATE_NONE, a->gates.function == MR_GATE_SOFTPLUS,
                     a->gates.per_head, a->gates.column);
    mr_buffer_printf(&defines, "SKIPS_FIRST=%d SKIPS_OWN=%d BIDIRECTIONAL=%d ", a->skips_first,
                     a->skips_own, a->bidirectional);
    return defines;
}
