/* Self-attention: one GEMM for Q, K and V; attention over the paged KV cache, with its head norms,
 * RoPE and cache write; and the output projection. */
#include <assert.h>

#include "model/blocks/blocks.h"

/* The heads that this rank has. Where there are fewer KV heads than ranks, several have the same.
 */
typedef struct own_heads {
    mr_interval queries, keys;
} own_heads;

static mr_status load_head_norm(mr_rmsnorm *out, mr_builder *b, const mr_attention_shape *shape,
                                const char *module)
{
    if (!shape->head_norms) return MR_OK;
    return shape->weightless_norms ? mr_weightless_norm(out, b, shape->head_size)
                                   : mr_load_norm(out, b, module, shape->head_size);
}

/* ---- The KV cache ---------------------------------------------------------------------------- */

/* What a layer needs to write its own keys and values, beside their projections. */
static mr_status set_up_cache_write(mr_attention_op *op, mr_builder *b,
                                    const mr_attention_shape *shape, own_heads own)
{
    mr_source *source = b->source;
    mr_float_type type = b->program->cache_type;
    size_t elements = (size_t)2 * op->n_kv_heads * b->program->block_size * op->head_size;
    op->cache = mr_place_in_cache(b, op->window, type, elements * mr_float_size(type));
    MR_TRY(load_head_norm(&op->key_norm, b, shape, "self_attn.k_norm"));
    if (shape->value_norm) MR_TRY(mr_weightless_norm(&op->value_norm, b, op->head_size));
    if (op->cache.type != MR_E4M3) return MR_OK;
    float *scales = mr_source_alloc(source, 2 * (size_t)shape->n_kv_heads, sizeof *scales);
    if (!scales) return MR_ERR_MEMORY;
    op->cache.key_scales = scales + own.keys.first;
    op->cache.value_scales = op->cache.key_scales + shape->n_kv_heads;
    return source->type->kv_scales(scales, source, mr_make_name("%sself_attn", b->path.text),
                                   shape->n_kv_heads);
}

/* A layer that shares another's KV cache is still published with K and V tensors of its own. */
static void share_cache(mr_attention_op *op, mr_builder *b, const mr_attention_shape *shape)
{
    const mr_builder *owner = shape->reads_target ? b->target : b;
    op->cache = owner->attention[shape->kv_layer]->attention.cache;
    b->source->type->has(b->source, mr_make_name("%sself_attn.k_", b->path.text), true);
    b->source->type->has(b->source, mr_make_name("%sself_attn.v_", b->path.text), true);
}

static bool has_own_kv(const mr_builder *b, const mr_attention_shape *shape)
{
    return shape->kv_layer == b->layer && !shape->reads_target;
}

/* ---- The operators --------------------------------------------------------------------------- */

/* A drafter's layers attend only in its draft passes, but a draft model's in verification too. */
static int32_t longest_round_run(const mr_builder *b, const mr_attention_shape *shape)
{
    if (shape->skips_first || shape->reads_target) return 1;
    int32_t block_tokens = b->target ? b->program->drafter.block_tokens : 0;
    return block_tokens ? block_tokens : mr_round_tokens(b);
}

/* LongRoPE: cached keys cannot be rotated again, so the engine's context chooses for good. */
static mr_rope rope_of(const mr_builder *b, const mr_attention_shape *shape)
{
    mr_rope rope = shape->rope;
    if (shape->long_frequencies && b->options->context > b->architecture->short_context)
        rope.frequencies = shape->long_frequencies;
    return rope;
}

static mr_status describe(mr_attention_op *op, mr_builder *b, const mr_attention_shape *shape,
                          own_heads own)
{
    *op = (mr_attention_op){.n_heads = own.queries.count,
                            .n_kv_heads = own.keys.count,
                            .head_size = shape->head_size,
                            .reads_only = !has_own_kv(b, shape),
                            .gates = shape->gates,
                            .query_scaling = shape->query_scaling,
                            .chunked = shape->chunked,
                            .rope = rope_of(b, shape),
                            .scale = shape->score_scale,
                            .cap = shape->score_cap,
                            .window = shape->window,
                            .round_tokens = longest_round_run(b, shape),
                            .skips_first = shape->skips_first,
                            .skips_own = shape->reads_target,
                            .bidirectional = shape->bidirectional};
    MR_TRY(load_head_norm(&op->query_norm, b, shape, "self_attn.q_norm"));
    float *sinks = NULL;
    if (shape->sinks)
        MR_TRY(mr_load_vector(&sinks, b, "self_attn.sinks", MR_VECTOR_BIAS, 1, shape->n_heads));
    op->sinks = sinks ? sinks + own.queries.first : NULL;
    if (!op->reads_only) return set_up_cache_write(op, b, shape, own);
    share_cache(op, b, shape);
    return MR_OK;
}

