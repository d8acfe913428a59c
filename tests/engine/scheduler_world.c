#include "scheduler_world.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"

static int32_t map_pages(void *user, int32_t group, int32_t wanted)
{
    (void)group;
    return MR_MIN(MR_ROUND_UP(wanted, 3), ((world *)user)->device_pages);
}

world *make_world(mr_limits limits, int32_t block_size, const int32_t *windows, int32_t n_groups,
                  int32_t n_pages, int32_t n_states, size_t keep)
{
    world *w = mr_alloc(1, sizeof *w);
    assert_non_null(w);
    mr_program program = {
        .block_size = block_size, .n_groups = n_groups, .state_bytes = n_states > 0};
    mr_kv_cache_config config = {.keep = keep, .map = map_pages, .user = w};
    for (int32_t g = 0; g < n_groups; g++) {
        program.groups[g] = (mr_cache_group){1, windows[g]};
        config.n_pages[g] = n_pages + 1;
    }
    config.n_pages[MR_STATE_POOL] = n_states + 1;
    limits.context = CONTEXT;
    w->limits = limits;
    w->device_pages = MOST_PAGES;
    mr_kv_cache_init(&w->cache, &program, &config);
    assert_ok(mr_scheduler_init(&w->scheduler, &w->cache, &limits, limits.tokens, INFINITY, &err));
    return w;
}

void let_speculate(world *w, int speculates, int32_t max_drafts, int32_t block_tokens)
{
    w->speculates = speculates;
    mr_scheduler_allow_rounds(&w->scheduler, &(mr_program){.max_drafts = max_drafts,
                                                           .drafter.block_tokens = block_tokens});
}

int32_t between(world *w, int32_t low, int32_t high)
{
    return low + (int32_t)random_below(&w->random, high - low + 1);
}

/* ---- The pretend device ---------------------------------------------------------------------- */

static int32_t token_after(uint64_t history)
{
    return (int32_t)(history % 3);
}

/* Drafts for the positions after `anchor`, given the history up to it. */
static void make_drafts(world *w, int32_t *drafts, int32_t n_drafts, uint64_t history)
{
    for (int32_t i = 0; i < n_drafts; i++) {
        drafts[i] = (token_after(history) + (between(w, 0, 3) == 0)) % 3;
        history = mr_mix(history + drafts[i]);
    }
}

static void write_position(world *w, client *c, int32_t p, int32_t token)
{
    int32_t block_size = w->cache.block_size;
    assert_in_range(p, 0, w->limits.context - 1);
    c->history[p] = mr_mix((p ? c->history[p - 1] : 0) + token);
    for (int32_t g = 0; g < w->cache.n_groups; g++) {
        int32_t page = c->sequence.tables[g].pages[p / block_size];
        assert_in_range(page, 1, w->cache.pools[g].n_mapped - 1);
        const mr_page *entry = &w->cache.pools[g].pages[page];
        assert_true(entry->ref_count == 1 && !entry->published);
        w->memory[g][page][p % block_size].value = c->history[p];
        w->memory[g][page][p % block_size].step = w->n_steps;
        w->memory[g][page][p % block_size].writer = c;
    }
}

static void write_run(world *w, queued_step *step, int32_t index)
{
    const mr_run *run = &step->runs[index];
    client *c = (client *)run->sequence;
    const mr_sequence *s = run->sequence;
    int32_t start = step->starts[index], *drafts = step->drafts[index];
    if (c->first_start < 0) c->first_start = start;
    bool on_host = run->start < s->n_tokens;
    assert_true(on_host || w->scheduler.n_stages == 1);
    if (!on_host) assert_true(run->start == s->n_tokens && run->n_tokens == 1);
    for (int32_t p = start; p < start + run->n_tokens; p++)
        write_position(w, c, p, on_host ? s->tokens[p] : w->slots[s->slot]);
    if (step->plan.n_drafts == 0) return;

    if (s->drafts_on_device)
        make_drafts(w, drafts, run->n_drafts, c->history[start]);
    else
        memcpy(drafts, s->tokens + s->n_tokens, run->n_drafts * sizeof *drafts);
    for (int32_t i = 0; i < MR_MAX(step->plan.n_drafts, w->scheduler.block_tokens - 1); i++)
        write_position(w, c, start + 1 + i, i < run->n_drafts ? drafts[i] : 7);
}

