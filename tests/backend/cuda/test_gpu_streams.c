/* Hyper-connections and n-gram embeddings against the CPU. */
#include <stdio.h>

#include "random_weight.h"
#include "step.h"

static const mr_limits limits = {64, MAX_RUNS, MAX_RUNS, 128};

typedef struct op_state {
    mr_op op;
    mr_prepared *prepared[MAX_SIDES];
} op_state;

static void prepare_on_all(trial *t, mr_op op)
{
    op_state *state = t->state = host_array(t, 1, sizeof *state);
    state->op = op;
    for (int i = 0; i < t->n_sides; i++)
        state->prepared[i] = prepare_op(&t->sides[i], &state->op, &limits);
}

/* Each has its own epsilon, large enough to be missed. */
static mr_rmsnorm random_norm(trial *t, int32_t width)
{
    const float *weight = random_floats(t, width, 1, 0.3f);
    return (mr_rmsnorm){weight, random_between(t, 0.01f, 0.1f)};
}

/* Streams differ in size, so that none can borrow another's norm. */
static float *random_streams(trial *t, const mr_view *view, int32_t width, size_t n_tokens)
{
    float *streams = random_floats(t, n_tokens * view->width, 0, 1);
    for (size_t i = 0; i < n_tokens * view->width; i++)
        streams[i] = ldexpf(streams[i], (int)((i / view->width + i % view->width / width) % 3) - 1);
    return streams;
}

/* ---- Hyper-connections ----------------------------------------------------------------------- */

typedef struct connection_spec {
    const char *name;
    int32_t n_streams, width, rank; /* a rank of 0 only injects */
    mr_injection injection;
    bool is_final, f16, fp8, output_in_f32;
} connection_spec;

/* A factor for each row would keep the weight from the fused kernels, so the elements are scaled.
 */
static const mr_weight *gate_weight(trial *t, int32_t rows, int32_t columns, float gain)
{
    const connection_spec *spec = t->spec;
    if (spec->fp8) return random_weight(t, &(weight_spec)FP8_ROW(rows), columns);
    mr_float_type type = spec->f16 ? MR_F16 : MR_BF16;
    size_t count = (size_t)rows * columns;
    const float *values = random_floats(t, count, 0, gain / sqrtf((float)columns));
    mr_weight *weight = host_array(t, 1, sizeof *weight);
    *weight = (mr_weight){t->name, rows, columns, spec->f16 ? MR_CODE_F16 : MR_CODE_BF16,
                          .elements = {narrowed(t, values, count, type), .size = 2 * count}};
    return weight;
}

static void prepare_connection(trial *t)
{
    const connection_spec *spec = t->spec;
    int32_t n = spec->n_streams, all = n * spec->width;
    mr_op op = {MR_OP_HYPER_CONNECTION, t->name, spec->f16 ? MR_F16 : MR_BF16,
                .src = {{spec->width, MR_F32}, {mr_streams_pitch(n, spec->width), MR_F32}},
                .hyper_connection = {n, spec->injection}};
    mr_hyper_connection_op *own = &op.hyper_connection;
    if (spec->rank) {
        op.dst = (mr_view){spec->width, .type = spec->output_in_f32 ? MR_F32 : op.activation_type};
        own->norm = random_norm(t, all);
        own->down = gate_weight(t, spec->rank, all, (float)n);
        own->up = gate_weight(t, all, spec->rank, 2);
        if (!spec->is_final) own->inject = gate_weight(t, n, all, (float)n);
    }
    prepare_on_all(t, op);
}

static float *columns_of(trial *t, const float *rows, size_t n_rows, size_t pitch,
                         mr_interval range)
{
    float *kept = host_array(t, n_rows * range.count, sizeof *kept);
    for (size_t row = 0; row < n_rows; row++)
        memcpy(kept + row * range.count, rows + row * pitch + range.first,
               range.count * sizeof *kept);
    return kept;
}

