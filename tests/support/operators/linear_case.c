#include "linear_case.h"

#include <stdio.h>

#include "step.h"

enum { MOST_TOKENS = 300 };
static const int32_t token_counts[] = {1, 2, 3, 7, 8, 9, 16, 17, 40, 64, 100, 200, MOST_TOKENS};

typedef struct operator_state {
    mr_op op;
    mr_limits limits;
    mr_prepared *prepared[MAX_SIDES];
} operator_state;

static operator_state *prepare_everywhere(trial *t, const mr_op *op, int32_t most_tokens)
{
    operator_state *state = host_array(t, 1, sizeof *state);
    state->op = *op;
    state->limits = (mr_limits){most_tokens, MAX_RUNS, most_tokens, MOST_TOKENS};
    for (int i = 0; i < t->n_sides; i++)
        state->prepared[i] = prepare_op(&t->sides[i], &state->op, &state->limits);
    return state;
}

/* ---- Linear ---------------------------------------------------------------------------------- */

static operator_state *prepare_product(trial *t, const linear_spec *spec, mr_linear_op linear)
{
    int32_t rows = 0;
    for (int i = 0; i < linear.n_parts; i++) rows += linear.parts[i]->rows;
    float spread = spec->glu == MR_GLU_CLAMPED ? 5 : 0.5f; /* enough to reach the clamps */
    if (spec->bias) linear.bias = random_floats(t, rows, 0, spread);
    /* An epsilon large enough to be missed. */
    if (spec->norm) linear.norm = (mr_rmsnorm){random_floats(t, spec->columns, 1, 0.3f), 0.01f};
    linear.logit_rows = spec->logit_rows;
    linear.quantize_input = spec->quantize_input;
    linear.repeatable = spec->repeatable;
    linear.epilogue = spec->epilogue;
    linear.glu = spec->glu;
    linear.cap = spec->cap;

    mr_float_type narrow = spec->f16 ? MR_F16 : MR_BF16;
    bool wide_output = spec->epilogue == MR_EPILOGUE_ADD || spec->logit_rows;
    mr_op op = {
        .kind = MR_OP_LINEAR,
        .name = t->name,
        .activation_type = narrow,
        .src = {{spec->columns, spec->norm != spec->other_input ? MR_F32 : narrow}},
        .dst = {spec->epilogue == MR_EPILOGUE_GLU ? rows / 2 : rows,
                wide_output != spec->other_output ? MR_F32 : narrow, 1},
        .linear = linear,
    };
    return prepare_everywhere(t, &op, spec->most_tokens ? spec->most_tokens : MOST_TOKENS);
}

void prepare_linear(trial *t)
{
    const linear_spec *spec = t->spec;
    mr_linear_op linear = {0};
    for (int i = 0; i < MR_MAX_PARTS && spec->parts[i].rows; i++)
        linear.parts[linear.n_parts++] = random_weight(t, &spec->parts[i], spec->columns);
    t->state = prepare_product(t, spec, linear);
}

/* Whether the last bits of a norm could change how one of its values rounds. A quantiser would
 * turn that into a whole step of its own. */
static bool norm_is_near_a_tie(const float *row, const mr_op *op)
{
    const mr_rmsnorm *norm = &op->linear.norm;
    double squares = 0;
    for (int32_t i = 0; i < op->src[0].width; i++) squares += row[i] * row[i];
    double factor = 1 / sqrt(squares / op->src[0].width + norm->epsilon);
    for (int32_t i = 0; i < op->src[0].width; i++) {
        double value = row[i] * factor * norm->weight[i];
        float ends[2] = {(float)(value * (1 - 5e-7)), (float)(value * (1 + 5e-7))};
        uint16_t codes[2];
        mr_narrow(codes, op->activation_type, ends, 2);
        if (codes[0] != codes[1]) return true;
    }
    return false;
}

static void draw_input_row(trial *t, float *row, const linear_spec *spec, float size)
{
    for (int32_t i = 0; i < spec->columns; i++) {
        float value = random_normal(&t->seed);
        /* Outliers make a quantiser's effect far larger than the tolerance. */
        if (spec->quantize_input && i % 199 == 5) value *= 12;
        /* Few bits, so that the squares add up exactly in any order. */
        if (spec->quantize_input && spec->norm) value = roundf(value * 4) / 4;
        row[i] = value * size;
    }
}

