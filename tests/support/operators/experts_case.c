#include "experts_case.h"

#include <stdio.h>

#include "backend/cpu/quantize.h"
#include "backend/cpu/values.h"
#include "step.h"

enum { MOST_TOKENS = 300, MOST_EXPERTS = 512, MOST_RANKS = 8 };
static const int32_t token_counts[] = {1, 2, 3, 4, 8, 17, 64, 150, MOST_TOKENS};
static const mr_limits limits = {MOST_TOKENS, MAX_RUNS, MOST_TOKENS, MOST_TOKENS};

/* The whole operator, or a rank's part of it. */
typedef struct instance {
    mr_op op;
    mr_prepared *prepared[MAX_SIDES];
} instance;

typedef struct experts_state {
    mr_op router;
    mr_prepared *routers[MAX_SIDES];
    instance whole, ranks[MOST_RANKS];
    int32_t n_idle;     /* tokens for which the first rank has had no expert */
    float *router_rows; /* [n_routed][columns] */
    float *work;        /* two rows of x and two of h */
} experts_state;

/* ---- The operator ---------------------------------------------------------------------------- */

static const mr_weight *random_experts(trial *t, weight_spec format, int32_t count, int32_t rows,
                                       int32_t columns)
{
    mr_weight *weights = host_array(t, count, sizeof *weights);
    format.rows = rows;
    for (int32_t e = 0; e < count; e++) weights[e] = *random_weight(t, &format, columns);
    for (int32_t e = 1; e < count; e++)
        memcpy(weights[e].table, weights->table, sizeof weights->table);
    return weights;
}

/* As the model emits it: the logits are padded to 8, and the shared expert's has no bias. */
static mr_op describe_router(trial *t, const mr_op *moe, const experts_spec *spec)
{
    mr_op op = {MR_OP_LINEAR,  "router",    moe->activation_type,
                {moe->src[0]}, moe->src[1], .linear = {.norm = moe->moe.norm}};
    mr_linear_op *linear = &op.linear;
    linear->repeatable = spec->n_ranks > 0;
    weight_spec router = {.rows = spec->n_routed, .code = spec->f16 ? MR_CODE_F16 : MR_CODE_BF16};
    if (spec->n_routed) linear->parts[linear->n_parts++] = random_weight(t, &router, spec->columns);
    router.rows = 1;
    if (moe->moe.shared_gate)
        linear->parts[linear->n_parts++] = random_weight(t, &router, spec->columns);
    if (spec->biases && spec->n_routed) {
        float *bias = random_floats(t, spec->n_routed + 1, 0, 0.3f);
        bias[spec->n_routed] = 0;
        linear->bias = bias;
    }
    if (spec->own_router_norm || spec->no_norm)
        linear->norm = (mr_rmsnorm){random_floats(t, spec->columns, 1, 0.3f), 0.03f};
    return op;
}

static mr_moe_op describe_experts(trial *t, const experts_spec *spec)
{
    size_t count = spec->n_routed + spec->shared;
    int32_t width = spec->format.rows;
    mr_moe_op op = {.n_routed = spec->n_routed,
                    .top_k = spec->top_k,
                    .shared = spec->shared,
                    .shared_gate = spec->shared && !spec->no_shared_gate,
                    .routing = spec->routing,
                    .input = spec->format.input,
                    .hidden_input = spec->format.input,
                    .glu = spec->glu,
                    .epilogue = spec->stores ? MR_EPILOGUE_STORE : MR_EPILOGUE_ADD};
    op.routing.renormalize = !spec->raw_weights;
    if (!spec->no_norm) op.norm = (mr_rmsnorm){random_floats(t, spec->columns, 1, 0.3f), 0.01f};
    if (spec->choice_bias) op.choice_bias = random_floats(t, spec->n_routed, 0, 0.1f);
    if (spec->factors) op.factors = random_floats(t, spec->n_routed, 1, 0.25f);
    if (spec->glu != MR_GLU_RELU2)
        op.gates = random_experts(t, spec->format, (int32_t)count, width, spec->columns);
    op.ups = random_experts(t, spec->up_format.rows ? spec->up_format : spec->format,
                            (int32_t)count, width, spec->columns);
    op.downs = random_experts(t, spec->format, (int32_t)count, spec->columns, width);
    if (!spec->biases) return op;
    /* Large enough to reach the clamps. */
    op.gate_up_bias = random_floats(t, count * 2 * width, 0, spec->glu == MR_GLU_CLAMPED ? 5 : 1);
    op.down_bias = random_floats(t, count * spec->columns, 0, spec->glu == MR_GLU_CLAMPED ? 5 : 1);
    return op;
}

