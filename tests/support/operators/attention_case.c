#include "attention_case.h"

#include <stdio.h>

const mr_limits attention_limits = {
    .tokens = 320, .sequences = MAX_RUNS, .logit_rows = MAX_RUNS, .context = 4352};

typedef struct attention_state {
    mr_op op, reading_op;
    mr_prepared *prepared[MAX_SIDES];
    mr_prepared *reading; /* on the reference, for a cache that another side wrote */
} attention_state;

static mr_rope random_rope(trial *t, const attention_spec *spec)
{
    if (spec->rope_width == NO_ROPE) return (mr_rope){0};
    int32_t width = spec->rope_width ? spec->rope_width : spec->head_size;
    float *frequencies = host_array(t, width / 2, sizeof *frequencies);
    for (int32_t j = 0; j < width / 2; j++) frequencies[j] = powf(1e4f, -2.0f * j / width);
    return (mr_rope){width, frequencies, random_between(t, 1, 1.15f), spec->rope_pairs_neighbours};
}

static const float *random_cache_scales(trial *t, int32_t n_kv_heads)
{
    float *scales = host_array(t, n_kv_heads, sizeof *scales);
    for (int32_t i = 0; i < n_kv_heads; i++) scales[i] = random_between(t, 0.006f, 0.05f);
    return scales;
}

static mr_cache_layout describe_cache(trial *t, const attention_spec *spec, mr_float_type narrow)
{
    mr_cache_layout cache = {.pool = spec->group,
                             .type = spec->fp8_cache ? MR_E4M3 : narrow,
                             .block_size = spec->block_size ? spec->block_size : 16};
    size_t layer_bytes =
        2 * mr_float_size(cache.type) * spec->n_kv_heads * cache.block_size * spec->head_size;
    cache.layer_offset = spec->first_page ? 0 : 272;
    cache.page_bytes = layer_bytes + 2 * cache.layer_offset;
    if (spec->fp8_cache) {
        cache.key_scales = random_cache_scales(t, spec->n_kv_heads);
        cache.value_scales = random_cache_scales(t, spec->n_kv_heads);
    }
    return cache;
}

mr_op describe_attention(trial *t, const attention_spec *spec)
{
    mr_float_type narrow = spec->f16 ? MR_F16 : MR_BF16;
    int32_t queries = spec->n_heads * spec->head_size, keys = spec->n_kv_heads * spec->head_size;
    int32_t key_column = spec->gated ? 2 * queries : queries;
    int32_t value_column = spec->values_are_keys ? key_column : key_column + keys;
    mr_attention_op attention = {
        .n_heads = spec->n_heads,
        .n_kv_heads = spec->n_kv_heads,
        .head_size = spec->head_size,
        .reads_only = spec->reads_only,
        .gates.function = spec->gated ? MR_GATE_SIGMOID : MR_GATE_NONE,
        .rope = random_rope(t, spec),
        /* Scores that spread by about 2 put most of the weight on a few keys, so each matters. */
        .scale = 1.7f / sqrtf((float)spec->head_size),
        .query_scaling = spec->query_scaling,
        .cap = spec->cap,
        .chunked = spec->chunked,
        .window = spec->window,
        .skips_first = spec->skips_first,
        .skips_own = spec->skips_own,
        .bidirectional = spec->bidirectional,
        .round_tokens = spec->round_tokens,
        .cache = describe_cache(t, spec, narrow),
    };
    int32_t pitch = spec->reads_only ? key_column : value_column + keys;
    if (spec->gates_apart.function) {
        attention.gates = spec->gates_apart, attention.gates.column = pitch;
        pitch += attention.gates.per_head ? MR_ROUND_UP(spec->n_heads, 8) : queries;
    }
    if (spec->norms) {
        attention.query_norm = (mr_rmsnorm){random_floats(t, spec->head_size, 1, 0.2f), 0.05f};
        attention.key_norm = (mr_rmsnorm){random_floats(t, spec->head_size, 1, 0.2f), 0.05f};
    }
    if (spec->value_norm)
        attention.value_norm = (mr_rmsnorm){random_floats(t, spec->head_size, 1, 0.2f), 0.1f};
    /* Some outweigh a thousand keys, so that counting one twice shows in a long context too. */
    if (spec->sinks) attention.sinks = random_floats(t, spec->n_heads, 4, 3);
    return (mr_op){.kind = MR_OP_ATTENTION,
                   .name = t->name,
                   .activation_type = narrow,
                   .src = {{pitch, narrow}, {.column = key_column}, {.column = value_column}},
                   .dst = {queries, narrow, 1},
                   .attention = attention};
}

