#include "latent_case.h"

#include <stdio.h>

#include "random_weight.h"

typedef struct latent_state {
    mr_op op;
    mr_prepared *prepared[MAX_SIDES];
} latent_state;

static const mr_op *op_of(const trial *t)
{
    return &((const latent_state *)t->state)->op;
}

/* ---- The operator ---------------------------------------------------------------------------- */

static mr_rope random_rope(trial *t, int32_t width, bool pairs_neighbours)
{
    float *frequencies = host_array(t, width / 2, sizeof *frequencies);
    for (int32_t j = 0; j < width / 2; j++) frequencies[j] = powf(1e4f, -2.0f * j / width);
    return (mr_rope){width, frequencies, random_between(t, 1, 1.15f), pairs_neighbours};
}

/* Both sources lie within wider rows, and the pages hold other layers too. */
static mr_op describe_latent(trial *t, const latent_spec *spec)
{
    static const mr_code CODES[] = {
        [MR_F32] = MR_CODE_F32, [MR_BF16] = MR_CODE_BF16, [MR_F16] = MR_CODE_F16};
    int32_t head_size = spec->plain_size + spec->rope_width, width = spec->rank + spec->rope_width;
    mr_cache_layout cache = {.pool = 1,
                             .type = spec->type,
                             .block_size = spec->block_size ? spec->block_size : 16,
                             .layer_offset = 272};
    cache.page_bytes = MR_ROUND_UP(mr_float_size(cache.type) * cache.block_size * width, 16) +
                       2 * cache.layer_offset;
    mr_latent_attention_op op = {
        .n_heads = spec->n_heads,
        .rank = spec->rank,
        .plain_size = spec->plain_size,
        .value_size = spec->value_size,
        .latent_norm = {random_floats(t, spec->rank, 1, 0.2f), 0.05f},
        .rope = random_rope(t, spec->rope_width, !spec->rotate_half),
        .query_scaling = {spec->query_scaling ? 0.1f : 0, 23, 1},
        /* Scores that spread by about 2 put most of the weight on a few keys, so each matters. */
        .scale = (spec->query_scaling ? 1.3f : 1.7f) / sqrtf((float)head_size),
        .skips_first = spec->skips_first,
        .cache = cache,
    };
    weight_spec weight = {spec->n_heads * (spec->plain_size + spec->value_size),
                          .code = CODES[spec->type]};
    if (spec->n_heads) op.up_projection = random_weight(t, &weight, spec->rank);
    return (mr_op){MR_OP_LATENT_ATTENTION,
                   t->name,
                   spec->type,
                   .src = {{width + 24, spec->type},
                           {spec->n_heads ? spec->n_heads * head_size + 8 : 0, .type = spec->type}},
                   .dst = {spec->n_heads * spec->value_size, .type = spec->type},
                   .latent_attention = op};
}

/* No more than the steps need, so that a back end which takes too little scratch overruns it. */
static mr_limits limits_of(const step_spec *steps)
{
    mr_limits limits = {0};
    for (const step_spec *spec = steps; spec->name; spec++) {
        int32_t n_tokens = 0, n = 0;
        for (; n < MAX_RUNS && spec->runs[n].n_tokens; n++) {
            n_tokens += spec->runs[n].n_tokens;
            limits.context = MR_MAX(limits.context, spec->runs[n].start + spec->runs[n].n_tokens);
        }
        limits.tokens = MR_MAX(limits.tokens, n_tokens);
        limits.sequences = MR_MAX(limits.sequences, n);
    }
    return limits;
}

void prepare_latent(trial *t)
{
    const latent_spec *spec = t->spec;
    latent_state *state = t->state = host_array(t, 1, sizeof *state);
    state->op = describe_latent(t, spec);
    mr_limits limits = limits_of(spec->steps);
    for (int i = 0; i < t->n_sides; i++)
        state->prepared[i] = prepare_op(&t->sides[i], &state->op, &limits);
}

/* ---- A step's data --------------------------------------------------------------------------- */

typedef struct inputs {
    const char *name;
    step st;
    const char *sources[2];
    const uint8_t *pool; /* random where the step sees tokens that it does not write; else poison */
    size_t pool_bytes;
} inputs;

typedef struct outcome {
    const float *output;
    uint8_t *pool;
} outcome;

static size_t row_bytes(const mr_view *view)
{
    return view->width * mr_float_size(view->type);
}

static size_t slot_offset(const mr_latent_attention_op *op, const mr_batch *batch, int32_t sequence,
                          int32_t position)
{
    const mr_cache_layout *cache = &op->cache;
    size_t page = mr_batch_page(batch, cache->pool, sequence, position / cache->block_size);
    return page * cache->page_bytes + cache->layer_offset +
           position % cache->block_size * mr_float_size(cache->type) * mr_latent_width(op);
}

