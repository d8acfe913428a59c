/* What one client may cost another, in steps and by the pretend device's clock. */
#include "base/memory.h"
#include "scheduler_world.h"

enum { GROUP = 7, SLOTS = 4, CHUNK = 8 };

static world *make_small_world(int32_t n_slots, int32_t n_pages)
{
    mr_limits limits = {.tokens = CHUNK, .sequences = n_slots, .logit_rows = n_slots};
    return make_world(limits, 4, (int32_t[]){0}, 1, n_pages, 0, SIZE_MAX);
}

static void submit_choices(world *w, int first, int count, int32_t n_prompt, int32_t n_reply)
{
    for (client *c = w->clients + first; c < w->clients + first + count; c++) {
        c->sequence.group = GROUP;
        submit(w, c, GROUP, n_prompt, n_reply, false);
    }
}

static void take_turns(world *w, int count)
{
    for (int i = 0; i < count; i++) turn(w, false);
}

/* The steps that are queued from a request's arrival up to the one that samples its first token. */
static int64_t steps_to_first_token(world *w, client *c, uint64_t family, int32_t n_prompt)
{
    int64_t arrival = w->n_steps;
    submit(w, c, family, n_prompt, 1, false);
    while (c->state == ACTIVE) turn(w, false);
    return c->first_token_in - arrival;
}

static void a_short_prompt_passes_any_number_of_long_ones(void **state)
{
    (void)state;
    for (int n_long = 1; n_long < 9; n_long++) {
        world *w = make_small_world(SLOTS, 500);
        for (int i = 0; i < n_long; i++) submit(w, &w->clients[i], i, 90, 1, false);
        take_turns(w, 2);
        assert_int_equal(steps_to_first_token(w, &w->clients[20], 20, CHUNK / 2), 1);
        end_world(w);
    }
}

static void a_prompt_is_short_if_most_of_it_is_cached(void **state)
{
    (void)state;
    world *w = make_small_world(SLOTS, 500);
    steps_to_first_token(w, &w->clients[0], 0, 89);
    submit(w, &w->clients[1], 1, 70, 1, false);
    take_turns(w, 2);
    assert_int_equal(steps_to_first_token(w, &w->clients[2], 0, 91), 1);
    end_world(w);
}

static void short_prompts_take_at_most_half_from_a_long_one(void **state)
{
    (void)state;
    world *w = make_small_world(SLOTS, 500);
    submit(w, &w->clients[0], 0, 48, 1, false);
    for (int i = 1; i < N_CLIENTS; i++) submit(w, &w->clients[i], i, 5, 1, false);
    run_until_idle(w);
    assert_in_range(w->clients[0].first_token_in, 48 / CHUNK, 2 * 48 / CHUNK);
    end_world(w);
}

static void equal_prompts_run_one_after_another(void **state)
{
    (void)state;
    world *w = make_small_world(SLOTS, 500);
    for (int i = 0; i < 8; i++) submit(w, &w->clients[i], i, 3 * CHUNK, 1, false);
    run_until_idle(w);
    for (int i = 0; i < 8; i++) assert_int_equal(w->clients[i].first_token_in, 3 * (i + 1));
    end_world(w);
}

static void many_choices_give_up_a_slot(void **state)
{
    (void)state;
    world *w = make_small_world(SLOTS, 500);
    submit_choices(w, 0, 20, 5, 60);
    take_turns(w, 10);
    assert_int_equal(steps_to_first_token(w, &w->clients[20], 20, 3), 1);
    assert_int_equal(w->scheduler.preemptions, 1);
    end_world(w);
}

static void many_choices_give_up_pages(void **state)
{
    (void)state;
    world *w = make_small_world(MOST_BATCH, 24);
    submit_choices(w, 0, SLOTS, 2, 80);
    take_turns(w, 20);
    assert_in_range(steps_to_first_token(w, &w->clients[20], 20, 14), 2, 5);
    end_world(w);
}

static void a_single_slot_goes_round_the_clients(void **state)
{
    (void)state;
    world *w = make_small_world(1, 500);
    submit_choices(w, 0, 20, 5, 10);
    take_turns(w, 2);
    assert_in_range(steps_to_first_token(w, &w->clients[20], 20, 3), 1, 2 * 11);
    end_world(w);
}

static void a_prompt_that_lacks_pages_is_passed_but_not_for_ever(void **state)
{
    (void)state;
    world *w = make_small_world(SLOTS, 24);
    client *early = &w->clients[0], *large = &w->clients[1];
    submit(w, early, 0, 8, 30, false);
    take_turns(w, 2);
    submit(w, large, 1, 92, 1, false);
    take_turns(w, 2);
    assert_int_equal(steps_to_first_token(w, &w->clients[2], 2, 3), 1);
    for (int i = 3; i < N_CLIENTS; i++) { /* they overlap, so that one always runs */
        submit(w, &w->clients[i], i, 3, 12, false);
        take_turns(w, 6);
    }
    assert_in_range(large->first_token_in, early->last_token_in,
                    early->last_token_in + 12 + 2 * 92 / CHUNK);
    end_world(w);
}

/* ---- The throttle ---------------------------------------------------------------------------- */

typedef struct pace {
    double mean, longest; /* times between a light client's tokens, over its time alone */
    double heavy_share;   /* of the clock */
} pace;

