/* The indexer and block-sparse attention against the CPU, each by itself: attention is given its
 * choice of blocks, so that a near tie between them cannot show as an error there. */
#include "attention_case.h"

typedef struct op_state {
    mr_op op;
    mr_prepared *prepared[MAX_SIDES];
} op_state;

static void prepare_on_all(trial *t, mr_op op, const mr_limits *limits)
{
    op_state *state = t->state = host_array(t, 1, sizeof *state);
    state->op = op;
    for (int i = 0; i < t->n_sides; i++)
        state->prepared[i] = prepare_op(&t->sides[i], &state->op, limits);
}

static int32_t count_blocks(mr_sparsity sparsity, const step *st, int32_t token)
{
    return (st->batch.positions[token] + 1) / sparsity.block_tokens;
}

/* A step whose runs all have this length is a round. */
enum { ROUND_TOKENS = 3 };

static step make_sparse_step(trial *t, const step_spec *spec, int32_t block_size)
{
    step st = make_step(t, spec, block_size, 0, 0);
    if (st.batch.longest_run == ROUND_TOKENS) st.batch.round.n_tokens = ROUND_TOKENS;
    return st;
}

// clang-format off
/* With 512 blocks of 4, position 2,051 is the first that chooses. */
static const step_spec long_steps[] = {
    {"decode", {{4350, 1}}},
    {"decode at the limit", {{2050, 1}, {2051, 1}, {0, 1}}},
    {"round", {{2049, 3}, {3001, 3}}},
    {"short prompt", {{2054, 1}, {5, 19}}},
    {"prompt across the limit", {{2045, 11}, {2, 2}}},
    {NULL},
};

static const step_spec short_steps[] = {
    {"decode", {{299, 1}, {0, 1}, {14, 1}, {15, 1}, {16, 1}, {130, 1}}},
    {"round", {{13, 3}, {1, 3}, {200, 3}}},
    {"short prompt", {{40, 1}, {0, 9}}},
    {"prompts", {{77, 1}, {0, 45}, {250, 2}, {21, 40}, {99, 1}}},
    {NULL},
};

static const step_spec longest_steps[] = {
    {"decode", {{32002, 1}, {9000, 1}}},
    {"more tokens than the scratch has scores for", {{32700, 2}, {1800, 270}}},
    {NULL},
};
// clang-format on

/* ---- The indexer ----------------------------------------------------------------------------- */

typedef struct indexer_spec {
    const char *name;
    int32_t n_heads, head_size, rope_width, block_size;
    mr_sparsity sparsity;
    mr_float_type type;
    const step_spec *steps;
    int32_t distinct_keys; /* if not 0, the cached ones repeat, and so their scores tie */
} indexer_spec;

static void prepare_indexer(trial *t)
{
    enum { OTHER_LAYERS = 272, PADDING = 8 };
    static const mr_limits limits = {320, MAX_RUNS, MAX_RUNS, .context = 32768};
    const indexer_spec *spec = t->spec;
    float *frequencies = host_array(t, spec->rope_width / 2, sizeof *frequencies);
    for (int32_t j = 0; j < spec->rope_width / 2; j++)
        frequencies[j] = powf(1e4f, -2.0f * (float)j / (float)spec->rope_width);
    mr_indexer_op op = {spec->n_heads, spec->head_size, spec->sparsity,
                        .rope = {spec->rope_width, frequencies, .gain = 1.1f},
                        .cache = {0, spec->type, spec->block_size, .layer_offset = OTHER_LAYERS}};
    op.query_norm = (mr_rmsnorm){random_floats(t, op.head_size, 1, 0.3f), 0.05f};
    op.key_norm = (mr_rmsnorm){random_floats(t, op.head_size, 1, 0.3f), 0.1f};
    op.cache.page_bytes =
        2 * ((size_t)mr_indexer_page_keys(&op, spec->block_size) * op.head_size + OTHER_LAYERS);
    prepare_on_all(t,
                   (mr_op){MR_OP_INDEXER, t->name, spec->type,
                           .src = {{(op.n_heads + 1) * op.head_size + PADDING, spec->type}},
                           .dst = {2 * op.sparsity.top_k + PADDING, spec->type}, .indexer = op},
                   &limits);
}

static uint8_t *key_in(uint8_t *pool, const mr_indexer_op *op, const step *st, int32_t sequence,
                       int32_t position, bool pooled)
{
    int32_t size = op->cache.block_size, unit = op->sparsity.block_tokens;
    size_t row = pooled ? position % size / unit : size / unit + position % size;
    return pool + mr_batch_page(&st->batch, 0, sequence, position / size) * op->cache.page_bytes +
           op->cache.layer_offset + 2 * row * op->head_size;
}

