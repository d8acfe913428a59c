/* The scheduler and its pages, driven as the engine drives them, but on a pretend device.
 *
 * The device's cache holds, for each position, a hash of all tokens up to it. A step checks every
 * entry that it attends to, so a page that is stale, shared too soon or handed on too early fails
 * at once. A recurrent state is the hash of all tokens that it has taken in. */
#include "base/memory.h"
#include "check.h"
#include "engine/prefix.h"
#include "engine/scheduler.h"

enum { CONTEXT = 96, MOST_PAGES = 600, LARGEST_BLOCK = 8, MOST_BATCH = 6, N_CLIENTS = 40 };

typedef enum client_state { UNBORN, ACTIVE, PARKED, ANSWERED } client_state;

typedef struct client {
    mr_sequence sequence;
    client_state state;
    bool is_session;
    int32_t n_prompt, stop_at; /* a request stops early at that length */
    int32_t rows_from, n_rows; /* logits that it asked for, and has had */
    int32_t first_start;       /* of its first run, or -1 */
    uint64_t history[CONTEXT]; /* what the cache should hold */
} client;

typedef struct queued_step {
    mr_run runs[MOST_BATCH];
    int32_t drawn[MOST_BATCH][1 + MR_MOST_DRAFTS];
    mr_step_plan plan;
} queued_step;

typedef struct world {
    uint64_t random;
    mr_limits limits;
    mr_paging paging;
    mr_scheduler scheduler;
    int32_t device_pages; /* which may be fewer than were promised */
    struct {
        uint64_t value;
        int64_t step;
        const client *writer;
    } memory[2][MOST_PAGES][LARGEST_BLOCK];
    struct {
        uint64_t value;
        int64_t step;
    } states[MOST_PAGES];
    int32_t slots[MOST_BATCH];
    queued_step steps[2];
    bool speculates;
    int64_t n_steps, n_stuck, n_waits, n_accepted, n_rejected;
    client clients[N_CLIENTS];
} world;

static int32_t map_pages(void *user, int32_t group, int32_t wanted)
{
    (void)group;
    return MR_MIN(MR_ROUND_UP(wanted, 3), ((world *)user)->device_pages);
}

static world *make_world(mr_limits limits, int32_t block_size, const int32_t *windows,
                         int32_t n_groups, int32_t n_pages, int32_t n_states, size_t keep)
{
    world *w = mr_alloc(1, sizeof *w);
    assert_non_null(w);
    mr_program program = {
        .block_size = block_size, .n_groups = n_groups, .state_bytes = n_states > 0};
    mr_paging_config config = {.keep = keep, .map = map_pages, .user = w};
    for (int32_t g = 0; g < n_groups; g++) {
        program.groups[g] = (mr_cache_group){1, windows[g]};
        config.n_pages[g] = n_pages + 1;
    }
    config.n_pages[MR_STATE_POOL] = n_states + 1;
    w->limits = limits;
    w->device_pages = MOST_PAGES;
    mr_paging_init(&w->paging, &program, &config);
    assert_ok(mr_scheduler_init(&w->scheduler, &w->paging, &limits, &err));
    for (int i = 0; i < 2; i++) w->steps[i].plan.runs = w->steps[i].runs;
    return w;
}

static int32_t between(world *w, int32_t low, int32_t high)
{
    return low + (int32_t)random_below(&w->random, high - low + 1);
}

/* ---- The pretend device ---------------------------------------------------------------------- */

static int32_t token_after(uint64_t history)
{
    return (int32_t)(history % 3);
}

