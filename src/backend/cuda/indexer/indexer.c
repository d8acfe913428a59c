/* The indexer of sparse attention, host side: index_keys, and then index_scores and index_top_k for
 * as many tokens at a time as the scratch has scores for. */
#include "backend/cuda/indexer/arguments.h"
#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"

enum {
    KEY_WARPS = 8,
    SCORE_WARPS = 4,
    TOP_K_WARPS = 16,
    MAX_HEAD_SIZE = 256, /* 16 keys are then 64 registers of each lane */
    PREFILL_TILE = 32,   /* tokens that share a read of the pooled keys */
    SCORED_TOKENS = 256, /* at the longest context; 64 MiB of scratch for 262,144 positions */
};

typedef struct indexer {
    mr_prepared base;
    mr_indexer_op op;
    mr_indexer_arguments constants;
    int32_t longest; /* context, with any drafts */
    size_t n_scores; /* that the scratch holds */
    mr_kernel *keys, *scores, *top_k;
} indexer;

static int32_t score_pitch(const indexer *self, int32_t context)
{
    return MR_ROUND_UP(context / self->op.sparsity.block_tokens, 4);
}

/* Takes the tokens from a.first to before `end`, whose sequences are at most `context` long. */
static mr_status choose(mr_gpu *gpu, const indexer *self, mr_indexer_arguments a, int32_t end,
                        int32_t context, mr_error *err)
{
    enum { LEAST_SHARES = 16 }; /* for a long sequence among many short ones */
    if (context <= mr_most_attended(self->op.sparsity)) return MR_OK;
    a.score_pitch = score_pitch(self, context);
    for (; a.first < end; a.first = a.end) {
        a.end = a.first + (int32_t)MR_MIN((size_t)(end - a.first), self->n_scores / a.score_pitch);
        int32_t tiles = MR_DIVIDE_UP(a.end - a.first, a.tile_tokens);
        int32_t shares = MR_MIN(MR_DIVIDE_UP(a.score_pitch, 16 * SCORE_WARPS),
                                MR_MAX(2 * gpu->card.n_sms / tiles, LEAST_SHARES));
        MR_TRY(mr_launch(gpu, self->scores, (mr_grid){shares, tiles, 1}, &a, err));
        MR_TRY(mr_launch(gpu, self->top_k, (mr_grid){a.end - a.first, 1, 1}, &a, err));
    }
    return MR_OK;
}

/* Decode steps and rounds replay CUDA graphs, so only a prompt's launches go by its length. */
static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const indexer *self = (const indexer *)prepared;
    mr_indexer_arguments a = self->constants;
    a.input = operands->src[0], a.chosen = operands->dst;
    a.cache = (unsigned char *)operands->cache + self->op.cache.layer_offset;
    a.positions = batch->positions, a.sequences = batch->sequences;
    a.first_token = batch->first_token;
    a.first_page = batch->first_page[self->op.cache.pool], a.pages = batch->pages;
    a.queries = gpu->scratch[MR_SCRATCH_INPUT].memory;
    a.scores = gpu->scratch[MR_SCRATCH_SUMS].memory;
    mr_grid heads = {batch->n_tokens, MR_DIVIDE_UP(self->op.n_heads + 1, KEY_WARPS), 1};
    MR_TRY(mr_launch(gpu, self->keys, heads, &a, err));

    if (batch->round.n_tokens) {
        a.tile_tokens = batch->longest_run;
        return choose(gpu, self, a, batch->n_tokens, self->longest, err);
    }
    a.tile_tokens = 1;
    MR_TRY(choose(gpu, self, a, batch->n_single, self->longest, err));
    a.first = batch->n_single, a.tile_tokens = PREFILL_TILE;
    return choose(gpu, self, a, batch->n_tokens, MR_MIN(batch->prefill_context, self->longest),
                  err);
}

/* ---- Preparing ------------------------------------------------------------------------------- */

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    const mr_indexer_arguments *a = &((indexer *)prepared)->constants;
    const float *arrays[] = {a->frequencies, a->query_norm.weight, a->key_norm.weight};
    for (size_t i = 0; i < MR_COUNT(arrays); i++) mr_gpu_release(&gpu->device, (void *)arrays[i]);
}

mr_status mr_gpu_check_indexer(const mr_op *op, mr_error *err)
{
    const mr_indexer_op *own = &op->indexer;
    if (own->head_size % 32 || own->head_size > MAX_HEAD_SIZE)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the model's indexer_head_dim is %d, but on a GPU it must be a multiple of "
                       "32 up to %d; use --device cpu",
                       own->head_size, MAX_HEAD_SIZE);
    if (op->src[0].type != op->activation_type || own->cache.type != op->activation_type)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on the GPU, the indexer takes one 16-bit type throughout");
    return MR_OK;
}

static mr_status request(mr_kernel **out, mr_gpu *gpu, const char *name, int32_t warps,
                         const mr_op *op, mr_error *err)
{
    const mr_indexer_op *own = &op->indexer;
    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "ACTIVATION=%s HEADS=%d HEAD_SIZE=%d ROPE_WIDTH=%d INPUT_PITCH=%d ",
                     mr_type_define(op->activation_type), own->n_heads, own->head_size,
                     own->rope.width, op->src[0].width);
    mr_buffer_printf(&defines, "CHOSEN_PITCH=%zu POOLED=%d TOP_K=%d BLOCK_SIZE=%d WARPS=%d ",
                     op->dst.width * mr_float_size(op->dst.type) / sizeof(int32_t),
                     own->sparsity.block_tokens, own->sparsity.top_k, own->cache.block_size, warps);
    return mr_kernel_request(out, gpu, name, &defines, warps, 0, err);
}

mr_status mr_gpu_prepare_indexer(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                 const mr_limits *limits, mr_error *err)
{
    indexer *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    const mr_indexer_op *own = &op->indexer;
    *self = (indexer){{run, release}, *own, .longest = limits->context + MR_MAX_DRAFTS};
    *out = &self->base;
    self->n_scores =
        (size_t)MR_MIN(limits->tokens, SCORED_TOKENS) * score_pitch(self, self->longest);
    mr_scratch_want(gpu, MR_SCRATCH_SUMS, self->n_scores * sizeof(float));
    mr_scratch_want(gpu, MR_SCRATCH_INPUT,
                    (size_t)limits->tokens * own->n_heads * own->head_size * 2);

    mr_indexer_arguments *a = &self->constants;
    a->page_bytes = own->cache.page_bytes, a->rope_gain = own->rope.gain;
    MR_TRY(mr_gpu_constant(&a->frequencies, gpu, own->rope.width ? own->rope.frequencies : NULL,
                           own->rope.width / 2 * sizeof(float), err));
    MR_TRY(mr_gpu_norm(&a->query_norm, gpu, &own->query_norm, own->head_size, err));
    MR_TRY(mr_gpu_norm(&a->key_norm, gpu, &own->key_norm, own->head_size, err));
    MR_TRY(request(&self->keys, gpu, "index_keys", KEY_WARPS, op, err));
    MR_TRY(request(&self->scores, gpu, "index_scores", SCORE_WARPS, op, err));
    return request(&self->top_k, gpu, "index_top_k", TOP_K_WARPS, op, err);
}
