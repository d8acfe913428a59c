#include "round_case.h"

enum { UNTOUCHED = 777777, SPOILED_ROW = 5, EMPTY_ROW = 9, SPARSE_ROW = 2 };

/* Hot, so that the noise decides. Sequences take these in turn. */
static const mr_draft_params settings[] = {
    {.temperature = 6, .top_k = 20, .top_p = 0.95f},
    {.temperature = 3, .top_p = 1},
    {.temperature = 0, .top_p = 1},
    {.temperature = 1, .top_p = 0.7f},
    {.temperature = 4, .top_k = 300, .top_p = 1, .min_p = 0.3f},
};

typedef struct round_state {
    mr_sampler *samplers[MAX_SIDES];
    mr_prepared *operators[MAX_SIDES];
    const float *logits;
    mr_draft_params *params;
    int32_t *starts;
} round_state;

static int32_t count_rows(const round_spec *spec)
{
    return spec->n_sequences * spec->rows_each;
}

void prepare_round(trial *t)
{
    const round_spec *spec = t->spec;
    round_state *state = t->state = host_array(t, 1, sizeof *state);
    int32_t n_rows = count_rows(spec);
    mr_op op = {MR_OP_SAMPLE, t->name, MR_BF16, .src = {{spec->vocabulary + spec->padding, MR_F32}},
                .sample = {spec->vocabulary}};
    mr_limits limits = {n_rows, spec->n_sequences, n_rows, 1 << 20};
    for (int i = 0; i < t->n_sides; i++) {
        state->samplers[i] = prepare_sampler(&t->sides[i], spec->vocabulary, n_rows);
        state->operators[i] = prepare_op(&t->sides[i], &op, &limits);
    }
}

static void draw_inputs(trial *t)
{
    const round_spec *spec = t->spec;
    round_state *state = t->state;
    size_t vocabulary = spec->vocabulary, count = count_rows(spec) * vocabulary;
    float *logits = random_floats(t, count, 0, 4);
    for (size_t i = 0; i < count; i++) {
        size_t row = i / vocabulary, token = i % vocabulary;
        if (row == SPOILED_ROW && token == vocabulary - 1) logits[i] = NAN;
        if (row == EMPTY_ROW || (row == SPARSE_ROW && token % (vocabulary / 7) != 3))
            logits[i] = -INFINITY;
    }
    state->logits = logits;
    state->params = host_array(t, spec->n_sequences, sizeof *state->params);
    state->starts = host_array(t, spec->n_sequences, sizeof *state->starts);
    for (int32_t s = 0; s < spec->n_sequences; s++) {
        state->params[s] = settings[s % MR_COUNT(settings)];
        state->params[s].seed = mr_mix(t->seed + s);
        state->starts[s] = (int32_t)random_below(&t->seed, 100000);
    }
}

/* The request that the sample operator stands for. */
static mr_sample request_of(const trial *t, int32_t row)
{
    const round_spec *spec = t->spec;
    const round_state *state = t->state;
    int32_t sequence = row / spec->rows_each, draft = spec->first_draft + row % spec->rows_each;
    const mr_draft_params *params = &state->params[sequence];
    return (mr_sample){
        .row = row,
        .slot = -1,
        .forced = -1,
        .temperature = params->temperature,
        .top_k = params->top_k,
        .top_p = params->top_p,
        .min_p = params->min_p,
        .noise = mr_sample_noise(params->seed, state->starts[sequence] + 1 + draft),
    };
}

static int32_t *filled(trial *t, int32_t count, int32_t value)
{
    int32_t *values = host_array(t, count, sizeof *values);
    for (int32_t i = 0; i < count; i++) values[i] = value;
    return values;
}

static int32_t *put_integers(side *s, const int32_t *values, int32_t count)
{
    return put(s, values, count * sizeof *values);
}

static void compare_integers(side *s, const char *what, const int32_t *ours,
                             const int32_t *expected, int32_t count)
{
    for (int32_t i = 0, n_wrong = 0; i < count && n_wrong < 4; i++)
        if (ours[i] != expected[i]) {
            complain(s->trial, "%s: %s[%d] is %d, not %d", s->name, what, i, ours[i], expected[i]);
            n_wrong++;
        }
}

static void expect_integers(side *s, const char *what, const int32_t *on_device,
                            const int32_t *expected, int32_t count)
{
    compare_integers(s, what, fetch(s, on_device, count * sizeof *expected, what), expected, count);
}