static void check_connection_at(trial *t, int32_t n_tokens)
{
    const connection_spec *spec = t->spec;
    const op_state *state = t->state;
    const mr_op *op = &state->op;
    size_t pitch = op->src[1].width, count = (size_t)n_tokens * spec->width;
    const float *branch = random_floats(t, count, 0, 1);
    const float *before = spec->injection == MR_INJECT_FIRST
                              ? NULL
                              : random_streams(t, &op->src[1], spec->width, n_tokens);
    const mr_interval all = {0, spec->n_streams * spec->width}, last = {all.count, spec->n_streams};
    /* The fused kernels round neither the normed streams nor either GEMV's input or result. */
    double noise = 2 * roundoff(op->activation_type);
    char what[32];
    snprintf(what, sizeof what, "%d tokens", n_tokens);

    const float *outputs[MAX_SIDES] = {0}, *streams[MAX_SIDES] = {0}, *weights[MAX_SIDES] = {0};
    for (int i = 0; i < t->n_sides; i++) {
        side *s = &t->sides[i];
        mr_operands operands = {
            {put(s, branch, count * sizeof(float)),
             put(s, before, n_tokens * pitch * sizeof(float))},
            .dst = spec->rank ? put(s, NULL, count * mr_float_size(op->dst.type)) : NULL};
        ON(s,
           run(s->device, state->prepared[i], &operands, &(mr_batch){.n_tokens = n_tokens}, &err));
        const float *after = fetch_floats(s, operands.src[1], n_tokens * pitch, MR_F32, what);
        streams[i] = columns_of(t, after, n_tokens, pitch, all);
        weights[i] = columns_of(t, after, n_tokens, pitch, last);
        if (spec->rank) outputs[i] = fetch_floats(s, operands.dst, count, op->dst.type, what);
        if (i == REFERENCE) continue;
        compare_rows(s, what, streams[i], streams[REFERENCE], n_tokens, all.count,
                     (tolerance){MR_F32, 2 * roundoff(MR_F32)});
        compare_rows(s, what, weights[i], weights[REFERENCE], n_tokens, last.count,
                     (tolerance){MR_F32, op->hyper_connection.inject ? noise : 0});
        if (spec->rank)
            compare_rows(s, what, outputs[i], outputs[REFERENCE], n_tokens, spec->width,
                         (tolerance){op->dst.type, noise});
    }
}

static void check_connection(trial *t)
{
    static const int32_t token_counts[] = {1, 4, 5, 37};
    for (size_t i = 0; i < MR_COUNT(token_counts); i++) check_connection_at(t, token_counts[i]);
}

/* ---- The life of three sequences ------------------------------------------------------------- */

enum { ROUND_TOKENS = 4, N_STATES = 5, OTHER_LAYERS = 256 };

typedef struct recurrent_step {
    step_spec runs;
    int32_t old_states[3], new_states[3];
    bool in_round;
    int32_t first_draft;
} recurrent_step;

/* Each side keeps its own states, which start as poison. So a state that is wrong shows in the
 * outputs of the next step. Rounds keep none, some and all of their drafts. */
// clang-format off
static const recurrent_step life[] = {
    {{"prompts", {{0, 1}, {0, 37}, {0, 5}}}, {0, 0, 0}, {1, 2, 3}, false, 0},
    {{"mixed", {{1, 1}, {37, 1}, {5, 20}}}, {1, 2, 3}, {1, 4, 3}, false, 0},
    {{"round", {{2, 4}, {38, 4}, {25, 4}}}, {1, 4, 3}, {1, 2, 3}, true, 0},
    {{"second round", {{3, 4}, {42, 4}, {27, 4}}}, {1, 2, 3}, {1, 2, 4}, true, 0},
    {{"first draft", {{5, 1}}}, {1}, {3}, true, 0},
    {{"second draft", {{6, 1}}}, {3}, {1}, true, 1},
    {{"after rounds", {{6, 1}, {43, 1}, {28, 18}}}, {1, 2, 4}, {1, 2, 3}, false, 0},
    {{"decode", {{7, 1}, {44, 1}, {46, 1}}}, {1, 2, 3}, {1, 2, 3}, false, 0},
};
// clang-format on

