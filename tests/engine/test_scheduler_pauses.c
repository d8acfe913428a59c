/* How long prefill may pause a stream, and what that limit may cost, on a simulated clock. */
#include <math.h>

#include "base/memory.h"
#include "timed_world.h"

enum { LONG_PROMPT = 32000, SHORT_PROMPT = 16, LONG_REPLY = 8000, GROUP = 7 };
#define LONGEST_PAUSE 0.1

/* Roughly a dense model of 27B parameters, and a small MoE, on an H200. */
static const timed_device DENSE = {.decode = 7.5e-3,
                                   .decode_sequence = 60e-6,
                                   .decode_position = 16e-9,
                                   .token = 55e-6,
                                   .attention = 0.8e-9,
                                   .launch = 6e-3,
                                   .gemm_tile = 128,
                                   .attention_tile = 128,
                                   .noise = 0.02};
static const timed_device MOE = {.decode = 3e-3,
                                 .decode_sequence = 100e-6,
                                 .decode_position = 25e-9,
                                 .token = 12e-6,
                                 .attention = 1.5e-9,
                                 .overhead = 2e-3,
                                 .launch = 6e-3,
                                 .gemm_tile = 128,
                                 .attention_tile = 512,
                                 .noise = 0.02};

static void take_turns(timed_world *w, int count)
{
    for (int i = 0; i < count; i++) timed_turn(w);
}

static void start_decoding(timed_world *w, uint64_t group, int n_streams)
{
    for (int i = 0; i < n_streams; i++) start_stream(w, group, 0, SHORT_PROMPT, LONG_REPLY);
    run_to_first_token(w, &w->streams[w->n_streams - 1]);
    take_turns(w, 5);
}

/* Runs until the first of `n_prompts` long prompts is prefilled. */
static double longest_pause(const timed_device *device, double step_seconds, uint64_t group,
                            int n_streams, int n_prompts)
{
    timed_world *w = make_timed_world(device, step_seconds);
    start_decoding(w, group, n_streams);
    for (int i = 0; i < n_prompts; i++) start_stream(w, group, 0, LONG_PROMPT, 1);
    run_to_first_token(w, &w->streams[n_streams]);
    double longest = take_longest_gap(w);
    free_timed_world(w);
    return longest;
}

static void the_limit_holds_where_the_throttle_does_not(void **state)
{
    (void)state;
    const struct {
        uint64_t group;
        int n_streams, n_prompts;
    } cases[] = {{GROUP, 1, 1}, {0, 1, 64}, {0, 200, 8}};
    for (size_t i = 0; i < 2 * MR_COUNT(cases); i++) {
        const timed_device *device = i % 2 ? &MOE : &DENSE;
        uint64_t group = cases[i / 2].group;
        int n_streams = cases[i / 2].n_streams, n_prompts = cases[i / 2].n_prompts;
        assert_true(longest_pause(device, INFINITY, group, n_streams, n_prompts) > LONGEST_PAUSE);
        assert_true(longest_pause(device, STEP_SECONDS, group, n_streams, n_prompts) <
                    LONGEST_PAUSE);
    }
}

static void chunks_are_full_while_nobody_decodes_and_teach_the_model(void **state)
{
    (void)state;
    timed_world *w = make_timed_world(&DENSE, STEP_SECONDS);
    const stream *first = start_stream(w, GROUP, 0, 4 * FULL_CHUNK, LONG_REPLY);
    start_stream(w, GROUP, 0, LONG_PROMPT, 1);
    for (int i = 0; i < 4; i++) {
        timed_turn(w);
        assert_int_equal(w->running.n_tokens, FULL_CHUNK);
    }
    for (int i = 0; i < 10; i++) {
        timed_turn(w);
        assert_in_range(w->running.n_tokens, 1024, 1408);
        assert_int_equal(w->running.n_tokens % MIN_CHUNK, 0);
    }
    assert_true(first->longest_gap > 0 && first->longest_gap < LONGEST_PAUSE);
    free_timed_world(w);
}

static void a_stream_that_waits_for_its_mask_counts_as_decoding(void **state)
{
    (void)state;
    timed_world *w = make_timed_world(&DENSE, STEP_SECONDS);
    start_decoding(w, 0, 1);
    w->streams[0].sequence.paused = true;
    start_stream(w, 0, 0, LONG_PROMPT, 1);
    for (int i = 0; i < 20; i++) {
        timed_turn(w);
        assert_in_range(w->running.n_tokens, MIN_CHUNK, 1408);
    }
    free_timed_world(w);
}

