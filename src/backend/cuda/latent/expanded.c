#include "backend/cuda/latent/expanded.h"

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/runtime/memory.h"

enum { PAGE = MR_LATENT_EXPAND_TILE, MAX_HEAD_SIZE = 256 };
enum { MAX_PAGES = 65535 }; /* in a step: the limit of a grid's y */

/* Expanding a position costs about as much as a hundred queries do in the absorbed form. So does
 * each pass over it, while the queries are too few to fill the GPU. These are estimates from the
 * FLOPs of GLM-4.7-Flash's heads; DeepSeek's favour expanding more. */
enum { TOKENS_PER_PASS = 128, MIN_RUN_TOKENS = 2 * TOKENS_PER_PASS };

/* The scratch takes at most this part of the card's memory: on an H200, 57,000 positions of
 * GLM-4.7-Flash's heads. */
enum { MEMORY_DIVISOR = 128 };

/* A bound on the pages of the sequences that do not decode. */
static int64_t count_pages(const mr_batch *batch)
{
    return batch->prefill_context / PAGE + batch->n_sequences - batch->n_single;
}

/* The most heads for whose pages the scratch has room; perhaps 0. */
static int32_t heads_per_pass(const mr_expanded_form *form, int64_t n_pages)
{
    return (int32_t)(form->n_heads / MR_DIVIDE_UP(n_pages, form->n_pages));
}

bool mr_expanded_suits(const mr_expanded_form *form, const mr_batch *batch)
{
    int32_t n_runs = batch->n_sequences - batch->n_single;
    int64_t n_pages = count_pages(batch);
    if (!form->n_pages || !n_runs || n_pages > MAX_PAGES) return false;
    int32_t heads = heads_per_pass(form, n_pages),
            mean_run = (batch->n_tokens - batch->n_single) / n_runs;
    return heads && mean_run >= TOKENS_PER_PASS * (1 + MR_DIVIDE_UP(form->n_heads, heads));
}

/* The queries are ready, so of the ordinary operator's kernels only this one runs. */
static mr_status attend(mr_gpu *gpu, const mr_attention *attention, const mr_latent_arguments *a,
                        unsigned short *output, int32_t longest_run, mr_error *err)
{
    const mr_attention_plan *plan = attention->plan;
    mr_attention_arguments own = attention->constants;
    size_t skipped = (size_t)a->first_head * attention->op.attention.head_size;
    own.rotated_queries = a->expanded_queries + skipped, own.output = output + skipped;
    own.cache = (unsigned char *)a->expanded_kv;
    own.positions = a->positions, own.sequences = a->sequences, own.first_token = a->first_token;
    own.first_page = a->expanded_first_page, own.pages = a->expanded_pages;
    own.first = a->n_absorbed_sequences;
    mr_grid grid = {a->n_pass_heads * plan->v_slices, MR_DIVIDE_UP(longest_run, plan->prefill_rows),
                    a->n_sequences - own.first};
    gpu->pdl_next = false; /* it reads its page tables before its PDL wait */
    return mr_launch(gpu, plan->prefill, grid, &own, err);
}

mr_status mr_expanded_run(mr_gpu *gpu, const mr_expanded_form *form,
                          const mr_latent_attention_op *op, mr_latent_arguments a,
                          const mr_batch *batch, mr_error *err)
{
    a.expanded_kv = gpu->scratch[MR_SCRATCH_DEQUANTIZED].memory;
    a.expanded_pages = gpu->scratch[MR_SCRATCH_ROUTING].memory;
    a.expanded_first_page = a.expanded_pages + MAX_PAGES;
    a.padded_output = gpu->scratch[MR_SCRATCH_SUMS].memory;
    int64_t n_pages = count_pages(batch);
    int32_t most_heads = heads_per_pass(form, n_pages);
    for (a.first_head = 0; a.first_head < op->n_heads; a.first_head += most_heads) {
        a.n_pass_heads = MR_MIN(most_heads, op->n_heads - a.first_head);
        int32_t rows = a.n_pass_heads * (op->plain_size + op->value_size);
        mr_grid tiles = {MR_DIVIDE_UP(rows, PAGE), n_pages, 1};
        MR_TRY(mr_launch(gpu, form->expand, tiles, &a, err));
        MR_TRY(attend(gpu, (const mr_attention *)form->attention, &a,
                      form->unpad ? a.padded_output : a.output, batch->longest_run, err));
    }
    mr_grid tokens = {batch->n_tokens - batch->n_single, 1, 1};
    return form->unpad ? mr_launch(gpu, form->unpad, tokens, &a, err) : MR_OK;
}

