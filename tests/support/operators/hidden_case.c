#include "hidden_case.h"

#include <stdio.h>

static const mr_limits limits = {256, MAX_RUNS, 256, 1024};

static void *poisoned(trial *t, size_t size)
{
    return memset(host_array(t, size, 1), POISON, size);
}

static mr_float_type activation_type(mr_float_type type)
{
    return type == MR_F32 ? MR_BF16 : type;
}

/* ---- Concat ---------------------------------------------------------------------------------- */

typedef struct concat_state {
    mr_op op;
    int32_t width; /* of all parts */
    mr_prepared *prepared[MAX_SIDES];
} concat_state;

void prepare_concat(trial *t)
{
    const concat_spec *spec = t->spec;
    concat_state *state = t->state = host_array(t, 1, sizeof *state);
    mr_op *op = &state->op;
    *op = (mr_op){MR_OP_CONCAT, t->name, .activation_type = activation_type(spec->type)};
    for (int i = 0; i < MR_MAX_SRC; i++) {
        if (!spec->widths[i]) continue;
        state->width += op->concat.widths[i] = spec->widths[i];
        op->src[i] = (mr_view){.width = spec->widths[i] + spec->padding, .type = MR_F32};
        if (spec->norms[i]) /* with an epsilon that is large enough to be missed */
            op->concat.norms[i] = (mr_rmsnorm){random_floats(t, spec->widths[i], 1, 0.3f),
                                               random_between(t, 0.01f, 0.1f)};
    }
    op->dst = (mr_view){spec->column + state->width + 2 * spec->padding, spec->type,
                        .column = spec->column};
    for (int i = 0; i < t->n_sides; i++) state->prepared[i] = prepare_op(&t->sides[i], op, &limits);
}

static void norm_by_formula(float *y, const float *x, int32_t width, const mr_rmsnorm *norm)
{
    double squares = 0;
    for (int32_t c = 0; c < width; c++) squares += (double)x[c] * x[c];
    double root = sqrt(squares / width + norm->epsilon);
    for (int32_t c = 0; c < width; c++)
        y[c] = norm->weight ? (float)(x[c] / root * norm->weight[c]) : x[c];
}

static void check_concat_at(trial *t, size_t n_tokens)
{
    const concat_state *state = t->state;
    const mr_op *op = &state->op;
    size_t size = mr_float_size(op->dst.type), width = state->width, pitch = op->dst.width;
    float *sources[MR_MAX_SRC], *expected = host_array(t, n_tokens * width, sizeof *expected);
    for (int i = 0, column = 0; i < MR_MAX_SRC; column += op->concat.widths[i++]) {
        size_t from = op->src[i].width;
        sources[i] = host_array(t, n_tokens * from, sizeof(float));
        for (size_t token = 0; token < n_tokens; token++) {
            /* Rows differ in size, so that none can borrow another's norm. */
            const float *row = random_floats(t, from, 0, ldexpf(1, (int)(token + i) % 3 - 1));
            memcpy(sources[i] + token * from, row, from * sizeof *row);
            norm_by_formula(expected + token * width + column, row, op->concat.widths[i],
                            &op->concat.norms[i]);
        }
    }
    char what[32];
    snprintf(what, sizeof what, "%zu tokens", n_tokens);

    for (side *s = t->sides; s < t->sides + t->n_sides; s++) {
        size_t bytes = n_tokens * pitch * size;
        char *dst = put(s, NULL, bytes);
        mr_operands operands = {.dst = dst + op->dst.column * size};
        for (int i = 0; i < MR_MAX_SRC; i++)
            if (op->src[i].width)
                operands.src[i] = put(s, sources[i], n_tokens * op->src[i].width * sizeof(float));
        ON(s, run(s->device, state->prepared[s - t->sides], &operands,
                  &(mr_batch){.n_tokens = (int32_t)n_tokens}, &err));

        char *rest = fetch(s, dst, bytes, what);
        float *ours = host_array(t, n_tokens * width, sizeof *ours);
        for (size_t token = 0; token < n_tokens; token++) {
            char *row = rest + (token * pitch + op->dst.column) * size;
            mr_widen(ours + token * width, row, op->dst.type, width);
            memset(row, POISON, width * size);
        }
        /* Sums and roots differ in their last bits. */
        compare_rows(s, what, ours, expected, n_tokens, width,
                     (tolerance){op->dst.type, 16 * roundoff(MR_F32)});
        compare_bytes(s, "dst's other columns", rest, poisoned(t, bytes), bytes);
    }
}