static void write_run(world *w, const mr_run *run)
{
    client *c = (client *)run->sequence;
    const mr_sequence *s = run->sequence;
    int32_t block_size = w->paging.block_size;
    if (c->first_start < 0) c->first_start = run->start;
    for (int32_t p = run->start; p < run->start + run->n_tokens; p++) {
        bool on_host = p < s->n_tokens + run->n_drafts;
        if (!on_host) assert_true(p == s->n_tokens && run->n_tokens == 1);
        int32_t token = on_host ? s->tokens[p] : w->slots[s->slot];
        c->history[p] = mr_mix((p ? c->history[p - 1] : 0) + token);
        for (int32_t g = 0; g < w->paging.n_groups; g++) {
            int32_t page = s->tables[g].pages[p / block_size];
            assert_in_range(page, 1, w->paging.pools[g].n_mapped - 1);
            const mr_page *entry = &w->paging.pools[g].pages[page];
            assert_true(entry->holders == 1 && !entry->published);
            w->memory[g][page][p % block_size].value = c->history[p];
            w->memory[g][page][p % block_size].step = w->n_steps;
            w->memory[g][page][p % block_size].writer = c;
        }
    }
}

static void attend(const world *w, const mr_run *run)
{
    const client *c = (const client *)run->sequence;
    int32_t block_size = w->paging.block_size;
    for (int32_t g = 0; g < w->paging.n_groups; g++) {
        int32_t window = w->paging.groups[g].window;
        int32_t first = window ? MR_MAX(0, run->start - window + 1) : 0;
        for (int32_t p = first; p < run->start + run->n_tokens; p++) {
            int32_t page = run->sequence->tables[g].pages[p / block_size], slot = p % block_size;
            assert_true(w->memory[g][page][slot].value == c->history[p]);
            assert_true(w->memory[g][page][slot].step < w->n_steps ||
                        w->memory[g][page][slot].writer == c);
        }
        /* A window gives back what it has passed. */
        assert_true(run->sequence->tables[g].first >= first / block_size);
    }
}

/* All writes of a step come first, so that any which could race with a read spoils it. */
static void carry_states(world *w, const mr_step_plan *plan)
{
    const mr_pages *pool = &w->paging.pools[MR_STATE_POOL];
    for (const mr_run *run = plan->runs; run < plan->runs + plan->n_runs; run++) {
        const uint64_t *history = ((const client *)run->sequence)->history;
        assert_in_range(run->new_state, 1, pool->n_mapped - 1);
        assert_true(pool->pages[run->new_state].holders == 1);
        assert_false(pool->pages[run->new_state].published);
        assert_true(w->states[run->new_state].step < w->n_steps);
        if (run->start > 0 && run->old_state == run->new_state)
            assert_true(w->states[run->old_state].value == history[run->start - 1]);
        w->states[run->new_state].value = history[run->start + run->n_tokens - 1];
        w->states[run->new_state].step = w->n_steps;
    }
    for (const mr_run *run = plan->runs; run < plan->runs + plan->n_runs; run++) {
        const uint64_t *history = ((const client *)run->sequence)->history;
        if (run->start == 0 || run->old_state == run->new_state) continue;
        assert_true(w->states[run->old_state].value == history[run->start - 1]);
        assert_true(w->states[run->old_state].step < w->n_steps);
    }
}

static void run_on_device(world *w, queued_step *step)
{
    const mr_step_plan *plan = &step->plan;
    int32_t n_tokens = 0, n_logits = 0;
    uint32_t slots_used = 0;
    w->n_steps++;
    for (int32_t i = 0; i < plan->n_runs; i++) {
        const mr_run *run = &plan->runs[i];
        assert_in_range(run->n_logits, 0, run->n_tokens);
        assert_in_range(run->start + run->n_tokens, run->start + 1, run->sequence->goal);
        assert_false(i > 0 && run->n_tokens == 1 && run[-1].n_tokens > 1);
        assert_in_range(run->sequence->slot, 0, w->limits.sequences - 1);
        assert_false(slots_used >> run->sequence->slot & 1);
        slots_used |= 1u << run->sequence->slot;
        n_tokens += run->n_tokens;
        n_logits += run->n_logits;
        write_run(w, run);
    }
    assert_true(n_tokens <= w->limits.tokens && n_logits <= w->limits.logit_rows);
    if (plan->n_drafts > 0) assert_in_range(n_tokens, 2, 1 + MR_MOST_DRAFTS);
    if (w->paging.has_states) carry_states(w, plan);
    for (int32_t i = 0; i < plan->n_runs; i++) {
        const mr_run *run = &plan->runs[i];
        attend(w, run);
        const uint64_t *history = ((client *)run->sequence)->history;
        int32_t last_known = run->start + run->n_tokens - 1 - run->n_drafts;
        for (int32_t d = 0; d <= run->n_drafts; d++)
            step->drawn[i][d] = token_after(history[last_known + d]);
        if (run->n_logits > 0 && run->n_drafts == 0)
            w->slots[run->sequence->slot] = step->drawn[i][0];
    }
}

