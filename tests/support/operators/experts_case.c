#include "experts_case.h"

#include <stdio.h>

#include "backend/cpu/quantize.h"
#include "backend/cpu/values.h"
#include "step.h"

enum { MOST_TOKENS = 300, MOST_EXPERTS = 256 };
static const int32_t token_counts[] = {1, 2, 3, 4, 8, 17, 64, 150, MOST_TOKENS};
static const mr_limits limits = {MOST_TOKENS, MAX_RUNS, MOST_TOKENS, MOST_TOKENS};

typedef struct experts_state {
    mr_op router, op;
    mr_prepared *routers[MAX_SIDES], *prepared[MAX_SIDES];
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
    return weights;
}

/* As the model emits it: the logits are padded to 8, and the shared expert's has no bias. */
static mr_op describe_router(trial *t, const mr_op *moe, const experts_spec *spec)
{
    mr_op op = {MR_OP_LINEAR,  "router",    moe->activation_type,
                {moe->src[0]}, moe->src[1], .linear = {.norm = moe->moe.norm}};
    mr_linear_op *linear = &op.linear;
    weight_spec router = {.rows = spec->n_routed, .code = spec->f16 ? MR_CODE_F16 : MR_CODE_BF16};
    if (spec->n_routed) linear->parts[linear->n_parts++] = random_weight(t, &router, spec->columns);
    router.rows = 1;
    if (spec->shared) linear->parts[linear->n_parts++] = random_weight(t, &router, spec->columns);
    if (spec->biases && spec->n_routed) {
        float *bias = random_floats(t, spec->n_routed + 1, 0, 0.3f);
        bias[spec->n_routed] = 0;
        linear->bias = bias;
    }
    if (spec->own_router_norm)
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
                    .norm = {random_floats(t, spec->columns, 1, 0.3f), 0.01f},
                    .renormalize = !spec->raw_weights,
                    .input = spec->format.input,
                    .hidden_input = spec->format.input,
                    .glu = spec->glu,
                    .epilogue = spec->stores ? MR_EPILOGUE_STORE : MR_EPILOGUE_ADD};
    if (spec->factors) op.factors = random_floats(t, spec->n_routed, 1, 0.25f);
    op.gates = random_experts(t, spec->format, (int32_t)count, width, spec->columns);
    op.ups = random_experts(t, spec->format, (int32_t)count, width, spec->columns);
    op.downs = random_experts(t, spec->format, (int32_t)count, spec->columns, width);
    if (!spec->biases) return op;
    /* Large enough to reach the clamps. */
    op.gate_up_bias = random_floats(t, count * 2 * width, 0, spec->glu == MR_GLU_CLAMPED ? 5 : 1);
    op.down_bias = random_floats(t, count * spec->columns, 0, spec->glu == MR_GLU_CLAMPED ? 5 : 1);
    return op;
}

void prepare_experts(trial *t)
{
    const experts_spec *spec = t->spec;
    experts_state *state = t->state = host_array(t, 1, sizeof *state);
    state->op = (mr_op){
        .kind = MR_OP_MOE,
        .name = t->name,
        .activation_type = spec->f16 ? MR_F16 : MR_BF16,
        .src = {{spec->columns, MR_F32}, {MR_ROUND_UP(spec->n_routed + spec->shared, 8), MR_F32}},
        .dst = {spec->columns, MR_F32, !spec->in_place},
        .moe = describe_experts(t, spec)};
    state->router = describe_router(t, &state->op, spec);
    state->router_rows = host_array(t, (size_t)spec->n_routed * spec->columns, sizeof(float));
    state->work = host_array(t, 2 * (size_t)(spec->columns + spec->format.rows), sizeof(float));
    for (int32_t e = 0; e < spec->n_routed; e++)
        mr_weight_read_row(state->router_rows + (size_t)e * spec->columns,
                           state->router.linear.parts[0], e);
    for (int i = 0; i < t->n_sides; i++) {
        state->routers[i] = prepare_op(&t->sides[i], &state->router, &limits);
        state->prepared[i] = prepare_op(&t->sides[i], &state->op, &limits);
    }
}

/* ---- Inputs ---------------------------------------------------------------------------------- */

/* Marks the experts that a token chooses. False if the next best comes so near that a back end's
 * rounding might prefer it: that moves a score, whose deviation is 1, by about 0.002. */
