#include "recurrent_step_case.h"

#include <stdio.h>

typedef struct case_state {
    mr_op op;
    struct stage {
        mr_prepared *prepared;
        mr_graph *graph;
        mr_operands operands;
        mr_batch batch;
    } stages[MAX_SIDES];
} case_state;

/* A step with its data, on the host. */
typedef struct recurrent_step {
    const char *name;
    mr_batch batch;
    const void *input;
    uint8_t *states;
    size_t input_bytes, output_bytes, states_bytes;
} recurrent_step;

void prepare_recurrent_steps(trial *t)
{
    const recurrent_spec *spec = t->spec;
    case_state *state = t->state = host_array(t, 1, sizeof *state);
    state->op = make_recurrent_op(t, &spec->shape);
    mr_limits limits = {.context = 1 << 20};
    for (const step_spec *s = spec->steps; s->name; s++) {
        mr_batch batch = make_step(t, s, 1 << 20, 0, 0).batch;
        limits.tokens = MR_MAX(limits.tokens, batch.n_tokens);
        limits.sequences = MR_MAX(limits.sequences, batch.n_sequences);
    }
    for (int i = 0; i < t->n_sides; i++)
        state->stages[i].prepared = prepare_op(&t->sides[i], &state->op, &limits);
}

/* ---- A step's data --------------------------------------------------------------------------- */

/* The inputs have been through the activation type. The ring's idle rows stay poisoned. */
static void fill_state(trial *t, float *state, const mr_op *op, int32_t start, int32_t first_draft)
{
    const mr_recurrence r = recurrence_of(op);
    size_t matrices = mr_state_history(r, 0), channels = r.channels;
    memcpy(state, random_floats(t, matrices, 0, 0.1f), matrices * sizeof *state);
    for (int32_t position = start - first_draft - (r.taps - 1); position < start; position++)
        mr_widen(state + mr_state_history(r, position),
                 narrowed(t, random_floats(t, channels, 0, 1), channels, op->src[0].type),
                 op->src[0].type, channels);
}

/* As many entries as decoding leaves at most, or in odd heads any number that may be there. The
 * others stay poisoned. */
static void fill_logs(trial *t, float *state, mr_recurrence r, int32_t start, int32_t least)
{
    for (int32_t head = 0; head < r.n_heads; head++) {
        float *log = state + mr_state_log(r, head);
        int32_t limit = (start + head) % MR_LOG_PERIOD;
        int32_t most = r.round_tokens ? mr_log_capacity(r) : limit;
        int32_t count = head % 2 ? (int32_t)random_below(&t->seed, most + 1) : limit;
        count = MR_MAX(count, least);
        int32_t base = start - count;
        size_t floats = (size_t)count * (r.key_size + r.value_size);
        for (int32_t i = 0; i < r.value_size / 16; i++) memcpy(log + i, &base, sizeof base);
        for (int32_t i = 0; i < count; i++) log[MR_LOG_BASES + i] = random_between(t, 0.8f, 1);
        memcpy(log + mr_log_entry(r, 0), random_floats(t, floats, 0, 0.15f),
               floats * sizeof(float));
    }
}

/* Sequences at position 0 have no state. Of the others, every second works in place. */
static void choose_states(trial *t, recurrent_step *st, const mr_op *op)
{
    int32_t n = st->batch.n_sequences, *order = random_order(t, 2 * n);
    int32_t *old = host_array(t, n, sizeof *old), *new = host_array(t, n, sizeof *new);
    st->states_bytes = (1 + 2 * n) * mr_op_cache(op)->page_bytes;
    st->states = memset(host_array(t, st->states_bytes, 1), POISON, st->states_bytes);
    for (int32_t s = 0, turn = 0; s < n; s++) {
        int32_t start = st->batch.positions[st->batch.first_token[s]];
        new[s] = 1 + order[s];
        if (start == 0) continue;
        old[s] = turn++ % 2 ? 1 + order[n + s] : new[s];
        float *state = state_in(st->states, recurrence_of(op), old[s]);
        fill_state(t, state, op, start, st->batch.round.first_draft);
        fill_logs(t, state, recurrence_of(op), start, st->batch.round.first_draft);
    }
    st->batch.old_states = old;
    st->batch.new_states = new;
}

