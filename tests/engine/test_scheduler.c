/* The scheduler and its pages: any mix of work, the prefix cache, drafts and snapshots. */
#include "base/memory.h"
#include "engine/cache/prefix.h"
#include "scheduler_world.h"

/* ---- Any mix --------------------------------------------------------------------------------- */

static void append_to_session(world *w, client *c, int32_t longest)
{
    int32_t length = c->sequence.n_tokens;
    if (length == longest || between(w, 0, 2) == 0)
        length = between(w, 0, MR_MIN(length, longest - 1));
    assert_true(mr_sequence_reserve(&c->sequence, &w->cache, CONTEXT));
    mr_scheduler_park(&w->scheduler, &c->sequence, length);
    int32_t goal = between(w, length + 1, MR_MIN(length + 30, longest));
    fill_tokens(c, length, goal, between(w, 0, 1000));
    c->is_session = true;
    c->sequence.save_at = length;
    start_job(w, c, goal, between(w, length, goal));
}

static void act(world *w, client *c)
{
    int32_t longest = mr_kv_cache_longest(&w->cache, CONTEXT);
    if (c->state == PARKED || (c->state == UNBORN && between(w, 0, 7) == 0)) {
        append_to_session(w, c, longest);
    } else if (c->state == UNBORN) {
        int32_t n_prompt = between(w, 1, longest), n_reply = between(w, 1, longest - n_prompt + 1);
        c->stop_at = between(w, 0, 2) ? 0 : n_prompt + between(w, 1, n_reply);
        c->sequence.group = between(w, 0, 3);
        c->sequence.may_undo = between(w, 0, 2) == 0;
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

static void run_random_worlds(uint64_t n_worlds, bool has_states, int speculates, int32_t n_stages)
{
    uint64_t preemptions = 0, hits = 0, stuck = 0, accepted = 0, rejected = 0, undone = 0;
    for (uint64_t seed = 1; seed <= n_worlds; seed++) {
        world *w = make_random_world(mr_mix(seed), has_states);
        int32_t max_drafts = between(w, 1, seed % 3 ? 4 : MR_MAX_DRAFTS);
        bool by_blocks = speculates == DEVICE_DRAFTS && seed % 7 == 0;
        if (speculates) let_speculate(w, speculates, max_drafts, by_blocks ? max_drafts + 1 : 0);
        w->masks_are_late = true;
        w->scheduler.n_stages = n_stages;
        if (seed % 2 || n_stages > 1) {
            w->token_cost = between(w, 1, 100) / 100.0;
            w->scheduler.throttle.min_chunk = between(w, 1, 4);
        }
        if (seed % 4 == 1) w->scheduler.step_seconds = between(w, 1, 10);
        bool device_falls_short = seed % 5 == 0;
        if (device_falls_short) w->device_pages = between(w, 1, w->cache.pools[0].limit + 1);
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
        undone += w->n_undone;
        if (speculates != HOST_DRAFTS && n_stages == 1) assert_int_equal(w->n_waits, 0);
        for (int i = 0; i < N_CLIENTS; i++)
            hits += !w->clients[i].is_session && w->clients[i].first_start > 0;
        end_world(w);
    }
    /* Every path was taken. */
    assert_true(preemptions > 1000 && hits > 1000 && stuck > 100);
    assert_true(n_stages > 1 ? undone == 0 : undone > 1000); /* a pipeline knows of late masks */
    assert_int_equal(accepted > 1000 && rejected > 1000, speculates != NO_DRAFTS);
}

static void any_mix_answers_everyone_and_frees_every_page(void **state)
{
    (void)state;
    run_random_worlds(1500, false, NO_DRAFTS, 1);
}

static void any_mix_carries_each_state_and_frees_them_all(void **state)
{
    (void)state;
    run_random_worlds(1500, true, NO_DRAFTS, 1);
}

static void any_mix_takes_back_its_rejected_drafts(void **state)
{
    (void)state;
    for (int has_states = 0; has_states <= 1; has_states++) {
        run_random_worlds(600, has_states, HOST_DRAFTS, 1);
        run_random_worlds(1000, has_states, DEVICE_DRAFTS, 1);
    }
}

static void any_mix_passes_a_pipeline(void **state)
{
    (void)state;
    for (int has_states = 0; has_states <= 1; has_states++) {
        run_random_worlds(500, has_states, NO_DRAFTS, MOST_STAGES);
        run_random_worlds(500, has_states, has_states ? DEVICE_DRAFTS : HOST_DRAFTS, 2);
    }
}

/* ---- Particular policies --------------------------------------------------------------------- */

static world *make_plain_world(int32_t window, int32_t n_pages, size_t keep)
{
    return make_world((mr_limits){.tokens = 32, .sequences = 4, .logit_rows = 4}, 4, &window, 1,
                      n_pages, 0, keep);
}

static world *make_pipeline(int32_t n_stages)
{
    world *w = make_world((mr_limits){.tokens = 12, .sequences = 6, .logit_rows = 12}, 4,
                          &(int32_t){0}, 1, 200, 0, 0);
    w->scheduler.n_stages = n_stages;
    w->token_cost = 0.01;
    return w;
}

static void a_pipeline_has_a_batch_in_each_stage(void **state)
{
    (void)state;
    world *w = make_pipeline(3);
    submit(w, &w->clients[0], 0, 60, 30, false);
    for (int32_t i = 0; i < 3; i++) turn(w, false);
    for (int32_t i = 0; i < 3; i++) assert_int_equal(w->steps[i].runs[0].start, 12 * i);
    run_until_idle(w);

    for (int i = 1; i <= 6; i++) submit(w, &w->clients[i], i, 2, 60, false);
    for (int i = 0; i < 30 || w->n_in_flight < 3; i++) assert_true(turn(w, false));
    for (int32_t i = 0; i < 3; i++) assert_int_equal(w->steps[i].plan.n_runs, 2);
    for (int i = 2; i <= 6; i++)
        assert_in_range(w->clients[i].sequence.n_tokens - w->clients[1].sequence.n_tokens + 1, 0,
                        2);
    end_world(w);
}

static void sequences_that_draft_pass_a_pipeline_together(void **state)
{
    (void)state;
    world *w = make_pipeline(3);
    let_speculate(w, DEVICE_DRAFTS, 2, 0);
    for (int i = 0; i < 3; i++) {
        mr_sequence *s = &w->clients[i].sequence;
        submit(w, &w->clients[i], i, 5, 80, false);
        s->drafts_on_device = s->fixed_drafts = true, s->n_drafts = 2;
        turn(w, false);
    }
    for (int i = 0; i < 8 || w->n_in_flight == 0; i++) assert_true(turn(w, false));
    assert_int_equal(w->n_in_flight, 1);
    assert_true(w->steps[0].plan.n_runs == 3 && w->steps[0].plan.n_drafts == 2);
    end_world(w);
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
static mr_step_plan plan_with_drafts(int batch, int n_drafting, bool on_device, bool *waited)
{
    world *w = make_world((mr_limits){.tokens = 32, .sequences = 6, .logit_rows = 11}, 4,
                          (int32_t[]){0}, 1, 100, 0, SIZE_MAX);
    let_speculate(w, NO_DRAFTS, 7, 0);
    for (int i = 0; i < batch; i++) submit(w, &w->clients[i], i, 3, 30, false);
    for (int i = 0; i < 3; i++) turn(w, false);
    for (int i = 0; i < n_drafting; i++) {
        mr_sequence *sequence = &w->clients[i].sequence;
        sequence->n_drafts = 7, sequence->fixed_drafts = true,
        sequence->drafts_on_device = on_device;
    }
    turn(w, false);
    if (w->n_waits > 0) turn(w, false);
    mr_step_plan plan = w->steps[0].plan;
    run_until_idle(w);
    *waited = w->n_waits > 0;
    end_world(w);
    return plan;
}

static void a_round_takes_the_rows_there_are_and_waits_only_for_the_hosts_drafts(void **state)
{
    (void)state;
    const struct {
        int batch, n_drafting, n_drafts;
    } cases[] = {{1, 0, 0}, {1, 1, 7}, {2, 2, 4}, {3, 1, 2}, {5, 5, 1}};
    for (size_t i = 0; i < 2 * MR_COUNT(cases); i++) {
        bool waited, on_device = i % 2;
        mr_step_plan plan =
            plan_with_drafts(cases[i / 2].batch, cases[i / 2].n_drafting, on_device, &waited);
        assert_int_equal(plan.n_drafts, cases[i / 2].n_drafts);
        assert_int_equal(waited, plan.n_drafts > 0 && !on_device);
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
    assert_int_equal(mr_kv_cache_longest(&w->cache, CONTEXT), CONTEXT);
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
    assert_in_range(w->cache.pools[0].n_made, 12, 12 + 5);
    end_world(w);
}

static void equal_hashes_of_different_tokens_are_no_hit(void **state)
{
    (void)state;
    world *w = make_plain_world(0, 10, SIZE_MAX);
    mr_pages *pool = &w->cache.pools[0];
    int32_t page = mr_pages_alloc(pool);
    mr_pages_publish(pool, page, 7, (int32_t[]){1, 2, 3, 4});
    assert_int_equal(mr_pages_find(pool, 7, (int32_t[]){1, 2, 3, 4}), page);
    assert_int_equal(mr_pages_find(pool, 7, (int32_t[]){1, 2, 3, 5}), MR_NO_PAGE);
    mr_pages_unref(pool, page);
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
    assert_int_equal(w->cache.pools[MR_STATE_POOL].n_cached, 2);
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
    assert_int_equal(w->cache.pools[MR_STATE_POOL].n_cached, 1);
    end_world(w);
}

/* Rewinds a session, appends to it, and returns where that began to compute. */
static int32_t recomputed_from(world *w, int32_t length, int32_t goal)
{
    client *c = &w->clients[0];
    assert_true(mr_sequence_reserve(&c->sequence, &w->cache, CONTEXT));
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
    assert_int_equal(w->cache.pools[MR_STATE_POOL].n_made, 2);
    end_world(w);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_mix_answers_everyone_and_frees_every_page),
        cmocka_unit_test(any_mix_carries_each_state_and_frees_them_all),
        cmocka_unit_test(any_mix_takes_back_its_rejected_drafts),
        cmocka_unit_test(any_mix_passes_a_pipeline),
        cmocka_unit_test(a_pipeline_has_a_batch_in_each_stage),
        cmocka_unit_test(sequences_that_draft_pass_a_pipeline_together),
        cmocka_unit_test(prompts_share_a_step_with_decoding),
        cmocka_unit_test(prompts_that_arrive_together_are_computed_once),
        cmocka_unit_test(a_round_takes_the_rows_there_are_and_waits_only_for_the_hosts_drafts),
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