/* ---- The pretend engine ---------------------------------------------------------------------- */

/* Prompts of one family agree as far as both go. */
static void fill_tokens(client *c, int32_t from, int32_t to, uint64_t family)
{
    for (int32_t p = from; p < to; p++) {
        c->sequence.tokens[p] = (int32_t)(mr_mix(mr_mix(family) + p) % 3);
        c->history[p] = mr_mix((p ? c->history[p - 1] : 0) + c->sequence.tokens[p]);
    }
    c->sequence.n_tokens = to;
}

static void start_job(world *w, client *c, int32_t goal, int32_t next_logit)
{
    c->sequence.goal = goal;
    c->sequence.next_logit = c->rows_from = next_logit;
    c->n_rows = 0;
    c->first_start = -1;
    c->state = ACTIVE;
    mr_scheduler_add(&w->scheduler, &c->sequence);
}

static void submit(world *w, client *c, uint64_t family, int32_t n_prompt, int32_t n_reply,
                   bool scores)
{
    assert_true(mr_sequence_reserve(&c->sequence, &w->paging, CONTEXT + 1 + MR_MOST_DRAFTS));
    fill_tokens(c, 0, n_prompt, family);
    c->n_prompt = n_prompt;
    c->sequence.shared = true;
    start_job(w, c, n_prompt - 1 + n_reply, scores ? 0 : n_prompt - 1);
}

static void forget_runs(world *w, const client *c)
{
    for (int k = 0; k < 2; k++)
        for (int32_t i = 0; i < w->steps[k].plan.n_runs; i++)
            if (w->steps[k].runs[i].sequence == &c->sequence) w->steps[k].runs[i].sequence = NULL;
}

static void answer(world *w, client *c)
{
    forget_runs(w, c);
    mr_scheduler_remove(&w->scheduler, &c->sequence);
    c->state = ANSWERED;
}

/* Drafts that are right, each but for one time in four. */
static void draft(world *w, client *c)
{
    mr_sequence *s = &c->sequence;
    uint64_t history = mr_mix(c->history[s->n_tokens - 2] + s->tokens[s->n_tokens - 1]);
    s->n_drafts = between(w, 0, 2) ? between(w, 1, MR_MOST_DRAFTS) : 0;
    for (int32_t p = s->n_tokens; p < s->n_tokens + s->n_drafts; p++) {
        s->tokens[p] = (token_after(history) + (between(w, 0, 3) == 0)) % 3;
        history = mr_mix(history + s->tokens[p]);
    }
}

static void accept_drafts(world *w, mr_run *run, const int32_t *drawn)
{
    mr_sequence *s = run->sequence;
    int32_t n = 0, stop_at = ((client *)s)->stop_at;
    for (; n < run->n_drafts && s->tokens[s->n_tokens] == drawn[n] && s->n_tokens + 1 != stop_at;
         n++)
        s->n_tokens++;
    w->n_accepted += n;
    w->n_rejected += run->n_drafts - n;
    mr_run_set_drafts(run, n);
}