void check_concat(trial *t)
{
    check_concat_at(t, 1);
    check_concat_at(t, 37);
}

/* ---- Shift ----------------------------------------------------------------------------------- */

enum { LOAD, STORE, LOAD_WITHOUT_SOURCE, N_SHIFTS };
enum { GROUP = 1, N_SEQUENCES = 4, CONTEXT = 96, LAYER_OFFSET = 48 };

/* The steps of four sequences. Each starts where the last ended, unless its comment says not. */
static const struct shift_step {
    step_spec step;
    bool is_round, has_no_source;
    int32_t accepted[N_SEQUENCES];
} story[] = {
    {.step = {"prompts", {{0, 1}, {0, 16}, {0, 45}, {0, 14}}}},
    {.step = {"a ragged step", {{1, 1}, {16, 1}, {45, 20}, {14, 1}}}},
    /* The runs of one token are done again. */
    {.step = {"undone", {{1, 1}, {16, 1}, {65, 1}, {14, 1}}}},
    {{"a round", {{2, 5}, {17, 5}, {66, 5}, {15, 5}}}, true, .accepted = {4, 0, 2, 1}},
    {{"a draft pass", {{7, 1}, {18, 1}, {69, 1}, {17, 1}}}, true, .has_no_source = true},
    {{"the next round", {{7, 5}, {18, 5}, {69, 5}, {17, 5}}}, true, .accepted = {0, 3, 4, 2}},
    /* The third goes back to the end of a page, at every block size, as after a prefix hit. */
    {.step = {"a prefix hit", {{8, 2}, {22, 1}, {48, 3}, {20, 1}}}},
};

typedef struct shift_state {
    mr_op ops[N_SHIFTS];
    mr_prepared *prepared[MAX_SIDES][N_SHIFTS];
} shift_state;

void prepare_shift(trial *t)
{
    const shift_spec *spec = t->spec;
    shift_state *state = t->state = host_array(t, 1, sizeof *state);
    size_t slice = mr_shift_slice_bytes(spec->width, spec->type);
    mr_cache_layout cache = {GROUP, spec->type, spec->block_size, LAYER_OFFSET + slice + 32,
                             .layer_offset = LAYER_OFFSET};
    for (int k = 0; k < N_SHIFTS; k++) {
        mr_op *op = &state->ops[k];
        *op = (mr_op){MR_OP_SHIFT, t->name, spec->type, .shift = {spec->width, k == STORE, cache}};
        if (k != LOAD_WITHOUT_SOURCE) op->src[0].width = spec->width + spec->padding;
        if (k != STORE) op->dst.width = spec->width + 2 * spec->padding;
        for (int i = 0; i < t->n_sides; i++)
            state->prepared[i][k] = prepare_op(&t->sides[i], op, &limits);
    }
}

/* One side's cache, and what it should hold. */
typedef struct history {
    side *side;
    step whole; /* every sequence at its full length, for the page tables */
    char *cache, *expected_cache;
    size_t cache_bytes;
    const float *states[N_SEQUENCES][CONTEXT]; /* of the positions that have been kept */
} history;

static void expect_load(float *expected, const history *h, const mr_batch *batch, const float *rows)
{
    trial *t = h->side->trial;
    const shift_spec *spec = t->spec;
    size_t width = spec->width;
    for (int32_t token = 0; token < batch->n_tokens; token++) {
        int32_t s = batch->sequences[token], position = batch->positions[token];
        float *to = expected + token * (width + 2 * (size_t)spec->padding);
        if (position == 0)
            memset(to, 0, width * sizeof *to);
        else if (token == batch->first_token[s])
            mr_widen(to, narrowed(t, h->states[s][position - 1], width, spec->type), spec->type,
                     width);
        else
            memcpy(to, rows + (token - 1) * (width + spec->padding), width * sizeof *to);
    }
}