static bool routes_clearly(bool *chosen, float *x, const float *input, const experts_state *state)
{
    const mr_moe_op *op = &state->op.moe;
    const mr_linear_op *router = &state->router.linear;
    size_t columns = state->op.src[0].width;
    mr_apply_norm(memcpy(x, input, columns * sizeof *x), (int32_t)columns, &router->norm);
    float scores[MOST_EXPERTS], last = INFINITY;
    for (int32_t e = 0; e < op->n_routed; e++) {
        chosen[e] = false;
        scores[e] = router->bias ? router->bias[e] : 0;
        for (size_t c = 0; c < columns; c++)
            scores[e] += state->router_rows[e * columns + c] * x[c];
    }
    for (int32_t k = 0;; k++) {
        int32_t best = -1;
        for (int32_t e = 0; e < op->n_routed; e++)
            if (!chosen[e] && (best < 0 || scores[e] > scores[best])) best = e;
        if (best < 0) return true;
        if (k == op->top_k) return last - scores[best] > 0.03f;
        chosen[best] = true, last = scores[best];
    }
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
    const mr_moe_op *op = &state->op.moe;
    int32_t columns = op->gates->columns, width = op->gates->rows;
    float *x = state->work, *row = x + columns, *low = row + columns, *high = low + width;
    mr_apply_norm(memcpy(x, input, columns * sizeof *x), columns, &op->norm);
    round_as_input(x, columns, &state->op, &op->input);
    for (int32_t i = 0; i < width; i++) {
        float sums[2];
        for (int part = 0; part < 2; part++) {
            mr_weight_read_row(row, &(part ? op->ups : op->gates)[expert], i);
            sums[part] = op->gate_up_bias ? op->gate_up_bias[(2 * expert + part) * width + i] : 0;
            for (int32_t c = 0; c < columns; c++) sums[part] += row[c] * x[c];
        }
        low[i] = high[i] = mr_apply_glu(op->glu, sums[0], sums[1]);
    }
    int32_t largest = 0;
    for (int32_t i = 0; i < width; i++) largest = fabsf(low[i]) > fabsf(low[largest]) ? i : largest;
    /* The largest value moves against the others, since it sets their scale. */
    for (int32_t i = 0; i < width; i++) {
        float change = i == largest ? -1e-3f : 1e-3f;
        low[i] *= 1 - change, high[i] *= 1 + change;
    }
    round_as_input(low, width, &state->op, &op->hidden_input);
    round_as_input(high, width, &state->op, &op->hidden_input);
    float squares = 0, differences = 0;
    for (int32_t i = 0; i < width; i++)
        squares += low[i] * low[i], differences += (high[i] - low[i]) * (high[i] - low[i]);
    return differences < 0.02f * 0.02f * squares;
}

/* With one scale for all of h, a row's error can be that of a single value. */
static bool is_well_conditioned(const float *input, const bool *chosen, const experts_state *state)
{
    const mr_moe_op *op = &state->op.moe;
    for (int32_t e = 0; op->hidden_input.scheme == MR_INPUT_E4M3_TOKEN && e < op->n_routed; e++)
        if (chosen[e] && !quantizes_clearly(input, e, state)) return false;
    return true;
}

/* A crowded batch is one random row, with less and less noise on it until a token routes alike.
 * Tokens differ in size, so that none can borrow another's norm or scale. */
static const float *random_input(trial *t, int32_t n_tokens, bool crowded)
{
    const experts_state *state = t->state;
    size_t columns = state->op.src[0].width;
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

static void check_experts_at(trial *t, int32_t n_tokens, bool crowded)
{
    const experts_spec *spec = t->spec;
    const experts_state *state = t->state;
    size_t count = (size_t)n_tokens * spec->columns;
    step st = make_plain_step(t, n_tokens);
    const float *input = random_input(t, n_tokens, crowded);
    const float *before = spec->in_place ? input
                          : spec->stores ? NULL
                                         : random_floats(t, count, 0, 1);
    char what[48];
    snprintf(what, sizeof what, "%d tokens, %s", n_tokens, crowded ? "crowded" : "spread");

    float *results[MAX_SIDES] = {0};
    for (int i = 0; i < t->n_sides; i++) {
        side *s = &t->sides[i];
        mr_batch batch = put_batch(s, &st, 0);
        mr_operands operands = {.dst = put(s, before, count * sizeof(float))};
        operands.src[0] = spec->in_place ? operands.dst : put(s, input, count * sizeof(float));
        void *logits = put(s, NULL, sizeof(float) * n_tokens * state->router.dst.width);
        mr_operands routing = {.src = {operands.src[0]}, .dst = logits};
        operands.src[1] = logits;
        ON(s, run(s->device, state->routers[i], &routing, &batch, &err));
        ON(s, run(s->device, state->prepared[i], &operands, &batch, &err));
        results[i] = fetch_floats(s, operands.dst, count, MR_F32, what);
        /* The residual stream would hide errors in what was added to it. */
        for (size_t c = 0; before && !spec->stores && c < count; c++) results[i][c] -= before[c];
        if (i != REFERENCE)
            compare_rows(s, what, results[i], results[REFERENCE], n_tokens, spec->columns,
                         experts_tolerance(&state->op));
    }
}

void check_experts(trial *t)
{
    const experts_spec *spec = t->spec;
    for (size_t i = 0; i < MR_COUNT(token_counts); i++) {
        check_experts_at(t, token_counts[i], false);
        if (token_counts[i] > 1 && spec->n_routed) check_experts_at(t, token_counts[i], true);
    }
}
