/* Latent attention, always in the absorbed form. It takes four passes:
 *
 *     1. norm and rotate each token's latent and key, and cache them
 *     2. make each head's queries as wide as those: K^T q, and then the rotated part
 *     3. average the cached latents under an online softmax, a tile of positions at a time
 *     4. multiply each head's averages by its V
 *
 * Tiles depend only on a token's own position, and so does the order of its sums. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

enum {
    TILE_POSITIONS = 64,
    TASK_TOKENS = 32, /* in passes 2 and 4: the tokens that share a head's matrix */
    TASK_HEADS = 32,  /* in pass 3: the most heads that share a tile */
};

typedef struct latent_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
    const mr_batch *batch;
    float *rotations; /* [n_tokens][rope.width / 2][cosine, sine] */
    float *queries;   /* [n_tokens][n_heads][rank + rope.width], with the scale of the scores */
    float *averages;  /* [n_heads][n_tokens][rank] */
    int32_t task_heads;
} latent_job;

static char *cache_slot(const latent_job *job, size_t token, int32_t position)
{
    const mr_latent_attention_op *op = &job->op->latent_attention;
    const mr_cache_layout *cache = &op->cache;
    size_t page = mr_batch_page(job->batch, cache->pool, job->batch->sequences[token],
                                position / cache->block_size);
    return (char *)job->operands->cache + page * cache->page_bytes + cache->layer_offset +
           position % cache->block_size * mr_float_size(cache->type) * mr_latent_width(op);
}

static float *query_of(const latent_job *job, size_t token, int32_t head)
{
    const mr_latent_attention_op *op = &job->op->latent_attention;
    return job->queries + (token * op->n_heads + head) * mr_latent_width(op);
}

static float *average_of(const latent_job *job, size_t token, size_t head)
{
    return job->averages + (head * job->batch->n_tokens + token) * job->op->latent_attention.rank;
}

/* Leaves the elements of each pair adjacent. */
static void rotate(float *to, const float *from, const latent_job *job, size_t token)
{
    const mr_latent_attention_op *op = &job->op->latent_attention;
    const float *rotation = job->rotations + token * op->rope.width;
    for (int32_t j = 0, half = op->rope.width / 2; j < half; j++) {
        float x = from[op->rope.pairs_neighbours ? 2 * j : j];
        float y = from[op->rope.pairs_neighbours ? 2 * j + 1 : half + j];
        float cosine = rotation[2 * j], sine = rotation[2 * j + 1];
        to[2 * j] = x * cosine - y * sine;
        to[2 * j + 1] = y * cosine + x * sine;
    }
}

static void cache_token(void *context, size_t token, int worker)
{
    const latent_job *job = context;
    const mr_latent_attention_op *op = &job->op->latent_attention;
    int32_t position = job->batch->positions[token], width = mr_latent_width(op);
    float *rotation = job->rotations + token * op->rope.width;
    for (int32_t j = 0; j < op->rope.width / 2; j++) {
        float angle = (float)position * op->rope.frequencies[j];
        rotation[2 * j] = cosf(angle) * op->rope.gain;
        rotation[2 * j + 1] = sinf(angle) * op->rope.gain;
    }
    float *row = mr_cpu_worker_scratch(job->cpu, worker), *key = row + width;
    mr_read_values(row, job->operands->src[0], &job->op->src[0], token, 0, op->rank);
    mr_read_values(key, job->operands->src[0], &job->op->src[0], token, op->rank, op->rope.width);
    mr_apply_norm(row, op->rank, &op->latent_norm);
    rotate(row + op->rank, key, job, token);
    mr_narrow(cache_slot(job, token, position), op->cache.type, row, width);
}

/* ---- Each head's matrices -------------------------------------------------------------------- */

/* A task of passes 2 and 4. */
typedef struct head_task {
    int32_t head, first_token, n_tokens;
    const char *keys, *values; /* K and V */
    mr_float_type type;        /* of those */
} head_task;