static recurrent_step make_recurrent_step(trial *t, const step_spec *spec, const mr_op *op)
{
    recurrent_step st = {spec->name, .batch = make_step(t, spec, 1 << 20, 0, 0).batch};
    size_t n_tokens = st.batch.n_tokens, width = op->src[0].width;
    const recurrent_spec *all = t->spec;
    if (all->in_rounds)
        st.batch.round =
            (mr_round){all->first_draft + st.batch.longest_run, .first_draft = all->first_draft};
    st.input = random_recurrent_rows(t, &all->shape, op, n_tokens);
    st.input_bytes = n_tokens * width * mr_float_size(op->src[0].type);
    st.output_bytes = n_tokens * op->dst.width * mr_float_size(op->dst.type);
    choose_states(t, &st, op);
    return st;
}

/* ---- Running --------------------------------------------------------------------------------- */

/* New memory, unless a CUDA graph is tied to the old. */
static void *place(side *s, const struct stage *g, const void *old, const void *data, size_t size)
{
    if (!g->graph) return put(s, data, size);
    if (!data) data = memset(host_array(s->trial, size, 1), POISON, size);
    ON(s, copy_in(s->device, (void *)old, data, size, &err));
    return (void *)old;
}

static void play(side *s, struct stage *g, const recurrent_step *st)
{
    const mr_batch *host = &st->batch, old = g->batch;
    size_t word = sizeof(int32_t), each = host->n_sequences * word;
    g->batch = *host;
    g->batch.positions = place(s, g, old.positions, host->positions, host->n_tokens * word);
    g->batch.first_token = place(s, g, old.first_token, host->first_token, each + word);
    g->batch.old_states = place(s, g, old.old_states, host->old_states, each);
    g->batch.new_states = place(s, g, old.new_states, host->new_states, each);
    g->operands.src[0] = place(s, g, g->operands.src[0], st->input, st->input_bytes);
    g->operands.dst = place(s, g, g->operands.dst, NULL, st->output_bytes);
    g->operands.cache = place(s, g, g->operands.cache, st->states, st->states_bytes);

    bool records = ((const recurrent_spec *)s->trial->spec)->recorded;
    if (records && s->device->backend->begin_capture && !g->graph) {
        ON(s, begin_capture(s->device, &err));
        ON(s, run(s->device, g->prepared, &g->operands, &g->batch, &err));
        ON(s, end_capture(&g->graph, s->device, &err));
    }
    if (g->graph)
        ON(s, replay(s->device, g->graph, &err));
    else
        ON(s, run(s->device, g->prepared, &g->operands, &g->batch, &err));
}

/* ---- Comparing ------------------------------------------------------------------------------- */

static const char *form_of(const recurrent_step *st, int32_t sequence)
{
    return st->batch.round.n_tokens        ? "round"
           : sequence < st->batch.n_single ? "decode"
                                           : "prefill";
}

static const char *label(trial *t, const recurrent_step *st, int32_t sequence, const char *what)
{
    const int32_t *first = &st->batch.first_token[sequence];
    const char *from = st->batch.old_states[sequence] == st->batch.new_states[sequence] ? "in place"
                       : st->batch.old_states[sequence] ? "from another state"
                                                        : "from nothing";
    char *text = host_array(t, 200, 1);
    snprintf(text, 200, "%s: %s %s of sequence %d (%d tokens at %d, %s)", st->name,
             form_of(st, sequence), what, sequence, first[1] - first[0],
             st->batch.positions[first[0]], from);
    return text;
}