static void expect_store(history *h, const struct shift_step *next, const mr_batch *batch,
                         const float *rows)
{
    const shift_state *state = h->side->trial->state;
    const mr_op *op = &state->ops[STORE];
    const mr_cache_layout *cache = &op->shift.cache;
    for (int32_t s = 0; s < N_SEQUENCES; s++) {
        run kept = next->step.runs[s];
        if (next->is_round) kept.n_tokens = 1 + next->accepted[s];
        for (int32_t i = 0; i < kept.n_tokens; i++)
            h->states[s][kept.start + i] =
                rows + (size_t)(batch->first_token[s] + i) * op->src[0].width;
        int32_t end = kept.start + kept.n_tokens;
        for (int32_t page = kept.start / cache->block_size; page * cache->block_size < end;
             page++) {
            int32_t last = MR_MIN((page + 1) * cache->block_size, end) - 1;
            size_t at = mr_batch_page(batch, GROUP, s, page) * cache->page_bytes + LAYER_OFFSET +
                        mr_float_size(cache->type) * (last % 2) * op->shift.width;
            mr_narrow(h->expected_cache + at, cache->type, h->states[s][last], op->shift.width);
        }
    }
}

static void check_shift_step(history *h, const struct shift_step *next)
{
    side *s = h->side;
    trial *t = s->trial;
    const shift_state *state = t->state;
    const mr_op *op = &state->ops[LOAD];
    mr_prepared *const *prepared = state->prepared[s - t->sides];
    step st = make_step(t, &next->step, op->shift.cache.block_size, 0, GROUP);
    st.batch.first_page[GROUP] = h->whole.batch.first_page[GROUP];
    st.batch.pages = h->whole.batch.pages, st.n_entries = h->whole.n_entries;
    mr_batch batch = put_batch(s, &st, 0);
    if (next->is_round)
        batch.round = (mr_round){5, .accepted = put(s, next->accepted, sizeof next->accepted)};

    size_t count = (size_t)batch.n_tokens * op->src[0].width;
    size_t dst_bytes = sizeof(float) * batch.n_tokens * op->dst.width;
    const float *rows = random_floats(t, count, 0, 1);
    const float *src = next->has_no_source ? NULL : put(s, rows, count * sizeof *rows);
    mr_operands operands = {.src = {src}, .dst = put(s, NULL, dst_bytes), .cache = h->cache};
    float *expected = poisoned(t, dst_bytes);
    expect_load(expected, h, &st.batch, rows);
    ON(s, run(s->device, prepared[src ? LOAD : LOAD_WITHOUT_SOURCE], &operands, &batch, &err));
    if (src) {
        expect_store(h, next, &st.batch, rows);
        ON(s, run(s->device, prepared[STORE], &(mr_operands){.src = {src}, .cache = h->cache},
                  &batch, &err));
    }
    char what[64];
    snprintf(what, sizeof what, "dst of %s", next->step.name);
    compare_bytes(s, what, fetch(s, operands.dst, dst_bytes, what), expected, dst_bytes);
    snprintf(what, sizeof what, "the cache after %s", next->step.name);
    compare_bytes(s, what, fetch(s, h->cache, h->cache_bytes, what), h->expected_cache,
                  h->cache_bytes);
}

void check_shift(trial *t)
{
    const shift_state *state = t->state;
    const mr_cache_layout *cache = &state->ops[LOAD].shift.cache;
    step_spec whole = {.runs = {{0, CONTEXT}, {0, CONTEXT}, {0, CONTEXT}, {0, CONTEXT}}};
    for (side *s = t->sides; s < t->sides + t->n_sides; s++) {
        history h = {s, .whole = make_step(t, &whole, cache->block_size, 0, GROUP)};
        h.cache_bytes = h.whole.n_pages * cache->page_bytes;
        h.cache = put(s, NULL, h.cache_bytes);
        h.expected_cache = poisoned(t, h.cache_bytes);
        for (size_t i = 0; i < MR_COUNT(story); i++) check_shift_step(&h, &story[i]);
    }
}
