/* The attention operator. One pass applies the head norms and RoPE, and writes the KV cache. A
 * second takes runs of queries through the cache, a tile of positions at a time, with an online
 * softmax as in FlashAttention.
 *
 * Tiles start at multiples of TILE_POSITIONS, and a query uses only the part of each that it sees.
 * So its sums depend on nothing but its own position, and no unwritten slot is ever read.
 * In sparse attention a run is one query, and its tiles are cut from the positions that it sees. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

enum {
    TILE_POSITIONS = 64,
    RUN_TOKENS = 16, /* queries of one sequence that share each tile */
};

typedef enum cache_half { KEYS, VALUES } cache_half;

typedef struct attention_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
    const mr_batch *batch;
    float *queries;      /* [n_heads][n_tokens][head_size], with the scale of the scores */
    int32_t *run_starts; /* [n_runs + 1] tokens */
    int32_t n_runs;
    int32_t task_heads; /* query heads in a task; they share a KV head */
} attention_job;

/* ---- The cache ------------------------------------------------------------------------------- */

static char *cache_slot(const attention_job *job, cache_half half, int32_t sequence,
                        int32_t kv_head, int32_t position)
{
    const mr_attention_op *op = &job->op->attention;
    const mr_cache_layout *cache = &op->cache;
    size_t page = mr_batch_page(job->batch, op->cache.pool, sequence, position / cache->block_size);
    size_t row = ((size_t)half * op->n_kv_heads + kv_head) * cache->block_size +
                 position % cache->block_size;
    return (char *)job->operands->cache + page * cache->page_bytes + cache->layer_offset +
           row * op->head_size * mr_float_size(cache->type);
}

static float cache_scale(const mr_cache_layout *cache, cache_half half, int32_t kv_head)
{
    const float *scales = half == KEYS ? cache->key_scales : cache->value_scales;
    return cache->type == MR_E4M3 && scales ? scales[kv_head] : 1;
}

static void write_cache(const attention_job *job, cache_half half, size_t token, int32_t kv_head,
                        float *head)
{
    const mr_attention_op *op = &job->op->attention;
    float scale = cache_scale(&op->cache, half, kv_head);
    for (int32_t i = 0; scale != 1 && i < op->head_size; i++) head[i] /= scale;
    char *slot =
        cache_slot(job, half, job->batch->sequences[token], kv_head, job->batch->positions[token]);
    mr_narrow(slot, op->cache.type, head, op->head_size);
}

/* Gathers positions `first` to `end` - 1 from their pages. */
static void read_cache(float *rows, const attention_job *job, cache_half half, int32_t sequence,
                       int32_t kv_head, int32_t first, int32_t end)
{
    const mr_attention_op *op = &job->op->attention;
    for (int32_t position = first, n; position < end; position += n) {
        n = MR_MIN(end - position, op->cache.block_size - position % op->cache.block_size);
        mr_widen(rows + (position - first) * op->head_size,
                 cache_slot(job, half, sequence, kv_head, position), op->cache.type,
                 n * op->head_size);
    }
    float scale = cache_scale(&op->cache, half, kv_head);
    for (int32_t i = 0; scale != 1 && i < (end - first) * op->head_size; i++) rows[i] *= scale;
}

/* ---- New tokens ------------------------------------------------------------------------------ */

static float *query_of(const attention_job *job, int32_t head, size_t token)
{
    size_t row = (size_t)head * job->batch->n_tokens + token;
    return job->queries + row * job->op->attention.head_size;
}

/* Writes rope->width / 2 cosines, and then as many sines. */
static void find_rotation(float *rotation, const mr_rope *rope, int32_t position)
{
    for (int32_t j = 0, half = rope->width / 2; j < half; j++) {
        float angle = (float)position * rope->frequencies[j];
        rotation[j] = cosf(angle) * rope->gain;
        rotation[half + j] = sinf(angle) * rope->gain;
    }
}

static void norm_and_rotate(float *head, const mr_op *op, const mr_rmsnorm *norm,
                            const float *rotation)
{
    mr_apply_norm(head, op->attention.head_size, norm);
    for (int32_t j = 0, half = op->attention.rope.width / 2; j < half; j++) {
        bool neighbours = op->attention.rope.pairs_neighbours;
        float *first = &head[neighbours ? 2 * j : j], *second = first + (neighbours ? 1 : half);
        float x = *first, y = *second, cosine = rotation[j], sine = rotation[half + j];
        *first = x * cosine - y * sine;
        *second = y * cosine + x * sine;
    }
    mr_round_values(head, op->attention.head_size, op->activation_type);
}

