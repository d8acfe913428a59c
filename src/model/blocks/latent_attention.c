/* Multi-head latent attention (MLA):
 *
 *     x --linear "latents"--+--linear "queries"--> latent attention --linear "out"--> residual
 *                           +--the KV latent-----^
 *
 * Where the queries have no latent of their own, the first GEMM gives them and there is no second.
 * Ranks divide the heads, and each computes and caches the whole KV latent. */
#include "model/blocks/blocks.h"
#include "model/blocks/up_projection.h"

#define KV_PROJECTION "self_attn.kv_a_proj_with_mqa"

static mr_status load_latent_norm(mr_rmsnorm *out, mr_builder *b, const mr_attention_shape *shape,
                                  const char *module, int32_t width)
{
    MR_TRY(mr_load_norm(out, b, module, width));
    out->epsilon = shape->latent.norm_epsilon;
    return MR_OK;
}

/* ---- The projections ------------------------------------------------------------------------- */

static mr_matrix_spec query_matrix(const char *module, const mr_attention_shape *shape,
                                   mr_interval heads)
{
    return (mr_matrix_spec){
        module, shape->n_heads * shape->head_size, {mr_elements_of(heads, shape->head_size, 0)}};
}

/* q_proj never has a bias, so its rows get zeros. `kv` is the GEMM's last columns. */
static mr_status load_kv_bias(mr_linear_op *linear, mr_builder *b, mr_view kv)
{
    float *bias = mr_source_alloc(b->source, kv.width, sizeof *bias);
    if (!bias) return MR_ERR_MEMORY;
    linear->bias = bias;
    mr_vector_request request = {mr_make_name("%s" KV_PROJECTION ".bias", b->path.text),
                                 MR_VECTOR_BIAS, 1, kv.width - kv.column};
    return mr_source_vector(bias + kv.column, b->source, &request);
}

static mr_status project(mr_view *kv, mr_view *queries, mr_builder *b,
                         const mr_attention_shape *shape, mr_interval heads, const mr_branch *x)
{
    int32_t query_rank = shape->latent.query_rank;
    int32_t kv_width = shape->latent.kv_rank + shape->rope.width;
    const mr_linear_spec first = {"latents",
                                  {query_rank
                                       ? (mr_matrix_spec){"self_attn.q_a_proj", .rows = query_rank}
                                       : query_matrix("self_attn.q_proj", shape, heads),
                                   {KV_PROJECTION, .rows = kv_width}},
                                  .biased = shape->qkv_bias && query_rank,
                                  .norm = x->pre_norm};
    mr_view latents =
        mr_declare(b, "projected", mr_linear_rows(&first), b->program->activation_type);
    *kv = *queries = latents;
    kv->column = latents.width - kv_width;
    MR_TRY(mr_emit_linear(b, &first, x->input, latents));
    if (!query_rank) return shape->qkv_bias ? load_kv_bias(&mr_last_op(b)->linear, b, *kv) : MR_OK;

    mr_linear_spec second = {"queries",
                             .parts = {query_matrix("self_attn.q_b_proj", shape, heads)}};
    MR_TRY(load_latent_norm(&second.norm, b, shape, "self_attn.q_a_layernorm", query_rank));
    *queries = mr_declare(b, "queries", mr_linear_rows(&second), latents.type);
    MR_TRY(mr_emit_linear(b, &second, (mr_view){.width = query_rank}, *queries));
    mr_last_op(b)->src[0] = latents; /* of which it reads the first query_rank columns */
    return MR_OK;
}

/* ---- The operator ---------------------------------------------------------------------------- */

static mr_status describe(mr_latent_attention_op *op, mr_builder *b,
                          const mr_attention_shape *shape, mr_interval heads)
{
    *op = (mr_latent_attention_op){.n_heads = heads.count,
                                   .rank = shape->latent.kv_rank,
                                   .plain_size = shape->head_size - shape->rope.width,
                                   .value_size = shape->latent.value_size,
                                   .rope = shape->rope,
                                   .query_scaling = shape->query_scaling,
                                   .scale = shape->score_scale,
                                   .skips_first = shape->skips_first};
    if (shape->long_frequencies && b->options->context > b->architecture->short_context)
        op->rope.frequencies = shape->long_frequencies;
    mr_float_type type = b->program->cache_type;
    size_t elements = (size_t)b->program->block_size * mr_latent_width(op);
    op->cache = mr_place_in_cache(b, 0, type, elements * mr_float_size(type));
    MR_TRY(load_latent_norm(&op->latent_norm, b, shape, "self_attn.kv_a_layernorm", op->rank));
    return mr_load_up_projection(&op->up_projection, b, shape, heads);
}

mr_status mr_block_latent_attention(mr_builder *b, const mr_layer *layer, const mr_branch *x)
{
    const mr_attention_shape *shape = &layer->attention;
    if (b->program->cache_type == MR_E4M3)
        return mr_fail(b->source->err, MR_ERR_UNSUPPORTED,
                       "latent attention has no FP8 cache; leave out --kv-dtype fp8");
    if (shape->window)
        return mr_fail(b->source->err, MR_ERR_UNSUPPORTED,
                       "config.json: latent attention cannot have a sliding_window");
    mr_partition all_heads = mr_partition_heads(shape->n_heads, 1, b->n_ranks);
    mr_partition columns = mr_partition_times(all_heads, shape->latent.value_size);
    mr_interval heads = mr_part(&all_heads, b->rank);

    mr_view kv, queries;
    MR_TRY(project(&kv, &queries, b, shape, heads, x));
    mr_view mixed = mr_declare(b, "mixed", mr_part(&columns, b->rank).count, kv.type);
    mr_op *op = mr_emit(b, MR_OP_LATENT_ATTENTION, "attention", kv, mixed);
    op->src[1] = queries;
    b->attention[b->layer] = op;
    MR_TRY(describe(&op->latent_attention, b, shape, heads));

    const mr_linear_spec out = {"out",
                                {{"self_attn.o_proj", .rows = x->output.width}},
                                .biased = shape->out_bias,
                                .epilogue = x->epilogue,
                                .inputs = &columns};
    return mr_emit_linear(b, &out, mixed, x->output);
}

/* ---- Filling the cache alone ----------------------------------------------------------------- */

void mr_block_latent_cache_write(mr_builder *b, int32_t layer, mr_view src)
{
    const mr_op *attention = b->attention[layer];
    const mr_latent_attention_op *whole = &attention->latent_attention;
    bool has_query_latent = attention->src[1].value != attention->src[0].value;
    const mr_linear_op *first = &attention[has_query_latent ? -2 : -1].linear;
    const mr_weight *weight = first->parts[first->n_parts - 1];

    mr_view kv = mr_declare(b, "projected", mr_latent_width(whole), b->program->activation_type);
    mr_emit(b, MR_OP_LINEAR, "draft_kv", src, kv)->linear =
        (mr_linear_op){.parts = {weight},
                       .n_parts = 1,
                       .bias = first->bias ? first->bias + attention->src[0].column : NULL,
                       .norm = first->norm,
                       .quantize_input = mr_builder_quantizes(b, &weight->input)};
    mr_emit(b, MR_OP_LATENT_ATTENTION, "draft_kv_write", kv, (mr_view){0})->latent_attention =
        (mr_latent_attention_op){.rank = whole->rank,
                                 .latent_norm = whole->latent_norm,
                                 .rope = whole->rope,
                                 .cache = whole->cache};
}