/* Tokens differ in size, so that none can borrow another's norm or scale. */
static void *random_input(trial *t, const linear_spec *spec, const mr_op *op, int32_t n_tokens)
{
    float *input = host_array(t, (size_t)n_tokens * spec->columns, sizeof *input);
    for (int32_t token = 0; token < n_tokens; token++) {
        float *row = input + (size_t)token * spec->columns;
        float size = ldexpf(spec->huge_input ? 1e5f : 1, (token + n_tokens) % 4 - 2);
        do draw_input_row(t, row, spec, size);
        while (spec->quantize_input && spec->norm && norm_is_near_a_tie(row, op));
    }
    return narrowed(t, input, (size_t)n_tokens * spec->columns, op->src[0].type);
}

/* A rounding's typical error is 0.42 of its largest. The two sides may round the input at different
 * points, and a GPU may round the weights and the sums once each: four independent roundings, which
 * make 0.84. A gate multiplies two such results, and its slope adds to that. A square
 * doubles a relative error. */
static tolerance linear_tolerance(const mr_op *op)
{
    double roundings =
        op->linear.epilogue == MR_EPILOGUE_GLU || op->linear.epilogue == MR_EPILOGUE_RELU2 ? 3
                                                                                           : 1.5;
    return (tolerance){op->dst.type, roundings * roundoff(op->activation_type)};
}

static step choose_logit_rows(trial *t, int32_t n_rows, int32_t most_tokens)
{
    int32_t n_tokens = MR_MIN(3 * n_rows - 2, most_tokens);
    step st = make_plain_step(t, n_tokens);
    int32_t *rows = host_array(t, n_rows, sizeof *rows);
    for (int32_t i = 0; i < n_rows; i++) rows[i] = (i + 1) * n_tokens / n_rows - 1;
    st.batch.logit_rows = rows;
    st.batch.n_logit_rows = n_rows;
    return st;
}

/* Elements that each back end makes up for itself cannot be compared, but must be of use. */
static void check_size_only(side *s, const char *what, const float *output, size_t count)
{
    double squares = 0;
    for (size_t i = 0; i < count; i++) squares += (double)output[i] * output[i];
    double size = sqrt(squares / (double)count);
    if (!(size > 0.05 && size < 20))
        complain(s->trial, "%s: %s: outputs of size %g from inputs of size 1", s->name, what, size);
}

/* A race between a pipeline's loads and its readers spoils only some runs, by little. */
static void check_repeats(side *s, const char *what, const linear_spec *spec, mr_prepared *prepared,
                          const mr_operands *operands, const mr_batch *batch, size_t size)
{
    const void *first = fetch(s, operands->dst, size, what);
    void *again = host_array(s->trial, size, 1);
    for (int32_t i = 0; i < spec->repeats && !s->trial->n_complaints; i++) {
        ON(s, run(s->device, prepared, operands, batch, &err));
        ON(s, copy_out(s->device, again, operands->dst, size, &err));
        compare_bytes(s, what, again, first, size);
    }
}

static void check_product_at(trial *t, const linear_spec *spec, const operator_state *state,
                             int32_t n_rows)
{
    const mr_op *op = &state->op;
    step st = spec->logit_rows ? choose_logit_rows(t, n_rows, state->limits.tokens)
                               : make_plain_step(t, n_rows);
    size_t count = (size_t)n_rows * op->dst.width;
    size_t input_bytes = (size_t)st.batch.n_tokens * spec->columns * mr_float_size(op->src[0].type);
    const void *input = random_input(t, spec, op, st.batch.n_tokens);
    const float *residual =
        spec->epilogue == MR_EPILOGUE_ADD ? random_floats(t, count, 0, 0.5f) : NULL;
    char what[32];
    snprintf(what, sizeof what, "%d tokens", n_rows);

    const float *outputs[MAX_SIDES] = {0};
    for (int i = 0; i < t->n_sides; i++) {
        side *s = &t->sides[i];
        mr_batch batch = put_batch(s, &st, 0);
        mr_operands operands = {.src = {put(s, input, input_bytes)},
                                .dst = put(s, residual, count * mr_float_size(op->dst.type))};
        ON(s, run(s->device, state->prepared[i], &operands, &batch, &err));
        outputs[i] = fetch_floats(s, operands.dst, count, op->dst.type, what);
        if (spec->repeats && s->device->is_gpu)
            check_repeats(s, what, spec, state->prepared[i], &operands, &batch,
                          count * mr_float_size(op->dst.type));
        if (spec->parts[0].unfilled)
            check_size_only(s, what, outputs[i], count);
        else if (i != REFERENCE)
            compare_rows(s, what, outputs[i], outputs[REFERENCE], n_rows, op->dst.width,
                         linear_tolerance(op));
    }
}