static void take_token(void *context, size_t token, int worker)
{
    const attention_job *job = context;
    const mr_attention_op *op = &job->op->attention;
    const mr_view *input = &job->op->src[0];
    int32_t size = op->head_size;
    float *head = mr_cpu_worker_scratch(job->cpu, worker), *rotation = head + size;
    find_rotation(rotation, &op->rope, job->batch->positions[token]);
    float scale = op->scale * mr_query_factor(op->query_scaling, job->batch->positions[token]);

    for (int32_t h = 0; h < op->n_heads; h++) {
        float *query = query_of(job, h, token);
        mr_read_values(query, job->operands->src[0], input, token, h * mr_query_pitch(op), size);
        norm_and_rotate(query, job->op, &op->query_norm, rotation);
        for (int32_t i = 0; i < size; i++) query[i] *= scale;
    }
    if (op->reads_only) return;
    for (int32_t h = 0; h < op->n_kv_heads; h++) {
        mr_read_values(head, job->operands->src[1], input, token, h * size, size);
        norm_and_rotate(head, job->op, &op->key_norm, rotation);
        write_cache(job, KEYS, token, h, head);
        mr_read_values(head, job->operands->src[2], input, token, h * size, size);
        if (op->value_norm.weight) {
            mr_apply_norm(head, size, &op->value_norm);
            mr_round_values(head, size, job->op->activation_type);
        }
        write_cache(job, VALUES, token, h, head);
    }
}

/* ---- Attending ------------------------------------------------------------------------------- */

/* A query's online softmax so far: its result would be sum / total. */
typedef struct softmax {
    float largest, total;
    float sum[]; /* [head_size] */
} softmax;

/* A task: some query heads of consecutive tokens of one sequence. */
typedef struct query_run {
    int32_t first_token, n_tokens, first_position;
    int32_t length; /* of the sequence, with all its tokens in this step */
    int32_t first_head;
    float *keys, *values; /* [TILE_POSITIONS][head_size] */
    float *scores;        /* [RUN_TOKENS][TILE_POSITIONS] */
    float *softmaxes;     /* [task_heads][RUN_TOKENS] */
} query_run;

/* The query at `position` sees the positions from first_seen() to before end_of_seen(). */
static int32_t first_seen(const mr_attention_op *op, int32_t position)
{
    int32_t start = op->chunked && op->window ? position - position % op->window
                                              : mr_window_start(position, op->window);
    return MR_MAX(start, op->skips_first ? 1 : 0);
}

static int32_t end_of_seen(const mr_attention_op *op, const query_run *run, int32_t position)
{
    if (!op->bidirectional) return op->skips_own ? position : position + 1;
    return op->window ? position + MR_MIN(op->window, run->length - position) : run->length;
}

/* In floats, and a whole number of cache lines. */
static size_t softmax_size(const mr_attention_op *op)
{
    return MR_ROUND_UP(sizeof(softmax) / sizeof(float) + op->head_size, 16);
}

static softmax *softmax_of(const query_run *run, const mr_attention_op *op, int32_t head,
                           int32_t token)
{
    return (softmax *)(run->softmaxes + (head * RUN_TOKENS + token) * softmax_size(op));
}

static void extend_softmax(softmax *state, const attention_job *job, float *scores,
                           const float *values, int32_t count)
{
    const mr_attention_op *op = &job->op->attention;
    mr_apply_cap(scores, count, op->cap);
    float before = state->largest;
    float total = job->cpu->kernels->exponentiate(&state->largest, scores, count);
    float keep = before == state->largest ? 1 : expf(before - state->largest);
    state->total = state->total * keep + total;
    job->cpu->kernels->blend(state->sum, keep, scores, values, count, op->head_size);
}

static void score_tile(const attention_job *job, const query_run *run, int32_t head, int32_t count)
{
    job->cpu->kernels->multiply(
        &(mr_cpu_gemm){.y = run->scores,
                       .y_stride = TILE_POSITIONS,
                       .w = run->keys,
                       .type = MR_F32,
                       .x = query_of(job, run->first_head + head, run->first_token),
                       .n_tokens = run->n_tokens,
                       .n_rows = count,
                       .n_columns = job->op->attention.head_size});
}

