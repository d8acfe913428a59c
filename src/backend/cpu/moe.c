/* The MoE operator: top-k routing, and then two linear operators for each expert, over the tokens
 * that chose it. Every result is kept until all are known, so that a token's sum can take them in
 * the order of its own choices, whatever the batch. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

enum { CHUNK_TOKENS = 512 }; /* taken at a time, which bounds the results that are kept */

enum { ABSENT = -1 }; /* an expert that another rank holds */

typedef struct choice {
    int32_t expert; /* among those that the operator holds, or ABSENT */
    float weight;
    int32_t row; /* of its result */
} choice;

typedef struct moe_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
    int32_t first_token, n_tokens; /* the chunk */
    int32_t n_experts, n_choices;  /* both count the shared expert */
    choice *choices;               /* [n_tokens][n_choices] */
    float *x, *hidden;             /* a row for each of one expert's tokens */
    float *results;                /* [n_tokens * n_choices][output.width], expert by expert */
} moe_job;

/* ---- The linear operators -------------------------------------------------------------------- */

static void run_linear(const moe_job *job, float *y, mr_linear_op linear, const void *x,
                       int32_t n_tokens)
{
    mr_op op = {.kind = MR_OP_LINEAR,
                .activation_type = job->op->activation_type,
                .src = {{.width = linear.parts[0]->columns, .type = MR_F32}},
                .dst = {.width = linear.parts[0]->rows, .type = MR_F32},
                .linear = linear};
    mr_cpu_linear_operator.run(job->cpu, &op, &(mr_operands){.src = {x}, .dst = y},
                               &(mr_batch){.n_tokens = n_tokens});
}

static mr_weight expert_weight(mr_cpu *cpu, const mr_weight *held, int32_t expert,
                               const mr_input_format *input)
{
    mr_weight weight = *mr_cpu_use_weight(cpu, held, expert);
    weight.input = *input;
    return weight;
}

/* Takes the first n_tokens rows of job->x through an expert. */
static void run_expert(const moe_job *job, float *y, int32_t expert, int32_t n_tokens)
{
    const mr_moe_op *op = &job->op->moe;
    mr_weight gate = expert_weight(job->cpu, op->gates, expert, &op->input);
    mr_weight up = expert_weight(job->cpu, op->ups, expert, &op->input);
    mr_weight down = expert_weight(job->cpu, op->downs, expert, &op->hidden_input);
    mr_linear_op first = {.parts = {&gate, &up},
                          .n_parts = 2,
                          .norm = op->norm,
                          .quantize_input = true,
                          .epilogue = MR_EPILOGUE_GLU,
                          .glu = op->glu};
    mr_linear_op second = {.parts = {&down}, .n_parts = 1, .quantize_input = true};
    if (op->gate_up_bias) first.bias = op->gate_up_bias + (size_t)expert * 2 * gate.rows;
    if (op->down_bias) second.bias = op->down_bias + (size_t)expert * down.rows;

    run_linear(job, job->hidden, first, job->x, n_tokens);
    run_linear(job, y, second, job->hidden, n_tokens);
}

static void gather(const moe_job *job, int32_t row, int32_t token)
{
    size_t width = job->op->moe.gates->columns;
    mr_read_values(job->x + row * width, job->operands->src[0], &job->op->src[0],
                   job->first_token + token, 0, width);
}

/* ---- Routing --------------------------------------------------------------------------------- */

static int32_t best_remaining(const float *scores, int32_t n_routed, const choice *taken,
                              int32_t n_taken)
{
    int32_t best = -1;
    for (int32_t e = 0; e < n_routed; e++) {
        bool better = best < 0 || scores[e] > scores[best];
        for (int32_t k = 0; better && k < n_taken; k++) better = taken[k].expert != e;
        if (better) best = e;
    }
    return best;
}

static void choose_routed(choice *choices, const float *scores, const mr_moe_op *op)
{
    for (int32_t k = 0; k < op->top_k; k++)
        choices[k].expert = best_remaining(scores, op->n_routed, choices, k);

    float largest = scores[choices[0].expert], total = 0;
    for (int32_t i = 0; i < (op->renormalize ? op->top_k : op->n_routed); i++)
        total += expf(scores[op->renormalize ? choices[i].expert : i] - largest);
    for (int32_t k = 0; k < op->top_k; k++) {
        int32_t e = choices[k].expert;
        choices[k].weight = expf(scores[e] - largest) / total * (op->factors ? op->factors[e] : 1);
        bool held = e >= op->n_before && e < op->n_routed - op->n_after;
        choices[k].expert = held ? e - op->n_before : ABSENT;
    }
}