/* It has the pooled keys of the complete blocks and the raw keys of the open one; else poison. */
static uint8_t *random_keys(trial *t, const mr_indexer_op *op, const step *st)
{
    const indexer_spec *spec = t->spec;
    uint8_t *pool = host_array(t, st->n_pages, op->cache.page_bytes);
    memset(pool, POISON, st->n_pages * op->cache.page_bytes);
    float *key = host_array(t, op->head_size, sizeof *key);
    for (int32_t s = 0, unit = op->sparsity.block_tokens; s < st->batch.n_sequences; s++) {
        int32_t start = st->batch.positions[st->batch.first_token[s]], open = start / unit * unit;
        for (int32_t position = 0; position < start; position += position < open ? unit : 1) {
            uint64_t own =
                random_below(&t->seed, spec->distinct_keys ? spec->distinct_keys : 1 << 30);
            for (int32_t c = 0; c < op->head_size; c++) key[c] = random_normal(&own);
            mr_narrow(key_in(pool, op, st, s, position, position < open), op->cache.type, key,
                      op->head_size);
        }
    }
    return pool;
}

/* Pooled keys may differ by a rounding, and all other bytes not at all. */
static void compare_keys(trial *t, const char *what, const step *st, uint8_t *const *pools)
{
    const mr_indexer_op *op = &((const op_state *)t->state)->op.indexer;
    for (int32_t token = 0; token < st->batch.n_tokens; token++) {
        int32_t position = st->batch.positions[token];
        if ((position + 1) % op->sparsity.block_tokens) continue;
        const float *keys[2];
        for (int i = REFERENCE; i <= TESTED; i++) {
            uint8_t *key = key_in(pools[i], op, st, st->batch.sequences[token], position, true);
            keys[i] = widened(t, key, op->head_size, op->cache.type);
            memset(key, 0, 2 * (size_t)op->head_size);
        }
        compare_rows(&t->sides[TESTED], what, keys[TESTED], keys[REFERENCE], 1, op->head_size,
                     (tolerance){op->cache.type, 64 * roundoff(MR_F32)});
    }
    compare_bytes(&t->sides[TESTED], what, pools[TESTED], pools[REFERENCE],
                  st->n_pages * op->cache.page_bytes);
}

/* How many of our blocks the reference lacks; all of them, unless ours rise. */
static int32_t count_strays(const int32_t *ours, const int32_t *reference, int32_t count)
{
    int32_t strays = 0;
    for (int32_t i = 0, j = 0; i < count; i++) {
        if (ours[i] <= (i ? ours[i - 1] : -1)) return count;
        while (j < count - 1 && reference[j] < ours[i]) j++;
        strays += reference[j] != ours[i];
    }
    return strays;
}

/* Now and then an element of a query or key rounds the other way, which can swap the last block
 * chosen with the next. So one token in a step, and one more in every 32, may have one stray. */
static void compare_choices(trial *t, const char *what, const step *st, int32_t *const *chosen)
{
    const mr_op *op = &((const op_state *)t->state)->op;
    int32_t pitch = op->dst.width / 2, top_k = op->indexer.sparsity.top_k, swaps = 0;
    for (int32_t token = 0; token < st->batch.n_tokens; token++) {
        const int32_t *ours = chosen[TESTED] + (size_t)token * pitch,
                      *reference = chosen[REFERENCE] + (size_t)token * pitch;
        int32_t n_blocks = count_blocks(op->indexer.sparsity, st, token);
        int32_t written = n_blocks > top_k ? top_k : 0;
        int32_t strays = count_strays(ours, reference, written);
        if (strays > 1 || (written && ours[written - 1] >= n_blocks))
            complain(t, "%s: token %d chose %d wrong blocks", what, token, strays);
        swaps += strays;
        compare_bytes(&t->sides[TESTED], what, ours + written, reference + written,
                      (pitch - written) * sizeof *ours);
    }
    if (swaps > 1 + st->batch.n_tokens / 32) complain(t, "%s: %d blocks differ", what, swaps);
}

static void check_indexer(trial *t)
{
    const indexer_spec *spec = t->spec;
    const op_state *state = t->state;
    const mr_op *op = &state->op;
    for (const step_spec *now = spec->steps; now->name; now++) {
        step st = make_sparse_step(t, now, spec->block_size);
        size_t n_inputs = (size_t)st.batch.n_tokens * op->src[0].width;
        size_t pool_bytes = st.n_pages * op->indexer.cache.page_bytes;
        size_t chosen_bytes = 2 * (size_t)st.batch.n_tokens * op->dst.width;
        const void *input = narrowed(t, random_floats(t, n_inputs, 0, 1), n_inputs, spec->type);
        const uint8_t *before = random_keys(t, &op->indexer, &st);
        uint8_t *pools[2];
        int32_t *chosen[2];
        for (int i = REFERENCE; i <= TESTED; i++) {
            side *s = &t->sides[i];
            mr_batch batch = put_batch(s, &st, 0);
            mr_operands operands = {{put(s, input, 2 * n_inputs)},
                                    put(s, NULL, chosen_bytes),
                                    .cache = put(s, before, pool_bytes)};
            ON(s, run(s->device, state->prepared[i], &operands, &batch, &err));
            pools[i] = fetch(s, operands.cache, pool_bytes, now->name);
            chosen[i] = fetch(s, operands.dst, chosen_bytes, now->name);
        }
        compare_keys(t, now->name, &st, pools);
        compare_choices(t, now->name, &st, chosen);
    }
}

