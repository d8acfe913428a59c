/* What one process can check of the collectives: an unconnected device, against the CPU's.
 * test_cuda_collectives.py has the ranks. */
#include <stdio.h>

#include "trial.h"

enum { MAX_ROWS = 33 };

typedef struct gather_spec {
    const char *name;
    mr_float_type type;
    int32_t n_ranks, own; /* `own` is the rank that the device stands for */
    int32_t starts[9];
} gather_spec;

typedef struct case_state {
    mr_op gather;
    mr_prepared *prepared[MR_RECEIVE + 1][MAX_SIDES];
} case_state;

static void prepare_all(trial *t)
{
    const gather_spec *spec = t->spec;
    case_state *state = t->state = host_array(t, 1, sizeof *state);
    int32_t width = spec->starts[spec->own + 1] - spec->starts[spec->own];
    state->gather = (mr_op){MR_OP_COLLECTIVE,
                            t->name,
                            MR_BF16,
                            .src = {{width, spec->type}},
                            .dst = {spec->starts[spec->n_ranks], spec->type},
                            .collective = {MR_ALL_GATHER, true, spec->n_ranks, spec->starts}};
    for (mr_collective kind = MR_ALL_REDUCE; kind <= MR_RECEIVE; kind++) {
        mr_op op = state->gather;
        op.collective.kind = kind;
        if (kind == MR_ALL_REDUCE) op.dst = (mr_view){.width = op.dst.width / 2};
        for (int i = 0; i < t->n_sides; i++)
            state->prepared[kind][i] =
                prepare_op(&t->sides[i], &op, &(mr_limits){MAX_ROWS, 1, MAX_ROWS, 1});
    }
}

/* All four run on one dst, and only the gather may write to it: its rows, and not the one after. */
static const void *run_on(side *s, const void *rows, int32_t n_rows, size_t size, const char *what)
{
    const case_state *state = s->trial->state;
    const mr_view *src = &state->gather.src[0];
    mr_operands operands = {
        .src = {put(s, rows, mr_float_size(src->type) * src->width * (n_rows + 1))},
        .dst = put(s, NULL, size)};
    const mr_collective order[] = {MR_ALL_GATHER, MR_ALL_REDUCE, MR_SEND, MR_RECEIVE};
    for (size_t i = 0; i < MR_COUNT(order); i++)
        ON(s, run(s->device, state->prepared[order[i]][s - s->trial->sides], &operands,
                  &(mr_batch){.n_tokens = 1, .n_logit_rows = n_rows}, &err));
    return fetch(s, operands.dst, size, what);
}

static void check_all(trial *t)
{
    static const int32_t row_counts[] = {0, 1, 2, MAX_ROWS};
    const mr_op *op = &((const case_state *)t->state)->gather;
    for (size_t i = 0; i < MR_COUNT(row_counts); i++) {
        size_t held = row_counts[i] + 1, count = held * op->src[0].width;
        size_t size = held * op->dst.width * mr_float_size(op->dst.type);
        const void *rows = narrowed(t, random_floats(t, count, 0, 3), count, op->dst.type);
        char what[32];
        snprintf(what, sizeof what, "%d rows", row_counts[i]);
        const void *expected = run_on(&t->sides[REFERENCE], rows, row_counts[i], size, what);
        const void *ours = run_on(&t->sides[TESTED], rows, row_counts[i], size, what);
        compare_bytes(&t->sides[TESTED], what, ours, expected, size);
    }
}

static const gather_spec gathers[] = {
    {"gather_llama_logits", MR_F32, 2, 0, {0, 64128, 128256}},
    {"gather_eight_unequal",
     MR_F32,
     8,
     7,
     {0, 4160, 8320, 12480, 16640, 20800, 24896, 28992, 33088}},
    {"gather_odd_vocabulary", MR_F32, 3, 0, {0, 16768, 33536, 50257}},
    {"gather_pairs", MR_F32, 2, 1, {0, 2050, 2056}},
    {"gather_bf16", MR_BF16, 4, 2, {0, 1024, 2048, 3072, 4096}},
    {"gather_f16_odd", MR_F16, 3, 1, {0, 1, 1028, 3101}},
    {"gather_one_rank", MR_BF16, 1, 0, {0, 1030}},
};

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {{CASES(gathers), .prepare = prepare_all, .check = check_all}};
    return run_trials(argv, lists, MR_COUNT(lists));
}