static mr_cache_layout place_state(mr_recurrence shape)
{
    return (mr_cache_layout){.page_bytes = mr_state_bytes(shape) + 2 * OTHER_LAYERS,
                             .layer_offset = OTHER_LAYERS};
}

/* A third of the tokens end an n-gram, and some are in slots. */
static void give_tokens(trial *t, step *st, int32_t end_token)
{
    int32_t *tokens = host_array(t, st->batch.n_tokens, sizeof *tokens);
    int32_t *slots = host_array(t, MAX_RUNS, sizeof *slots);
    for (int32_t i = 0; i < st->batch.n_tokens; i++) {
        tokens[i] = random_below(&t->seed, 3) ? (int32_t)random_below(&t->seed, 248320) : end_token;
        if (i % 5 == 0) slots[i / 5] = tokens[i], tokens[i] = -1 - i / 5;
    }
    st->batch.tokens = tokens, st->batch.slots = slots;
}

static void check_life(trial *t)
{
    const op_state *state = t->state;
    const mr_op *op = &state->op;
    bool is_gate = op->kind == MR_OP_NGRAM_GATE;
    size_t state_bytes = N_STATES * mr_op_cache(op)->page_bytes;
    void *states[MAX_SIDES] = {0};
    for (int i = 0; i < t->n_sides; i++) states[i] = put(&t->sides[i], NULL, state_bytes);

    for (const recurrent_step *now = life; now < life + MR_COUNT(life); now++) {
        step st = make_step(t, &now->runs, 16, 0, 0);
        if (!is_gate) give_tokens(t, &st, op->ngram_embed.end_token);
        size_t n_tokens = st.batch.n_tokens, n_inputs = n_tokens * op->src[0].width;
        const void *input =
            narrowed(t, random_floats(t, n_inputs, 0, 1), n_inputs, op->src[0].type);
        const float *before =
            is_gate ? random_streams(t, &op->dst, op->ngram_gate.width, n_tokens) : NULL;
        const float *outputs[MAX_SIDES] = {0};
        for (int i = 0; i < t->n_sides; i++) {
            side *s = &t->sides[i];
            mr_batch batch = put_batch(s, &st, 0);
            batch.old_states = put(s, now->old_states, sizeof now->old_states);
            batch.new_states = put(s, now->new_states, sizeof now->new_states);
            batch.round = (mr_round){now->in_round * ROUND_TOKENS, .first_draft = now->first_draft};
            size_t count = n_tokens * op->dst.width;
            mr_operands operands = {{put(s, input, 2 * n_inputs)},
                                    put(s, before, count * mr_float_size(op->dst.type)),
                                    .cache = states[i]};
            ON(s, run(s->device, state->prepared[i], &operands, &batch, &err));
            outputs[i] = fetch_floats(s, operands.dst, count, op->dst.type, now->runs.name);
            /* The gate's root magnifies a sum's rounding near 0, by up to 500 times. */
            if (i != REFERENCE)
                compare_rows(s, now->runs.name, outputs[i], outputs[REFERENCE], n_tokens,
                             op->dst.width,
                             (tolerance){MR_F32, is_gate ? 500 * roundoff(MR_F32) : 0});
        }
    }
    for (int i = 0; i < t->n_sides; i++) fetch(&t->sides[i], states[i], state_bytes, "states");
}

/* ---- N-grams --------------------------------------------------------------------------------- */

typedef struct table_spec {
    const char *name;
    int32_t ngram_size, heads_per_ngram, columns;
    mr_float_type type;
    int64_t head_rows;
    bool random; /* and so held in part */
} table_spec;