/* ---- Attention ------------------------------------------------------------------------------- */

typedef struct sparse_spec {
    attention_spec attention;
    mr_sparsity sparsity;
} sparse_spec;

static void prepare_sparse(trial *t)
{
    const sparse_spec *spec = t->spec;
    mr_op op = describe_attention(t, &spec->attention);
    op.attention.sparsity = spec->sparsity;
    op.attention.sparsity.column = op.src[0].width;
    op.src[0].width += MR_ROUND_UP(2 * spec->sparsity.top_k, 8);
    prepare_on_all(t, op, &attention_limits);
}

/* A token that chooses no blocks has random bits in their place. */
static const void *random_rows(trial *t, const mr_op *op, const step *st)
{
    mr_sparsity sparsity = op->attention.sparsity;
    size_t pitch = op->src[0].width, count = st->batch.n_tokens * pitch;
    uint16_t *rows = narrowed(t, random_floats(t, count, 0, 1), count, op->src[0].type);
    for (int32_t token = 0; token < st->batch.n_tokens; token++) {
        int32_t n_blocks = count_blocks(sparsity, st, token);
        if (n_blocks > sparsity.top_k)
            memcpy(rows + token * pitch + sparsity.column, random_order(t, n_blocks),
                   sparsity.top_k * sizeof(int32_t));
    }
    return rows;
}

static void check_sparse(trial *t)
{
    const sparse_spec *spec = t->spec;
    const op_state *state = t->state;
    const mr_op *op = &state->op;
    for (const step_spec *now = spec->attention.steps; now->name; now++) {
        step st = make_sparse_step(t, now, op->attention.cache.block_size);
        size_t n_tokens = st.batch.n_tokens, count = n_tokens * op->dst.width;
        size_t pool_bytes = st.n_pages * op->attention.cache.page_bytes;
        const void *input = random_rows(t, op, &st), *pool = random_pool(t, &op->attention, &st);
        const float *outputs[2];
        for (int i = REFERENCE; i <= TESTED; i++) {
            side *s = &t->sides[i];
            mr_batch batch = put_batch(s, &st, 0);
            const uint16_t *rows = put(s, input, 2 * n_tokens * op->src[0].width);
            mr_operands operands = {{rows, rows + op->src[1].column, rows + op->src[2].column},
                                    put(s, NULL, 2 * count),
                                    .cache = put(s, pool, pool_bytes)};
            ON(s, run(s->device, state->prepared[i], &operands, &batch, &err));
            outputs[i] = fetch_floats(s, operands.dst, count, op->dst.type, now->name);
            fetch(s, operands.cache, pool_bytes, now->name);
        }
        /* As for dense attention. */
        compare_rows(&t->sides[TESTED], now->name, outputs[TESTED], outputs[REFERENCE], n_tokens,
                     op->dst.width, (tolerance){op->dst.type, 3 * roundoff(op->activation_type)});
    }
}

/* The first of each list has Qwen3.8-Flash-Next's shape. An FP8 cache gets keys as they are, so
 * that both sides round them alike. */
// clang-format off
static const indexer_spec indexers[] = {
    {"indexer", 4, 128, 64, 16, {4, 512, 0}, MR_BF16, long_steps, 0},
    {"indexer_longest", 4, 128, 64, 16, {4, 512, 0}, MR_BF16, longest_steps, 0},
    {"indexer_ties", 4, 128, 64, 16, {4, 512, 0}, MR_BF16, long_steps, 5},
    {"indexer_16_heads_of_256", 16, 256, 64, 32, {4, 3, 0}, MR_BF16, short_steps, 0},
    {"indexer_small_f16", 1, 32, 16, 6, {3, 5, 0}, MR_F16, short_steps, 0},
};

static const sparse_spec sparse_cases[] = {
    {{"sparse", 24, 2, 256, .norms = true, .gated = true, .rope_width = 64, .steps = long_steps},
     {4, 512, 0}},
    {{"sparse_18_heads_f16", 18, 1, 64, .f16 = true, .block_size = 6, .steps = short_steps},
     {3, 50, 0}},
    {{"sparse_fp8_cache", 6, 2, 128, .fp8_cache = true, .rope_width = NO_ROPE, .steps = short_steps},
     {4, 3, 0}},
};
// clang-format on

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {
        {CASES(indexers), .prepare = prepare_indexer, .check = check_indexer},
        {CASES(sparse_cases), .prepare = prepare_sparse, .check = check_sparse},
    };
    return run_trials(argv, lists, MR_COUNT(lists));
}