static inputs random_inputs(trial *t, const step_spec *spec)
{
    const mr_latent_attention_op *op = &op_of(t)->latent_attention;
    inputs in = {spec->name, .st = make_step(t, spec, op->cache.block_size, 0, op->cache.pool)};
    const mr_batch *batch = &in.st.batch;
    for (int i = 0; i < 2; i++) {
        size_t count = (size_t)batch->n_tokens * op_of(t)->src[i].width;
        in.sources[i] = narrowed(t, random_floats(t, count, 0, 1), count, op->cache.type);
    }
    in.pool_bytes = in.st.n_pages * op->cache.page_bytes;
    uint8_t *pool = memset(host_array(t, in.pool_bytes, 1), POISON, in.pool_bytes);
    float *row = host_array(t, mr_latent_width(op), sizeof *row);
    for (int32_t s = 0; s < batch->n_sequences; s++)
        for (int32_t position = op->skips_first; position < spec->runs[s].start; position++) {
            for (int32_t i = 0; i < mr_latent_width(op); i++)
                row[i] = random_between(t, -1.8f, 1.8f);
            mr_narrow(pool + slot_offset(op, batch, s, position), op->cache.type, row,
                      mr_latent_width(op));
        }
    in.pool = pool;
    return in;
}

/* ---- Running --------------------------------------------------------------------------------- */

/* What a CUDA graph keeps. */
typedef struct placed {
    mr_operands operands;
    mr_batch batch;
} placed;

static placed place(side *s, const inputs *in)
{
    const mr_op *op = op_of(s->trial);
    size_t n_tokens = in->st.batch.n_tokens;
    return (placed){{.src = {put(s, in->sources[0], n_tokens * row_bytes(&op->src[0])),
                             put(s, in->sources[1], n_tokens * row_bytes(&op->src[1]))},
                     .dst = put(s, NULL, n_tokens * row_bytes(&op->dst)),
                     .cache = put(s, in->pool, in->pool_bytes)},
                    put_batch(s, &in->st, 0)};
}

static void launch(side *s, const placed *p)
{
    const latent_state *state = s->trial->state;
    ON(s, run(s->device, state->prepared[s - s->trial->sides], &p->operands, &p->batch, &err));
}

static outcome collect(side *s, const placed *p, size_t pool_bytes)
{
    const mr_view *dst = &op_of(s->trial)->dst;
    return (outcome){fetch_floats(s, p->operands.dst, (size_t)p->batch.n_tokens * dst->width,
                                  dst->type, "output"),
                     fetch(s, p->operands.cache, pool_bytes, "pool")};
}

static outcome attend(side *s, const inputs *in)
{
    placed p = place(s, in);
    launch(s, &p);
    return collect(s, &p, in->pool_bytes);
}

/* ---- Against the reference ------------------------------------------------------------------- */

static const char *label(char text[96], const inputs *in, const char *what)
{
    snprintf(text, 96, "%s: %s", in->name, what);
    return text;
}

/* Gives the rows that the step cached, by token, and checks that it changed nothing else. */
static const float *take_cached(side *s, const inputs *in, uint8_t *pool)
{
    const mr_latent_attention_op *op = &op_of(s->trial)->latent_attention;
    const mr_batch *batch = &in->st.batch;
    size_t width = mr_latent_width(op);
    float *rows = host_array(s->trial, batch->n_tokens * width, sizeof *rows);
    for (int32_t i = 0; i < batch->n_tokens; i++) {
        uint8_t *slot = pool + slot_offset(op, batch, batch->sequences[i], batch->positions[i]);
        mr_widen(rows + i * width, slot, op->cache.type, width);
        memset(slot, POISON, width * mr_float_size(op->cache.type));
    }
    char text[96];
    compare_bytes(s, label(text, in, "the rest of the pool"), pool, in->pool, in->pool_bytes);
    return rows;
}

static void compare_outcomes(trial *t, const inputs *in, const outcome *outcomes, int n_sides)
{
    const mr_op *op = op_of(t);
    mr_float_type type = op->activation_type;
    size_t n_tokens = in->st.batch.n_tokens;
    const float *cached = take_cached(&t->sides[REFERENCE], in, outcomes[REFERENCE].pool);
    char text[96];
    for (int i = TESTED; i < n_sides; i++) {
        side *s = &t->sides[i];
        compare_rows(s, label(text, in, "cached rows"), take_cached(s, in, outcomes[i].pool),
                     cached, n_tokens, mr_latent_width(&op->latent_attention),
                     (tolerance){type, roundoff(type)});
        /* As in ordinary attention: a GPU rounds queries or keys, whose errors grow with the spread
         * of the scores, and the weights and averages of the values. */
        if (op->dst.width)
            compare_rows(s, label(text, in, "output"), outcomes[i].output,
                         outcomes[REFERENCE].output, n_tokens, op->dst.width,
                         (tolerance){type, 3 * roundoff(type)});
    }
}