static void choose(void *context, size_t token, int worker)
{
    (void)worker;
    const moe_job *job = context;
    const mr_moe_op *op = &job->op->moe;
    const float *scores = job->operands->src[1];
    scores += (job->first_token + token) * job->op->src[1].width;
    choice *choices = job->choices + token * job->n_choices;
    if (op->n_routed) choose_routed(choices, scores, op);
    if (op->shared)
        choices[op->top_k] =
            (choice){.expert = job->n_experts - 1, .weight = mr_sigmoid(scores[op->n_routed])};
}

/* ---- Results --------------------------------------------------------------------------------- */

static void run_experts(const moe_job *job)
{
    for (int32_t expert = 0, first_row = 0; expert < job->n_experts; expert++) {
        int32_t n_rows = 0;
        for (int32_t i = 0; i < job->n_tokens * job->n_choices; i++) {
            if (job->choices[i].expert != expert) continue;
            job->choices[i].row = first_row + n_rows;
            gather(job, n_rows++, i / job->n_choices);
        }
        float *y = job->results + (size_t)first_row * job->op->dst.width;
        if (n_rows) run_expert(job, y, expert, n_rows);
        first_row += n_rows;
    }
}

static void add_up(void *context, size_t token, int worker)
{
    const moe_job *job = context;
    const mr_view *output = &job->op->dst;
    size_t width = output->width, row = job->first_token + token;
    float *sum = mr_cpu_worker_scratch(job->cpu, worker), *before = sum + width;
    memset(sum, 0, width * sizeof *sum);
    for (int32_t k = 0; k < job->n_choices; k++) {
        const choice *chosen = &job->choices[token * job->n_choices + k];
        if (chosen->expert == ABSENT) continue;
        const float *result = job->results + chosen->row * width;
        for (size_t c = 0; c < width; c++) sum[c] += chosen->weight * result[c];
    }
    if (job->op->moe.epilogue == MR_EPILOGUE_ADD) {
        mr_read_values(before, job->operands->dst, output, row, 0, width);
        for (size_t c = 0; c < width; c++) sum[c] += before[c];
    }
    mr_write_values(job->operands->dst, output, row, 0, sum, width);
}

/* ---- Scratch --------------------------------------------------------------------------------- */

/* What any of the linear operators needs; our own arrays come after it. */
static mr_cpu_scratch_size linear_scratch(const mr_op *op, int32_t n_tokens)
{
    const mr_moe_op *experts = &op->moe;
    return mr_cpu_gemm_scratch(n_tokens, MR_MAX(experts->gates->columns, experts->gates->rows), 2);
}

/* Where the arrays of moe_job start in the shared scratch, in floats. */
typedef struct scratch_plan {
    size_t results, x, hidden, choices, end;
} scratch_plan;

static scratch_plan plan_scratch(const mr_op *op, int32_t n_tokens)
{
    const mr_moe_op *experts = &op->moe;
    size_t n = n_tokens, n_choices = n * mr_experts_per_token(experts);
    scratch_plan plan = {.results = linear_scratch(op, n_tokens).shared};
    plan.x = plan.results + n_choices * op->dst.width;
    plan.hidden = plan.x + n * experts->gates->columns;
    plan.choices = plan.hidden + n * experts->gates->rows;
    plan.end = plan.choices + n_choices * sizeof(choice) / sizeof(float);
    return plan;
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    int32_t n_tokens = MR_MIN(limits->tokens, CHUNK_TOKENS);
    size_t for_gemms = linear_scratch(op, n_tokens).per_worker;
    return (mr_cpu_scratch_size){.shared = plan_scratch(op, n_tokens).end,
                                 .per_worker = MR_MAX(for_gemms, 2 * (size_t)op->dst.width)};
}

static void run_moe(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                    const mr_batch *batch)
{
    scratch_plan plan = plan_scratch(op, MR_MIN(batch->n_tokens, CHUNK_TOKENS));
    moe_job job = {.cpu = cpu,
                   .op = op,
                   .operands = operands,
                   .n_experts = mr_count_experts(&op->moe),
                   .n_choices = mr_experts_per_token(&op->moe),
                   .choices = (choice *)(cpu->scratch + plan.choices),
                   .x = cpu->scratch + plan.x,
                   .hidden = cpu->scratch + plan.hidden,
                   .results = cpu->scratch + plan.results};
    for (; job.first_token < batch->n_tokens; job.first_token += CHUNK_TOKENS) {
        job.n_tokens = MR_MIN(batch->n_tokens - job.first_token, CHUNK_TOKENS);
        mr_pool_run(cpu->pool, job.n_tokens, choose, &job);
        run_experts(&job);
        mr_pool_run(cpu->pool, job.n_tokens, add_up, &job);
    }
}

const mr_cpu_operator mr_cpu_moe_operator = {scratch_size, run_moe};
