#include "rollback_case.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    SEQUENCES = 3,
    RUNS = SEQUENCES + 1, /* a round ends in a padding sequence */
    STATES = 1 + 2 * SEQUENCES,
    LENGTH = 400,
    LONGEST_CHUNK = 40,
};

/* The operator with and without room for rounds, and what it is given. */
typedef struct rollback {
    mr_op plain, speculating;
    const uint8_t *rows; /* [SEQUENCES][LENGTH], and then the rows of rejected drafts */
} rollback;

/* A sequence's part in a step. Its tokens from position `true_end` on will be rejected. */
typedef struct part {
    int32_t start, count, true_end, old_state, new_state;
} part;

/* One operator on one device, with its buffers, and the outputs that it has given or must give. */
typedef struct player {
    side *side;
    const mr_op *op;
    mr_prepared *prepared;
    mr_operands operands;
    struct metadata {
        int32_t positions[RUNS * LENGTH], first_token[RUNS + 1], old_states[RUNS], new_states[RUNS];
    } * metadata;
    uint8_t *input, *output, *states[2]; /* on the host; the states before a step, and after */
    part parts[RUNS];                    /* of the last step */
} player;

void prepare_rollback(trial *t)
{
    const recurrent_shape *shape = &((const rollback_spec *)t->spec)->shape;
    rollback *r = t->state = host_array(t, 1, sizeof *r);
    r->speculating = make_recurrent_op(t, shape);
    r->plain = without_rounds(r->speculating);
    r->rows = random_recurrent_rows(t, shape, &r->plain, (SEQUENCES + 1) * LENGTH);
}

static size_t row_bytes(const mr_view *view)
{
    return view->width * mr_float_size(view->type);
}

static size_t states_bytes(const player *p)
{
    return STATES * mr_op_cache(p->op)->page_bytes;
}

static player make_player(side *s, const mr_op *op)
{
    const mr_limits limits = {.tokens = RUNS * LENGTH, .sequences = RUNS, .context = LENGTH};
    player p = {s, op, prepare_op(s, op, &limits), .metadata = put(s, NULL, sizeof *p.metadata)};
    p.operands = (mr_operands){.src = {put(s, NULL, limits.tokens * row_bytes(op->src))},
                               .dst = put(s, NULL, limits.tokens * row_bytes(&op->dst)),
                               .cache = put(s, NULL, states_bytes(&p))};
    p.input = host_array(s->trial, limits.tokens, row_bytes(op->src));
    p.output = host_array(s->trial, limits.tokens, row_bytes(&op->dst));
    for (int i = 0; i < 2; i++) p.states[i] = host_array(s->trial, states_bytes(&p), 1);
    if (s->trial->refusal.status != MR_OK) abandon(s, "prepare", &s->trial->refusal);
    ON(s, finish_preparing(s->device, &err));
    return p;
}

/* Runs p->parts, and fetches the outputs. */
static void play(player *p, mr_round round)
{
    const rollback *r = p->side->trial->state;
    struct metadata host = {0}, *device = p->metadata;
    mr_batch batch = {.n_sequences = round.n_tokens ? RUNS : SEQUENCES,
                      .positions = device->positions,
                      .first_token = device->first_token,
                      .old_states = device->old_states,
                      .new_states = device->new_states,
                      .round = round};
    size_t bytes = row_bytes(p->op->src);
    for (int32_t s = 0; s < batch.n_sequences; s++) {
        const part *run = &p->parts[s];
        for (int32_t at = run->start; at < run->start + run->count; at++) {
            size_t row = (at < run->true_end ? s : SEQUENCES) * LENGTH + at;
            memcpy(p->input + batch.n_tokens * bytes, r->rows + row * bytes, bytes);
            host.positions[batch.n_tokens++] = at;
        }
        batch.n_single += run->count == 1 && batch.n_single == s;
        batch.longest_run = MR_MAX(batch.longest_run, run->count);
        host.first_token[s + 1] = batch.n_tokens;
        host.old_states[s] = run->old_state, host.new_states[s] = run->new_state;
    }
    side *s = p->side;
    ON(s, copy_in(s->device, device, &host, sizeof host, &err));
    ON(s, copy_in(s->device, (void *)p->operands.src[0], p->input, batch.n_tokens * bytes, &err));
    ON(s, run(s->device, p->prepared, &p->operands, &batch, &err));
    ON(s, copy_out(s->device, p->output, p->operands.dst, batch.n_tokens * row_bytes(&p->op->dst),
                   &err));
}