static void settle(world *w, mr_run *run, const int32_t *drawn)
{
    client *c = (client *)run->sequence;
    mr_sequence *s = &c->sequence;
    if (run->n_drafts > 0) accept_drafts(w, run, drawn);
    int32_t end = run->start + run->n_tokens;
    /* Every row that was asked for comes once and in order, whatever was pre-empted or cached. */
    if (run->n_logits > 0) assert_int_equal(end - run->n_logits, c->rows_from + c->n_rows);
    c->n_rows += run->n_logits;
    if (!c->is_session && run->n_logits > 0 && end >= c->n_prompt) {
        assert_int_equal(end, s->n_tokens);
        s->tokens[s->n_tokens++] = drawn[run->n_drafts];
        if (w->speculates) draft(w, c);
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

/* Returns whether there was anything to do. */
static bool turn(world *w, bool drain)
{
    queued_step *older = &w->steps[0], *newer = &w->steps[1];
    bool pending = older->plan.n_runs > 0, stuck = false;
    newer->plan.n_runs = 0;
    bool waits = pending && mr_scheduler_must_wait(&w->scheduler, &older->plan);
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
    for (int32_t i = 0; i < older->plan.n_runs; i++)
        if (older->runs[i].sequence) settle(w, &older->runs[i], older->drawn[i]);
    *older = *newer;
    older->plan.runs = older->runs;
    bool worked = pending || stuck || older->plan.n_runs > 0;
    assert_true(worked || w->scheduler.running.count + w->scheduler.waiting.count == 0);
    return worked;
}

static void run_until_idle(world *w)
{
    for (int turns = 0; turn(w, false); turns++) assert_true(turns < 100000);
}

static void end_world(world *w)
{
    run_until_idle(w);
    for (client *c = w->clients; c < w->clients + N_CLIENTS; c++) {
        assert_int_not_equal(c->state, ACTIVE);
        if (c->state == PARKED) answer(w, c);
        mr_sequence_release(&c->sequence);
    }
    /* Every page and state is free: all can be taken again, each once. */
    for (mr_pages *pool = w->paging.pools; pool < w->paging.pools + MR_MAX_POOLS; pool++) {
        assert_int_equal(pool->n_held, 0);
        int32_t n_taken = 0;
        for (int32_t page; (page = mr_pages_take(pool)) != MR_NO_PAGE; n_taken++)
            assert_int_equal(pool->pages[page].holders, 1);
        assert_int_equal(n_taken, MR_MIN(pool->limit, w->device_pages - 1));
        assert_int_equal(pool->n_cached, 0);
    }
    mr_scheduler_release(&w->scheduler);
    mr_paging_release(&w->paging);
    mr_free(w);
}

/* ---- Any mix --------------------------------------------------------------------------------- */

static void append_to_session(world *w, client *c, int32_t longest)
{
    int32_t length = c->sequence.n_tokens;
    if (length == longest || between(w, 0, 2) == 0)
        length = between(w, 0, MR_MIN(length, longest - 1));
    assert_true(mr_sequence_reserve(&c->sequence, &w->paging, CONTEXT));
    mr_scheduler_park(&w->scheduler, &c->sequence, length);
    int32_t goal = between(w, length + 1, MR_MIN(length + 30, longest));
    fill_tokens(c, length, goal, between(w, 0, 1000));
    c->is_session = true;
    c->sequence.save_at = length;
    start_job(w, c, goal, between(w, length, goal));
}

static void act(world *w, client *c)
{
    int32_t longest = mr_paging_longest(&w->paging, CONTEXT);
    if (c->state == PARKED || (c->state == UNBORN && between(w, 0, 7) == 0)) {
        append_to_session(w, c, longest);
    } else if (c->state == UNBORN) {
        int32_t n_prompt = between(w, 1, longest), n_reply = between(w, 1, longest - n_prompt + 1);
        c->stop_at = between(w, 0, 2) ? 0 : n_prompt + between(w, 1, n_reply);
        submit(w, c, between(w, 0, 2), n_prompt, n_reply, between(w, 0, 7) == 0);
    } else if (c->state == ACTIVE && between(w, 0, 9) == 0) {
        answer(w, c); /* cancelled */
    }
}

static world *make_random_world(uint64_t seed, bool has_states)
{
    uint64_t *random = &seed;
    mr_limits limits = {.sequences = 1 + (int32_t)random_below(random, MOST_BATCH)};
    limits.logit_rows = limits.sequences + (int32_t)random_below(random, 6);
    limits.tokens = limits.logit_rows + (int32_t)random_below(random, 40);
    int32_t windows[2], block_size = 1 + (int32_t)random_below(random, LARGEST_BLOCK);
    for (int g = 0; g < 2; g++)
        windows[g] = random_below(random, 2) ? 1 + random_below(random, 30) : 0;
    int32_t n_groups = 1 + (int32_t)random_below(random, 2);
    int32_t n_pages = 1 + (int32_t)random_below(random, 3 * CONTEXT / block_size);
    int32_t n_states = has_states ? 1 + (int32_t)random_below(random, 5 * limits.sequences) : 0;
    world *w = make_world(limits, block_size, windows, n_groups, n_pages, n_states,
                          random_below(random, 100));
    w->random = seed;
    return w;
}

static void run_random_worlds(uint64_t n_worlds, bool has_states, bool speculates)
{
    uint64_t preemptions = 0, hits = 0, stuck = 0, accepted = 0, rejected = 0;
    for (uint64_t seed = 1; seed <= n_worlds; seed++) {
        world *w = make_random_world(mr_mix(seed), has_states);
        w->speculates = speculates;
        bool device_falls_short = seed % 5 == 0;
        if (device_falls_short) w->device_pages = between(w, 1, w->paging.pools[0].limit + 1);
        for (int round = 0; round < 200; round++) {
            for (int32_t n = between(w, -2, 2); n > 0; n--)
                act(w, &w->clients[between(w, 0, N_CLIENTS - 1)]);
            turn(w, between(w, 0, 15) == 0);
        }
        run_until_idle(w);
        if (!device_falls_short) assert_int_equal(w->n_stuck, 0);
        preemptions += w->scheduler.preemptions;
        stuck += w->n_stuck;
        accepted += w->n_accepted;
        rejected += w->n_rejected;
        if (!speculates) assert_int_equal(w->n_waits, 0);
        for (int i = 0; i < N_CLIENTS; i++)
            hits += !w->clients[i].is_session && w->clients[i].first_start > 0;
        end_world(w);
    }
    assert_true(preemptions > 1000 && hits > 1000 && stuck > 100); /* the mix reached all paths */
    assert_int_equal(accepted > 1000 && rejected > 1000, speculates);
}

static void any_mix_answers_everyone_and_frees_every_page(void **state)
{
    (void)state;
    run_random_worlds(1500, false, false);
}

static void any_mix_carries_each_state_and_frees_them_all(void **state)
{
    (void)state;
    run_random_worlds(1500, true, false);
}

static void any_mix_takes_back_its_rejected_drafts(void **state)
{
    (void)state;
    run_random_worlds(500, false, true);
}

/* ---- Particular policies --------------------------------------------------------------------- */

static world *make_plain_world(int32_t window, int32_t n_pages, size_t keep)
{
    return make_world((mr_limits){.tokens = 32, .sequences = 4, .logit_rows = 4}, 4, &window, 1,
                      n_pages, 0, keep);
}

/* Runs a request alone, and returns how much of its prompt was cached. */
static int32_t cached_tokens(world *w, int number, uint64_t family, int32_t n_prompt)
{
    submit(w, &w->clients[number], family, n_prompt, 1, false);
    run_until_idle(w);
    return w->clients[number].first_start;
}

static void prompts_share_a_step_with_decoding(void **state)
{
    (void)state;
    world *w = make_plain_world(0, 100, SIZE_MAX);
    submit(w, &w->clients[0], 0, 5, 20, false);
    turn(w, false);
    submit(w, &w->clients[1], 1, 70, 1, false);
    const int32_t chunks[] = {31, 31, 8};
    for (size_t i = 0; i < MR_COUNT(chunks); i++) {
        turn(w, false);
        assert_int_equal(w->steps[0].plan.n_runs, 2);
        assert_int_equal(w->steps[0].runs[0].n_tokens, 1);
        assert_int_equal(w->steps[0].runs[1].n_tokens, chunks[i]);
    }
    end_world(w);
}

static void prompts_that_arrive_together_are_computed_once(void **state)
{
    (void)state;
    world *w = make_plain_world(0, 100, SIZE_MAX);
    for (int i = 0; i < 3; i++) submit(w, &w->clients[i], 0, 14, 5, false);
    submit(w, &w->clients[3], 1, 14, 5, false);
    turn(w, false);
    assert_int_equal(w->clients[3].first_start, 0); /* it did not wait behind those that do */
    run_until_idle(w);
    assert_int_equal(w->clients[1].first_start, 12);
    assert_int_equal(w->clients[2].first_start, 12);
    end_world(w);
}

/* Offers drafts for the first `n_drafting` of a decoding batch, and gives the next step's plan. */
static mr_step_plan plan_with_drafts(int batch, int n_drafting, int32_t *shortest_run, bool *waited)
{
    world *w = make_world((mr_limits){.tokens = 32, .sequences = 6, .logit_rows = 32}, 4,
                          (int32_t[]){0}, 1, 100, 0, SIZE_MAX);
    for (int i = 0; i < batch; i++) submit(w, &w->clients[i], i, 3, 30, false);
    for (int i = 0; i < 3; i++) turn(w, false);
    for (int i = 0; i < n_drafting; i++) w->clients[i].sequence.n_drafts = MR_MOST_DRAFTS;
    turn(w, false);
    *waited = w->n_waits > 0;
    if (*waited) turn(w, false);
    mr_step_plan plan = w->steps[0].plan;
    *shortest_run = INT32_MAX;
    for (int32_t i = 0; i < plan.n_runs; i++)
        *shortest_run = MR_MIN(*shortest_run, plan.runs[i].n_tokens);
    end_world(w);
    return plan;
}

static void drafts_share_a_small_step_and_only_they_make_the_host_wait(void **state)
{
    (void)state;
    const struct {
        int batch, n_drafting, n_drafts, shortest_run;
    } cases[] = {{1, 0, 0, 1}, {1, 1, 7, 8}, {2, 2, 6, 4}, {3, 1, 5, 1},
                 {3, 3, 5, 2}, {4, 4, 4, 2}, {5, 5, 0, 1}};
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        int32_t shortest_run;
        bool waited;
        mr_step_plan plan =
            plan_with_drafts(cases[i].batch, cases[i].n_drafting, &shortest_run, &waited);
        assert_int_equal(plan.n_drafts, cases[i].n_drafts);
        assert_int_equal(shortest_run, cases[i].shortest_run);
        assert_int_equal(waited, cases[i].n_drafts > 0);
    }
}

static void the_least_recently_used_prefix_goes_first_and_from_its_end(void **state)
{
    (void)state;
    world *w = make_plain_world(0, 10, SIZE_MAX);
    assert_int_equal(cached_tokens(w, 0, 0, 17), 0);
    assert_int_equal(cached_tokens(w, 1, 1, 17), 0);
    assert_int_equal(cached_tokens(w, 2, 0, 17), 16);
    assert_int_equal(cached_tokens(w, 3, 2, 13), 0); /* two pages are free, and it needs four */
    assert_int_equal(cached_tokens(w, 4, 0, 17), 16);
    assert_int_equal(cached_tokens(w, 5, 1, 17), 8);
    end_world(w);
}

static void a_window_needs_only_the_end_of_a_cached_prefix(void **state)
{
    (void)state;
    world *w = make_plain_world(9, 4, SIZE_MAX);
    assert_int_equal(mr_paging_longest(&w->paging, CONTEXT), CONTEXT);
    assert_int_equal(cached_tokens(w, 0, 0, 81), 0);
    assert_int_equal(cached_tokens(w, 1, 0, 90), 80);
    assert_int_equal(cached_tokens(w, 2, 0, 40), 0);
    end_world(w);
}

static void a_modest_cache_is_reused_rather_than_grown(void **state)
{
    (void)state;
    world *w = make_plain_world(0, 500, 12);
    for (int i = 0; i < N_CLIENTS; i++) cached_tokens(w, i, i, 17);
    assert_in_range(w->paging.pools[0].n_made, 12, 12 + 5);
    end_world(w);
}

static void equal_hashes_of_different_tokens_are_no_hit(void **state)
{
    (void)state;
    world *w = make_plain_world(0, 10, SIZE_MAX);
    mr_pages *pool = &w->paging.pools[0];
    int32_t page = mr_pages_take(pool);
    mr_pages_publish(pool, page, 7, (int32_t[]){1, 2, 3, 4});
    assert_int_equal(mr_pages_find(pool, 7, (int32_t[]){1, 2, 3, 4}), page);
    assert_int_equal(mr_pages_find(pool, 7, (int32_t[]){1, 2, 3, 5}), MR_NO_PAGE);
    mr_pages_drop(pool, page);
    end_world(w);
}

/* ---- Snapshots of recurrent state ------------------------------------------------------------ */

static world *make_hybrid_world(int32_t n_pages, int32_t n_states)
{
    return make_world((mr_limits){.tokens = 64, .sequences = 4, .logit_rows = 4}, 4, (int32_t[]){0},
                      1, n_pages, n_states, SIZE_MAX);
}

/* The same for a prompt that starts with `n_common` tokens of an earlier client's sequence. */
static int32_t cached_after(world *w, int number, int earlier, int32_t n_common, int32_t n_prompt)
{
    client *c = &w->clients[number];
    const client *other = &w->clients[earlier];
    submit(w, c, 0, n_prompt, 1, false);
    memcpy(c->sequence.tokens, other->sequence.tokens, n_common * sizeof(int32_t));
    memcpy(c->history, other->history, n_common * sizeof(uint64_t));
    c->sequence.tokens[n_common] = 3 + number; /* which no other has */
    c->history[n_common] = mr_mix(c->history[n_common - 1] + 3 + number);
    fill_tokens(c, n_common + 1, n_prompt, 100 + number);
    run_until_idle(w);
    return c->first_start;
}

static void a_next_turn_reuses_the_last_however_it_was_rewritten(void **state)
{
    (void)state;
    enum { PROMPT = 41, REPLY = 22 };
    world *w = make_hybrid_world(100, 20);
    submit(w, &w->clients[0], 0, PROMPT, REPLY, false);
    run_until_idle(w);
    assert_int_equal(w->paging.pools[MR_STATE_POOL].n_cached, 2);
    assert_int_equal(cached_after(w, 1, 0, PROMPT + REPLY - 1, 90), 60);
    assert_int_equal(cached_after(w, 2, 0, PROMPT + 3, 90), 32);
    assert_int_equal(cached_after(w, 3, 0, PROMPT - MR_REWRITTEN_TOKENS, 90), 32);
    assert_int_equal(cached_tokens(w, 4, 0, PROMPT), 32);
    end_world(w);
}

static void a_common_start_is_saved_where_two_prompts_parted(void **state)
{
    (void)state;
    world *w = make_hybrid_world(100, 20);
    assert_int_equal(cached_tokens(w, 0, 0, 61), 0);
    assert_int_equal(cached_after(w, 1, 0, 30, 61), 0); /* its pages are there, but no state */
    assert_int_equal(cached_after(w, 2, 0, 30, 61), 28);
    end_world(w);
}

static void hybrid_prompts_that_arrive_together_start_together(void **state)
{
    (void)state;
    world *w = make_hybrid_world(100, 20);
    for (int i = 0; i < 4; i++) submit(w, &w->clients[i], i % 3, 22, 5, false);
    turn(w, false);
    assert_int_equal(w->steps[0].plan.n_runs, 3);
    run_until_idle(w);
    assert_int_equal(w->clients[3].first_start, 12);
    end_world(w);
}

static void snapshots_are_bounded_and_go_with_their_pages(void **state)
{
    (void)state;
    world *w = make_hybrid_world(100, 4);
    for (int i = 0; i < 5; i++) cached_tokens(w, i, i, 17);
    assert_int_equal(cached_tokens(w, 5, 4, 17), 8);
    assert_int_equal(cached_tokens(w, 6, 0, 17), 0);
    end_world(w);

    w = make_hybrid_world(5, 20);
    for (int i = 0; i < 5; i++) cached_tokens(w, i, i, 17);
    assert_int_equal(w->paging.pools[MR_STATE_POOL].n_cached, 1);
    end_world(w);
}

/* Rewinds a session, appends to it, and returns where that began to compute. */
static int32_t recomputed_from(world *w, int32_t length, int32_t goal)
{
    client *c = &w->clients[0];
    assert_true(mr_sequence_reserve(&c->sequence, &w->paging, CONTEXT));
    mr_scheduler_park(&w->scheduler, &c->sequence, length);
    fill_tokens(c, length, goal, goal);
    c->is_session = true;
    c->sequence.save_at = length;
    start_job(w, c, goal, goal - 1);
    run_until_idle(w);
    return c->first_start;
}

static void a_rewind_recomputes_from_the_last_append(void **state)
{
    (void)state;
    world *w = make_hybrid_world(100, 20);
    assert_int_equal(recomputed_from(w, 0, 30), 0);
    assert_int_equal(recomputed_from(w, 30, 41), 30);
    assert_int_equal(recomputed_from(w, 30, 42), 30);
    assert_int_equal(recomputed_from(w, 35, 43), 30);
    assert_int_equal(recomputed_from(w, 37, 44), 35);
    assert_int_equal(recomputed_from(w, 36, 45), 0);
    assert_int_equal(w->paging.pools[MR_STATE_POOL].n_made, 2);
    end_world(w);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_mix_answers_everyone_and_frees_every_page),
        cmocka_unit_test(any_mix_carries_each_state_and_frees_them_all),
        cmocka_unit_test(any_mix_takes_back_its_rejected_drafts),
        cmocka_unit_test(prompts_share_a_step_with_decoding),
        cmocka_unit_test(prompts_that_arrive_together_are_computed_once),
        cmocka_unit_test(drafts_share_a_small_step_and_only_they_make_the_host_wait),
        cmocka_unit_test(the_least_recently_used_prefix_goes_first_and_from_its_end),
        cmocka_unit_test(a_window_needs_only_the_end_of_a_cached_prefix),
        cmocka_unit_test(a_modest_cache_is_reused_rather_than_grown),
        cmocka_unit_test(equal_hashes_of_different_tokens_are_no_hit),
        cmocka_unit_test(a_next_turn_reuses_the_last_however_it_was_rewritten),
        cmocka_unit_test(a_common_start_is_saved_where_two_prompts_parted),
        cmocka_unit_test(hybrid_prompts_that_arrive_together_start_together),
        cmocka_unit_test(snapshots_are_bounded_and_go_with_their_pages),
        cmocka_unit_test(a_rewind_recomputes_from_the_last_append),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
