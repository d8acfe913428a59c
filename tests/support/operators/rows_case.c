#include "rows_case.h"

#include <stdio.h>

/* Past 128 tokens, NVFP4's scales begin a second row of tiles. */
static const int32_t token_counts[] = {1, 2, 7, 33, 130};
static const mr_limits limits = {130, 130, 130, 130};

enum { PROLOGUE, QUANTIZER, FUSED, GEMM, N_OPS };

typedef struct rows_state {
    mr_op ops[N_OPS];
    mr_prepared *prepared[MAX_SIDES][N_OPS];
} rows_state;

void prepare_rows(trial *t)
{
    const rows_spec *spec = t->spec;
    rows_state *state = t->state = host_array(t, 1, sizeof *state);
    mr_op *ops = state->ops;
    mr_float_type narrow = spec->f16 ? MR_F16 : MR_BF16;
    mr_view input = {spec->columns * (1 + spec->side_by_side), spec->f32_input ? MR_F32 : narrow, 0,
                     0};
    mr_view row = {spec->columns, narrow, 1, 0};

    ops[PROLOGUE] = (mr_op){MR_OP_ROWS, t->name, narrow,
                            {input},    row,     .rows = {.gated = spec->gated, .glu = spec->glu}};
    if (spec->norm)
        ops[PROLOGUE].rows.norm = (mr_rmsnorm){random_floats(t, spec->columns, 1, 0.3f), 0.01f};
    if (spec->consumer.rows) {
        ops[FUSED] = ops[PROLOGUE];
        ops[FUSED].rows.quantizer = spec->consumer.input;
        ops[QUANTIZER] = (mr_op){MR_OP_ROWS, t->name, narrow,
                                 {row},      row,     .rows = {.quantizer = spec->consumer.input}};
        ops[GEMM] =
            (mr_op){MR_OP_LINEAR, t->name, narrow, {row}, .dst = {spec->consumer.rows, narrow, 2}};
        ops[GEMM].linear =
            (mr_linear_op){.parts = {random_weight(t, &spec->consumer, spec->columns)},
                           .n_parts = 1,
                           .prequantized = true};
    }
    for (int i = 0; i < t->n_sides; i++)
        for (int k = 0; k < (spec->consumer.rows ? N_OPS : 1); k++)
            state->prepared[i][k] = prepare_op(&t->sides[i], &ops[k], &limits);
}

/* An operator's arrays, on the host. */
typedef struct arrays {
    const void *values, *up, *scales;
    size_t value_bytes, scale_bytes;
} arrays;

static arrays output_sizes(const mr_op *op, size_t n_tokens)
{
    mr_input_scheme scheme = op->kind == MR_OP_ROWS ? op->rows.quantizer.scheme : MR_INPUT_16BIT;
    size_t bits = scheme == MR_INPUT_16BIT ? 16 : scheme == MR_INPUT_NVFP4 ? 4 : 8;
    return (arrays){.value_bytes = n_tokens * op->dst.width * bits / 8,
                    .scale_bytes = mr_row_scale_bytes(scheme, n_tokens, op->dst.width)};
}

static arrays apply(trial *t, int place, int which, const arrays *in, int32_t n_tokens)
{
    side *s = &t->sides[place];
    const rows_state *state = t->state;
    const mr_op *op = &state->ops[which];
    arrays out = output_sizes(op, n_tokens);
    const char *input = put(s, in->values, in->value_bytes);
    mr_operands operands = {.src = {input},
                            .src_scales = put(s, in->scales, in->scale_bytes),
                            .dst = put(s, NULL, out.value_bytes),
                            .dst_scales = put(s, NULL, out.scale_bytes)};
    if (op->kind == MR_OP_ROWS && op->rows.gated)
        operands.src[1] = in->up ? put(s, in->up, in->value_bytes)
                                 : input + op->dst.width * mr_float_size(op->src[0].type);
    ON(s, run(s->device, state->prepared[place][which], &operands,
              &(mr_batch){.n_tokens = n_tokens}, &err));
    out.values = fetch(s, operands.dst, out.value_bytes, "output");
    out.scales = fetch(s, operands.dst_scales, out.scale_bytes, "scales");
    return out;
}

static const void *random_rows(trial *t, const mr_view *value, int32_t n_tokens)
{
    size_t width = value->width, count = n_tokens * width;
    float *values = random_floats(t, count, 0, 1);
    for (size_t i = 0; i < count; i++) {
        values[i] = ldexpf(values[i], (int)(i / width % 4) - 1);
        /* A whole row and a block of zeros, whose scales must not be divided by. */
        if (i / width == 5 || (i / width == 1 && i % width < MR_NVFP4_BLOCK)) values[i] = 0;
    }
    return narrowed(t, values, count, value->type);
}

static void compare_values(trial *t, int which, const char *step, const arrays *in,
                           int32_t n_tokens, double noise)
{
    const mr_view *output = &((const rows_state *)t->state)->ops[which].dst;
    size_t count = (size_t)n_tokens * output->width;
    const float *results[2];
    for (int i = REFERENCE; i <= TESTED; i++)
        results[i] = widened(t, apply(t, i, which, in, n_tokens).values, count, output->type);
    char what[96];
    snprintf(what, sizeof what, "%d tokens: %s", n_tokens, step);
    compare_rows(&t->sides[TESTED], what, results[TESTED], results[REFERENCE], n_tokens,
                 output->width, (tolerance){output->type, noise});
}

static void compare_codes(side *s, const char *step, const arrays *ours, const arrays *expected,
                          int32_t n_tokens)
{
    char what[96];
    snprintf(what, sizeof what, "%d tokens: codes of %s", n_tokens, step);
    compare_bytes(s, what, ours->values, expected->values, ours->value_bytes);
    snprintf(what, sizeof what, "%d tokens: scales of %s", n_tokens, step);
    compare_bytes(s, what, ours->scales, expected->scales, ours->scale_bytes);
}

static void check_rows_at(trial *t, int32_t n_tokens)
{
    const rows_spec *spec = t->spec;
    const mr_op *op = &((const rows_state *)t->state)->ops[PROLOGUE];
    arrays input = {.values = random_rows(t, &op->src[0], n_tokens),
                    .value_bytes = mr_float_size(op->src[0].type) * n_tokens * op->src[0].width};
    if (spec->gated && !spec->side_by_side) input.up = random_rows(t, &op->src[0], n_tokens);
    /* Only the result is rounded, but exponentials and roots differ in their last bits. */
    compare_values(t, PROLOGUE, "norm or gate", &input, n_tokens, 1e-5);
    if (!spec->consumer.rows) return;

    side *tested = &t->sides[TESTED];
    arrays rounded = apply(t, TESTED, PROLOGUE, &input, n_tokens);
    arrays separate = apply(t, TESTED, QUANTIZER, &rounded, n_tokens);
    arrays expected = apply(t, REFERENCE, QUANTIZER, &rounded, n_tokens);
    arrays fused = apply(t, TESTED, FUSED, &input, n_tokens);
    compare_codes(tested, "the quantiser against the CPU's", &separate, &expected, n_tokens);
    compare_codes(tested, "the fused operator against the pair", &fused, &separate, n_tokens);
    /* As for any linear. */
    compare_values(t, GEMM, "GEMM", &expected, n_tokens, 1.5 * roundoff(op->activation_type));
}

void check_rows(trial *t)
{
    for (size_t i = 0; i < MR_COUNT(token_counts); i++) check_rows_at(t, token_counts[i]);
}
