/* The candidate selector of DFlash 2. See mr_selector_op. */
#include "backend/cpu/cpu.h"

typedef struct selector_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
    const mr_batch *batch;
} selector_job;

typedef struct candidate {
    int32_t token;
    float score;
} candidate;

static candidate candidate_of(int32_t token, float score)
{
    return (candidate){token, isnan(score) ? -INFINITY : score};
}

static bool beats(candidate a, candidate b)
{
    return a.score > b.score || (a.score == b.score && a.token < b.token);
}

/* The k largest logits, by insertion into a sorted list. */
static void find_candidates(candidate *top, int32_t k, const float *logits, int32_t vocabulary)
{
    for (int32_t token = 0; token < vocabulary; token++) {
        candidate next = candidate_of(token, logits[token]);
        if (token >= k && !beats(next, top[k - 1])) continue;
        int32_t place = MR_MIN(token, k - 1);
        for (; place > 0 && beats(next, top[place - 1]); place--) top[place] = top[place - 1];
        top[place] = next;
    }
}

/* The token that follows `previous`, from one row of logits. */
static int32_t choose(const selector_job *job, size_t row, int32_t previous, float temperature,
                      uint64_t noise, float *scratch)
{
    const mr_op *op = job->op;
    const mr_selector_op *selector = &op->selector;
    const float *logits = (const float *)job->operands->src[0] + row * op->src[0].width,
                *hidden = (const float *)job->operands->src[1] + row * op->src[1].width;
    candidate top[MR_MAX_CANDIDATES] = {0}, best = {INT32_MAX, -INFINITY};
    find_candidates(top, selector->top_k, logits, selector->successors->rows);

    int32_t rank = selector->successors->columns;
    float *predecessor = scratch, *successor = scratch + rank;
    mr_weight_read_row(predecessor, selector->predecessors, previous);
    for (const candidate *next = top; next < top + selector->top_k; next++) {
        mr_weight_read_row(successor, selector->successors, next->token);
        float dot = 0;
        for (int32_t r = 0; r < rank; r++) dot += predecessor[r] * hidden[r] * successor[r];
        candidate scored = candidate_of(
            next->token, next->score + dot + temperature * mr_gumbel(noise, next->token));
        if (beats(scored, best)) best = scored;
    }
    return best.token;
}

static void walk(void *context, size_t sequence, int worker)
{
    const selector_job *job = context;
    const mr_batch *batch = job->batch;
    const mr_round *round = &batch->round;
    const mr_draft_params *params = &round->params[sequence];
    int32_t token = batch->tokens[batch->first_token[sequence]];
    if (token < 0) token = batch->slots[-1 - token];

    int32_t n_drafts = batch->n_logit_rows / batch->n_sequences;
    for (int32_t i = 0; i < n_drafts; i++) {
        uint64_t noise = mr_sample_noise(params->seed, round->starts[sequence] + 1 + i);
        token = choose(job, sequence * n_drafts + i, token, params->temperature, noise,
                       mr_cpu_worker_scratch(job->cpu, worker));
        round->drafts[sequence * MR_MAX_DRAFTS + i] = token;
    }
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)limits;
    return (mr_cpu_scratch_size){.per_worker = 2 * (size_t)op->selector.successors->columns};
}

static void run_selector(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                         const mr_batch *batch)
{
    mr_pool_run(cpu->pool, batch->n_sequences, walk, &(selector_job){cpu, op, operands, batch});
}

const mr_cpu_operator mr_cpu_selector_operator = {scratch_size, run_selector};