/* ---- Preparing ------------------------------------------------------------------------------- */

/* Its pages are numbered in planes: see mr_latent_arguments. */
static mr_op describe_attention(const mr_op *op, int32_t head_size)
{
    const mr_latent_attention_op *l = &op->latent_attention;
    mr_view heads = {l->n_heads * head_size, .type = op->activation_type};
    mr_cache_layout cache = {
        .type = heads.type, .block_size = PAGE, .page_bytes = (size_t)PAGE * head_size * 2};
    return (mr_op){MR_OP_ATTENTION,
                   op->name,
                   heads.type,
                   .src = {heads},
                   .dst = heads,
                   .attention = {.n_heads = l->n_heads,
                                 .n_kv_heads = l->n_heads,
                                 .head_size = head_size,
                                 .reads_only = true,
                                 .scale = l->scale,
                                 .cache = cache}};
}

static mr_status request_kernels(mr_expanded_form *form, mr_gpu *gpu, const mr_op *op,
                                 mr_error *err)
{
    enum { STAGES = 4, STAGE_BYTES = 2 * PAGE * (32 + 8) * 2 };
    mr_buffer defines = mr_latent_defines(op);
    mr_buffer_printf(&defines, "EXPANDED_SIZE=%d STAGES=%d ", form->head_size, STAGES);
    MR_TRY(mr_kernel_request(&form->expand, gpu, "latent_expand", &defines, 4, STAGES * STAGE_BYTES,
                             err));
    if (op->latent_attention.value_size == form->head_size) return MR_OK;
    defines = mr_latent_defines(op);
    mr_buffer_printf(&defines, "EXPANDED_SIZE=%d ", form->head_size);
    return mr_kernel_request(&form->unpad, gpu, "latent_unpad", &defines, 8, 0, err);
}

/* The two forms round differently, so deterministic mode keeps to the one that can take any run. */
mr_status mr_expanded_prepare(mr_expanded_form *form, mr_gpu *gpu, const mr_op *op,
                              const mr_limits *limits, mr_error *err)
{
    const mr_latent_attention_op *l = &op->latent_attention;
    int32_t head_size = 64; /* Hopper's prefill kernel takes this size and its doubles */
    while (head_size < MR_MAX(l->plain_size + l->rope.width, l->value_size)) head_size *= 2;
    mr_op attention = describe_attention(op, head_size);
    size_t page_bytes = attention.attention.cache.page_bytes * 2 * l->n_heads;
    size_t most_runs = MR_MIN(limits->tokens / MIN_RUN_TOKENS, limits->sequences);
    size_t room = gpu->device.total_memory / MEMORY_DIVISOR / page_bytes;
    size_t n_pages = MR_MIN(MR_MAX(limits->context, limits->tokens) / PAGE + most_runs, room);
    if (gpu->config.deterministic || l->skips_first || head_size > MAX_HEAD_SIZE ||
        MR_MIN(limits->context, limits->tokens) < MIN_RUN_TOKENS || !n_pages)
        return MR_OK;

    *form = (mr_expanded_form){
        .n_heads = l->n_heads, .head_size = head_size, .n_pages = (int32_t)n_pages};
    MR_TRY(request_kernels(form, gpu, op, err));
    size_t head_bytes = (size_t)limits->tokens * attention.dst.width * 2;
    mr_scratch_want(gpu, MR_SCRATCH_INPUT, head_bytes);
    if (form->unpad) mr_scratch_want(gpu, MR_SCRATCH_SUMS, head_bytes);
    mr_scratch_want(gpu, MR_SCRATCH_DEQUANTIZED, n_pages * page_bytes);
    mr_scratch_want(gpu, MR_SCRATCH_ROUTING,
                    ((size_t)MAX_PAGES + limits->sequences) * sizeof(int32_t));
    MR_TRY(mr_gpu_prepare_attention(&form->attention, gpu, &attention, limits, err));
    ((mr_attention *)form->attention)->plan->tuned = true; /* only decode is, and it never runs */
    return MR_OK;
}

void mr_expanded_release(mr_gpu *gpu, mr_expanded_form *form)
{
    gpu->device.backend->free_prepared(&gpu->device, form->attention);
}