void check_latent(trial *t)
{
    for (const step_spec *spec = ((const latent_spec *)t->spec)->steps; spec->name; spec++) {
        inputs in = random_inputs(t, spec);
        outcome outcomes[MAX_SIDES] = {0};
        outcomes[REFERENCE] = attend(&t->sides[REFERENCE], &in);
        for (int i = TESTED; i < t->n_sides; i++) outcomes[i] = attend(&t->sides[i], &in);
        compare_outcomes(t, &in, outcomes, t->n_sides);
    }
}

static void overwrite(side *s, const void *memory, const void *data, size_t size)
{
    ON(s, copy_in(s->device, (void *)memory, data, size, &err));
}

static void refill(side *s, const placed *p, const inputs *in)
{
    const mr_batch *host = &in->st.batch;
    for (int i = 0; i < 2; i++)
        overwrite(s, p->operands.src[i], in->sources[i],
                  host->n_tokens * row_bytes(&op_of(s->trial)->src[i]));
    overwrite(s, p->operands.cache, in->pool, in->pool_bytes);
    overwrite(s, p->batch.positions, host->positions, host->n_tokens * sizeof(int32_t));
    overwrite(s, p->batch.first_page[in->st.group], host->first_page[in->st.group],
              host->n_sequences * sizeof(int32_t));
    overwrite(s, p->batch.pages, host->pages, in->st.n_entries * sizeof(int32_t));
}

/* The first step must have the most pages. */
void check_latent_replays(trial *t)
{
    const step_spec *specs = ((const latent_spec *)t->spec)->steps;
    side *s = &t->sides[TESTED];
    inputs largest = random_inputs(t, specs);
    placed p = place(s, &largest);
    mr_graph *graph = NULL;
    if (s->device->backend->begin_capture) {
        ON(s, begin_capture(s->device, &err));
        launch(s, &p);
        ON(s, end_capture(&graph, s->device, &err));
    }
    for (const step_spec *spec = specs; spec->name; spec++) {
        inputs in = random_inputs(t, spec);
        assert_true(in.pool_bytes <= largest.pool_bytes);
        refill(s, &p, &in);
        if (graph)
            ON(s, replay(s->device, graph, &err));
        else
            launch(s, &p);
        outcome outcomes[] = {attend(&t->sides[REFERENCE], &in),
                              collect(s, &p, largest.pool_bytes)};
        compare_outcomes(t, &in, outcomes, MR_COUNT(outcomes));
    }
    if (graph) s->device->backend->free_graph(s->device, graph);
}

void check_latent_runs_change_no_bit(trial *t)
{
    const mr_op *op = op_of(t);
    side *s = &t->sides[TESTED];
    char text[96];
    for (const step_spec *spec = ((const latent_spec *)t->spec)->steps; spec->name; spec++) {
        inputs in = random_inputs(t, spec);
        outcome together = attend(s, &in);
        const mr_batch *batch = &in.st.batch;
        for (int32_t sequence = 0; sequence < batch->n_sequences; sequence++) {
            size_t last = batch->first_token[sequence + 1] - 1;
            inputs alone = in;
            alone.pool = together.pool;
            for (int i = 0; i < 2; i++) alone.sources[i] += last * row_bytes(&op->src[i]);
            mr_batch *single = &alone.st.batch;
            single->n_tokens = single->n_sequences = single->n_single = single->longest_run = 1;
            single->sequences = single->first_token = (const int32_t[]){0, 1};
            single->positions += last, single->first_page[in.st.group] += sequence;
            compare_bytes(s, label(text, &in, "against decode"), attend(s, &alone).output,
                          together.output + last * op->dst.width, op->dst.width * sizeof(float));
        }
    }
}

/* ---- Against the definition ------------------------------------------------------------------ */