/* The run's keys and values hold positions `first` to `end` - 1. */
static void attend_to_tile(const attention_job *job, const query_run *run, int32_t head,
                           int32_t first, int32_t end)
{
    const mr_attention_op *op = &job->op->attention;
    score_tile(job, run, head, end - first);
    for (int32_t t = 0; t < run->n_tokens; t++) {
        int32_t position = run->first_position + t;
        int32_t from = MR_MAX(first_seen(op, position), first) - first;
        int32_t to = MR_MIN(end_of_seen(op, run, position), end) - first;
        if (from < to)
            extend_softmax(softmax_of(run, op, head, t), job,
                           run->scores + t * TILE_POSITIONS + from,
                           run->values + from * op->head_size, to - from);
    }
}

static query_run start_run(const attention_job *job, size_t index, int worker)
{
    const mr_attention_op *op = &job->op->attention;
    /* The last runs see the most positions, so they go first. */
    size_t tasks_per_run = op->n_heads / job->task_heads;
    const int32_t *start = &job->run_starts[job->n_runs - 1 - index / tasks_per_run];
    int32_t last_token = job->batch->first_token[job->batch->sequences[start[0]] + 1] - 1;
    query_run run = {.first_token = start[0],
                     .n_tokens = start[1] - start[0],
                     .first_position = job->batch->positions[start[0]],
                     .length = job->batch->positions[last_token] + 1,
                     .first_head = index % tasks_per_run * job->task_heads,
                     .keys = mr_cpu_worker_scratch(job->cpu, worker)};
    run.values = run.keys + TILE_POSITIONS * op->head_size;
    run.scores = run.values + TILE_POSITIONS * op->head_size;
    run.softmaxes = run.scores + RUN_TOKENS * TILE_POSITIONS;
    for (int32_t h = 0; h < job->task_heads; h++) {
        for (int32_t t = 0; t < run.n_tokens; t++) {
            softmax *state = softmax_of(&run, op, h, t);
            memset(state, 0, softmax_size(op) * sizeof(float));
            state->largest = op->sinks ? op->sinks[run.first_head + h] : -INFINITY;
            state->total = op->sinks ? 1 : 0;
        }
    }
    return run;
}

/* `gates` is room for a head. */
static void apply_gates(float *result, const attention_job *job, size_t token, int32_t head,
                        float *gates)
{
    const mr_attention_op *op = &job->op->attention;
    int32_t size = op->head_size, count = op->gates.per_head ? 1 : size;
    int32_t column = op->gates.column ? op->gates.column + head * count : (2 * head + 1) * size;
    mr_read_values(gates, job->operands->src[0], &job->op->src[0], token, column, count);
    for (int32_t i = 0; i < size; i++)
        result[i] *=
            (op->gates.function == MR_GATE_SOFTPLUS ? mr_softplus : mr_sigmoid)(gates[i % count]);
}

static void write_result(const attention_job *job, softmax *state, size_t token, int32_t head,
                         float *gates)
{
    const mr_attention_op *op = &job->op->attention;
    int32_t size = op->head_size;
    for (int32_t i = 0; state->total != 0 && i < size; i++) state->sum[i] /= state->total;
    if (op->gates.function) apply_gates(state->sum, job, token, head, gates);
    mr_write_values(job->operands->dst, &job->op->dst, token, head * size, state->sum, size);
}

static void attend_to_all(const attention_job *job, const query_run *run, int32_t sequence,
                          int32_t kv_head)
{
    const mr_attention_op *op = &job->op->attention;
    int32_t limit = end_of_seen(op, run, run->first_position + run->n_tokens - 1);
    for (int32_t first = first_seen(op, run->first_position), end; first < limit; first = end) {
        end = first + MR_MIN(TILE_POSITIONS - first % TILE_POSITIONS, limit - first);
        read_cache(run->keys, job, KEYS, sequence, kv_head, first, end);
        read_cache(run->values, job, VALUES, sequence, kv_head, first, end);
        for (int32_t h = 0; h < job->task_heads; h++) attend_to_tile(job, run, h, first, end);
    }
}

/* Number `index` of the positions that a token sees, if it has more blocks than it may choose. A
 * profile has random bits for the choice. */