/* Each run has only a few tokens, but reads the whole context. */
static void many_short_runs_after_a_long_cached_prefix_share_the_time(void **state)
{
    (void)state;
    timed_world *w = make_timed_world(&DENSE, STEP_SECONDS);
    start_stream(w, 0, LONG_PROMPT, LONG_PROMPT + 1, 1);
    run_to_end(w);
    start_decoding(w, GROUP, 1);
    const stream *last = NULL;
    for (int i = 0; i < 100; i++) last = start_stream(w, GROUP, LONG_PROMPT, LONG_PROMPT + 8, 1);
    run_to_first_token(w, last);
    assert_true(take_longest_gap(w) < LONGEST_PAUSE);
    free_timed_world(w);
}

static void a_stall_is_soon_forgotten(void **state)
{
    (void)state;
    for (int before = 0; before < 12; before++) {
        timed_world *w = make_timed_world(&DENSE, STEP_SECONDS);
        start_decoding(w, GROUP, 1);
        start_stream(w, GROUP, 0, LONG_PROMPT, 1);
        take_turns(w, before);
        w->stall = 2;
        take_turns(w, 2);
        assert_true(take_longest_gap(w) > 1);
        take_turns(w, 10);
        assert_true(w->running.n_tokens >= 896);
        assert_true(take_longest_gap(w) < LONGEST_PAUSE);
        free_timed_world(w);
    }
}

static void a_device_that_slows_down_is_followed(void **state)
{
    (void)state;
    timed_world *w = make_timed_world(&DENSE, STEP_SECONDS);
    start_decoding(w, GROUP, 1);
    for (int i = 0; i < 40; i++) start_stream(w, GROUP, 0, 4096, 1);
    take_turns(w, 50);
    w->device.token *= 2;
    take_turns(w, 20);
    assert_true(take_longest_gap(w) > LONGEST_PAUSE);
    take_turns(w, 50);
    assert_true(take_longest_gap(w) < LONGEST_PAUSE);
    free_timed_world(w);
}

static void a_device_too_slow_for_the_limit_gets_full_chunks(void **state)
{
    (void)state;
    timed_world *w = make_timed_world(&(timed_device){.decode = 0.1, .token = 2e-4}, STEP_SECONDS);
    start_stream(w, GROUP, 0, SHORT_PROMPT, LONG_REPLY);
    timed_turn(w);
    start_stream(w, GROUP, 0, LONG_PROMPT, 1);
    take_turns(w, 10);
    for (int i = 0; i < 5; i++) {
        timed_turn(w);
        assert_int_equal(w->running.n_tokens, FULL_CHUNK);
    }

    /* It was only slow for a while, as when another process had the card. */
    w->device = DENSE;
    take_turns(w, 20);
    take_longest_gap(w);
    run_to_first_token(w, start_stream(w, GROUP, 0, LONG_PROMPT, 1));
    assert_true(take_longest_gap(w) < LONGEST_PAUSE);
    free_timed_world(w);
}

static void where_no_chunk_fits_each_step_has_the_smallest(void **state)
{
    (void)state;
    timed_device device = DENSE;
    device.attention = 50e-9;
    timed_world *w = make_timed_world(&device, STEP_SECONDS);
    start_decoding(w, GROUP, 1);
    const stream *prompt = start_stream(w, GROUP, 0, LONG_PROMPT, 1);
    while (prompt->sequence.computed < LONG_PROMPT / 2) timed_turn(w);
    for (int i = 0; i < 50; i++) {
        timed_turn(w);
        assert_int_equal(w->running.n_tokens, 1 + MIN_CHUNK);
    }
    free_timed_world(w);
}

static void a_long_prompt_neither_blocks_nor_is_starved_by_shorter_ones(void **state)
{
    (void)state;
    timed_world *w = make_timed_world(&DENSE, STEP_SECONDS);
    w->unthrottled = true;
    start_decoding(w, 0, 1);
    const stream *longest = start_stream(w, 0, 0, LONG_PROMPT, 1);
    take_turns(w, 10);
    const stream *brief = start_stream(w, 0, 0, SHORT_PROMPT, 1);
    take_turns(w, 2);
    assert_true(brief->ended);

    for (int i = 0; i < 100; i++) start_stream(w, 0, 0, 1000, 1);
    int32_t before = longest->sequence.computed;
    take_turns(w, 20);
    assert_true(longest->sequence.computed - before >= 20 * 384);
    assert_true(w->n_ended >= 8);
    assert_true(take_longest_gap(w) < LONGEST_PAUSE);
    free_timed_world(w);
}

/* ---- Bursts ---------------------------------------------------------------------------------- */

static double seconds_for_burst(int n_clients, bool limited)
{
    timed_world *w = make_timed_world(&DENSE, limited ? STEP_SECONDS : INFINITY);
    w->unthrottled = !limited;
    for (int i = 0; i < n_clients; i++) {
        start_stream(w, 0, 0, 4096, 1024);
        if (i == 0) take_turns(w, 3); /* the others come while its last chunk runs */
    }
    run_to_end(w);
    assert_int_equal(take_longest_gap(w) < LONGEST_PAUSE, limited);
    double seconds = w->clock;
    free_timed_world(w);
    return seconds;
}