/* The last rank's experts are followed by the shared ones, as they are in the whole. */
static mr_op describe_rank(const mr_op *whole, int32_t rank, int32_t n_ranks)
{
    mr_op op = *whole;
    mr_moe_op *moe = &op.moe;
    size_t first = moe->n_before = moe->n_routed * rank / n_ranks;
    moe->n_after = moe->n_routed - moe->n_routed * (rank + 1) / n_ranks;
    if (moe->n_after) moe->shared = 0;
    if (moe->gates) moe->gates += first;
    moe->ups += first, moe->downs += first;
    if (moe->gate_up_bias) moe->gate_up_bias += first * 2 * moe->ups->rows;
    if (moe->down_bias) moe->down_bias += first * op.dst.width;
    if (rank > 0) moe->epilogue = MR_EPILOGUE_STORE;
    return op;
}

static void prepare_instance(instance *experts, trial *t)
{
    for (int i = 0; i < t->n_sides; i++)
        experts->prepared[i] = prepare_op(&t->sides[i], &experts->op, &limits);
}

void prepare_experts(trial *t)
{
    const experts_spec *spec = t->spec;
    experts_state *state = t->state = host_array(t, 1, sizeof *state);
    state->whole.op = (mr_op){
        .kind = MR_OP_MOE,
        .name = t->name,
        .activation_type = spec->f16 ? MR_F16 : MR_BF16,
        .src = {{spec->columns, MR_F32},
                {MR_ROUND_UP(spec->n_routed + (spec->shared && !spec->no_shared_gate), 8), MR_F32}},
        .dst = {spec->columns, MR_F32, !spec->in_place},
        .moe = describe_experts(t, spec)};
    state->router = describe_router(t, &state->whole.op, spec);
    state->router_rows = host_array(t, (size_t)spec->n_routed * spec->columns, sizeof(float));
    state->work = host_array(t, 2 * (size_t)(spec->columns + spec->format.rows), sizeof(float));
    for (int32_t e = 0; e < spec->n_routed; e++)
        mr_weight_read_row(state->router_rows + (size_t)e * spec->columns,
                           state->router.linear.parts[0], e);
    for (int i = 0; i < t->n_sides; i++)
        state->routers[i] = prepare_op(&t->sides[i], &state->router, &limits);
    prepare_instance(&state->whole, t);
    for (int32_t rank = 0; rank < spec->n_ranks; rank++) {
        state->ranks[rank].op = describe_rank(&state->whole.op, rank, spec->n_ranks);
        prepare_instance(&state->ranks[rank], t);
    }
}

/* ---- Inputs ---------------------------------------------------------------------------------- */

static void mark_chosen(bool *chosen, const float *logits, const mr_moe_op *op)
{
    mr_expert_choice choices[MR_MAX_ACTIVE_EXPERTS];
    float scratch[2 * MOST_EXPERTS];
    mr_route_token(choices, scratch, logits, op);
    memset(chosen, 0, op->n_routed * sizeof *chosen);
    for (int32_t k = 0; k < op->top_k; k++) chosen[choices[k].expert] = true;
}

/* Marks the experts that a token chooses. False if a back end's rounding might change them: that
 * moves a logit, whose deviation is 1, by about 0.002. So the choice must stand when the experts
 * that were not chosen, or those of any one group, gain 0.03 on the rest. */
static bool routes_clearly(bool *chosen, float *x, const float *input, const experts_state *state)
{
    const mr_moe_op *op = &state->whole.op.moe;
    const mr_linear_op *router = &state->router.linear;
    size_t columns = state->whole.op.src[0].width;
    mr_apply_norm(memcpy(x, input, columns * sizeof *x), (int32_t)columns, &router->norm);
    float logits[MOST_EXPERTS + 1] = {0}, moved[MOST_EXPERTS + 1] = {0};
    for (int32_t e = 0; e < op->n_routed; e++) {
        logits[e] = router->bias ? router->bias[e] : 0;
        for (size_t c = 0; c < columns; c++)
            logits[e] += state->router_rows[e * columns + c] * x[c];
    }
    mark_chosen(chosen, logits, op);
    for (int32_t group = -1; group < op->routing.n_groups; group++) {
        for (int32_t e = 0; e < op->n_routed; e++) {
            bool gains = group < 0 ? !chosen[e] : e * op->routing.n_groups / op->n_routed == group;
            moved[e] = logits[e] + (gains ? 0.015f : -0.015f);
        }
        bool again[MOST_EXPERTS];
        mark_chosen(again, moved, op);
        if (!mr_same_bytes(again, chosen, op->n_routed * sizeof *chosen)) return false;
    }
    return true;
}

