/* The operators that give logits to only a part of the vocabulary, against the CPU. */
#include <stdio.h>

#include "random_weight.h"

static const int32_t row_counts[] = {1, 5};
static const mr_limits limits = {5, 5, 5, 5};

typedef struct case_state {
    mr_op op;
    mr_prepared *prepared[MAX_SIDES];
} case_state;

static void prepare_everywhere(trial *t, mr_op op)
{
    case_state *state = t->state = host_array(t, 1, sizeof *state);
    state->op = op;
    state->op.name = t->name, state->op.activation_type = MR_BF16;
    for (int i = 0; i < t->n_sides; i++)
        state->prepared[i] = prepare_op(&t->sides[i], &state->op, &limits);
}

/* Returns the logits, with zeros in place of -infinity. `masked` says where those were. */
static const float *run_on(bool **masked, side *s, const float *const sources[2], int32_t n_rows,
                           const char *what)
{
    const case_state *state = s->trial->state;
    size_t count = (size_t)n_rows * state->op.dst.width;
    mr_operands operands = {.dst = put(s, NULL, count * sizeof(float))};
    for (int i = 0; i < 2 && sources[i]; i++)
        operands.src[i] = put(s, sources[i], sizeof(float) * n_rows * state->op.src[i].width);
    ON(s, run(s->device, state->prepared[s - s->trial->sides], &operands,
              &(mr_batch){.n_tokens = n_rows, .n_logit_rows = n_rows}, &err));
    float *logits = fetch_floats(s, operands.dst, count, MR_F32, what);
    *masked = host_array(s->trial, count, sizeof **masked);
    for (size_t i = 0; i < count; i++)
        if (((*masked)[i] = logits[i] == -INFINITY)) logits[i] = 0;
    return logits;
}

static void check_sides(trial *t, const float *const sources[2], int32_t n_rows, size_t n_allowed,
                        tolerance allowed)
{
    size_t width = ((const case_state *)t->state)->op.dst.width, count = n_rows * width, found = 0;
    char what[32], which[64];
    snprintf(what, sizeof what, "%d rows", n_rows);
    snprintf(which, sizeof which, "which logits of %d rows are -infinity", n_rows);
    bool *expected_mask, *mask;
    const float *expected = run_on(&expected_mask, &t->sides[REFERENCE], sources, n_rows, what);
    const float *ours = run_on(&mask, &t->sides[TESTED], sources, n_rows, what);
    for (size_t i = 0; i < count; i++) found += !mask[i];
    if (found != n_rows * n_allowed)
        complain(t, "%s: %zu tokens have logits, not %zu", what, found, n_rows * n_allowed);
    compare_bytes(&t->sides[TESTED], which, mask, expected_mask, count * sizeof *mask);
    compare_rows(&t->sides[TESTED], what, ours, expected, n_rows, width, allowed);
}

/* ---- Scatter --------------------------------------------------------------------------------- */

typedef struct scatter_spec {
    const char *name;
    int32_t reduced, vocabulary;
} scatter_spec;

static void prepare_scatter(trial *t)
{
    const scatter_spec *spec = t->spec;
    prepare_everywhere(t, (mr_op){MR_OP_SCATTER, .src = {{spec->reduced, MR_F32}},
                                  .dst = {spec->vocabulary, MR_F32},
                                  .scatter = {random_order(t, spec->vocabulary)}});
}

static void check_scatter(trial *t)
{
    const scatter_spec *spec = t->spec;
    for (size_t i = 0; i < MR_COUNT(row_counts); i++) {
        const float *sources[2] = {random_floats(t, (size_t)row_counts[i] * spec->reduced, 0, 3)};
        check_sides(t, sources, row_counts[i], spec->reduced, (tolerance){MR_F32, 0});
    }
}

/* ---- The head with centroids ----------------------------------------------------------------- */

typedef struct head_spec {
    const char *name;
    int32_t columns, n_clusters, top_k;
    weight_spec head;
} head_spec;

static void prepare_head(trial *t)
{
    const head_spec *spec = t->spec;
    mr_op op = {MR_OP_CENTROID_HEAD, .src = {{spec->columns, MR_F32}, {spec->n_clusters, MR_F32}},
                .dst = {spec->head.rows, MR_F32}, .centroid_head.top_k = spec->top_k};
    op.centroid_head.head = random_weight(t, &spec->head, spec->columns);
    op.centroid_head.norm = (mr_rmsnorm){random_floats(t, spec->columns, 1, 0.3f), 0.5f};
    op.centroid_head.tokens = random_order(t, spec->head.rows);
    prepare_everywhere(t, op);
}

/* Row 0 is ordinary. The others have many ties, some NaNs, only NaNs, and only -infinity. */
static const float *awkward_scores(trial *t, int32_t n_rows, int32_t n_clusters)
{
    float *scores = random_floats(t, (size_t)n_rows * n_clusters, 0, 1), *score = scores;
    for (int32_t row = 0; row < n_rows; row++)
        for (int32_t i = 0; i < n_clusters; i++, score++) {
            if (row == 1) *score = roundf(*score);
            if (row == 3 || (row == 2 && i % 101 == 3)) *score = i % 2 ? -NAN : NAN;
            if (row == 4) *score = -INFINITY;
        }
    return scores;
}

static void check_head(trial *t)
{
    const head_spec *spec = t->spec;
    size_t n_allowed = (size_t)spec->top_k * spec->head.rows / spec->n_clusters;
    for (size_t i = 0; i < MR_COUNT(row_counts); i++) {
        const float *sources[2] = {random_floats(t, (size_t)row_counts[i] * spec->columns, 0, 2)};
        sources[1] = awkward_scores(t, row_counts[i], spec->n_clusters);
        /* Nothing is narrowed, but the sums are taken in another order. */
        check_sides(t, sources, row_counts[i], n_allowed,
                    (tolerance){MR_F32, 64 * roundoff(MR_F32)});
    }
}

static const scatter_spec scatters[] = {
    {"scatter_llama", 32000, 128256},
    {"scatter_odd_sizes", 37, 1101},
};

static const head_spec heads[] = {
    {"centroids_bf16", 256, 2048, 32, FORMAT(BF16, 2048 * 16, .zero = 0)},
    {"centroids_e4m3_odd_sizes", 301, 37, 5, FP8_ROW(37 * 11)},
    {"centroids_uint4_permuted_all_chosen", 384, 6, 6, INT4(6 * 50, .permutation = true)},
};

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {
        {CASES(scatters), .prepare = prepare_scatter, .check = check_scatter},
        {CASES(heads), .prepare = prepare_head, .check = check_head},
    };
    return run_trials(argv, lists, MR_COUNT(lists));
}