/* Decoding, rounds and the short convolution are all f32, with fast exponentials. The delta rule's
 * prefill rounds q, k, v, S, T, P, V - K S, N and O on the way, and Mamba's q, k, v, S, P and the
 * decayed v. Independent errors add in squares. */
static double noise_of(const recurrent_step *st, int32_t sequence, const mr_op *op)
{
    bool in_f32 = st->batch.round.n_tokens || sequence < st->batch.n_single ||
                  op->kind == MR_OP_SHORT_CONVOLUTION;
    return in_f32 ? 1e-5 : sqrt(op->kind == MR_OP_MAMBA ? 6 : 9) * roundoff(op->activation_type);
}

/* A sequence is one row. A single token's terms can all but cancel, while their errors do not. */
static void compare_outputs(side *s, const recurrent_step *st, const mr_op *op, const float *ours,
                            const float *expected)
{
    for (int32_t i = 0; i < st->batch.n_sequences; i++) {
        const int32_t *first = &st->batch.first_token[i];
        size_t width = op->dst.width, at = first[0] * width;
        compare_rows(s, label(s->trial, st, i, "output"), ours + at, expected + at, 1,
                     (first[1] - first[0]) * width, (tolerance){op->dst.type, noise_of(st, i, op)});
    }
}

/* A round's state is compared at its start, at its end, and halfway. */
static void compare_matrices(side *s, const recurrent_step *st, int32_t sequence, const mr_op *op,
                             const float *ours, const float *expected)
{
    const mr_recurrence r = recurrence_of(op);
    trial *t = s->trial;
    int32_t end = st->batch.positions[st->batch.first_token[sequence + 1] - 1] + 1;
    int32_t n_tokens = st->batch.round.n_tokens;
    const int32_t positions[] = {end, end - n_tokens, end - n_tokens / 2};
    for (size_t i = 0; i < (n_tokens ? MR_COUNT(positions) : 1); i++) {
        char what[60];
        snprintf(what, sizeof what, "state at %d, as [head][element],", positions[i]);
        compare_rows(s, label(t, st, sequence, what), matrices_at(t, ours, r, positions[i]),
                     matrices_at(t, expected, r, positions[i]), r.n_heads,
                     (size_t)r.key_size * r.value_size,
                     (tolerance){MR_F32, noise_of(st, sequence, op)});
    }
}

static void compare_states(side *s, const recurrent_step *st, const mr_op *op, uint8_t *ours,
                           uint8_t *expected)
{
    const mr_recurrence r = recurrence_of(op);
    size_t ring = mr_state_history(r, 0), ring_bytes = (mr_state_log(r, 0) - ring) * sizeof(float);
    for (int32_t i = 0; i < st->batch.n_sequences; i++) {
        int32_t index = st->batch.new_states[i];
        float *mine = state_in(ours, r, index), *theirs = state_in(expected, r, index);
        if (r.n_heads) compare_matrices(s, st, i, op, mine, theirs);
        compare_bytes(s, label(s->trial, st, i, "history"), mine + ring, theirs + ring, ring_bytes);
        memcpy(mine, state_in(st->states, r, index), mr_state_log(r, r.n_heads) * sizeof(float));
    }
    compare_bytes(s, "states that the step should not write", ours, st->states, st->states_bytes);
}

void check_recurrent_steps(trial *t)
{
    case_state *state = t->state;
    const mr_op *op = &state->op;
    for (const step_spec *spec = ((const recurrent_spec *)t->spec)->steps; spec->name; spec++) {
        recurrent_step st = make_recurrent_step(t, spec, op);
        float *outputs[MAX_SIDES] = {0};
        uint8_t *states[MAX_SIDES] = {0};
        for (int i = REFERENCE; i <= TESTED; i++) {
            side *s = &t->sides[i];
            struct stage *g = &state->stages[i];
            play(s, g, &st);
            outputs[i] = fetch_floats(s, g->operands.dst, (size_t)st.batch.n_tokens * op->dst.width,
                                      op->dst.type, "output");
            states[i] = fetch(s, g->operands.cache, st.states_bytes, "states");
        }
        compare_outputs(&t->sides[TESTED], &st, op, outputs[TESTED], outputs[REFERENCE]);
        compare_states(&t->sides[TESTED], &st, op, states[TESTED], states[REFERENCE]);
    }
    mr_device *device = t->sides[TESTED].device;
    if (state->stages[TESTED].graph)
        device->backend->free_graph(device, state->stages[TESTED].graph);
}