static void check_product(trial *t, const linear_spec *spec, const operator_state *state)
{
    for (size_t i = 0; i < MR_COUNT(token_counts) && token_counts[i] <= state->limits.tokens; i++)
        check_product_at(t, spec, state, token_counts[i]);
}

void check_linear(trial *t)
{
    check_product(t, t->spec, t->state);
}

/* ---- Embedding ------------------------------------------------------------------------------- */

typedef struct embed_state {
    operator_state *embed, *head;
    linear_spec head_spec;
} embed_state;

void prepare_embed(trial *t)
{
    const embed_spec *spec = t->spec;
    embed_state *state = t->state = host_array(t, 1, sizeof *state);
    const mr_weight *table = random_weight(t, &spec->table, spec->columns);
    mr_op op = {.kind = MR_OP_EMBED,
                .name = t->name,
                .activation_type = spec->f16 ? MR_F16 : MR_BF16,
                .dst = {spec->columns, MR_F32},
                .embed = {table, spec->scale, spec->first_id, spec->n_ids}};
    state->embed = prepare_everywhere(t, &op, MOST_TOKENS);
    if (!spec->tied) return;
    state->head_spec =
        (linear_spec){.columns = spec->columns, .f16 = spec->f16, .norm = true, .logit_rows = true};
    state->head = prepare_product(t, &state->head_spec, (mr_linear_op){{table}, .n_parts = 1});
}

/* The first and last rows of the table, ids past it, others at random, and some by way of a slot.
 * For a rank's rows, also the ids on either side of each end. */
static step random_lookups(trial *t, int32_t n_tokens, const mr_embed_op *op)
{
    int32_t end = op->first_id + op->table->rows, vocabulary = op->n_ids ? op->n_ids : end;
    step st = make_plain_step(t, n_tokens);
    int32_t *tokens = host_array(t, n_tokens, sizeof *tokens);
    int32_t *slots = host_array(t, MAX_RUNS, sizeof *slots);
    for (int32_t i = 0; i < MAX_RUNS; i++) slots[i] = (int32_t)random_below(&t->seed, vocabulary);
    for (int32_t i = 0; i < n_tokens; i++)
        tokens[i] = i % 3 == 2 ? -1 - (int32_t)random_below(&t->seed, MAX_RUNS)
                               : (int32_t)random_below(&t->seed, vocabulary);
    tokens[n_tokens / 2] = 0;
    tokens[0] = vocabulary - 1;
    if (n_tokens > 3) tokens[3] = vocabulary, tokens[2] = -1, slots[0] = INT32_MAX;
    const int32_t edges[] = {MR_MAX(op->first_id - 1, 0), op->first_id, end - 1, end};
    if (op->n_ids && n_tokens >= 16) memcpy(tokens + 4, edges, sizeof edges);
    st.batch.tokens = tokens;
    st.batch.slots = slots;
    return st;
}

static void check_embed_at(trial *t, const operator_state *state, int32_t n_tokens)
{
    const mr_op *op = &state->op;
    step st = random_lookups(t, n_tokens, &op->embed);
    size_t count = (size_t)n_tokens * op->dst.width;
    /* A GPU may hold the table, or decode it, in the activation type. */
    tolerance allowed = {MR_F32, roundoff(op->activation_type)};
    char what[32];
    snprintf(what, sizeof what, "looking up %d tokens", n_tokens);

    const float *outputs[MAX_SIDES] = {0};
    for (int i = 0; i < t->n_sides; i++) {
        side *s = &t->sides[i];
        mr_batch batch = put_batch(s, &st, 0);
        mr_operands operands = {.dst = put(s, NULL, count * sizeof(float))};
        ON(s, run(s->device, state->prepared[i], &operands, &batch, &err));
        outputs[i] = fetch_floats(s, operands.dst, count, MR_F32, what);
        if (i != REFERENCE)
            compare_rows(s, what, outputs[i], outputs[REFERENCE], n_tokens, op->dst.width, allowed);
    }
}

void check_embed(trial *t)
{
    const embed_state *state = t->state;
    for (size_t i = 0; i < MR_COUNT(token_counts); i++)
        check_embed_at(t, state->embed, token_counts[i]);
    if (state->head) check_product(t, &state->head_spec, state->head);
}