static uint8_t *fetch_states(player *p, int which)
{
    ON(p->side,
       copy_out(p->side->device, p->states[which], p->operands.cache, states_bytes(p), &err));
    return p->states[which];
}

/* Gives the outputs, as [SEQUENCES][LENGTH] rows. */
static uint8_t *decode_plainly(player *p)
{
    size_t bytes = row_bytes(&p->op->dst);
    uint8_t *outputs = host_array(p->side->trial, SEQUENCES * LENGTH, bytes);
    for (int32_t at = 0; at < LENGTH; at++) {
        for (int32_t s = 0; s < SEQUENCES; s++)
            p->parts[s] = (part){at, 1, LENGTH, at ? 1 + s : MR_SPARE_STATE, 1 + s};
        play(p, (mr_round){0});
        for (int32_t s = 0; s < SEQUENCES; s++)
            memcpy(outputs + (s * LENGTH + at) * bytes, p->output + s * bytes, bytes);
    }
    return outputs;
}

/* All is f32, with errors of 1e-5 a token that add in squares over a head's memory of about 100. */
static void compare_outputs(player *p, const char *what, const uint8_t *ours,
                            const uint8_t *expected, size_t n_rows)
{
    const mr_view *dst = &p->op->dst;
    trial *t = p->side->trial;
    compare_rows(p->side, what, widened(t, ours, n_rows * dst->width, dst->type),
                 widened(t, expected, n_rows * dst->width, dst->type), n_rows, dst->width,
                 (tolerance){dst->type, 1e-4});
}

/* ---- The mix of steps ------------------------------------------------------------------------ */

typedef struct mix {
    player player;
    const uint8_t *expected;
    bool exact;
    const char *last_kind;
    int32_t lengths[SEQUENCES], states[SEQUENCES];
} mix;

static int32_t below(mix *m, int32_t bound)
{
    return (int32_t)random_below(&m->player.side->trial->seed, bound);
}

/* Plays a step, and checks the tokens that hold and the snapshots that it read. */
static void check_step(mix *m, const char *kind, mr_round round)
{
    player *p = &m->player;
    if (p->side->trial->n_complaints) return; /* all that follows would be wrong too */
    const uint8_t *before = fetch_states(p, 0), *ours = p->output;
    play(p, round);
    const uint8_t *after = fetch_states(p, 1);
    size_t bytes = row_bytes(&p->op->dst), page = mr_op_cache(p->op)->page_bytes;
    for (int32_t s = 0; s < SEQUENCES; ours += p->parts[s++].count * bytes) {
        const part *run = &p->parts[s];
        char what[200];
        snprintf(what, sizeof what, "%s after %s: %d tokens at %d, first draft %d, state %d to %d",
                 kind, m->last_kind, run->count, run->start, round.first_draft, run->old_state,
                 run->new_state);
        const uint8_t *expected = m->expected + (s * LENGTH + run->start) * bytes;
        int32_t n_true = MR_MIN(run->count, run->true_end - run->start);
        if (n_true > 0 && m->exact) compare_bytes(p->side, what, ours, expected, n_true * bytes);
        if (n_true > 0 && !m->exact) compare_outputs(p, what, ours, expected, n_true);
        size_t old = run->old_state * page;
        if (run->old_state != run->new_state && run->old_state != MR_SPARE_STATE)
            compare_bytes(p->side, "a snapshot", after + old, before + old, page);
    }
    m->last_kind = kind;
}

/* Moves a sequence on by `n_true` of `count` tokens. One time in four it changes its state. */
static void advance(mix *m, int32_t s, int32_t count, int32_t n_true)
{
    int32_t start = m->lengths[s], old = m->states[s];
    if (old == MR_SPARE_STATE || below(m, 4) == 0)
        m->states[s] = old == 1 + s ? 1 + SEQUENCES + s : 1 + s;
    m->lengths[s] += n_true;
    m->player.parts[s] = (part){start, count, m->lengths[s], old, m->states[s]};
}

static void check_ordinary_step(mix *m, int32_t longest)
{
    for (int32_t s = 0; s < SEQUENCES; s++) {
        int32_t count = below(m, 3) ? 1 + below(m, longest) : 1;
        advance(m, s, count, count);
    }
    check_step(m, longest > 1 ? "prefill" : "decode", (mr_round){0});
}