static head_task find_head_task(const latent_job *job, size_t index)
{
    const mr_latent_attention_op *op = &job->op->latent_attention;
    size_t pitch = mr_weight_row_bytes(op->up_projection);
    head_task task = {.head = (int32_t)(index % op->n_heads),
                      .first_token = (int32_t)(index / op->n_heads * TASK_TOKENS),
                      .type = mr_codes[op->up_projection->code].float_type};
    task.n_tokens = MR_MIN(job->batch->n_tokens - task.first_token, TASK_TOKENS);
    task.keys = (const char *)op->up_projection->elements.data +
                pitch * task.head * (op->plain_size + op->value_size);
    task.values = task.keys + pitch * op->plain_size;
    return task;
}

static void absorb_queries(void *context, size_t index, int worker)
{
    const latent_job *job = context;
    const mr_latent_attention_op *op = &job->op->latent_attention;
    head_task task = find_head_task(job, index);
    size_t head_size = op->plain_size + op->rope.width, n_keys = (size_t)op->plain_size * op->rank;
    float *keys = mr_cpu_worker_scratch(job->cpu, worker), *head = keys + n_keys;
    mr_widen(keys, task.keys, task.type, n_keys);
    for (int32_t token = task.first_token; token < task.first_token + task.n_tokens; token++) {
        mr_read_values(head, job->operands->src[1], &job->op->src[1], token, task.head * head_size,
                       head_size);
        float scale = op->scale * mr_query_factor(op->query_scaling, job->batch->positions[token]);
        for (size_t i = 0; i < head_size; i++) head[i] *= scale;
        float *query = memset(query_of(job, token, task.head), 0, op->rank * sizeof *query);
        job->cpu->kernels->blend(query, 1, head, keys, op->plain_size, op->rank);
        rotate(query + op->rank, head + op->plain_size, job, token);
    }
}

static void project_values(void *context, size_t index, int worker)
{
    const latent_job *job = context;
    const mr_latent_attention_op *op = &job->op->latent_attention;
    head_task task = find_head_task(job, index);
    size_t size = op->value_size;
    float *results = mr_cpu_worker_scratch(job->cpu, worker);
    job->cpu->kernels->multiply(&(mr_cpu_gemm){.y = results,
                                               .y_stride = size,
                                               .w = task.values,
                                               .type = task.type,
                                               .x = average_of(job, task.first_token, task.head),
                                               .n_tokens = task.n_tokens,
                                               .n_rows = op->value_size,
                                               .n_columns = op->rank});
    for (int32_t t = 0; t < task.n_tokens; t++)
        mr_write_values(job->operands->dst, &job->op->dst, task.first_token + t, task.head * size,
                        results + t * size, size);
}

/* ---- Attending ------------------------------------------------------------------------------- */

/* Gathers `count` positions from their pages: whole rows as keys, and their latents as values. */
static void read_tile(float *keys, float *values, const latent_job *job, size_t token,
                      int32_t first, int32_t count)
{
    const mr_latent_attention_op *op = &job->op->latent_attention;
    size_t width = mr_latent_width(op), rank = op->rank;
    for (int32_t i = 0; i < count; i++) {
        mr_widen(keys + i * width, cache_slot(job, token, first + i), op->cache.type, width);
        memcpy(values + i * rank, keys + i * width, rank * sizeof *values);
    }
}

