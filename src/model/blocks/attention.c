/* Self-attention: one GEMM for Q, K and V; attention over the paged KV cache, with its head norms,
 * RoPE and cache write; and the output projection. */
#include "model/blocks/blocks.h"

/* ---- The KV cache ---------------------------------------------------------------------------- */

static bool can_share_pages(const mr_attention_op *a, const mr_attention_op *b)
{
    return a->window == b->window && a->n_kv_heads == b->n_kv_heads && a->head_size == b->head_size;
}

/* Gives a layer its slice of the pages of the earlier layers of its kind, or starts a group. */
static mr_status place_in_cache(mr_attention_op *op, mr_builder *b)
{
    mr_program *program = b->program;
    int32_t pool = 0;
    while (pool < program->n_groups && !can_share_pages(b->group_owners[pool], op)) pool++;
    if (pool == MR_MAX_CACHE_GROUPS)
        return mr_fail(b->source->err, MR_ERR_UNSUPPORTED,
                       "the model has over %d kinds of attention layer", MR_MAX_CACHE_GROUPS);
    if (pool == program->n_groups) b->group_owners[program->n_groups++] = op;

    mr_cache_group *group = &program->groups[pool];
    size_t elements = (size_t)2 * op->n_kv_heads * program->block_size * op->head_size;
    op->cache = (mr_cache_layout){pool, program->cache_type, program->block_size,
                                  .layer_offset = group->page_bytes};
    group->page_bytes += MR_ROUND_UP(elements * mr_float_size(program->cache_type), 16);
    group->window = op->window;
    return MR_OK;
}

/* What a layer needs to write its own keys and values, beside their projections. */
static mr_status set_up_cache_write(mr_attention_op *op, mr_builder *b,
                                    const mr_attention_shape *shape)
{
    mr_source *source = b->source;
    MR_TRY(place_in_cache(op, b));
    if (shape->head_norms)
        MR_TRY(mr_load_norm(&op->key_norm, b, "self_attn.k_norm", op->head_size));
    if (shape->value_norm) {
        float *ones = mr_source_alloc(source, op->head_size, sizeof *ones);
        if (!ones) return MR_ERR_MEMORY;
        for (int32_t i = 0; i < op->head_size; i++) ones[i] = 1;
        op->value_norm = (mr_rmsnorm){ones, b->architecture->norm_epsilon};
    }
    if (op->cache.type != MR_E4M3) return MR_OK;
    float *scales = mr_source_alloc(source, 2 * (size_t)op->n_kv_heads, sizeof *scales);
    if (!scales) return MR_ERR_MEMORY;
    op->cache.key_scales = scales, op->cache.value_scales = scales + op->n_kv_heads;
    return source->type->kv_scales(scales, source, mr_make_name("%sself_attn", b->path.text),
                                   op->n_kv_heads);
}

/* A layer that shares another's KV cache is still published with K and V tensors of its own. */
static void share_cache(mr_attention_op *op, mr_builder *b, int32_t owner)
{
    op->cache = b->layer_caches[owner];
    b->source->type->has(b->source, mr_make_name("%sself_attn.k_", b->path.text), true);
    b->source->type->has(b->source, mr_make_name("%sself_attn.v_", b->path.text), true);
}

/* ---- The operators --------------------------------------------------------------------------- */

static mr_status describe(mr_attention_op *op, mr_builder *b, const mr_attention_shape *shape)
{
    *op = (mr_attention_op){.n_heads = shape->n_heads,
                            .n_kv_heads = shape->n_kv_heads,
                            .head_size = shape->head_size,
                            .reads_only = shape->kv_layer != b->layer,
                            .gated = shape->gated,
                            .rope = shape->rope,
                            .scale = shape->score_scale,
                            .cap = shape->score_cap,
                            .window = shape->window};
    op->round_tokens = b->program->max_drafts ? 1 + b->program->max_drafts : 0;
    /* LongRoPE: cached keys cannot be rotated again, so the engine's context chooses for good. */
    if (shape->long_frequencies && b->options->context > b->architecture->short_context)
        op->rope.frequencies = shape->long_frequencies;
    if (shape->head_norms)
        MR_TRY(mr_load_norm(&op->query_norm, b, "self_attn.q_norm", shape->head_size));
    float *sinks = NULL;
    if (shape->sinks)
        MR_TRY(mr_load_vector(&sinks, b, "self_attn.sinks", MR_VECTOR_BIAS, 1, shape->n_heads));
    op->sinks = sinks;
    if (op->reads_only)
        share_cache(op, b, shape->kv_layer);
    else
        MR_TRY(set_up_cache_write(op, b, shape));
    b->layer_caches[b->layer] = op->cache;
    return MR_OK;
}

mr_status mr_block_attention(mr_builder *b, const mr_attention_shape *shape, const mr_branch *x)
{
    int32_t size = shape->head_size, query_size = shape->gated ? 2 * size : size;
    int32_t queries = shape->n_heads * query_size, keys = shape->n_kv_heads * size;
    const mr_tp_cut cut = MR_TP_COLUMN_PARALLEL;
    mr_linear_spec in = {"qkv",
                         {{"self_attn.q_proj", queries, cut, query_size}},
                         .biased = shape->qkv_bias,
                         .norm = x->pre_norm};
    bool own_kv = shape->kv_layer == b->layer;
    if (b->architecture->fused_projections) {
        in.parts[0] = (mr_matrix_spec){"self_attn.qkv_proj", queries + 2 * keys, cut, size};
    } else if (own_kv) {
        in.parts[1] = (mr_matrix_spec){"self_attn.k_proj", keys, cut, size};
        if (!shape->keys_are_values)
            in.parts[2] = (mr_matrix_spec){"self_attn.v_proj", keys, cut, size};
    }
    const mr_linear_spec out = {"out",
                                {{"self_attn.o_proj", x->output.width, MR_TP_ROW_PARALLEL, size}},
                                .biased = shape->out_bias,
                                .epilogue = x->epilogue};
    mr_view qkv = mr_declare(b, "projected", mr_linear_rows(&in), b->program->activation_type);
    mr_view mixed = mr_declare(b, "mixed", shape->n_heads * size, b->program->activation_type);

    MR_TRY(mr_emit_linear(b, &in, x->residual, qkv));
    mr_op *op = mr_emit(b, MR_OP_ATTENTION, "attention", qkv, mixed);
    if (own_kv) {
        op->src[1] = op->src[2] = qkv;
        op->src[1].column = queries;
        op->src[2].column = queries + (shape->keys_are_values ? 0 : keys);
    }
    MR_TRY(describe(&op->attention, b, shape));
    return mr_emit_linear(b, &out, mixed, x->output);
}