static void a_burst_is_as_fast_as_with_full_chunks(void **state)
{
    (void)state;
    for (int n_clients = 8; n_clients <= 64; n_clients *= 2)
        assert_true(seconds_for_burst(n_clients, true) <
                    1.02 * seconds_for_burst(n_clients, false));
}

static void other_prompts_are_throttled(void **state)
{
    (void)state;
    const struct {
        int32_t length;
        int n_prompts;
        double step_seconds;
        bool late, throttled;
    } cases[] = {
        {8192, 1, STEP_SECONDS, false, false}, {8192, 1, STEP_SECONDS, true, true},
        {9000, 1, STEP_SECONDS, false, true},  {8192, 2, STEP_SECONDS, false, true},
        {8192, 1, INFINITY, false, true},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        timed_world *w = make_timed_world(&DENSE, cases[i].step_seconds);
        start_stream(w, 0, 0, 4096, LONG_REPLY);
        if (cases[i].late) take_turns(w, 5);
        for (int p = 0; p < cases[i].n_prompts; p++) start_stream(w, GROUP, 0, cases[i].length, 1);
        run_to_first_token(w, &w->streams[1]);
        assert_int_equal(take_longest_gap(w) < 3 * DENSE.decode, cases[i].throttled);
        free_timed_world(w);
    }
}

/* ---- Any device, and any load ---------------------------------------------------------------- */

static double log_uniform(uint64_t *random, double low, double high)
{
    return low * pow(high / low, random_below(random, 1001) / 1000.0);
}

static timed_device random_device(uint64_t *random)
{
    timed_device device = {.gemm_tile = 128, .noise = 0.03};
    device.decode = log_uniform(random, 2e-3, 20e-3);
    device.decode_sequence = log_uniform(random, 10e-6, 150e-6);
    device.decode_position = log_uniform(random, 4e-9, 40e-9);
    device.token = log_uniform(random, 5e-6, 120e-6);
    device.attention = log_uniform(random, 0.2e-9, 2e-9);
    device.overhead = log_uniform(random, 0.2e-3, 5e-3);
    device.launch = log_uniform(random, 1e-3, 10e-3);
    device.attention_tile = 128 << random_below(random, 2);
    return device;
}

static void no_stream_pauses_for_long_and_all_end(void **state)
{
    (void)state;
    int n_near_limit = 0;
    enum { N_SEEDS = 200 };
    for (uint64_t seed = 1; seed <= N_SEEDS; seed++) {
        uint64_t random = mr_mix(seed), group = seed % 2 ? GROUP : 0;
        timed_device device = random_device(&random);
        timed_world *w = make_timed_world(&device, STEP_SECONDS);
        w->random = seed;
        for (int wave = 0; wave < 6; wave++) {
            for (uint32_t n = 1 + random_below(&random, 10); n > 0; n--) {
                int32_t n_prompt = (int32_t)log_uniform(&random, 2, LONG_PROMPT);
                int32_t n_cached = random_below(&random, 3) ? 0 : n_prompt * 9 / 10;
                start_stream(w, group, n_cached, n_prompt, 1 + (int32_t)random_below(&random, 300));
            }
            take_turns(w, (int)random_below(&random, 100));
        }
        run_to_end(w);
        double longest = take_longest_gap(w);
        if (longest >= LONGEST_PAUSE) fail_msg("seed %d pauses for %g s", (int)seed, longest);
        n_near_limit += longest > 0.8 * STEP_SECONDS;
        free_timed_world(w);
    }
    assert_true(n_near_limit > N_SEEDS / 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_limit_holds_where_the_throttle_does_not),
        cmocka_unit_test(chunks_are_full_while_nobody_decodes_and_teach_the_model),
        cmocka_unit_test(a_stream_that_waits_for_its_mask_counts_as_decoding),
        cmocka_unit_test(many_short_runs_after_a_long_cached_prefix_share_the_time),
        cmocka_unit_test(a_stall_is_soon_forgotten),
        cmocka_unit_test(a_device_that_slows_down_is_followed),
        cmocka_unit_test(a_device_too_slow_for_the_limit_gets_full_chunks),
        cmocka_unit_test(where_no_chunk_fits_each_step_has_the_smallest),
        cmocka_unit_test(a_long_prompt_neither_blocks_nor_is_starved_by_shorter_ones),
        cmocka_unit_test(a_burst_is_as_fast_as_with_full_chunks),
        cmocka_unit_test(other_prompts_are_throttled),
        cmocka_unit_test(no_stream_pauses_for_long_and_all_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