/* A task is some heads of one token. The last tokens see the most, so they go first. */
static void attend(void *context, size_t index, int worker)
{
    const latent_job *job = context;
    const mr_latent_attention_op *op = &job->op->latent_attention;
    const mr_cpu_kernels *kernels = job->cpu->kernels;
    size_t token_tasks = MR_DIVIDE_UP(op->n_heads, job->task_heads);
    size_t token = job->batch->n_tokens - 1 - index / token_tasks;
    int32_t first_head = (int32_t)(index % token_tasks) * job->task_heads;
    int32_t n_heads = MR_MIN(job->task_heads, op->n_heads - first_head);
    float *keys = mr_cpu_worker_scratch(job->cpu, worker);
    float *values = keys + TILE_POSITIONS * mr_latent_width(op);
    float scores[TASK_HEADS][TILE_POSITIONS], largest[TASK_HEADS], totals[TASK_HEADS] = {0};
    for (int32_t h = 0; h < n_heads; h++) {
        largest[h] = -INFINITY;
        memset(average_of(job, token, first_head + h), 0, op->rank * sizeof(float));
    }

    int32_t end = job->batch->positions[token] + 1;
    for (int32_t first = op->skips_first; first < end; first += TILE_POSITIONS) {
        int32_t count = MR_MIN(end - first, TILE_POSITIONS);
        read_tile(keys, values, job, token, first, count);
        kernels->multiply(&(mr_cpu_gemm){.y = scores[0],
                                         .y_stride = TILE_POSITIONS,
                                         .w = keys,
                                         .type = MR_F32,
                                         .x = query_of(job, token, first_head),
                                         .n_tokens = n_heads,
                                         .n_rows = count,
                                         .n_columns = mr_latent_width(op)});
        for (int32_t h = 0; h < n_heads; h++) {
            float before = largest[h], added = kernels->exponentiate(&largest[h], scores[h], count);
            float keep = before == largest[h] ? 1 : expf(before - largest[h]);
            totals[h] = totals[h] * keep + added;
            kernels->blend(average_of(job, token, first_head + h), keep, scores[h], values, count,
                           op->rank);
        }
    }
    for (int32_t h = 0; h < n_heads; h++) {
        float *average = average_of(job, token, first_head + h);
        for (int32_t i = 0; totals[h] != 0 && i < op->rank; i++) average[i] /= totals[h];
    }
}

/* ---- The operator ---------------------------------------------------------------------------- */

static mr_cpu_scratch_size scratch_size(const mr_op *whole, const mr_limits *limits)
{
    const mr_latent_attention_op *op = &whole->latent_attention;
    size_t both = mr_latent_width(op) + op->rank;
    size_t absorbing = (size_t)op->plain_size * (op->rank + 1) + op->rope.width;
    size_t projecting = (size_t)TASK_TOKENS * op->value_size;
    return (mr_cpu_scratch_size){.shared = limits->tokens * (op->n_heads * both + op->rope.width),
                                 .per_worker =
                                     MR_MAX(TILE_POSITIONS * both, MR_MAX(absorbing, projecting))};
}

static void run_latent_attention(mr_cpu *cpu, const mr_op *whole, const mr_operands *operands,
                                 const mr_batch *batch)
{
    const mr_latent_attention_op *op = &whole->latent_attention;
    size_t n_tokens = batch->n_tokens;
    latent_job job = {cpu, whole, operands, batch, .queries = cpu->scratch};
    job.averages = query_of(&job, n_tokens, 0);
    job.rotations = average_of(&job, 0, op->n_heads);
    mr_pool_run(cpu->pool, n_tokens, cache_token, &job);
    if (op->n_heads == 0 || n_tokens == 0) return;

    /* Heads share each tile, unless that would leave threads without work. */
    size_t rows_per_thread = MR_DIVIDE_UP(n_tokens * op->n_heads, mr_pool_size(cpu->pool));
    job.task_heads = (int32_t)MR_MIN(rows_per_thread, (size_t)TASK_HEADS);
    size_t head_tasks = MR_DIVIDE_UP(n_tokens, TASK_TOKENS) * op->n_heads;
    mr_pool_run(cpu->pool, head_tasks, absorb_queries, &job);
    mr_pool_run(cpu->pool, n_tokens * MR_DIVIDE_UP(op->n_heads, job.task_heads), attend, &job);
    mr_pool_run(cpu->pool, head_tasks, project_values, &job);
}

const mr_cpu_operator mr_cpu_latent_attention_operator = {scratch_size, run_latent_attention};