static void round_as_input(float *x, int32_t count, const mr_op *op, const mr_input_format *format)
{
    mr_round_values(x, count, op->activation_type);
    mr_round_input(x, count, format);
}

/* Whether an expert's quantised h hardly depends on its last bits. FP8 tensor cores keep about 14
 * bits of a sum, which can tip a large value of h, or the scale of them all, by a whole step. */
static bool quantizes_clearly(const float *input, int32_t expert, const experts_state *state)
{
    const mr_moe_op *op = &state->whole.op.moe;
    int32_t columns = op->ups->columns, width = op->ups->rows;
    float *x = state->work, *row = x + columns, *low = row + columns, *high = low + width;
    mr_apply_norm(memcpy(x, input, columns * sizeof *x), columns, &op->norm);
    round_as_input(x, columns, &state->whole.op, &op->input);
    for (int32_t i = 0; i < width; i++) {
        float sums[2] = {0};
        for (int part = !op->gates; part < 2; part++) {
            mr_weight_read_row(row, &(part ? op->ups : op->gates)[expert], i);
            sums[part] = op->gate_up_bias ? op->gate_up_bias[(2 * expert + part) * width + i] : 0;
            for (int32_t c = 0; c < columns; c++) sums[part] += row[c] * x[c];
        }
        low[i] = high[i] =
            op->gates ? mr_apply_glu(op->glu, sums[0], sums[1]) : sums[1] * fmaxf(sums[1], 0);
    }
    int32_t largest = 0;
    for (int32_t i = 0; i < width; i++) largest = fabsf(low[i]) > fabsf(low[largest]) ? i : largest;
    /* The largest value moves against the others, since it sets their scale. */
    for (int32_t i = 0; i < width; i++) {
        float change = i == largest ? -1e-3f : 1e-3f;
        low[i] *= 1 - change, high[i] *= 1 + change;
    }
    round_as_input(low, width, &state->whole.op, &op->hidden_input);
    round_as_input(high, width, &state->whole.op, &op->hidden_input);
    float squares = 0, differences = 0;
    for (int32_t i = 0; i < width; i++)
        squares += low[i] * low[i], differences += (high[i] - low[i]) * (high[i] - low[i]);
    return differences < 0.02f * 0.02f * squares;
}

/* With one scale for all of h, or with ReLU squared, a row's error can be that of a single value.
 */
static bool is_well_conditioned(const float *input, const bool *chosen, const experts_state *state)
{
    const mr_moe_op *op = &state->whole.op.moe;
    mr_input_scheme scheme = op->hidden_input.scheme;
    bool tips = scheme == MR_INPUT_E4M3_TOKEN ||
                (scheme == MR_INPUT_E4M3_GROUP && (op->ups->rows <= 128 || !op->gates));
    for (int32_t e = 0; tips && e < op->n_routed; e++)
        if (chosen[e] && !quantizes_clearly(input, e, state)) return false;
    return true;
}

/* A crowded batch is one random row, with less and less noise on it until a token routes alike.
 * Tokens differ in size, so that none can borrow another's norm or scale. */
static const float *random_input(trial *t, int32_t n_tokens, bool crowded)
{
    const experts_state *state = t->state;
    size_t columns = state->whole.op.src[0].width;
    float *input = host_array(t, n_tokens * columns, sizeof *input);
    float *normed = host_array(t, columns, sizeof *normed);
    bool first[MOST_EXPERTS] = {0}, chosen[MOST_EXPERTS] = {0};
    for (int32_t token = 0; token < n_tokens; token++) {
        float *row = input + token * columns, size = ldexpf(1, token % 3 - 1), noise = 1;
        bool follows = crowded && token > 0, accepted = false;
        while (!accepted) {
            for (size_t c = 0; c < columns; c++)
                row[c] = size * noise * random_normal(&t->seed) + (follows ? input[c] : 0);
            accepted = routes_clearly(token ? chosen : first, normed, row, state) &&
                       (!follows || mr_same_bytes(chosen, first, sizeof first));
            if (follows && !accepted) noise /= 2;
            accepted = accepted && is_well_conditioned(row, token ? chosen : first, state);
        }
    }
    return input;
}