static void attend(const world *w, const mr_run *run, int32_t start)
{
    const client *c = (const client *)run->sequence;
    int32_t block_size = w->cache.block_size;
    for (int32_t g = 0; g < w->cache.n_groups; g++) {
        int32_t window = w->cache.groups[g].window;
        for (int32_t p = mr_window_start(start, window); p < start + run->n_tokens; p++) {
            int32_t page = run->sequence->tables[g].pages[p / block_size], slot = p % block_size;
            assert_true(w->memory[g][page][slot].value == c->history[p]);
            assert_true(w->memory[g][page][slot].step < w->n_steps ||
                        w->memory[g][page][slot].writer == c);
        }
        /* A window gives back what it has passed. */
        assert_true(run->sequence->tables[g].first >=
                    mr_window_start(run->start, window) / block_size);
    }
}

static void read_state(const world *w, const mr_run *run, int32_t start)
{
    const struct world_state *state = &w->states[run->old_state];
    assert_in_range(start, state->first, state->last);
    assert_true(state->values[start - state->first] ==
                ((const client *)run->sequence)->history[start - 1]);
    assert_true(state->step < w->n_steps);
}

/* All writes of a step come first, so that any which could race with a read spoils it. */
static void carry_states(world *w, const queued_step *step)
{
    const mr_pages *pool = &w->cache.pools[MR_STATE_POOL];
    for (int32_t i = 0; i < step->plan.n_runs; i++) {
        const mr_run *run = &step->runs[i];
        int32_t start = step->starts[i], end = start + run->n_tokens + step->plan.n_drafts;
        assert_in_range(run->new_state, 1, pool->n_mapped - 1);
        assert_true(pool->pages[run->new_state].ref_count == 1);
        assert_false(pool->pages[run->new_state].published);
        struct world_state *state = &w->states[run->new_state];
        assert_true(state->step < w->n_steps);
        if (start > 0 && run->old_state == run->new_state) read_state(w, run, start);
        *state = (struct world_state){step->plan.n_drafts ? start : end, end, .step = w->n_steps};
        for (int32_t p = state->first; p <= end; p++)
            state->values[p - state->first] = ((const client *)run->sequence)->history[p - 1];
    }
    for (int32_t i = 0; i < step->plan.n_runs; i++)
        if (step->starts[i] > 0 && step->runs[i].old_state != step->runs[i].new_state)
            read_state(w, &step->runs[i], step->starts[i]);
}

static void sample_run(world *w, queued_step *step, int32_t index)
{
    const mr_run *run = &step->runs[index];
    const uint64_t *history =
        ((client *)run->sequence)->history + step->starts[index] + run->n_tokens - 1;
    int32_t *results = step->results[index], accepted = 0;
    for (int32_t d = 0; d <= run->n_drafts; d++) results[d] = token_after(history[d]);
    while (accepted < run->n_drafts && results[accepted] == step->drafts[index][accepted])
        accepted++;
    if (run->n_logits > 0) w->slots[run->sequence->slot] = results[accepted];
    if (step->plan.n_drafts > 0) w->slot_accepted[run->sequence->slot] = accepted;
}

static void run_on_device(world *w, queued_step *step)
{
    const mr_step_plan *plan = &step->plan;
    int32_t n_tokens = 0, n_logits = 0;
    uint32_t slots_used = 0;
    step->number = ++w->n_steps;
    for (int32_t i = 0; i < plan->n_runs; i++) {
        const mr_run *run = &plan->runs[i];
        assert_in_range(run->n_logits, 0, run->n_tokens);
        assert_in_range(run->start + run->n_tokens, run->start + 1, run->sequence->goal);
        assert_false(i > 0 && run->n_tokens == 1 && run[-1].n_tokens > 1);
        assert_in_range(run->sequence->slot, 0, w->limits.sequences - 1);
        assert_false(slots_used >> run->sequence->slot & 1);
        slots_used |= 1u << run->sequence->slot;
        n_tokens += run->n_tokens + plan->n_drafts;
        n_logits += run->n_logits + plan->n_drafts;
        step->starts[i] = run->start + (run->unsettled ? w->slot_accepted[run->sequence->slot] : 0);
        assert_true(step->starts[i] <= run->start + run->unsettled);
        write_run(w, step, i);
    }
    assert_true(n_tokens <= w->limits.tokens && n_logits <= w->limits.logit_rows);
    if (w->cache.has_states) carry_states(w, step);
    for (int32_t i = 0; i < plan->n_runs; i++) {
        attend(w, &plan->runs[i], step->starts[i]);
        sample_run(w, step, i);
    }
}

/* ---- The pretend engine ---------------------------------------------------------------------- */