static pace pace_beside(bool choices, double token_cost, double prompt_cost, double launch_cost)
{
    enum { WARM = 5, TOKENS = 80 };
    mr_limits limits = {.tokens = 64, .sequences = MOST_BATCH, .logit_rows = MOST_BATCH};
    world *w = make_world(limits, 4, (int32_t[]){0}, 1, 590, 0, 0);
    w->token_cost = token_cost;
    w->prompt_cost = prompt_cost;
    w->launch_cost = launch_cost;
    w->scheduler.throttle.min_chunk = 2;
    client *light = &w->clients[0];
    submit(w, light, 0, 1, WARM + TOKENS, false);
    take_turns(w, WARM + 1);
    double start = w->clock, alone = 1 + token_cost;
    for (int i = 1; i < 20; i++) {
        w->clients[i].sequence.group = GROUP;
        submit(w, &w->clients[i], i, choices ? 1 : 95, choices ? 90 : 1, false);
    }
    take_turns(w, 4); /* in which the throttle learns what a token costs */
    light->longest_gap = 0;
    while (light->state == ACTIVE) turn(w, false);
    double mean = (light->last_token_at - start) / TOKENS / alone;
    pace found = {mean, light->longest_gap / alone, 1 - 1 / mean};
    end_world(w);
    return found;
}

static void a_heavy_client_at_most_doubles_each_step(void **state)
{
    (void)state;
    const struct {
        bool choices;
        double token_cost;
    } cases[] = {{false, 0.03}, {false, 0.1}, {false, 0.5}, {true, 0.3}, {true, 0.9}};
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        pace found = pace_beside(cases[i].choices, cases[i].token_cost, 0, 0);
        assert_true(found.longest <= 2);
        assert_true(found.heavy_share > 0.25);
    }
}

/* As deep in a long prompt, where any run of it reads the whole context. */
static void a_run_that_cannot_fit_is_repaid(void **state)
{
    (void)state;
    pace found = pace_beside(false, 0.01, 5, 0);
    assert_true(found.longest > 5 && found.mean <= 2 && found.heavy_share > 0.25);
}

static void a_slow_launch_is_not_taken_for_a_slow_base(void **state)
{
    (void)state;
    pace found = pace_beside(false, 0.01, 2, 2.5);
    assert_true(found.mean <= 2 && found.heavy_share > 0.25);
}

static void short_prompts_do_not_starve_a_throttled_one(void **state)
{
    (void)state;
    mr_limits limits = {.tokens = 64, .sequences = MOST_BATCH, .logit_rows = MOST_BATCH};
    world *w = make_world(limits, 4, (int32_t[]){0}, 1, 500, 0, 0);
    w->token_cost = 1;
    w->scheduler.throttle.min_chunk = 2;
    client *light = &w->clients[0], *heavy = &w->clients[1];
    submit(w, light, 0, 1, 95, false);
    take_turns(w, 5);
    submit(w, heavy, 1, 70, 1, false);
    for (uint64_t n = 0; n < 80 && heavy->state == ACTIVE; n++) {
        client *brief = &w->clients[2 + n % 8];
        if (brief->state != ACTIVE) submit(w, brief, 2 + n, 20, 1, false);
        turn(w, false);
    }
    assert_true(light->state == ACTIVE && heavy->state == ANSWERED);
    end_world(w);
}

static void a_client_alone_is_not_throttled(void **state)
{
    (void)state;
    world *w = make_small_world(SLOTS, 500);
    w->token_cost = 1;
    w->scheduler.throttle.min_chunk = 2;
    submit_choices(w, 0, 1, 1, 90);
    take_turns(w, 5);
    w->clients[1].sequence.group = GROUP;
    assert_int_equal(steps_to_first_token(w, &w->clients[1], 1, 10 * (CHUNK - 1)), 10);
    end_world(w);
}

static void a_short_prompt_is_not_throttled(void **state)
{
    (void)state;
    mr_limits limits = {.tokens = 64, .sequences = SLOTS, .logit_rows = SLOTS};
    world *w = make_world(limits, 4, (int32_t[]){0}, 1, 500, 0, SIZE_MAX);
    w->token_cost = 1;
    w->scheduler.throttle.min_chunk = 2;
    submit(w, &w->clients[0], 0, 1, 90, false);
    take_turns(w, 5);
    submit(w, &w->clients[1], 1, 90, 1, false);
    for (int i = 2; i < 6; i++) {
        take_turns(w, 3);
        assert_int_equal(steps_to_first_token(w, &w->clients[i], i, 30), 1);
    }
    end_world(w);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_short_prompt_passes_any_number_of_long_ones),
        cmocka_unit_test(a_prompt_is_short_if_most_of_it_is_cached),
        cmocka_unit_test(short_prompts_take_at_most_half_from_a_long_one),
        cmocka_unit_test(equal_prompts_run_one_after_another),
        cmocka_unit_test(many_choices_give_up_a_slot),
        cmocka_unit_test(many_choices_give_up_pages),
        cmocka_unit_test(a_single_slot_goes_round_the_clients),
        cmocka_unit_test(a_prompt_that_lacks_pages_is_passed_but_not_for_ever),
        cmocka_unit_test(a_heavy_client_at_most_doubles_each_step),
        cmocka_unit_test(a_run_that_cannot_fit_is_repaid),
        cmocka_unit_test(a_slow_launch_is_not_taken_for_a_slow_base),
        cmocka_unit_test(short_prompts_do_not_starve_a_throttled_one),
        cmocka_unit_test(a_client_alone_is_not_throttled),
        cmocka_unit_test(a_short_prompt_is_not_throttled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