static void define_rotation(float *to, const float *from, const mr_latent_attention_op *op,
                            int32_t position)
{
    for (int32_t j = 0, half = op->rope.width / 2; j < half; j++) {
        double angle = (float)position * op->rope.frequencies[j];
        double x = from[op->rope.pairs_neighbours ? 2 * j : j];
        double y = from[op->rope.pairs_neighbours ? 2 * j + 1 : half + j];
        to[2 * j] = (float)((x * cos(angle) - y * sin(angle)) * op->rope.gain);
        to[2 * j + 1] = (float)((y * cos(angle) + x * sin(angle)) * op->rope.gain);
    }
}

static double dot(const float *a, const float *b, int32_t count)
{
    double sum = 0;
    for (int32_t i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static const float *source_row(trial *t, const inputs *in, int index, int32_t token)
{
    const mr_view *view = &op_of(t)->src[index];
    return widened(t, in->sources[index] + token * row_bytes(view), view->width, view->type);
}

static void define_cached(float *row, trial *t, const inputs *in, int32_t token)
{
    const mr_latent_attention_op *op = &op_of(t)->latent_attention;
    const float *x = source_row(t, in, 0, token);
    double root = sqrt(dot(x, x, op->rank) / op->rank + op->latent_norm.epsilon);
    for (int32_t i = 0; i < op->rank; i++)
        row[i] = (float)(x[i] / root * op->latent_norm.weight[i]);
    define_rotation(row + op->rank, x + op->rank, op, in->st.batch.positions[token]);
}

/* `pool` has all that the token sees. */
static void define_head(float *result, trial *t, const inputs *in, const uint8_t *pool,
                        int32_t token, int32_t head)
{
    const mr_latent_attention_op *op = &op_of(t)->latent_attention;
    const mr_batch *batch = &in->st.batch;
    int32_t own = batch->positions[token], n_rows = op->plain_size + op->value_size;
    const float *query = source_row(t, in, 1, token) + head * (op->plain_size + op->rope.width);
    float *rotated = host_array(t, op->rope.width, sizeof *rotated);
    define_rotation(rotated, query + op->plain_size, op, own);
    float *matrix = host_array(t, (size_t)n_rows * op->rank, sizeof *matrix);
    for (int32_t r = 0; r < n_rows; r++)
        mr_weight_read_row(matrix + r * op->rank, op->up_projection, head * n_rows + r);
    const float *values = matrix + op->plain_size * op->rank;

    const mr_query_scaling *scaling = &op->query_scaling;
    double periods = floor((double)(own + scaling->offset) / scaling->period);
    double scale = op->scale * (1 + scaling->strength * log(1 + periods));
    double *sums = host_array(t, op->value_size, sizeof *sums), total = 0;
    float *row = host_array(t, mr_latent_width(op), sizeof *row);
    for (int32_t position = op->skips_first; position <= own; position++) {
        mr_widen(row, pool + slot_offset(op, batch, batch->sequences[token], position),
                 op->cache.type, mr_latent_width(op));
        double score = dot(rotated, row + op->rank, op->rope.width);
        for (int32_t r = 0; r < op->plain_size; r++)
            score += query[r] * dot(matrix + r * op->rank, row, op->rank);
        double weight = exp(score * scale);
        total += weight;
        for (int32_t r = 0; r < op->value_size; r++)
            sums[r] += weight * dot(values + r * op->rank, row, op->rank);
    }
    for (int32_t r = 0; total != 0 && r < op->value_size; r++) result[r] = (float)(sums[r] / total);
}

void check_latent_definition(trial *t)
{
    const mr_latent_attention_op *op = &op_of(t)->latent_attention;
    side *s = &t->sides[REFERENCE];
    /* Sums of up to a few hundred terms in f32. */
    const tolerance allowed = {op->cache.type, 64 * roundoff(MR_F32)};
    size_t width = op_of(t)->dst.width, cached_width = mr_latent_width(op);
    char text[96];
    for (const step_spec *spec = ((const latent_spec *)t->spec)->steps; spec->name; spec++) {
        inputs in = random_inputs(t, spec);
        outcome ours = attend(s, &in);
        int32_t n_tokens = in.st.batch.n_tokens;
        float *output = host_array(t, n_tokens * width, sizeof *output);
        float *cached = host_array(t, n_tokens * cached_width, sizeof *cached);
        for (int32_t token = 0; token < n_tokens; token++) {
            define_cached(cached + token * cached_width, t, &in, token);
            for (int32_t head = 0; head < op->n_heads; head++)
                define_head(output + token * width + head * op->value_size, t, &in, ours.pool,
                            token, head);
        }
        if (width)
            compare_rows(s, label(text, &in, "output"), ours.output, output, n_tokens, width,
                         allowed);
        compare_rows(s, label(text, &in, "cached rows"), take_cached(s, &in, ours.pool), cached,
                     n_tokens, cached_width, allowed);
    }
}