void prepare_attention(trial *t)
{
    const attention_spec *spec = t->spec;
    attention_state *state = t->state = host_array(t, 1, sizeof *state);
    state->op = state->reading_op = describe_attention(t, spec);
    state->reading_op.attention.reads_only = true;
    for (int i = 0; i < t->n_sides; i++)
        state->prepared[i] = prepare_op(&t->sides[i], &state->op, &attention_limits);
    if (spec->fp8_cache && spec->n_heads)
        state->reading = prepare_op(&t->sides[REFERENCE], &state->reading_op, &attention_limits);
}

step make_attention_step(trial *t, const step_spec *spec, const mr_attention_op *op)
{
    step st = make_step(t, spec, op->cache.block_size, op->window, op->cache.pool);
    mr_batch *batch = &st.batch;
    if (batch->longest_run <= op->round_tokens &&
        batch->n_tokens == batch->n_sequences * batch->longest_run)
        batch->round.n_tokens = MR_MAX(batch->longest_run, 2);
    return st;
}

/* ---- The pool -------------------------------------------------------------------------------- */

static int32_t page_of(const mr_attention_op *op, const step *st, int32_t sequence,
                       int32_t position)
{
    int32_t first = st->batch.first_page[op->cache.pool][sequence];
    return st->batch.pages[first + position / op->cache.block_size];
}

/* `plane` counts the KV heads' keys, and then their values. */
static size_t slot_offset(const mr_attention_op *op, int32_t page, int32_t position, int32_t plane)
{
    const mr_cache_layout *cache = &op->cache;
    size_t slot = (size_t)plane * cache->block_size + position % cache->block_size;
    return page * cache->page_bytes + cache->layer_offset +
           slot * op->head_size * mr_float_size(cache->type);
}

static float plane_scale(const mr_attention_op *op, int32_t plane)
{
    if (op->cache.type != MR_E4M3) return 1;
    return plane < op->n_kv_heads ? op->cache.key_scales[plane]
                                  : op->cache.value_scales[plane - op->n_kv_heads];
}

uint8_t *random_pool(trial *t, const mr_attention_op *op, const step *st)
{
    const mr_batch *batch = &st->batch;
    uint8_t *pool = host_array(t, st->n_pages, op->cache.page_bytes);
    memset(pool, POISON, st->n_pages * op->cache.page_bytes);
    float *head = host_array(t, op->head_size, sizeof *head);
    for (int32_t s = 0; s < batch->n_sequences; s++) {
        int32_t start = batch->positions[batch->first_token[s]];
        int32_t last = batch->positions[batch->first_token[s + 1] - 1];
        int32_t begin = MR_MAX(mr_window_start(start, op->window), op->skips_first ? 1 : 0);
        int32_t end = !op->reads_only ? start : op->skips_own ? last : last + 1;
        for (int32_t position = begin; position < end; position++) {
            int32_t page = page_of(op, st, s, position);
            for (int32_t plane = 0; plane < 2 * op->n_kv_heads; plane++) {
                float reach = 1.8f / plane_scale(op, plane);
                for (int32_t i = 0; i < op->head_size; i++)
                    head[i] = random_between(t, -reach, reach);
                mr_narrow(pool + slot_offset(op, page, position, plane), op->cache.type, head,
                          op->head_size);
            }
        }
    }
    return pool;
}