static void prepare_table(trial *t)
{
    const table_spec *spec = t->spec;
    mr_ngram_embed_op op = {spec->ngram_size, (spec->ngram_size - 1) * spec->heads_per_ngram,
                            248044, .round_tokens = ROUND_TOKENS};
    for (int32_t i = 0; i < op.ngram_size; i++)
        op.multipliers[i] = mr_mix(t->seed + i) % (INT64_MAX / 248320);
    mr_ngram_head *heads = host_array(t, op.n_heads, sizeof *heads);
    op.table = (mr_host_table){0, spec->columns, spec->type, .scale = 0.7f};
    for (int32_t h = 0; h < op.n_heads; op.table.rows += heads[h++].n_rows)
        heads[h] =
            (mr_ngram_head){op.table.rows, spec->head_rows + h, 2 + h / spec->heads_per_ngram};
    if (!spec->random) {
        size_t count = op.table.rows * spec->columns, row = mr_host_table_row_bytes(&op.table);
        const char *rows = narrowed(t, random_floats(t, count, 0, 1), count, spec->type);
        mr_span *pieces = host_array(t, 2, sizeof *pieces);
        pieces[0] = (mr_span){rows, .size = 7 * row};
        pieces[1] = (mr_span){rows + 7 * row, .size = (op.table.rows - 7) * row};
        op.table.pieces = pieces, op.table.n_pieces = 2;
    }
    op.heads = heads, op.cache = place_state(mr_ngram_embed_recurrence(&op));
    prepare_on_all(t, (mr_op){MR_OP_NGRAM_EMBED, t->name, MR_BF16,
                              .dst = {op.n_heads * spec->columns, MR_BF16}, .ngram_embed = op});
}

typedef struct gate_spec {
    const char *name;
    int32_t n_streams, width, taps, dilation;
    mr_float_type type;
} gate_spec;

static void prepare_gate(trial *t)
{
    const gate_spec *spec = t->spec;
    int32_t all = spec->n_streams * spec->width;
    mr_ngram_gate_op op = {spec->n_streams, spec->width, spec->taps, spec->dilation,
                           .round_tokens = ROUND_TOKENS};
    op.key_norm = random_norm(t, all), op.query_norm = random_norm(t, all);
    op.convolution_norm = random_norm(t, all);
    op.convolution = random_floats(t, (size_t)all * spec->taps, 0, 0.5f);
    op.cache = place_state(mr_ngram_gate_recurrence(&op));
    prepare_on_all(t, (mr_op){MR_OP_NGRAM_GATE, t->name, spec->type,
                              .src = {{all + spec->width, spec->type}},
                              .dst = {mr_streams_pitch(spec->n_streams, spec->width), MR_F32},
                              .ngram_gate = op});
}

/* Cases of one shape share their kernels. The first of each list has Qwen3.8-Flash-Next's. */
static const connection_spec connections[] = {
    {"connection", 4, 2560, 320, .injection = MR_INJECT_GATED},
    {"connection_first_f32", 4, 2560, 320, MR_INJECT_FIRST, .output_in_f32 = true},
    {"connection_only_injects", 4, 2560, 0, .injection = MR_INJECT_GATED},
    {"connection_small_f16", 3, 168, 40, MR_INJECT_NOTHING, .f16 = true},
    {"connection_small_f16_final", 3, 168, 40, MR_INJECT_GATED, .is_final = true, .f16 = true},
    {"connection_fp8", 2, 256, 64, MR_INJECT_GATED, .fp8 = true},
};

static const table_spec tables[] = {
    {"table_of_2_to_the_33_rows", 3, 8, 160, MR_BF16, INT64_C(1) << 29, .random = true},
    {"table", 3, 8, 160, MR_BF16, .head_rows = 101},
    {"table_fp8_5_grams", 5, 1, 24, MR_E4M3, .head_rows = 1009},
};

static const gate_spec gates[] = {
    {"gate", 4, 2560, 4, 3, MR_BF16},
    {"gate_f16_long_span", 3, 168, 5, 5, MR_F16},
};

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {
        {CASES(connections), .prepare = prepare_connection, .check = check_connection},
        {CASES(tables), .prepare = prepare_table, .check = check_life},
        {CASES(gates), .prepare = prepare_gate, .check = check_life},
    };
    return run_trials(argv, lists, MR_COUNT(lists));
}
