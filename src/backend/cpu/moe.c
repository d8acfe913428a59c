/* The MoE operator: top-k routing, and then two linear operators for each expert, over the tokens
 * that chose it. Every result is kept until all are known, so that a token's sum can take them in
 * the order of its own choices, whatever the batch. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

enum { CHUNK_TOKENS = 512 }; /* taken at a time, which bounds the results that are kept */

enum { ABSENT = -1 }; /* an expert that another rank holds */

typedef struct moe_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
    int32_t first_token, n_tokens; /* the chunk */
    int32_t n_experts, n_choices;  /* both count the shared experts */
    /* [n_tokens][n_choices]. Their experts are among those that the operator holds, or ABSENT. */
    mr_expert_choice *choices;
    int32_t *rows;               /* of each choice's result */
    float *x, *hidden, *weights; /* a row, or a weight, for each of one expert's tokens */
    float *results;              /* [n_tokens * n_choices][output.width], expert by expert */
} moe_job;

/* ---- The linear operators -------------------------------------------------------------------- */

static void run_linear(const moe_job *job, float *y, mr_linear_op linear, const void *x,
                       int32_t n_tokens)
{
    int32_t n_halves = linear.epilogue == MR_EPILOGUE_STORE ? linear.n_parts : 1;
    mr_op op = {.kind = MR_OP_LINEAR,
                .activation_type = job->op->activation_type,
                .src = {{.width = linear.parts[0]->columns, .type = MR_F32}},
                .dst = {.width = n_halves * linear.parts[0]->rows, .type = MR_F32},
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

/* Turns rows of job->hidden, which hold the products of an expert's matrices side by side, into
 * rows of h for the weighted input. */
static void activate_weighted(const moe_job *job, int32_t n_tokens)
{
    const mr_moe_op *op = &job->op->moe;
    size_t inner = op->ups->rows, pitch = op->gates ? 2 * inner : inner;
    for (size_t t = 0; t < (size_t)n_tokens; t++) {
        const float *products = job->hidden + t * pitch;
        for (size_t i = 0; i < inner; i++) {
            float y = job->weights[t] * products[i];
            job->hidden[t * inner + i] =
                op->gates ? mr_apply_glu(op->glu, y, job->weights[t] * products[inner + i])
                : y < 0   ? 0
                          : y * y;
        }
    }
}

/* Takes the first n_tokens rows of job->x through an expert. */
static void run_expert(const moe_job *job, float *y, int32_t expert, int32_t n_tokens)
{
    const mr_moe_op *op = &job->op->moe;
    mr_weight gate, up = expert_weight(job->cpu, op->ups, expert, &op->input);
    mr_weight down = expert_weight(job->cpu, op->downs, expert, &op->hidden_input);
    mr_linear_op first = {.norm = op->norm, .quantize_input = true, .glu = op->glu};
    mr_linear_op second = {.parts = {&down}, .n_parts = 1, .quantize_input = true};
    if (op->gates) {
        gate = expert_weight(job->cpu, op->gates, expert, &op->input);
        first.parts[first.n_parts++] = &gate;
    }
    first.parts[first.n_parts++] = &up;
    if (!op->routing.scales_input) first.epilogue = op->gates ? MR_EPILOGUE_GLU : MR_EPILOGUE_RELU2;
    if (op->gate_up_bias) first.bias = op->gate_up_bias + (size_t)expert * 2 * up.rows;
    if (op->down_bias) second.bias = op->down_bias + (size_t)expert * down.rows;

    run_linear(job, job->hidden, first, job->x, n_tokens);
    if (op->routing.scales_input) activate_weighted(job, n_tokens);
    run_linear(job, y, second, job->hidden, n_tokens);
}

static void gather(const moe_job *job, int32_t row, int32_t token)
{
    size_t width = job->op->moe.ups->columns;
    mr_read_values(job->x + row * width, job->operands->src[0], &job->op->src[0],
                   job->first_token + token, 0, width);
}

/* ---- Routing --------------------------------------------------------------------------------- */

static void choose(void *context, size_t token, int worker)
{
    const moe_job *job = context;
    const mr_moe_op *op = &job->op->moe;
    const float *logits = job->operands->src[1];
    mr_expert_choice *choices = job->choices + token * job->n_choices;
    mr_route_token(choices, mr_cpu_worker_scratch(job->cpu, worker),
                   logits + (job->first_token + token) * job->op->src[1].width, op);
    for (int32_t k = 0; k < job->n_choices; k++) {
        int32_t e = choices[k].expert - op->n_before - (k < op->top_k ? 0 : op->n_after);
        bool held = k >= op->top_k || (e >= 0 && e < job->n_experts - op->shared);
        choices[k].expert = held ? e : ABSENT;
    }
}

/* ---- Results --------------------------------------------------------------------------------- */

static void run_experts(const moe_job *job)
{
    for (int32_t expert = 0, first_row = 0; expert < job->n_experts; expert++) {
        int32_t n_rows = 0;
        for (int32_t i = 0; i < job->n_tokens * job->n_choices; i++) {
            if (job->choices[i].expert != expert) continue;
            job->rows[i] = first_row + n_rows;
            job->weights[n_rows] = job->choices[i].weight;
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
    for (size_t i = token * job->n_choices; i < (token + 1) * job->n_choices; i++) {
        if (job->choices[i].expert == ABSENT) continue;
        const float *result = job->results + job->rows[i] * width;
        float weight = job->op->moe.routing.scales_input ? 1 : job->choices[i].weight;
        for (size_t c = 0; c < width; c++) sum[c] += weight * result[c];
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
    return mr_cpu_gemm_scratch(n_tokens, MR_MAX(experts->ups->columns, experts->ups->rows), 2);
}

/* Where the arrays of moe_job start in the shared scratch, in floats. */
typedef struct scratch_plan {
    size_t results, x, hidden, weights, choices, rows, end;
} scratch_plan;

static scratch_plan plan_scratch(const mr_op *op, int32_t n_tokens)
{
    const mr_moe_op *experts = &op->moe;
    size_t n = n_tokens, n_choices = n * mr_experts_per_token(experts);
    scratch_plan plan = {.results = linear_scratch(op, n_tokens).shared};
    plan.x = plan.results + n_choices * op->dst.width;
    plan.hidden = plan.x + n * experts->ups->columns;
    plan.weights = plan.hidden + n * experts->ups->rows * (experts->routing.scales_input ? 2 : 1);
    plan.choices = plan.weights + n;
    plan.rows = plan.choices + n_choices * sizeof(mr_expert_choice) / sizeof(float);
    plan.end = plan.rows + n_choices;
    return plan;
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    int32_t n_tokens = MR_MIN(limits->tokens, CHUNK_TOKENS);
    size_t for_gemms = linear_scratch(op, n_tokens).per_worker;
    size_t for_token = 2 * (size_t)MR_MAX(op->dst.width, op->moe.n_routed);
    return (mr_cpu_scratch_size){.shared = plan_scratch(op, n_tokens).end,
                                 .per_worker = MR_MAX(for_gemms, for_token)};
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
                   .choices = (mr_expert_choice *)(cpu->scratch + plan.choices),
                   .rows = (int32_t *)(cpu->scratch + plan.rows),
                   .x = cpu->scratch + plan.x,
                   .hidden = cpu->scratch + plan.hidden,
                   .weights = cpu->scratch + plan.weights,
                   .results = cpu->scratch + plan.results};
    for (; job.first_token < batch->n_tokens; job.first_token += CHUNK_TOKENS) {
        job.n_tokens = MR_MIN(batch->n_tokens - job.first_token, CHUNK_TOKENS);
        mr_pool_run(cpu->pool, job.n_tokens, choose, &job);
        run_experts(&job);
        mr_pool_run(cpu->pool, job.n_tokens, add_up, &job);
    }
}

const mr_cpu_operator mr_cpu_moe_operator = {scratch_size, run_moe};