/* Gives [tokens][planes][head_size] of what the step wrote, and leaves poison in its place. */
static float *take_written(trial *t, uint8_t *pool, const mr_attention_op *op, const step *st)
{
    const mr_batch *batch = &st->batch;
    int32_t planes = 2 * op->n_kv_heads;
    float *written = host_array(t, (size_t)batch->n_tokens * planes * op->head_size, sizeof(float));
    for (int32_t i = 0; i < batch->n_tokens * planes; i++) {
        int32_t position = batch->positions[i / planes];
        int32_t page = page_of(op, st, batch->sequences[i / planes], position);
        uint8_t *slot = pool + slot_offset(op, page, position, i % planes);
        mr_widen(written + (size_t)i * op->head_size, slot, op->cache.type, op->head_size);
        memset(slot, POISON, op->head_size * mr_float_size(op->cache.type));
    }
    return written;
}

/* ---- Running and comparing ------------------------------------------------------------------- */

typedef struct outcome {
    const float *output;
    uint8_t *pool;
} outcome;

static outcome attend(side *s, const mr_op *op, mr_prepared *prepared, const step *st,
                      const void *input, const uint8_t *pool)
{
    const attention_spec *spec = s->trial->spec;
    size_t size = mr_float_size(op->src[0].type), n_tokens = st->batch.n_tokens;
    size_t pool_bytes = st->n_pages * op->attention.cache.page_bytes;
    int32_t shift = s == &s->trial->sides[REFERENCE] ? 0 : spec->first_page;
    size_t distance = shift * op->attention.cache.page_bytes;
    char *pages = shift ? put_far(s, distance, pool, pool_bytes) : put(s, pool, pool_bytes);
    if (!pages) {
        print_message("the device has no room for a pool of %zu MB\n", distance >> 20);
        skip();
    }

    mr_batch batch = put_batch(s, st, shift);
    const char *rows = put(s, input, n_tokens * op->src[0].width * size);
    mr_operands operands = {.src = {rows},
                            .dst = put(s, NULL, n_tokens * op->dst.width * size),
                            .cache = pages - distance};
    if (!op->attention.reads_only) {
        operands.src[1] = rows + op->src[1].column * size;
        operands.src[2] = rows + op->src[2].column * size;
    }
    ON(s, run(s->device, prepared, &operands, &batch, &err));
    return (outcome){
        fetch_floats(s, operands.dst, n_tokens * op->dst.width, op->dst.type, "output"),
        fetch(s, pages, pool_bytes, "pool")};
}

static const char *label(char text[96], const step_spec *spec, const char *what)
{
    snprintf(text, 96, "%s: %s", spec->name, what);
    return text;
}

static void compare_outputs(trial *t, const step_spec *spec, const step *st, const void *input,
                            const outcome *outcomes)
{
    const attention_state *state = t->state;
    const mr_op *op = &state->op;
    /* Roundings of the queries and keys, each typically 0.42 of the largest, grow with the spread
     * of the scores; a GPU rounds the weights of the values too. */
    tolerance allowed = {op->dst.type, 3 * roundoff(op->activation_type)};
    size_t rows = st->batch.n_tokens, width = op->dst.width;
    char text[96];
    for (int i = TESTED; i < t->n_sides; i++) {
        /* One E4M3 key that rounds the other way would hide every error as small as we look for. */
        const float *expected = state->reading ? attend(&t->sides[REFERENCE], &state->reading_op,
                                                        state->reading, st, input, outcomes[i].pool)
                                                     .output
                                               : outcomes[REFERENCE].output;
        compare_rows(&t->sides[i], label(text, spec, "output"), outcomes[i].output, expected, rows,
                     width, allowed);
        /* The forms share their inputs, and differ only in how they round weights and add. */
        if (i > TESTED)
            compare_rows(&t->sides[i], label(text, spec, "output against auto's"),
                         outcomes[i].output, outcomes[TESTED].output, rows, width,
                         (tolerance){op->dst.type, roundoff(op->activation_type)});
    }
}