/* A draft model's passes take the same tokens as the round that follows them, but for the last. */
static void check_drafting(mix *m, int32_t n_tokens)
{
    part *parts = m->player.parts, round[RUNS];
    memcpy(round, parts, sizeof round);
    for (int32_t pass = 0; pass < n_tokens - 1; pass++) {
        for (int32_t s = 0; s < RUNS; s++) {
            parts[s].start = round[s].start + pass, parts[s].count = 1;
            if (pass) parts[s].old_state = parts[s].new_state;
        }
        check_step(m, "a draft pass", (mr_round){n_tokens, .first_draft = pass});
    }
    memcpy(parts, round, sizeof round);
}

/* Sequences keep none of their drafts, all, or some, or go back to the round's very start. The
 * round may follow a draft model's passes, or those may be all that there is. */
static void check_round(mix *m)
{
    enum { PASSES_ALONE, PASSES_FIRST }; /* and otherwise none */
    int32_t n_tokens = 1 + below(m, recurrence_of(m->player.op).round_tokens);
    int32_t kind = n_tokens > 1 ? below(m, 5) : -1, most = n_tokens - (kind == PASSES_ALONE);
    for (int32_t s = 0; s < SEQUENCES; s++) {
        const int32_t choices[] = {0, 1, most, 1 + below(m, most)};
        advance(m, s, n_tokens, choices[below(m, MR_COUNT(choices))]);
    }
    m->player.parts[SEQUENCES] = (part){1, n_tokens, 0, MR_SPARE_STATE, MR_SPARE_STATE};
    if (kind == PASSES_ALONE || kind == PASSES_FIRST) check_drafting(m, n_tokens);
    if (kind != PASSES_ALONE) check_step(m, "a round", (mr_round){.n_tokens = n_tokens});
}

static bool has_room(const mix *m)
{
    for (int32_t s = 0; s < SEQUENCES; s++)
        if (m->lengths[s] + LONGEST_CHUNK >= LENGTH) return false;
    return true;
}

static void check_mix(mix *m)
{
    while (has_room(m)) {
        int32_t kind = below(m, 8);
        if (kind < 5)
            check_round(m);
        else if (kind == 5 && m->exact)
            check_ordinary_step(m, LONGEST_CHUNK);
        else
            for (int32_t i = below(m, 2) ? 1 : 1 + below(m, 10); i > 0; i--)
                check_ordinary_step(m, 1);
    }
}

static void check_last_states(mix *m, player *plain)
{
    player *p = &m->player;
    for (int32_t s = 0; s < SEQUENCES; s++)
        advance(m, s, LENGTH - m->lengths[s], LENGTH - m->lengths[s]);
    check_step(m, "the last prefill", (mr_round){0});
    const mr_recurrence ours = recurrence_of(p->op), theirs = recurrence_of(plain->op);
    for (int32_t s = 0; s < SEQUENCES; s++) {
        const float *state = state_in(fetch_states(p, 0), ours, m->states[s]);
        const float *expected = state_in(fetch_states(plain, 0), theirs, 1 + s);
        compare_bytes(p->side, "the last S", matrices_at(p->side->trial, state, ours, LENGTH),
                      matrices_at(p->side->trial, expected, theirs, LENGTH),
                      mr_state_history(ours, 0) * sizeof(float));
    }
}

static void check_exactly(side *s, const uint8_t *reference)
{
    const rollback *r = s->trial->state;
    player plain = make_player(s, &r->plain);
    mix m = {make_player(s, &r->speculating), decode_plainly(&plain), true, .last_kind = "nothing"};
    compare_outputs(&plain, "plain decoding", m.expected, reference, SEQUENCES * LENGTH);
    check_mix(&m);
    check_last_states(&m, &plain);
}

void check_rollback(trial *t)
{
    const rollback *r = t->state;
    player on_cpu = make_player(&t->sides[REFERENCE], &r->plain);
    const uint8_t *reference = decode_plainly(&on_cpu);
    if (!((const rollback_spec *)t->spec)->exact) {
        check_mix(&(mix){make_player(&t->sides[TESTED], &r->speculating), reference,
                         .last_kind = "nothing"});
        return;
    }
    side s = {.trial = t, .name = "deterministic"};
    const char *arch = getenv("MILLRACE_TEST_CUDA_ARCH");
    const mr_device_config config = {t->sides[TESTED].device->is_gpu ? "cuda" : "cpu",
                                     .cuda_arch = arch ? (int32_t)strtol(arch, NULL, 10) : 0,
                                     .tuning = MR_TUNING_OFF, .deterministic = true};
    mr_error err = {0};
    if (mr_device_open(&s.device, &config, &err) != MR_OK) abandon(&s, "open", &err);
    check_exactly(&s, reference);
    release_holdings(&s);
    s.device->backend->close(s.device);
}
