#include "replay_case.h"

#include "random_weight.h"

enum { HIDDEN = 256, VOCABULARY = 100 };
enum { EMBED, QKV, ATTENTION, OUT, N_OPS };

/* What a CUDA graph keeps: the same pointers serve every step. */
typedef struct stage {
    mr_prepared *prepared[N_OPS];
    mr_operands operands[N_OPS];
    mr_batch batch;
    mr_graph *graph;
} stage;

typedef struct replay_state {
    mr_op ops[N_OPS];
    stage stages[MAX_SIDES];
} replay_state;

static const mr_weight *bf16_weight(trial *t, int32_t rows, int32_t columns)
{
    return random_weight(t, &(weight_spec){.rows = rows, .code = MR_CODE_BF16}, columns);
}

void prepare_replay(trial *t)
{
    replay_state *state = t->state = host_array(t, 1, sizeof *state);
    mr_op *ops = state->ops, attention = describe_attention(t, t->spec);
    mr_view residual = {HIDDEN, MR_F32, 2, 0};
    ops[EMBED] = (mr_op){MR_OP_EMBED, "embed", MR_BF16, .dst = residual,
                         .embed = {bf16_weight(t, VOCABULARY, HIDDEN), 1}};
    ops[QKV] = (mr_op){MR_OP_LINEAR, "qkv", MR_BF16, .src = {residual}, .dst = attention.src[0]};
    ops[QKV].linear = (mr_linear_op){.parts = {bf16_weight(t, attention.src[0].width, HIDDEN)},
                                     .n_parts = 1,
                                     .norm = {random_floats(t, HIDDEN, 1, 0.2f), 1e-6f}};
    ops[ATTENTION] = attention;
    ops[OUT] = (mr_op){MR_OP_LINEAR, "out", MR_BF16, .src = {attention.dst}, .dst = residual};
    ops[OUT].linear = (mr_linear_op){.parts = {bf16_weight(t, HIDDEN, attention.dst.width)},
                                     .n_parts = 1,
                                     .epilogue = MR_EPILOGUE_ADD};
    for (int i = 0; i < t->n_sides; i++)
        for (int k = 0; k < N_OPS; k++)
            state->stages[i].prepared[k] = prepare_op(&t->sides[i], &ops[k], &attention_limits);
}

static void run_ops(side *s, stage *g)
{
    for (int k = 0; k < N_OPS; k++)
        ON(s, run(s->device, g->prepared[k], &g->operands[k], &g->batch, &err));
}

/* `largest` is the step that needs the most pages. */
static void set_stage(side *s, stage *g, const mr_op *attention, const step *largest)
{
    size_t n_tokens = largest->batch.n_tokens;
    uint16_t *qkv = put(s, NULL, n_tokens * attention->src[0].width * sizeof *qkv);
    uint16_t *mixed = put(s, NULL, n_tokens * attention->dst.width * sizeof *mixed);
    float *residual = put(s, NULL, n_tokens * HIDDEN * sizeof *residual);
    g->batch = put_batch(s, largest, 0);
    g->operands[EMBED] = (mr_operands){.dst = residual};
    g->operands[QKV] = (mr_operands){.src = {residual}, .dst = qkv};
    g->operands[ATTENTION] = (mr_operands){
        .src = {qkv, qkv + attention->src[1].column, qkv + attention->src[2].column},
        .dst = mixed,
        .cache = put(s, NULL, largest->n_pages * attention->attention.cache.page_bytes)};
    g->operands[OUT] = (mr_operands){.src = {mixed}, .dst = residual};

    if (!s->device->backend->begin_capture) return;
    ON(s, begin_capture(s->device, &err));
    run_ops(s, g);
    ON(s, end_capture(&g->graph, s->device, &err));
}

static void overwrite(side *s, const int32_t *array, const int32_t *values, int32_t count)
{
    ON(s, copy_in(s->device, (void *)array, values, count * sizeof *values, &err));
}

static const float *play(side *s, stage *g, const step *st, const uint8_t *pool, size_t pool_bytes)
{
    const mr_batch *host = &st->batch;
    overwrite(s, g->batch.positions, host->positions, host->n_tokens);
    overwrite(s, g->batch.first_page[0], host->first_page[0], host->n_sequences);
    overwrite(s, g->batch.pages, host->pages, st->n_entries);
    overwrite(s, g->batch.slots, host->slots, MAX_RUNS);
    ON(s, copy_in(s->device, g->operands[ATTENTION].cache, pool, pool_bytes, &err));
    if (g->graph)
        ON(s, replay(s->device, g->graph, &err));
    else
        run_ops(s, g);
    return fetch_floats(s, g->operands[OUT].dst, (size_t)host->n_tokens * HIDDEN, MR_F32,
                        "residual");
}

/* Each token comes from its sequence's slot, as in the engine. */
static step make_decode_step(trial *t, const step_spec *spec, const mr_attention_op *attention)
{
    step st = make_attention_step(t, spec, attention);
    int32_t *tokens = host_array(t, st.batch.n_tokens, sizeof *tokens);
    for (int32_t i = 0; i < st.batch.n_tokens; i++) tokens[i] = -1 - i;
    st.batch.tokens = tokens;
    st.batch.slots = random_order(t, VOCABULARY);
    return st;
}

void check_replay(trial *t)
{
    replay_state *state = t->state;
    const step_spec *specs = ((const attention_spec *)t->spec)->steps;
    const mr_attention_op *attention = &state->ops[ATTENTION].attention;
    step largest = make_decode_step(t, specs, attention);
    for (const step_spec *spec = specs + 1; spec->name; spec++) {
        step st = make_decode_step(t, spec, attention);
        if (st.n_pages > largest.n_pages) largest = st;
    }
    for (int i = 0; i < t->n_sides; i++)
        set_stage(&t->sides[i], &state->stages[i], &state->ops[ATTENTION], &largest);

    /* The sum of what the three operators are allowed alone. */
    tolerance allowed = {MR_F32, 6 * roundoff(MR_BF16)};
    for (const step_spec *spec = specs; spec->name; spec++) {
        step st = make_decode_step(t, spec, attention);
        const uint8_t *pool = random_pool(t, attention, &st);
        size_t pool_bytes = st.n_pages * attention->cache.page_bytes;
        const float *expected = play(t->sides, &state->stages[REFERENCE], &st, pool, pool_bytes);
        for (int i = TESTED; i < t->n_sides; i++) {
            const float *ours = play(&t->sides[i], &state->stages[i], &st, pool, pool_bytes);
            compare_rows(&t->sides[i], spec->name, ours, expected, st.batch.n_tokens, HIDDEN,
                         allowed);
        }
    }
    for (int i = 0; i < t->n_sides; i++) {
        mr_device *device = t->sides[i].device;
        if (state->stages[i].graph) device->backend->free_graph(device, state->stages[i].graph);
    }
}