static void compare_pools(trial *t, const step_spec *spec, const step *st, const uint8_t *before,
                          const outcome *outcomes)
{
    const mr_op *op = &((const attention_state *)t->state)->op;
    const mr_attention_op *attention = &op->attention;
    /* A key may be rounded between its norm and its turn. */
    tolerance allowed = {attention->cache.type, roundoff(op->activation_type)};
    const float *written[MAX_SIDES] = {0};
    char text[96];
    for (int i = 0; i < t->n_sides; i++) {
        side *s = &t->sides[i];
        if (!attention->reads_only) written[i] = take_written(t, outcomes[i].pool, attention, st);
        if (written[i] && i != REFERENCE)
            compare_rows(s, label(text, spec, "cached heads, by token, keys first"), written[i],
                         written[REFERENCE], (size_t)st->batch.n_tokens * 2 * attention->n_kv_heads,
                         attention->head_size, allowed);
        compare_bytes(s, label(text, spec, "the rest of the pool"), outcomes[i].pool, before,
                      st->n_pages * attention->cache.page_bytes);
    }
}

static const void *random_input(trial *t, const mr_op *op, const step *st)
{
    size_t count = (size_t)st->batch.n_tokens * op->src[0].width;
    float size = op->attention.key_norm.weight ? 0.5f : 1;
    return narrowed(t, random_floats(t, count, 0, size), count, op->src[0].type);
}

void check_attention(trial *t)
{
    const attention_state *state = t->state;
    const mr_op *op = &state->op;
    const mr_attention_op *attention = &op->attention;
    for (const step_spec *spec = ((const attention_spec *)t->spec)->steps; spec->name; spec++) {
        step st = make_attention_step(t, spec, attention);
        const void *input = random_input(t, op, &st);
        const uint8_t *pool = random_pool(t, attention, &st);

        outcome *outcomes = host_array(t, t->n_sides, sizeof *outcomes);
        for (int i = 0; i < t->n_sides; i++)
            outcomes[i] = attend(&t->sides[i], op, state->prepared[i], &st, input, pool);
        if (attention->n_heads) compare_outputs(t, spec, &st, input, outcomes);
        compare_pools(t, spec, &st, pool, outcomes);
    }
}

/* The decode step of the last token of each run, in the same pages. */
static step last_tokens(trial *t, const step *round)
{
    const mr_batch *from = &round->batch;
    int32_t count = from->n_sequences;
    int32_t *numbers = host_array(t, count + 1, sizeof *numbers);
    int32_t *positions = host_array(t, count, sizeof *positions);
    for (int32_t s = 0; s < count; s++) {
        numbers[s + 1] = s + 1;
        positions[s] = from->positions[from->first_token[s + 1] - 1];
    }
    step st = *round;
    st.batch.n_tokens = st.batch.n_single = count, st.batch.longest_run = 1;
    st.batch.sequences = st.batch.first_token = numbers, st.batch.positions = positions;
    st.batch.round.n_tokens = 0;
    return st;
}

void check_rounds_change_no_bit(trial *t)
{
    const attention_state *state = t->state;
    const mr_op *op = &state->op;
    side *s = &t->sides[TESTED];
    size_t in_bytes = op->src[0].width * mr_float_size(op->src[0].type), width = op->dst.width;
    char text[96];
    for (const step_spec *spec = ((const attention_spec *)t->spec)->steps; spec->name; spec++) {
        step round = make_attention_step(t, spec, &op->attention), prompts = round;
        prompts.batch.round.n_tokens = 0;
        const char *input = random_input(t, op, &round);
        const uint8_t *pool = random_pool(t, &op->attention, &round);
        outcome verified = attend(s, op, state->prepared[TESTED], &round, input, pool);
        outcome prefilled = attend(s, op, state->prepared[TESTED], &prompts, input, pool);
        compare_bytes(s, label(text, spec, "against prefill"), verified.output, prefilled.output,
                      round.batch.n_tokens * width * sizeof(float));

        step singles = last_tokens(t, &round);
        const int32_t *ends = round.batch.first_token + 1;
        char *rows = host_array(t, singles.batch.n_tokens, in_bytes);
        for (int32_t i = 0; i < singles.batch.n_tokens; i++)
            memcpy(rows + i * in_bytes, input + (ends[i] - 1) * in_bytes, in_bytes);
        outcome decoded = attend(s, op, state->prepared[TESTED], &singles, rows, verified.pool);
        for (int32_t i = 0; i < singles.batch.n_tokens; i++)
            compare_bytes(s, label(text, spec, "against decode"),
                          verified.output + (ends[i] - 1) * width, decoded.output + i * width,
                          width * sizeof(float));
    }
}