/* ---- The steps ------------------------------------------------------------------------------- */

// clang-format off
const step_spec every_length[] = {
    {"decode", {{0, 1}, {1, 1}, {2, 1}, {7, 1}, {70000, 1}, {13, 1}, {5, 1}}},
    {"fresh prompts", {{0, 2}, {0, 3}, {0, 63}, {0, 64}, {0, 65}, {0, 300}}},
    {"continued prompts", {{5, 2}, {6, 2}, {1, 3}, {64, 63}, {7, 64}, {10, 65}, {1003, 300}}},
    {0},
};

const step_spec mixed_runs[] = {
    {"mixed", {{9, 1}, {0, 1}, {30, 1}, {0, 70}, {13, 2}, {64, 129}}},
    {0},
};

const step_spec many_runs[] = {
    {"more runs than one launch takes",
     {{3, 1}, {0, 2}, {1, 5}, {2, 65}, {3, 2}, {0, 3}, {5, 17}, {6, 2}, {7, 63}, {8, 2}, {0, 33},
      {10, 2}, {11, 4}, {12, 2}, {13, 66}, {14, 2}, {15, 9}, {16, 70}, {0, 2}, {18, 31}}},
    {0},
};

const step_spec many_sequences[] = {
    {"more sequences than there are blocks",
     {{3, 1}, {0, 1}, {1, 1}, {2, 1}, {30, 1}, {0, 1}, {5, 1}, {6, 1}, {7, 1}, {8, 1}, {9, 1},
      {10, 1}, {11, 1}, {12, 1}, {13, 1}, {14, 1}, {15, 1}, {16, 1}, {0, 1}, {18, 1}}},
    {0},
};

const step_spec long_prompt[] = {{"long prompt", {{16, 2000}}}, {0}};

const step_spec decode_steps[] = {
    {"first replay", {{0, 1}, {4, 1}, {9, 1}}},
    {"second replay", {{1, 1}, {0, 1}, {302, 1}}},
    {"third replay", {{7, 1}, {6, 1}, {5, 1}}},
    {0},
};

/* Of the sequences that have a state, every second works in place. */
#define ROUND_OF(n) {"a round of " #n, {{0, n}, {1, n}, {2, n}, {7, n}, {18, n}, {70001, n}, {36, n}}}

const step_spec short_rounds[] = {ROUND_OF(1), ROUND_OF(2), ROUND_OF(3), ROUND_OF(4), {0}};
const step_spec long_rounds[] = {ROUND_OF(1), ROUND_OF(4), ROUND_OF(8), ROUND_OF(9), ROUND_OF(16), {0}};

const step_spec replayed_rounds[] = {
    {"first replay", {{0, 4}, {4, 4}, {9, 4}}},
    {"second replay", {{1, 4}, {0, 4}, {302, 4}}},
    {"third replay", {{7, 4}, {6, 4}, {5, 4}}},
    {0},
};

const step_spec draft_pass[] = {
    {"a draft pass", {{14, 1}, {15, 1}, {16, 1}, {17, 1}, {38, 1}, {70001, 1}}},
    {0},
};

const step_spec wide_round[] = {
    {"more heads than run at once", {{3, 4}, {0, 4}, {9, 4}, {10, 4}, {31, 4}, {12, 4}, {0, 4}}},
    {0},
};
// clang-format on