/* Prompts of one family agree as far as both go. */
void fill_tokens(client *c, int32_t from, int32_t to, uint64_t family)
{
    for (int32_t p = from; p < to; p++) {
        c->sequence.tokens[p] = (int32_t)(mr_mix(mr_mix(family) + p) % 3);
        c->history[p] = mr_mix((p ? c->history[p - 1] : 0) + c->sequence.tokens[p]);
    }
    c->sequence.n_tokens = to;
}

void start_job(world *w, client *c, int32_t goal, int32_t next_logit)
{
    c->sequence.goal = goal;
    c->sequence.next_logit = c->rows_from = next_logit;
    c->n_rows = 0;
    c->first_start = -1;
    c->state = ACTIVE;
    assert_ok(mr_scheduler_add(&w->scheduler, &c->sequence, &err));
}

void submit(world *w, client *c, uint64_t family, int32_t n_prompt, int32_t n_reply, bool scores)
{
    assert_true(mr_sequence_reserve(&c->sequence, &w->cache, CONTEXT + MR_LOOKAHEAD));
    fill_tokens(c, 0, n_prompt, family);
    c->n_prompt = n_prompt;
    c->sequence.prefix_caching = c->sequence.generates = true;
    c->sequence.drafts_on_device = w->speculates == DEVICE_DRAFTS && between(w, 0, 7) > 0;
    c->sequence.n_drafts = c->sequence.drafts_on_device ? MR_MAX_DRAFTS : 0;
    c->sequence.fixed_drafts = w->speculates && between(w, 0, 3) > 0;
    start_job(w, c, n_prompt - 1 + n_reply, scores ? 0 : n_prompt - 1);
}

static void forget_runs(world *w, const client *c)
{
    for (int k = 0; k <= w->n_in_flight; k++)
        for (int32_t i = 0; i < w->steps[k].plan.n_runs; i++)
            if (w->steps[k].runs[i].sequence == &c->sequence) w->steps[k].runs[i].sequence = NULL;
}

void answer(world *w, client *c)
{
    forget_runs(w, c);
    mr_scheduler_remove(&w->scheduler, &c->sequence);
    c->state = ANSWERED;
}

static void draft(world *w, client *c)
{
    mr_sequence *s = &c->sequence;
    uint64_t history = mr_mix(c->history[s->n_tokens - 2] + s->tokens[s->n_tokens - 1]);
    s->n_drafts = between(w, 0, 2) ? between(w, 1, MR_MAX_DRAFTS) : 0;
    make_drafts(w, s->tokens + s->n_tokens, s->n_drafts, history);
}

/* Appends the accepted drafts, and returns how many they are. */
static int32_t accept_drafts(world *w, mr_run *run, const int32_t *drafts, const int32_t *results)
{
    mr_sequence *s = run->sequence;
    int32_t n = 0, stop_at = ((client *)s)->stop_at;
    for (; n < run->n_drafts && drafts[n] == results[n] && s->n_tokens + 1 != stop_at &&
           s->n_tokens < s->goal;
         n++)
        s->tokens[s->n_tokens++] = drafts[n];
    w->n_accepted += n;
    w->n_rejected += run->n_drafts - n;
    s->tokens[s->n_tokens] = results[n];
    mr_scheduler_settle_run(&w->scheduler, run, n,
                            s->n_tokens + 1 == stop_at || s->n_tokens == s->goal);
    return n;
}

static void settle(world *w, queued_step *queued, int32_t index)
{
    mr_run *run = &queued->runs[index];
    const int32_t *results = queued->results[index];
    int64_t step = queued->number;
    client *c = (client *)run->sequence;
    mr_sequence *s = &c->sequence;
    assert_int_equal(run->start, queued->starts[index]);
    if (run->n_drafts > 0) results += accept_drafts(w, run, queued->drafts[index], results);
    int32_t end = run->start + run->n_tokens;
    /* Every row that was asked for comes once and in order, whatever was preempted or cached. */
    if (run->n_logits > 0) assert_int_equal(end - run->n_logits, c->rows_from + c->n_rows);
    c->n_rows += run->n_logits;
    if (!c->is_session && run->n_logits > 0 && end >= c->n_prompt) {
        assert_int_equal(end, s->n_tokens);
        s->tokens[s->n_tokens++] = *results;
        if (w->speculates == HOST_DRAFTS) draft(w, c);
        s->paused = w->masks_are_late && s->may_undo && between(w, 0, 3) == 0;
        if (end == c->n_prompt)
            c->first_token_in = step;
        else
            c->longest_gap = MR_MAX(c->longest_gap, w->clock - c->last_token_at);
        c->last_token_in = step;
        c->last_token_at = w->clock;
    }
    if (end == s->goal) assert_int_equal(c->rows_from + c->n_rows, s->goal);
    if (end == s->goal && c->is_session) {
        mr_scheduler_park(&w->scheduler, s, end);
        c->state = PARKED;
    } else if (end == s->goal || (!c->is_session && s->n_tokens == c->stop_at)) {
        for (int32_t p = c->n_prompt; p < s->n_tokens; p++)
            assert_int_equal(s->tokens[p], token_after(c->history[p - 1]));
        answer(w, c);
    }
}