/* One side, with the tokens that its sampler chooses outside a round. */
typedef struct subject {
    side *side;
    mr_sampler *sampler;
    mr_prepared *sample_op;
    const float *logits;
    int32_t *tokens;
} subject;

static int32_t *sample_tokens(const subject *it, int32_t *slots, const mr_sample *samples,
                              int32_t count, const mr_round *round)
{
    side *s = it->side;
    mr_sample_result *results = host_array(s->trial, count, sizeof *results);
    ON(s, sample(s->device, it->sampler, it->logits, slots, samples, count, round, &err));
    ON(s, collect(results, s->device, it->sampler, &err));
    int32_t *tokens = filled(s->trial, count, 0);
    for (int32_t i = 0; i < count; i++) tokens[i] = results[i].token;
    return tokens;
}

/* ---- Acceptance ------------------------------------------------------------------------------ */

typedef struct verification {
    mr_sample *samples;
    int32_t n_samples;
    int32_t *tokens, *slots, *accepted, *slot_accepted; /* as they should come out */
} verification;

/* Sequence s has a wrong draft at place `wrong`, if it gets that far, and right ones after it. Some
 * sequences have fewer samples than rows, or none, or no slot. */
static void add_sequence(verification *v, const subject *it, int32_t s, int32_t wrong)
{
    const trial *t = it->side->trial;
    const round_spec *spec = t->spec;
    int32_t count = s % 4 == 3 ? s / 4 % spec->rows_each : spec->rows_each;
    int32_t slot = s == 4 ? -1 : spec->n_sequences - 1 - s;
    bool ended = false;
    for (int32_t place = 0; place < count; place++) {
        int32_t row = s * spec->rows_each + place, token = it->tokens[row];
        mr_sample *request = &v->samples[v->n_samples];
        v->tokens[v->n_samples++] = token;
        *request = request_of(t, row);
        request->slot = slot;
        request->draft = place + 1 == count ? -1 : MR_MAX(token, 0) ^ (place == wrong);
        if (ended || (token >= 0 && place != wrong && place + 1 < count)) continue;
        ended = true;
        v->accepted[s] = place;
        if (slot >= 0) v->slots[slot] = MR_MAX(token, 0), v->slot_accepted[slot] = place;
    }
}

static void check_acceptance(const subject *it, int32_t first_wrong)
{
    side *s = it->side;
    trial *t = s->trial;
    const round_spec *spec = t->spec;
    int32_t n = spec->n_sequences;
    verification v = {.samples = host_array(t, count_rows(spec), sizeof *v.samples),
                      .tokens = filled(t, count_rows(spec), 0),
                      .slots = filled(t, n, UNTOUCHED),
                      .accepted = filled(t, n, 0),
                      .slot_accepted = filled(t, n, UNTOUCHED)};
    int32_t *slots = put_integers(s, v.slots, n);
    mr_round round = {spec->rows_each, .accepted = put_integers(s, v.accepted, n),
                      .slot_accepted = put_integers(s, v.slot_accepted, n)};
    for (int32_t i = 0; i < n; i++) add_sequence(&v, it, i, (first_wrong + i) % spec->rows_each);

    const int32_t *tokens = sample_tokens(it, slots, v.samples, v.n_samples, &round);
    compare_integers(s, "a round's results", tokens, v.tokens, v.n_samples);
    expect_integers(s, "slots", slots, v.slots, n);
    expect_integers(s, "accepted", round.accepted, v.accepted, n);
    expect_integers(s, "slot_accepted", round.slot_accepted, v.slot_accepted, n);
}

static void check_advancing(const subject *it)
{
    enum { COUNT = 300, N_SLOTS = 7 };
    side *s = it->side;
    const int32_t *accepted = random_order(s->trial, N_SLOTS);
    int32_t *positions = random_order(s->trial, COUNT + 1), *slots = filled(s->trial, COUNT + 1, 1);
    int32_t *on_device = put_integers(s, positions, COUNT + 1);
    for (int32_t i = 0; i < COUNT; i++) {
        slots[i] = (int32_t)random_below(&s->trial->seed, N_SLOTS + 1) - 1;
        if (slots[i] >= 0) positions[i] += accepted[slots[i]];
    }
    const int32_t *device_slots = put_integers(s, slots, COUNT + 1);
    const int32_t *device_accepted = put_integers(s, accepted, N_SLOTS);
    for (int32_t count = 0; count <= COUNT; count += COUNT)
        ON(s, advance_positions(s->device, it->sampler, on_device, device_slots, count,
                                device_accepted, &err));
    expect_integers(s, "positions", on_device, positions, COUNT + 1);
}