static int32_t chosen_position(const attention_job *job, size_t token, int32_t index)
{
    mr_sparsity sparsity = job->op->attention.sparsity;
    const mr_view *rows = &job->op->src[0];
    int32_t unit = sparsity.block_tokens, n_blocks = (job->batch->positions[token] + 1) / unit;
    if (index / unit == sparsity.top_k) return n_blocks * unit + index % unit;
    const char *chosen = (const char *)job->operands->src[0] +
                         (token * rows->width + sparsity.column) * mr_float_size(rows->type);
    uint32_t block;
    memcpy(&block, chosen + index / unit * sizeof block, sizeof block);
    return (int32_t)(block % n_blocks) * unit + index % unit;
}

static void attend_to_chosen(const attention_job *job, const query_run *run, int32_t sequence,
                             int32_t kv_head)
{
    const mr_attention_op *op = &job->op->attention;
    int32_t unit = op->sparsity.block_tokens;
    int32_t n_seen = op->sparsity.top_k * unit + (run->first_position + 1) % unit;
    for (int32_t first = 0; first < n_seen; first += TILE_POSITIONS) {
        int32_t count = MR_MIN(n_seen - first, TILE_POSITIONS);
        for (int32_t i = 0; i < count; i++) {
            int32_t at = chosen_position(job, run->first_token, first + i);
            read_cache(run->keys + i * op->head_size, job, KEYS, sequence, kv_head, at, at + 1);
            read_cache(run->values + i * op->head_size, job, VALUES, sequence, kv_head, at, at + 1);
        }
        for (int32_t h = 0; h < job->task_heads; h++) {
            score_tile(job, run, h, count);
            extend_softmax(softmax_of(run, op, h, 0), job, run->scores, run->values, count);
        }
    }
}

static bool is_sparse_at(const mr_attention_op *op, int32_t position)
{
    return op->sparsity.top_k && position >= mr_most_attended(op->sparsity);
}

static void attend(void *context, size_t index, int worker)
{
    const attention_job *job = context;
    const mr_attention_op *op = &job->op->attention;
    query_run run = start_run(job, index, worker);
    int32_t sequence = job->batch->sequences[run.first_token];
    int32_t kv_head = run.first_head / (op->n_heads / op->n_kv_heads);
    (is_sparse_at(op, run.first_position) ? attend_to_chosen : attend_to_all)(job, &run, sequence,
                                                                              kv_head);
    for (int32_t h = 0; h < job->task_heads; h++)
        for (int32_t t = 0; t < run.n_tokens; t++)
            write_result(job, softmax_of(&run, op, h, t), run.first_token + t, run.first_head + h,
                         run.keys);
}

static void split_into_tasks(attention_job *job)
{
    const mr_attention_op *op = &job->op->attention;
    const mr_batch *batch = job->batch;
    for (int32_t s = 0; s < batch->n_sequences; s++)
        for (int32_t t = batch->first_token[s]; t < batch->first_token[s + 1]; t++)
            if ((t - batch->first_token[s]) % RUN_TOKENS == 0 ||
                is_sparse_at(op, batch->positions[t]))
                job->run_starts[job->n_runs++] = t;
    job->run_starts[job->n_runs] = batch->n_tokens;
    /* Heads that share keys read them once, unless that would leave threads without work. */
    bool enough = job->n_runs * op->n_kv_heads >= mr_pool_size(job->cpu->pool);
    job->task_heads = enough ? op->n_heads / op->n_kv_heads : 1;
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    const mr_attention_op *attention = &op->attention;
    size_t n_tokens = limits->tokens, size = attention->head_size;
    size_t n_softmaxes = attention->n_heads / attention->n_kv_heads * RUN_TOKENS;
    return (mr_cpu_scratch_size){.shared = attention->n_heads * n_tokens * size + n_tokens + 1,
                                 .per_worker = (2 * size + RUN_TOKENS) * TILE_POSITIONS +
                                               n_softmaxes * softmax_size(attention)};
}

static void run_attention(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                          const mr_batch *batch)
{
    int32_t n_heads = op->attention.n_heads;
    attention_job job = {
        .cpu = cpu, .op = op, .operands = operands, .batch = batch, .queries = cpu->scratch};
    mr_pool_run(cpu->pool, batch->n_tokens, take_token, &job);
    if (n_heads == 0) return;

    job.run_starts = (int32_t *)query_of(&job, n_heads, 0); /* after the last query */
    split_into_tasks(&job);
    mr_pool_run(cpu->pool, (size_t)job.n_runs * (n_heads / job.task_heads), attend, &job);
}

const mr_cpu_operator mr_cpu_attention_operator = {scratch_size, run_attention};