/* ---- Running and comparing ------------------------------------------------------------------- */

/* A gated linear is allowed 3 roundings and a plain one 1.5, and the routing weights 1; the three
 * are independent. Where h is quantised, an error e before the quantiser tips a share e / step of
 * the codes, each by a whole step, which makes sqrt(e step). That is for the typical e, a third of
 * the allowance, and E4M3's typical step of 1.4 roundoffs; few values carry a row of h, so twice as
 * much is allowed. */
static tolerance experts_tolerance(const mr_op *op)
{
    double rounding = roundoff(op->activation_type), noise = 3.5 * rounding;
    if (op->moe.hidden_input.scheme != MR_INPUT_16BIT)
        noise = 2 * sqrt(rounding * 1.4 * roundoff(MR_E4M3));
    return (tolerance){MR_F32, noise};
}

/* A step's inputs, on the host. */
typedef struct experts_step {
    step st;
    const float *input, *before; /* the second is dst as the operator finds it; NULL for poison */
    char what[48];
} experts_step;

/* Returns what the router and the operator store or add. */
static float *run_instance(side *s, const instance *experts, const experts_step *in,
                           const char *what)
{
    const experts_spec *spec = s->trial->spec;
    const experts_state *state = s->trial->state;
    size_t place = s - s->trial->sides, n_tokens = in->st.batch.n_tokens;
    size_t count = n_tokens * spec->columns, size = count * sizeof(float);
    mr_batch batch = put_batch(s, &in->st, 0);
    mr_operands operands = {.dst = put(s, in->before, size)};
    operands.src[0] = spec->in_place ? operands.dst : put(s, in->input, size);
    void *logits = put(s, NULL, sizeof(float) * n_tokens * state->router.dst.width);
    mr_operands routing = {.src = {operands.src[0]}, .dst = logits};
    operands.src[1] = logits;
    ON(s, run(s->device, state->routers[place], &routing, &batch, &err));
    ON(s, run(s->device, experts->prepared[place], &operands, &batch, &err));
    float *result = fetch_floats(s, operands.dst, count, MR_F32, what);
    /* The residual stream would hide errors in what was added to it. */
    for (size_t c = 0; experts->op.moe.epilogue == MR_EPILOGUE_ADD && c < count; c++)
        result[c] -= in->before[c];
    return result;
}

/* Runs the whole operator on NaN, which it leaves in the scratch of every assignment. */
static void poison_scratch(side *s, const experts_step *in)
{
    const experts_state *state = s->trial->state;
    const mr_op *op = &state->whole.op;
    size_t n_tokens = in->st.batch.n_tokens, n_logits = n_tokens * op->src[1].width;
    mr_batch batch = put_batch(s, &in->st, 0);
    void *x = put(s, NULL, sizeof(float) * n_tokens * op->dst.width);
    void *logits = put(s, random_floats(s->trial, n_logits, 0, 1), n_logits * sizeof(float));
    mr_operands operands = {.src = {x, logits}, .dst = x};
    ON(s, run(s->device, state->whole.prepared[s - s->trial->sides], &operands, &batch, &err));
}

/* The tokens whose result is all zeros. The comparison allows those no error at all. */
static int32_t count_zero_rows(const float *result, int32_t n_tokens, int32_t columns)
{
    int32_t count = 0;
    for (int32_t token = 0; token < n_tokens; token++, result += columns) {
        int32_t c = 0;
        while (c < columns && result[c] == 0) c++;
        count += c == columns;
    }
    return count;
}