static void describe_qkv(mr_matrix_spec *parts, const mr_builder *b,
                         const mr_attention_shape *shape, own_heads own)
{
    int32_t size = shape->head_size;
    int32_t query_size = shape->gates.function && !shape->gates_apart ? 2 * size : size;
    int32_t queries = shape->n_heads * query_size, keys = shape->n_kv_heads * size;
    mr_interval q = mr_elements_of(own.queries, query_size, 0),
                k = mr_elements_of(own.keys, size, 0);
    parts[0] = (mr_matrix_spec){"self_attn.q_proj", queries, {q}};
    if (b->architecture->fused_projections) {
        parts[0] = (mr_matrix_spec){
            "self_attn.qkv_proj",
            queries + 2 * keys,
            {q, mr_elements_of(k, 1, queries), mr_elements_of(k, 1, queries + keys)}};
    } else if (has_own_kv(b, shape)) {
        parts[1] = (mr_matrix_spec){"self_attn.k_proj", keys, {k}};
        if (!shape->keys_are_values) parts[2] = (mr_matrix_spec){"self_attn.v_proj", keys, {k}};
    }
}

static mr_matrix_spec describe_gates(const mr_attention_shape *shape, own_heads own)
{
    int32_t each = shape->gates.per_head ? 1 : shape->head_size;
    return (mr_matrix_spec){
        "self_attn.gate_proj", shape->n_heads * each, {mr_elements_of(own.queries, each, 0)}};
}

mr_status mr_block_attention(mr_builder *b, const mr_attention_shape *shape, const mr_branch *x)
{
    int32_t size = shape->head_size;
    mr_partition heads = mr_partition_heads(shape->n_heads, shape->n_kv_heads, b->n_ranks);
    mr_partition columns = mr_partition_times(heads, size);
    own_heads own = {.queries = mr_part(&heads, b->rank)};
    own.keys = mr_groups_of(own.queries, shape->n_heads, shape->n_kv_heads);

    mr_linear_spec in = {"qkv", .biased = shape->qkv_bias, .norm = x->pre_norm};
    describe_qkv(in.parts, b, shape, own);
    int32_t qkv_rows = mr_linear_rows(&in);
    if (shape->gates_apart) in.parts[3] = describe_gates(shape, own);
    mr_sparsity sparsity = shape->indexer.sparsity;
    if (sparsity.top_k) in.parts[3] = mr_indexer_projection(shape), in.n_unbiased = 1;
    const mr_linear_spec out = {"out",
                                {{"self_attn.o_proj", .rows = x->output.width}},
                                .biased = shape->out_bias,
                                .epilogue = x->epilogue,
                                .inputs = &columns};
    /* The gates of a few heads must not spoil the alignment of the rows. */
    int32_t pitch = MR_ROUND_UP(mr_linear_rows(&in), shape->gates.per_head ? 8 : 1);
    if (sparsity.top_k) {
        size_t each = sizeof(int32_t) / mr_float_size(b->program->activation_type);
        sparsity.column = MR_ROUND_UP(pitch, 8);
        pitch = sparsity.column + MR_ROUND_UP(sparsity.top_k * (int32_t)each, 8);
    }
    mr_view qkv = mr_declare(b, "projected", pitch, b->program->activation_type);
    mr_view mixed = mr_declare(b, "mixed", own.queries.count * size, qkv.type);

    MR_TRY(mr_emit_linear(b, &in, x->input, qkv));
    if (sparsity.top_k) {
        mr_view projected = qkv, chosen = qkv;
        projected.column = qkv_rows, chosen.column = sparsity.column;
        MR_TRY(mr_block_indexer(b, shape, rope_of(b, shape), projected, chosen));
    }
    mr_op *op = mr_emit(b, MR_OP_ATTENTION, "attention", qkv, mixed);
    if (has_own_kv(b, shape)) {
        op->src[1] = op->src[2] = qkv;
        op->src[1].column = op->src[2].column = in.parts[0].kept[0].count;
        if (!shape->keys_are_values) op->src[2].column += own.keys.count * size;
    }
    b->attention[b->layer] = op;
    MR_TRY(describe(&op->attention, b, shape, own));
    if (shape->gates_apart) op->attention.gates.column = qkv_rows;
    op->attention.sparsity = sparsity;
    return mr_emit_linear(b, &out, mixed, x->output);
}