/* ---- Drafting -------------------------------------------------------------------------------- */

/* The padding would win if it counted. */
static const float *put_padded_logits(side *s)
{
    const round_spec *spec = s->trial->spec;
    const round_state *state = s->trial->state;
    size_t vocabulary = spec->vocabulary, pitch = vocabulary + spec->padding;
    size_t count = count_rows(spec) * pitch;
    float *logits = host_array(s->trial, count, sizeof *logits);
    for (size_t i = 0; i < count; i++)
        logits[i] = i % pitch < vocabulary ? state->logits[i / pitch * vocabulary + i % pitch] : 99;
    return put(s, logits, count * sizeof *logits);
}

/* In a CUDA graph if there are any, which is captured before the positions are there. */
static void run_operator(const subject *it, mr_batch *batch)
{
    side *s = it->side;
    const round_state *state = s->trial->state;
    size_t size = batch->n_sequences * sizeof *state->starts;
    mr_operands operands = {.src = {put_padded_logits(s)}};
    int32_t *starts = put(s, NULL, size);
    batch->round.starts = starts;
    mr_graph *graph = NULL;
    if (s->device->backend->begin_capture) {
        ON(s, begin_capture(s->device, &err));
        ON(s, run(s->device, it->sample_op, &operands, batch, &err));
        ON(s, end_capture(&graph, s->device, &err));
    }
    ON(s, copy_in(s->device, starts, state->starts, size, &err));
    if (!graph) {
        ON(s, run(s->device, it->sample_op, &operands, batch, &err));
        return;
    }
    ON(s, replay(s->device, graph, &err));
    ON(s, wait(s->device, &err));
    s->device->backend->free_graph(s->device, graph);
}

static void check_drafting(const subject *it)
{
    side *s = it->side;
    const round_spec *spec = s->trial->spec;
    const round_state *state = s->trial->state;
    int32_t n_rows = count_rows(spec), count = spec->n_sequences * MR_MAX_DRAFTS;
    int32_t *expected = filled(s->trial, count, UNTOUCHED), *posted = filled(s->trial, count, 0);
    mr_batch batch = {.n_tokens = n_rows, .n_sequences = spec->n_sequences, .n_logit_rows = n_rows};
    batch.round =
        (mr_round){1 + MR_MAX_DRAFTS, spec->first_draft,
                   .params = put(s, state->params, spec->n_sequences * sizeof *state->params),
                   .drafts = put_integers(s, expected, count)};
    for (int32_t row = 0; row < n_rows; row++)
        expected[row / spec->rows_each * MR_MAX_DRAFTS + spec->first_draft +
                 row % spec->rows_each] = MR_MAX(it->tokens[row], 0);
    run_operator(it, &batch);
    expect_integers(s, "drafts", batch.round.drafts, expected, count);

    /* What comes after the posting does not reach the copy. */
    ON(s, post_drafts(s->device, it->sampler, batch.round.drafts, count, &err));
    ON(s, copy_in(s->device, batch.round.drafts, posted, count * sizeof *posted, &err));
    ON(s, collect_drafts(posted, s->device, it->sampler, &err));
    compare_integers(s, "posted drafts", posted, expected, count);
    assert_fails(s->device->backend->post_drafts(s->device, it->sampler, batch.round.drafts,
                                                 n_rows * MR_MAX_DRAFTS + 1, &err),
                 MR_ERR_ARGUMENT, "drafts exceed");
}

void check_round(trial *t)
{
    const round_spec *spec = t->spec;
    const round_state *state = t->state;
    int32_t n_rows = count_rows(spec);
    draw_inputs(t);
    mr_sample *samples = host_array(t, n_rows, sizeof *samples);
    for (int32_t row = 0; row < n_rows; row++) samples[row] = request_of(t, row);

    for (int i = 0; i < t->n_sides; i++) {
        subject it = {
            &t->sides[i], state->samplers[i], state->operators[i],
            .logits = put(&t->sides[i], state->logits, sizeof(float) * n_rows * spec->vocabulary)};
        it.tokens = sample_tokens(&it, NULL, samples, n_rows, NULL);
        for (int32_t wrong = 0; wrong < MR_MIN(spec->rows_each, 3); wrong++)
            check_acceptance(&it, spec->rows_each - 1 - wrong);
        check_advancing(&it);
        if (spec->first_draft + spec->rows_each <= MR_MAX_DRAFTS) check_drafting(&it);
    }
}
