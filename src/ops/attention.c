/* Describes attention and the cache write from their public options. */
#include "ops/ops.h"

enum { DEFAULT_CONTEXT = 32768, LARGEST_HEAD = 1024, MOST_HEADS = 4096 };

/* Heads start on 16 bytes in every type that we compute in, so that kernels can load them whole. */
enum { HEAD_GRAIN = 8 };

static mr_status describe_pages(mr_cache_layout *cache, const mr_attention_options *options,
                                mr_error *err)
{
    if (options->n_kv_heads < 1 || options->n_kv_heads > MOST_HEADS)
        return mr_fail(err, MR_ERR_ARGUMENT, "n_kv_heads must be from 1 to %d, not %d", MOST_HEADS,
                       options->n_kv_heads);
    if (options->head_size < 1 || options->head_size > LARGEST_HEAD ||
        options->head_size % HEAD_GRAIN)
        return mr_fail(err, MR_ERR_ARGUMENT, "head_size must be a multiple of %d up to %d, not %d",
                       HEAD_GRAIN, LARGEST_HEAD, options->head_size);
    if ((unsigned)options->kv_dtype > MR_KV_FP8)
        return mr_fail(err, MR_ERR_ARGUMENT, "there is no kv_dtype %d", options->kv_dtype);
    MR_TRY(mr_read_count(&cache->block_size, options->block_size, MR_DEFAULT_BLOCK_SIZE,
                         "block_size", err));
    MR_TRY(mr_dtype_type(&cache->type, options->dtype, err));
    if (options->kv_dtype == MR_KV_FP8) cache->type = MR_E4M3;
    cache->page_bytes = 2 * mr_float_size(cache->type) * options->n_kv_heads * cache->block_size *
                        options->head_size;
    return MR_OK;
}

size_t mr_cache_page_bytes(const mr_attention_options *options)
{
    mr_attention_options ours;
    mr_cache_layout cache;
    if (mr_read_options(&ours, sizeof ours, options, NULL) != MR_OK) return 0;
    return describe_pages(&cache, &ours, NULL) == MR_OK ? cache.page_bytes : 0;
}

static mr_status describe_cache_scales(const float **out, mr_operator *self, const float *given,
                                       const char *name, mr_error *err)
{
    int32_t count = self->op.attention.n_kv_heads;
    float *scales = mr_arena_alloc(&self->arena, count, sizeof *scales);
    if (!scales) return mr_fail_memory(err);
    for (int32_t i = 0; i < count; i++) {
        scales[i] = given ? given[i] : 1;
        if (!isfinite(scales[i]) || scales[i] <= 0)
            return mr_fail(err, MR_ERR_ARGUMENT, "%s[%d] cannot be %g", name, i, scales[i]);
    }
    *out = scales;
    return MR_OK;
}

static mr_status describe_rope(mr_operator *self, const mr_attention_options *options,
                               mr_error *err)
{
    mr_rope *rope = &self->op.attention.rope;
    int32_t width = options->rope_width;
    if (!width && !options->rope_frequencies) return MR_OK;
    if (width < 2 || width > options->head_size || width % 2 || !options->rope_frequencies)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "RoPE needs its frequencies and an even width from 2 to %d, not %d",
                       options->head_size, width);
    *rope = (mr_rope){.width = width, .gain = options->rope_gain != 0 ? options->rope_gain : 1};
    return mr_describe_floats(&rope->frequencies, self, options->rope_frequencies, width / 2, err);
}

static mr_status describe_limits(mr_limits *limits, const mr_attention_options *options,
                                 mr_error *err)
{
    MR_TRY(mr_read_count(&limits->tokens, options->max_tokens, 1, "max_tokens", err));
    MR_TRY(mr_read_count(&limits->sequences, options->max_sequences, limits->tokens,
                         "max_sequences", err));
    limits->logit_rows = limits->sequences;
    return mr_read_count(&limits->context, options->max_context, DEFAULT_CONTEXT, "max_context",
                         err);
}

/* What writing and attending have in common. `width` is the least that an input row holds. */
static mr_status describe_layer(mr_operator *self, const mr_attention_options *options,
                                int32_t width, mr_error *err)
{
    mr_op *op = &self->op;
    mr_attention_op *attention = &op->attention;
    op->kind = MR_OP_ATTENTION;
    attention->n_kv_heads = options->n_kv_heads;
    attention->head_size = options->head_size;
    MR_TRY(describe_limits(&self->limits, options, err));
    MR_TRY(mr_describe_types(self, options->dtype, err));
    MR_TRY(mr_read_count(&op->src[0].width, options->input_stride, width, "input_stride", err));
    if (op->src[0].width < width || op->src[0].width % HEAD_GRAIN)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "input_stride must be a multiple of %d and at least %d, not %d", HEAD_GRAIN,
                       width, op->src[0].width);
    if (attention->cache.type == MR_E4M3) {
        MR_TRY(describe_cache_scales(&attention->cache.key_scales, self, options->key_scales,
                                     "key_scales", err));
        MR_TRY(describe_cache_scales(&attention->cache.value_scales, self, options->value_scales,
                                     "value_scales", err));
    }
    if (!attention->reads_only)
        MR_TRY(mr_describe_norm(&attention->key_norm, self, &options->key_norm, options->head_size,
                                err));
    return describe_rope(self, options, err);
}

static mr_status describe_write(mr_operator *self, const void *given, mr_error *err)
{
    mr_attention_options options;
    MR_TRY(mr_read_options(&options, sizeof options, given, err));
    MR_TRY(describe_pages(&self->op.attention.cache, &options, err));
    self->op.name = "cache write";
    return describe_layer(self, &options, options.n_kv_heads * options.head_size, err);
}

static mr_status describe_attention(mr_operator *self, const void *given, mr_error *err)
{
    mr_attention_options options;
    mr_attention_op *attention = &self->op.attention;
    MR_TRY(mr_read_options(&options, sizeof options, given, err));
    MR_TRY(describe_pages(&attention->cache, &options, err));
    if (options.n_heads < 1 || options.n_heads > MOST_HEADS || options.n_heads % options.n_kv_heads)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "n_heads must be a multiple of the %d KV heads up to %d, not %d",
                       options.n_kv_heads, MOST_HEADS, options.n_heads);
    if (options.window < 0 || !isfinite(options.scale) || options.scale < 0)
        return mr_fail(err, MR_ERR_ARGUMENT, "attention cannot have window %d and scale %g",
                       options.window, options.scale);

    int32_t queries = options.n_heads * options.head_size;
    int32_t keys = options.fused ? options.n_kv_heads * options.head_size : 0;
    self->op.name = "attention";
    self->op.dst.width = queries;
    attention->n_heads = options.n_heads;
    attention->reads_only = !options.fused;
    self->op.src[1].column = queries;
    self->op.src[2].column = queries + keys;
    attention->scale = options.scale > 0 ? options.scale : 1 / sqrtf((float)options.head_size);
    attention->window = options.window;
    MR_TRY(mr_describe_norm(&attention->query_norm, self, &options.query_norm, options.head_size,
                            err));
    return describe_layer(self, &options, queries + 2 * keys, err);
}

mr_status mr_cache_write_prepare(mr_operator **out, mr_context *context,
                                 const mr_attention_options *options, mr_error *err)
{
    return mr_operator_prepare(out, context, describe_write, options, err);
}

mr_status mr_attention_prepare(mr_operator **out, mr_context *context,
                               const mr_attention_options *options, mr_error *err)
{
    return mr_operator_prepare(out, context, describe_attention, options, err);
}