/* Each rank agrees with the reference's, and together they give the reference's `whole`. */
static void check_ranks(trial *t, const experts_step *in, const float *whole)
{
    const experts_spec *spec = t->spec;
    experts_state *state = t->state;
    int32_t n_tokens = in->st.batch.n_tokens;
    size_t count = (size_t)n_tokens * spec->columns;
    tolerance allowed = experts_tolerance(&state->whole.op);
    /* The reference's ranks round as its whole does, but for the few f32 additions of a sum. Those
     * that involve the residual stream are of numbers up to ten times the result. */
    tolerance reordered = {MR_F32, 32 * roundoff(MR_F32)};
    const float *expected[MOST_RANKS] = {0};
    char what[80];
    for (int i = 0; i < t->n_sides; i++) {
        side *s = &t->sides[i];
        float *sum = host_array(t, count, sizeof *sum);
        for (int32_t rank = 0; rank < spec->n_ranks; rank++) {
            snprintf(what, sizeof what, "%s, rank %d", in->what, rank);
            if (i != REFERENCE) poison_scratch(s, in);
            const float *result = run_instance(s, &state->ranks[rank], in, what);
            for (size_t c = 0; c < count; c++) sum[c] += result[c];
            if (i == REFERENCE)
                expected[rank] = result;
            else
                compare_rows(s, what, result, expected[rank], n_tokens, spec->columns, allowed);
            if (rank == 0) state->n_idle += count_zero_rows(result, n_tokens, spec->columns);
        }
        snprintf(what, sizeof what, "%s, the sum of the ranks", in->what);
        compare_rows(s, what, sum, whole, n_tokens, spec->columns,
                     i == REFERENCE ? reordered : allowed);
    }
}

static void check_experts_at(trial *t, int32_t n_tokens, bool crowded)
{
    const experts_spec *spec = t->spec;
    const experts_state *state = t->state;
    experts_step in = {.st = make_plain_step(t, n_tokens)};
    in.input = random_input(t, n_tokens, crowded);
    in.before = spec->in_place ? in.input
                : spec->stores ? NULL
                               : random_floats(t, (size_t)n_tokens * spec->columns, 0, 1);
    snprintf(in.what, sizeof in.what, "%d tokens, %s", n_tokens, crowded ? "crowded" : "spread");

    const float *expected = run_instance(&t->sides[REFERENCE], &state->whole, &in, in.what);
    for (side *s = &t->sides[TESTED]; s < t->sides + t->n_sides; s++)
        compare_rows(s, in.what, run_instance(s, &state->whole, &in, in.what), expected, n_tokens,
                     spec->columns, experts_tolerance(&state->whole.op));
    if (spec->n_ranks) check_ranks(t, &in, expected);
}

void check_experts(trial *t)
{
    const experts_spec *spec = t->spec;
    for (size_t i = 0; i < MR_COUNT(token_counts); i++) {
        check_experts_at(t, token_counts[i], false);
        if (token_counts[i] > 1 && spec->n_routed) check_experts_at(t, token_counts[i], true);
    }
    if (spec->n_ranks && !((const experts_state *)t->state)->n_idle)
        complain(t, "the first rank had an expert for every token");
}

case_list expert_parallel_cases(void)
{
    // clang-format off
    /* With 32 experts for 2 chosen, Hopper runs up to 4 tokens on the GEMV. */
    static const experts_spec cases[] = {
        {"ranks_bf16_shared_bias_factors", 256, 32, 2, FORMAT(BF16, 96, .zero = 0), .n_ranks = 4,
         .shared = true, .biases = true, .factors = true, .in_place = true},
        {"ranks_f16_one_expert_each", 100, 3, 2, FORMAT(F16, 37, .zero = 0), .n_ranks = 3,
         .f16 = true, .raw_weights = true, .biases = true},
        {"ranks_e4m3_blocks_group_inputs", 256, 32, 2, EXACT_FP8_BLOCK(128), .n_ranks = 2,
         .in_place = true},
        {"ranks_mxfp4_unequal_shares", 160, 7, 3, MXFP4(320), .n_ranks = 2, .biases = true,
         .glu = MR_GLU_CLAMPED, .in_place = true},
        {"ranks_nvfp4_top_8_of_72", 128, 72, 8, NVFP4(64), .n_ranks = 8, .factors = true,
         .stores = true},
        {"ranks_relu2_groups_two_shared", 128, 24, 3, FORMAT(BF16, 64, .zero = 0), .n_ranks = 3,
         .glu = MR_GLU_RELU2, .routing = {.sigmoid = true, .n_groups = 4, .top_groups = 2},
         .choice_bias = true, .shared = 2, .no_shared_gate = true, .in_place = true},
    };
    // clang-format on
    return (case_list){CASES(cases), .prepare = prepare_experts, .check = check_experts};
}