static void collect(world *w, queued_step *step)
{
    const mr_step_plan *plan = &step->plan, *queued = &w->steps[1].plan;
    double seconds = 1 + w->token_cost * plan->n_tokens * (1 + plan->n_drafts) +
                     w->prompt_cost * (plan->n_tokens > plan->n_runs);
    if (queued->n_runs > 0 && queued->load.n_extra > 0) seconds = MR_MAX(seconds, w->launch_cost);
    w->clock += seconds;
    if (w->token_cost > 0) mr_scheduler_observe(&w->scheduler, plan, queued, seconds);
    for (int32_t i = 0; i < plan->n_runs; i++)
        if (step->runs[i].sequence) settle(w, step, i);
    mr_scheduler_settle_starts(&w->steps[1].plan);
    memmove(step, step + 1, w->n_in_flight-- * sizeof *step);
    for (int32_t i = 0; i <= w->n_in_flight; i++) w->steps[i].plan.runs = w->steps[i].runs;
}

/* Undoes the runs of paused sequences, and resumes some. Returns whether any was paused. */
static bool exchange_masks(world *w, queued_step *step)
{
    for (mr_run *run = step->runs; run < step->runs + step->plan.n_runs; run++) {
        if (!run->sequence || !run->sequence->paused || run->n_logits == 0) continue;
        mr_scheduler_undo_run(&w->scheduler, run);
        run->sequence = NULL;
        w->n_undone++;
    }
    bool any = false;
    for (client *c = w->clients; c < w->clients + N_CLIENTS; c++) {
        any |= c->sequence.paused;
        c->sequence.paused = c->sequence.paused && between(w, 0, 1);
    }
    return any;
}

bool turn(world *w, bool drain)
{
    queued_step *newer = &w->steps[w->n_in_flight];
    bool pending = w->n_in_flight > 0, stuck = false;
    newer->plan = (mr_step_plan){.runs = newer->runs};
    bool waits = pending && mr_scheduler_must_wait(&w->scheduler, &newer[-1].plan);
    w->n_waits += waits;
    if (!pending || !(drain || waits)) {
        mr_scheduler_plan(&newer->plan, &w->scheduler);
        run_on_device(w, newer);
        stuck = newer->plan.stuck && !pending;
    }
    if (stuck) {
        w->n_stuck++;
        answer(w, (client *)newer->plan.stuck);
    }
    bool queued = newer->plan.n_runs > 0;
    if (pending && !(queued && w->n_in_flight < w->scheduler.n_stages)) collect(w, w->steps);
    bool paused = exchange_masks(w, &w->steps[w->n_in_flight]);
    w->n_in_flight += queued;
    bool worked = pending || stuck || paused || queued;
    assert_true(worked || w->scheduler.queues.n_clients == 0);
    return worked;
}

void run_until_idle(world *w)
{
    for (int turns = 0; turn(w, false); turns++) assert_true(turns < 100000);
}

void end_world(world *w)
{
    run_until_idle(w);
    for (client *c = w->clients; c < w->clients + N_CLIENTS; c++) {
        assert_int_not_equal(c->state, ACTIVE);
        if (c->state == PARKED) answer(w, c);
        mr_sequence_release(&c->sequence);
    }
    /* Every page and state is free: all can be taken again, each once. */
    for (mr_pages *pool = w->cache.pools; pool < w->cache.pools + MR_MAX_POOLS; pool++) {
        assert_int_equal(pool->n_in_use, 0);
        int32_t n_taken = 0;
        for (int32_t page; (page = mr_pages_alloc(pool)) != MR_NO_PAGE; n_taken++)
            assert_int_equal(pool->pages[page].ref_count, 1);
        assert_int_equal(n_taken, MR_MIN(pool->limit, w->device_pages - 1));
        assert_int_equal(pool->n_cached, 0);
    }
    mr_scheduler_release(&w->scheduler);
    mr_kv_cache_release(&w->cache);
    mr_free(w);
}
