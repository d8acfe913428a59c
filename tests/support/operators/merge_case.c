#include "merge_case.h"

#include <stdio.h>

static const int32_t token_counts[] = {1, 3, 40};
static const mr_limits limits = {40, 40, 40, 40};

typedef struct merge_state {
    mr_op op;
    mr_prepared *prepared[MAX_SIDES];
} merge_state;

/* Each has its own epsilon, large enough to be missed. */
static mr_rmsnorm random_norm(trial *t, bool wanted, int32_t columns)
{
    if (!wanted) return (mr_rmsnorm){0};
    const float *weight = random_floats(t, columns, 1, 0.3f);
    return (mr_rmsnorm){weight, random_between(t, 0.01f, 0.1f)};
}

void prepare_merge(trial *t)
{
    const merge_spec *spec = t->spec;
    merge_state *state = t->state = host_array(t, 1, sizeof *state);
    mr_view branch = {.width = spec->columns + spec->padding,
                      .type = spec->narrow_branches ? MR_BF16 : MR_F32};
    state->op = (mr_op){.kind = MR_OP_MERGE,
                        .name = t->name,
                        .activation_type = MR_BF16,
                        .src = {branch},
                        .dst = {spec->columns, MR_F32},
                        .merge = {.scale = random_between(t, 0.5f, 2), .replaces = spec->replaces}};
    if (spec->second) state->op.src[1] = branch;
    state->op.merge.input_norm = random_norm(t, spec->input_norm, spec->columns);
    state->op.merge.second_norm = random_norm(t, spec->second_norm, spec->columns);
    state->op.merge.sum_norm = random_norm(t, spec->sum_norm, spec->columns);
    for (int i = 0; i < t->n_sides; i++)
        state->prepared[i] = prepare_op(&t->sides[i], &state->op, &limits);
}

/* Tokens differ in size, so that none can borrow another's norm. */
static const void *random_rows(trial *t, const mr_view *value, size_t n_tokens)
{
    size_t count = n_tokens * value->width;
    float *values = random_floats(t, count, 0, 1);
    for (size_t i = 0; i < count; i++)
        values[i] = ldexpf(values[i], (int)(i / value->width % 4) - 2);
    return narrowed(t, values, count, value->type);
}

static void check_merge_at(trial *t, int32_t n_tokens)
{
    const merge_spec *spec = t->spec;
    const merge_state *state = t->state;
    const mr_op *op = &state->op;
    size_t count = (size_t)n_tokens * spec->columns;
    size_t branch_bytes = mr_float_size(op->src[0].type) * n_tokens * op->src[0].width;
    const void *input = random_rows(t, &op->src[0], n_tokens);
    const void *second = random_rows(t, &op->src[0], n_tokens);
    const void *before =
        spec->replaces && !spec->in_place ? NULL : random_rows(t, &op->dst, n_tokens);
    char what[32];
    snprintf(what, sizeof what, "%d tokens", n_tokens);

    const float *outputs[MAX_SIDES] = {0};
    for (int i = 0; i < t->n_sides; i++) {
        side *s = &t->sides[i];
        mr_operands operands = {.dst = put(s, before, count * sizeof(float))};
        operands.src[0] = spec->in_place ? operands.dst : put(s, input, branch_bytes);
        if (spec->second) operands.src[1] = put(s, second, branch_bytes);
        ON(s,
           run(s->device, state->prepared[i], &operands, &(mr_batch){.n_tokens = n_tokens}, &err));
        outputs[i] = fetch_floats(s, operands.dst, count, MR_F32, what);
        /* Nothing is narrowed, but sums and roots differ in their last bits. */
        if (i != REFERENCE)
            compare_rows(s, what, outputs[i], outputs[REFERENCE], n_tokens, spec->columns,
                         (tolerance){MR_F32, 16 * roundoff(MR_F32)});
    }
}

void check_merge(trial *t)
{
    for (size_t i = 0; i < MR_COUNT(token_counts); i++) check_merge_at(t, token_counts[i]);
}
