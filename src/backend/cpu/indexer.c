/* The indexer. Three passes over the tokens cache the raw keys, pool the blocks that are complete,
 * and choose. */
#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

typedef struct indexer_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
    const mr_batch *batch;
} indexer_job;

typedef struct scored_block {
    float score;
    int32_t block;
} scored_block;

/* The raw key at a position of the token's sequence, or the pooled key of its block. */
static char *cached_key(const indexer_job *job, size_t token, int32_t position, bool pooled)
{
    const mr_indexer_op *op = &job->op->indexer;
    const mr_cache_layout *cache = &op->cache;
    int32_t within = position % cache->block_size, unit = op->sparsity.block_tokens;
    size_t page = mr_batch_page(job->batch, cache->pool, job->batch->sequences[token],
                                position / cache->block_size);
    size_t row = pooled ? within / unit : cache->block_size / unit + within;
    return (char *)job->operands->cache + page * cache->page_bytes + cache->layer_offset +
           row * op->head_size * mr_float_size(cache->type);
}

static void read_head(float *x, const indexer_job *job, size_t token, int32_t head)
{
    size_t size = job->op->indexer.head_size;
    mr_read_values(x, job->operands->src[0], &job->op->src[0], token, head * size, size);
}

static void norm_and_rotate(float *x, const mr_op *op, const mr_rmsnorm *norm, int32_t position)
{
    const mr_rope *rope = &op->indexer.rope;
    mr_apply_norm(x, op->indexer.head_size, norm);
    for (int32_t j = 0, half = rope->width / 2; j < half; j++) {
        float angle = (float)position * rope->frequencies[j], first = x[j], second = x[half + j];
        float cosine = cosf(angle) * rope->gain, sine = sinf(angle) * rope->gain;
        x[j] = first * cosine - second * sine;
        x[half + j] = second * cosine + first * sine;
    }
    mr_round_values(x, op->indexer.head_size, op->activation_type);
}

static void cache_raw_key(void *context, size_t token, int worker)
{
    const indexer_job *job = context;
    const mr_indexer_op *op = &job->op->indexer;
    float *key = mr_cpu_worker_scratch(job->cpu, worker);
    read_head(key, job, token, op->n_heads);
    mr_narrow(cached_key(job, token, job->batch->positions[token], false), op->cache.type, key,
              op->head_size);
}

static void pool_block(void *context, size_t token, int worker)
{
    const indexer_job *job = context;
    const mr_indexer_op *op = &job->op->indexer;
    int32_t size = op->head_size, unit = op->sparsity.block_tokens;
    int32_t first = job->batch->positions[token] + 1 - unit;
    if (first % unit != 0) return;
    float *mean = mr_cpu_worker_scratch(job->cpu, worker), *key = mean + size;
    memset(mean, 0, size * sizeof *mean);
    for (int32_t position = first; position < first + unit; position++) {
        mr_widen(key, cached_key(job, token, position, false), op->cache.type, size);
        for (int32_t c = 0; c < size; c++) mean[c] += key[c] / (float)unit;
    }
    norm_and_rotate(mean, job->op, &op->key_norm, first);
    mr_narrow(cached_key(job, token, first, true), op->cache.type, mean, size);
}

static int by_block(const void *a, const void *b)
{
    return ((const scored_block *)a)->block - ((const scored_block *)b)->block;
}

static int best_first(const void *a, const void *b)
{
    float first = ((const scored_block *)a)->score, second = ((const scored_block *)b)->score;
    return first == second ? by_block(a, b) : first > second ? -1 : 1;
}

static void choose_blocks(void *context, size_t token, int worker)
{
    const indexer_job *job = context;
    const mr_indexer_op *op = &job->op->indexer;
    int32_t position = job->batch->positions[token], unit = op->sparsity.block_tokens;
    int32_t size = op->head_size, n_blocks = (position + 1) / unit, top_k = op->sparsity.top_k;
    if (n_blocks <= top_k) return;
    float *key = mr_cpu_worker_scratch(job->cpu, worker), *dots = key + size;
    float *queries = dots + op->n_heads;
    scored_block *blocks = (scored_block *)(queries + (size_t)op->n_heads * size);
    for (int32_t h = 0; h < op->n_heads; h++) {
        read_head(queries + (size_t)h * size, job, token, h);
        norm_and_rotate(queries + (size_t)h * size, job->op, &op->query_norm, position);
    }
    for (int32_t block = 0; block < n_blocks; block++) {
        mr_widen(key, cached_key(job, token, block * unit, true), op->cache.type, size);
        job->cpu->kernels->multiply(
            &(mr_cpu_gemm){dots, 0, queries, MR_F32, key, 1, op->n_heads, .n_columns = size});
        blocks[block] = (scored_block){0, block};
        for (int32_t h = 0; h < op->n_heads; h++) blocks[block].score += fmaxf(dots[h], 0);
    }
    qsort(blocks, n_blocks, sizeof *blocks, best_first);
    qsort(blocks, top_k, sizeof *blocks, by_block);
    char *row =
        (char *)job->operands->dst + token * job->op->dst.width * mr_float_size(job->op->dst.type);
    for (int32_t i = 0; i < top_k; i++)
        memcpy(row + i * sizeof(int32_t), &blocks[i].block, sizeof(int32_t));
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    const mr_indexer_op *own = &op->indexer;
    size_t n_blocks = ((size_t)limits->context + MR_MAX_DRAFTS) / own->sparsity.block_tokens + 1;
    return (mr_cpu_scratch_size){.per_worker = (size_t)(own->n_heads + 1) * (own->head_size + 1) +
                                               n_blocks * sizeof(scored_block) / sizeof(float)};
}

static void run_indexer(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                        const mr_batch *batch)
{
    indexer_job job = {cpu, op, operands, batch};
    mr_pool_run(cpu->pool, batch->n_tokens, cache_raw_key, &job);
    mr_pool_run(cpu->pool, batch->n_tokens, pool_block, &job);
    mr_pool_run(cpu->pool, batch->n_tokens, choose_blocks, &job);
}

const mr_cpu_operator mr_cpu_indexer_operator = {scratch_size, run_indexer};