/* ---- Filling the cache alone ----------------------------------------------------------------- */

static const mr_linear_op *projection_of(const mr_op *attention)
{
    return &attention[-1].linear;
}

/* The columns of the projection's output that are not queries. */
static int32_t kv_width(const mr_op *attention)
{
    return attention->src[0].width - attention->src[1].column;
}

static void append_kv_parts(mr_linear_op *linear, const mr_builder *b, const mr_linear_op *qkv)
{
    assert(qkv->n_parts > 1);
    for (int32_t i = 1; i < qkv->n_parts; i++) {
        linear->parts[linear->n_parts++] = qkv->parts[i];
        linear->quantize_input |= mr_builder_quantizes(b, &qkv->parts[i]->input);
    }
}

/* `kv` starts at the layer's keys. */
static void emit_write(mr_builder *b, const mr_op *attention, mr_view kv)
{
    const mr_attention_op *whole = &attention->attention;
    mr_op *write = mr_emit(b, MR_OP_ATTENTION, "draft_kv_write", kv, (mr_view){0});
    write->src[1] = write->src[2] = kv;
    write->src[2].column += attention->src[2].column - attention->src[1].column;
    write->attention = (mr_attention_op){.n_kv_heads = whole->n_kv_heads,
                                         .head_size = whole->head_size,
                                         .key_norm = whole->key_norm,
                                         .value_norm = whole->value_norm,
                                         .rope = whole->rope,
                                         .scale = whole->scale,
                                         .window = whole->window,
                                         .round_tokens = whole->round_tokens,
                                         .cache = whole->cache};
}

void mr_block_cache_write(mr_builder *b, int32_t layer, mr_view src)
{
    const mr_op *attention = b->attention[layer];
    const mr_linear_op *qkv = projection_of(attention);
    mr_view kv = mr_declare(b, "projected", kv_width(attention), b->program->activation_type);
    mr_linear_op *linear = &mr_emit(b, MR_OP_LINEAR, "draft_kv", src, kv)->linear;
    *linear = (mr_linear_op){.bias = qkv->bias ? qkv->bias + attention->src[1].column : NULL,
                             .norm = qkv->norm};
    append_kv_parts(linear, b, qkv);
    emit_write(b, attention, kv);
}

static mr_status write_together(mr_builder *b, const mr_op *const *layers, int32_t count,
                                mr_view src)
{
    int32_t width = kv_width(layers[0]), queries = layers[0]->src[1].column;
    mr_view kv = mr_declare(b, "projected", count * width, b->program->activation_type);
    float *bias = NULL;
    if (projection_of(layers[0])->bias) {
        bias = mr_source_alloc(b->source, kv.width, sizeof *bias);
        if (!bias) return MR_ERR_MEMORY;
    }
    mr_linear_op *linear = &mr_emit(b, MR_OP_LINEAR, "draft_kv", src, kv)->linear;
    *linear = (mr_linear_op){.bias = bias};
    for (int32_t i = 0; i < count; i++, kv.column += width) {
        const mr_linear_op *qkv = projection_of(layers[i]);
        append_kv_parts(linear, b, qkv);
        if (bias) memcpy(bias + kv.column, qkv->bias + queries, width * sizeof *bias);
        emit_write(b, layers[i], kv);
    }
    return MR_OK;
}

mr_status mr_block_all_cache_writes(mr_builder *b, mr_view src)
{
    enum { MOST = 2 };
    for (int32_t first = 0, n = b->architecture->n_layers; first < n; first += MOST)
        MR_TRY(write_together(b, b->attention + first, MR_MIN(n - first, MOST), src));
    return MR_OK;
}
