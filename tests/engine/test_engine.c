/* Batching, the prefix cache, capacity, cancellation and faults, on the CPU. */
#include <stdatomic.h>
#include <string.h>
#include <time.h>

#include "base/error.h"
#include "engine/engine.h"
#include "runner/state.h" /* this and engine.h only to break the device */
#include "tiny_engine.h"

static const mr_request_options SAMPLED = {
    .max_tokens = 20, .temperature = 1, .seed = 5, .ignore_eos = true, .logprobs = true};

static void assert_same_reply(const tiny_reply *ours, const tiny_reply *reference)
{
    assert_int_equal(ours->n_tokens, reference->n_tokens);
    assert_memory_equal(ours->tokens, reference->tokens, sizeof ours->tokens);
    assert_string_equal(ours->text, reference->text);
    /* Only the order of f32 sums may differ. */
    assert_true(relative_error(ours->logprobs, reference->logprobs, ours->n_tokens) < 1e-5);
}

/* ---- Batching and the prefix cache ----------------------------------------------------------- */

static void a_seeded_reply_is_the_same_however_it_is_run(void **state)
{
    (void)state;
    mr_request_options options = {.temperature = 0.9f, .top_k = 40, .frequency_penalty = 0.2f};
    for (tiny_layers layers = NO_WINDOWS; layers < N_KINDS; layers++) {
        tiny_reply replies[N_WAYS][N_RIVALS];
        run_in_every_way(replies, layers, (mr_engine_options){.threads = 2}, options);
        for (int way = ALONE + 1; way < N_WAYS; way++)
            for (int i = 0; i < N_RIVALS; i++)
                assert_same_reply(&replies[way][i], &replies[ALONE][i]);
    }
}

static void a_late_mask_changes_no_reply(void **state)
{
    (void)state;
    for (tiny_layers layers = NO_WINDOWS; layers < N_KINDS; layers++) {
        tiny_reply replies[2][N_RIVALS];
        run_constrained(replies, layers, (mr_engine_options){0}, SAMPLED);
        for (int i = 0; i < N_RIVALS; i++)
            assert_same_reply(&replies[IN_A_BATCH][i], &replies[ALONE][i]);
    }
}

static void prefixes_are_shared_only_under_the_same_salt(void **state)
{
    (void)state;
    const char *salts[] = {NULL, "", "tenant-a", "tenant-b"};
    for (tiny_layers layers = NO_WINDOWS; layers < N_KINDS; layers++) {
        tiny_engine tiny = open_tiny_engine(layers, (mr_engine_options){0});
        for (size_t i = 0; i < 2 * MR_COUNT(salts); i++) {
            mr_request_options options = {.max_tokens = 1,
                                          .cache_salt = salts[i % MR_COUNT(salts)]};
            tiny_reply reply = generate(&tiny, random_prompt(1, 60), options);
            assert_int_equal(reply.cached_tokens, i < MR_COUNT(salts) ? 0 : 48);
        }
        close_tiny_engine(&tiny);
    }
}

static void a_second_turn_reuses_the_first_reply(void **state)
{
    (void)state;
    for (tiny_layers layers = NO_WINDOWS; layers < N_KINDS; layers++) {
        tiny_engine tiny = open_tiny_engine(layers, (mr_engine_options){0});
        tiny_engine cold = open_tiny_engine(layers, (mr_engine_options){.no_prefix_cache = true});
        tiny_prompt prompt = random_prompt(1, 90);
        prompt.length = 61;
        tiny_reply first = generate(&tiny, prompt, SAMPLED);
        memcpy(prompt.ids + 61, first.tokens, first.n_tokens * sizeof *first.tokens);
        prompt.length = 90;

        tiny_reply second = generate(&tiny, prompt, SAMPLED);
        assert_int_equal(second.cached_tokens, 80);
        assert_int_equal(stats_of(&tiny).cached_tokens, 80);
        generate(&cold, prompt, SAMPLED);
        tiny_reply reference = generate(&cold, prompt, SAMPLED);
        assert_int_equal(reference.cached_tokens, 0);
        assert_same_reply(&second, &reference);
        close_tiny_engine(&tiny);
        close_tiny_engine(&cold);
    }
}

/* The step after a stop has been run by then, and a recurrent state cannot take it back. */
static void a_stop_leaves_no_wrong_state_behind(void **state)
{
    (void)state;
    tiny_engine cold = open_tiny_engine(RECURRENT, (mr_engine_options){.no_prefix_cache = true});
    tiny_engine tiny = open_tiny_engine(RECURRENT, (mr_engine_options){.block_size = 4});
    for (int32_t length = 20; length < 24; length++) { /* a stop at each place in a block */
        tiny_prompt prompt = random_prompt(length, 60);
        prompt.length = length;
        mr_request_options options = SAMPLED;
        options.max_tokens = 30;
        options.min_tokens = 10;
        options.ignore_eos = false;
        options.logit_bias = &(mr_token_value){TINY_END, 100};
        options.n_logit_bias = 1;
        tiny_reply first = generate(&tiny, prompt, options);
        assert_true(first.finish == MR_FINISH_STOP && first.n_tokens == 11);

        prompt.length = 60;
        for (int32_t n_kept = 11; n_kept >= 10; n_kept--) { /* with the end token, and without */
            tiny_prompt next = prompt;
            memcpy(next.ids + length, first.tokens, n_kept * sizeof *first.tokens);
            tiny_reply ours = generate(&tiny, next, SAMPLED);
            tiny_reply reference = generate(&cold, next, SAMPLED);
            assert_true(ours.cached_tokens >= (n_kept == 11 ? length + 8 : 12));
            assert_same_reply(&ours, &reference);
        }
    }
    assert_true(stats_of(&tiny).cache_use == 0);
    close_tiny_engine(&tiny);
    close_tiny_engine(&cold);
}

static void profiling_spoils_no_snapshot(void **state)
{
    (void)state;
    tiny_engine tiny = open_tiny_engine(RECURRENT, (mr_engine_options){0});
    tiny_reply before = generate(&tiny, random_prompt(1, 45), SAMPLED);
    char *json;
    assert_ok(mr_engine_profile(&json, tiny.engine, 3, 1, 50, &err));
    assert_non_null(strstr(json, "\"delta\""));
    mr_free(json);
    assert_true(stats_of(&tiny).cache_use == 0);
    tiny_reply after = generate(&tiny, random_prompt(1, 45), SAMPLED);
    assert_int_equal(after.cached_tokens, 32);
    assert_same_reply(&after, &before);
    close_tiny_engine(&tiny);
}

static void requests_submitted_together_share_their_prompt(void **state)
{
    (void)state;
    tiny_engine tiny = open_tiny_engine(NO_WINDOWS, (mr_engine_options){0});
    mr_request *requests[4];
    tiny_gate gate;
    close_gate(&gate, &tiny);
    for (int i = 0; i < 4; i++) requests[i] = submit_prompt(&tiny, random_prompt(1, 50), SAMPLED);
    open_gate(&gate);
    tiny_reply first = read_reply(requests[0]);
    for (int i = 1; i < 4; i++) {
        tiny_reply reply = read_reply(requests[i]);
        assert_int_equal(reply.cached_tokens, 48);
        assert_same_reply(&reply, &first);
    }
    close_tiny_engine(&tiny);
}

static void a_cached_prompt_is_still_scored_in_full(void **state)
{
    (void)state;
    tiny_engine tiny = open_tiny_engine(NO_WINDOWS, (mr_engine_options){0});
    mr_request_options options = SAMPLED;
    options.score_prompt = true;
    for (int32_t length = 32; length <= 33; length++) {
        tiny_reply first = generate(&tiny, random_prompt(length, length), options);
        tiny_reply again = generate(&tiny, random_prompt(length, length), options);
        assert_int_equal(again.n_scored, length - 1);
        assert_same_reply(&again, &first);
    }
    close_tiny_engine(&tiny);
}

static void no_step_is_run_beyond_max_tokens_and_none_when_idle(void **state)
{
    (void)state;
    tiny_engine tiny = open_tiny_engine(NO_WINDOWS, (mr_engine_options){0});
    generate(&tiny, random_prompt(1, 10), SAMPLED);
    clock_t before = clock();
    nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
    assert_true(clock() - before < CLOCKS_PER_SEC / 50);
    mr_engine_stats stats = stats_of(&tiny);
    assert_int_equal(stats.steps, 20);
    assert_int_equal(stats.prompt_tokens, 10);
    assert_int_equal(stats.generated_tokens, 20);
    close_tiny_engine(&tiny);
}

/* ---- Capacity -------------------------------------------------------------------------------- */

/* The least memory, to within a page, under which the cache holds `n_tokens`. */
static uint64_t memory_for(int32_t n_tokens)
{
    mr_model *model = open_tiny_model(NO_WINDOWS);
    mr_engine_options options = {sizeof options, "cpu", .threads = 1, .random_weights = true};
    uint64_t too_little = 0;
    for (uint64_t bit = 1 << 26; bit >= 1024; bit /= 2) {
        options.memory = too_little + bit;
        tiny_engine tiny = {.model = model};
        mr_status status = mr_engine_create(&tiny.engine, model, &options, NULL);
        assert_true(status == MR_OK || status == MR_ERR_MEMORY);
        if (status != MR_OK || stats_of(&tiny).longest_sequence < n_tokens) too_little += bit;
        mr_engine_free(tiny.engine);
    }
    mr_model_free(model);
    return too_little + 1024;
}

static void what_cannot_fit_is_refused_and_what_outgrows_the_cache_ends(void **state)
{
    (void)state;
    tiny_engine tiny = open_tiny_engine(NO_WINDOWS, (mr_engine_options){.memory = memory_for(80)});
    mr_request *request;
    tiny_prompt prompt = random_prompt(1, 100);
    assert_fails(mr_engine_submit(&request, tiny.engine, prompt.ids, 100, NULL, &err),
                 MR_ERR_TOO_LONG, "has 100 tokens, but the cache holds 80");
    assert_null(request);

    mr_request *requests[3];
    for (int i = 0; i < 3; i++)
        requests[i] =
            submit_prompt(&tiny, random_prompt(i, 20), (mr_request_options){.ignore_eos = true});
    for (int i = 0; i < 3; i++) {
        tiny_reply reply = read_reply(requests[i]);
        assert_int_equal(reply.finish, MR_FINISH_LENGTH);
        assert_int_equal(reply.n_tokens, 61); /* the last token needs no page */
    }
    close_tiny_engine(&tiny);
}

static void the_context_bounds_prompt_and_reply(void **state)
{
    (void)state;
    tiny_engine tiny = open_tiny_engine(NO_WINDOWS, (mr_engine_options){.context = 30});
    mr_request *request;
    tiny_prompt prompt = random_prompt(1, 31);
    assert_fails(mr_engine_submit(&request, tiny.engine, prompt.ids, 31, NULL, &err),
                 MR_ERR_TOO_LONG, "has 31 tokens, but the context is 30");
    assert_fails(mr_engine_submit(&request, tiny.engine, prompt.ids, 30, NULL, &err),
                 MR_ERR_TOO_LONG, "none for a reply");
    tiny_reply reply = generate(&tiny, random_prompt(1, 29), SAMPLED);
    assert_true(reply.n_tokens == 1 && reply.finish == MR_FINISH_LENGTH);
    reply = generate(&tiny, random_prompt(1, 30),
                     (mr_request_options){.prompt_only = true, .score_prompt = true});
    assert_true(reply.n_tokens == 29 && reply.n_scored == 29);

    mr_engine *engine;
    mr_engine_options options = {sizeof options, .context = TINY_CONTEXT + 1};
    assert_fails(mr_engine_create(&engine, tiny.model, &options, &err), MR_ERR_ARGUMENT,
                 "more than the model's 128");
    options = (mr_engine_options){sizeof options, .max_batch = -1};
    assert_fails(mr_engine_create(&engine, tiny.model, &options, &err), MR_ERR_ARGUMENT,
                 "max_batch is -1");
    close_tiny_engine(&tiny);
}

static void a_full_queue_refuses_until_it_has_room(void **state)
{
    (void)state;
    tiny_engine tiny =
        open_tiny_engine(NO_WINDOWS, (mr_engine_options){.max_batch = 1, .max_queue = 2});
    mr_request *requests[4];
    tiny_gate gate;
    close_gate(&gate, &tiny);
    for (int i = 0; i < 3; i++) requests[i] = submit_prompt(&tiny, random_prompt(i, 5), SAMPLED);
    assert_fails(mr_engine_submit(&requests[3], tiny.engine, (int32_t[]){1}, 1, NULL, &err),
                 MR_ERR_BUSY, "the queue is full");
    assert_int_equal(stats_of(&tiny).waiting, 3);
    open_gate(&gate);
    read_reply(requests[0]);
    requests[3] = submit_prompt(&tiny, random_prompt(3, 5), SAMPLED);
    for (int i = 1; i < 4; i++) assert_int_equal(read_reply(requests[i]).n_tokens, 20);
    close_tiny_engine(&tiny);
}

/* ---- Cancelling ------------------------------------------------------------------------------ */

static void pause_engine(void *barrier)
{
    pthread_barrier_wait(barrier);
    pthread_barrier_wait(barrier);
}

static void cancelling_works_in_every_state(void **state)
{
    (void)state;
    tiny_engine tiny =
        open_tiny_engine(NO_WINDOWS, (mr_engine_options){.max_batch = 3, .prefill_chunk = 8});
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, 2);
    tiny_gate gate;
    close_gate(&gate, &tiny);
    mr_request *decoding = submit_prompt(&tiny, random_prompt(1, 2), SAMPLED);
    mr_request *pacer = submit_prompt(
        &tiny, random_prompt(2, 2),
        (mr_request_options){.max_tokens = 1, .on_ready = pause_engine, .user = &barrier});
    mr_request *prefilling = submit_prompt(&tiny, random_prompt(3, 100), SAMPLED);
    mr_request *waiting = submit_prompt(&tiny, random_prompt(4, 5), SAMPLED);
    mr_request *survivor = submit_prompt(&tiny, random_prompt(5, 5), SAMPLED);
    open_gate(&gate);

    pthread_barrier_wait(&barrier); /* the first step is over, and the second is queued */
    mr_request *arriving = submit_prompt(&tiny, random_prompt(6, 5), SAMPLED);
    mr_request *cancelled[] = {decoding, prefilling, waiting, arriving};
    for (int i = 0; i < 4; i++) mr_request_cancel(cancelled[i]);
    pthread_barrier_wait(&barrier);
    for (int i = 0; i < 4; i++) {
        tiny_reply reply = read_reply(cancelled[i]);
        assert_int_equal(reply.finish, MR_FINISH_CANCELLED);
        assert_int_equal(reply.n_tokens, i == 0);
    }
    mr_request_cancel(pacer); /* it has ended already */
    assert_int_equal(read_reply(pacer).finish, MR_FINISH_LENGTH);

    tiny_reply reply = read_reply(survivor), alone = generate(&tiny, random_prompt(5, 5), SAMPLED);
    assert_same_reply(&reply, &alone);
    mr_engine_stats stats = stats_of(&tiny);
    assert_true(stats.running == 0 && stats.waiting == 0 && stats.cache_use == 0);
    pthread_barrier_destroy(&barrier);
    close_tiny_engine(&tiny);
}

enum { N_THREADS = 6, N_PROMPTS = 5 };

typedef struct crowd {
    tiny_engine tiny;
    tiny_reply expected[N_PROMPTS];
    atomic_int n_threads, n_calls;
} crowd;

static void count_call(void *calls)
{
    ++*(atomic_int *)calls;
}

static void *use_engine(void *context)
{
    crowd *all = context;
    uint64_t random = ++all->n_threads;
    mr_request_options options = SAMPLED;
    options.on_ready = count_call;
    options.user = &all->n_calls;
    for (int round = 0; round < 25; round++) {
        uint32_t which = random_below(&random, N_PROMPTS), choice = random_below(&random, 4);
        tiny_prompt prompt = random_prompt(which, 10 + 15 * which);
        mr_request *request = submit_prompt(&all->tiny, prompt, options);
        if (choice == 0) {
            mr_session *session;
            float logits[TINY_VOCABULARY];
            assert_ok(mr_session_create(&session, all->tiny.engine, &err));
            assert_ok(mr_session_append(logits, 1, session, prompt.ids, prompt.length, &err));
            assert_ok(mr_session_rewind(session, 3, &err));
            mr_session_free(session);
        }
        if (choice == 1) {
            mr_event event = {.size = sizeof event};
            assert_ok(mr_request_next(&event, request, round % 2, &err));
            mr_request_free(request);
        } else {
            tiny_reply reply = read_reply(request);
            assert_same_reply(&reply, &all->expected[which]);
        }
        assert_in_range(stats_of(&all->tiny).running, 0, 4);
    }
    return NULL;
}

static void share_among_threads(tiny_layers layers)
{
    crowd all = {
        .tiny = open_tiny_engine(layers, (mr_engine_options){.max_batch = 4, .prefill_chunk = 24})};
    for (int i = 0; i < N_PROMPTS; i++)
        all.expected[i] = generate(&all.tiny, random_prompt(i, 10 + 15 * i), SAMPLED);
    pthread_t threads[N_THREADS];
    for (int i = 0; i < N_THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, use_engine, &all), 0);
    for (int i = 0; i < N_THREADS; i++) pthread_join(threads[i], NULL);
    assert_true(all.n_calls > 0);
    close_tiny_engine(&all.tiny);
}

static void many_threads_share_an_engine(void **state)
{
    (void)state;
    share_among_threads(SOME_WINDOWS);
    share_among_threads(RECURRENT);
}

/* ---- A device that goes wrong ---------------------------------------------------------------- */

static mr_status collect_fault(mr_sample_result *results, mr_device *device, mr_sampler *sampler,
                               mr_error *err)
{
    (void)results, (void)device, (void)sampler;
    return mr_fail(err, MR_ERR_DEVICE, "an illegal address");
}

static mr_status refuse_to_grow(mr_region *region, mr_device *device, size_t size, mr_error *err)
{
    (void)region, (void)device, (void)size;
    return mr_fail(err, MR_ERR_MEMORY, "the device is full");
}

static void a_fault_fails_everything(void **state)
{
    (void)state;
    tiny_engine tiny = open_tiny_engine(NO_WINDOWS, (mr_engine_options){.max_batch = 2});
    mr_session *session;
    assert_ok(mr_session_create(&session, tiny.engine, &err));
    assert_ok(mr_session_append(NULL, 0, session, (int32_t[]){1, 2}, 2, &err));
    mr_request *requests[4];
    tiny_gate gate;
    close_gate(&gate, &tiny);
    mr_backend broken = *tiny.engine->executor->device->backend;
    broken.collect = collect_fault;
    tiny.engine->executor->runner->backend = &broken;
    for (int i = 0; i < 3; i++) requests[i] = submit_prompt(&tiny, random_prompt(i, 5), SAMPLED);
    open_gate(&gate);

    mr_event event = {.size = sizeof event};
    for (int i = 0; i < 3; i++) {
        assert_fails(mr_request_next(&event, requests[i], true, &err), MR_ERR_DEVICE,
                     "an illegal address");
        mr_request_free(requests[i]);
    }
    mr_engine_stats stats = {.size = sizeof stats};
    assert_fails(mr_engine_read_stats(&stats, tiny.engine, &err), MR_ERR_DEVICE, "illegal");
    assert_fails(mr_engine_submit(&requests[3], tiny.engine, (int32_t[]){1}, 1, NULL, &err),
                 MR_ERR_DEVICE, "illegal");
    assert_fails(mr_session_append(NULL, 0, session, (int32_t[]){1}, 1, &err), MR_ERR_DEVICE,
                 "illegal");
    assert_int_equal(mr_session_length(session), 2);
    mr_session_free(session);
    close_tiny_engine(&tiny);
}

static void a_device_that_runs_out_of_memory_ends_only_what_cannot_fit(void **state)
{
    (void)state;
    tiny_engine tiny = open_tiny_engine(NO_WINDOWS, (mr_engine_options){.max_batch = 1});
    generate(&tiny, random_prompt(0, 5), SAMPLED); /* which maps the first pages */
    const mr_backend *whole = tiny.engine->executor->device->backend;
    mr_backend full = *whole;
    full.grow_region = refuse_to_grow;
    tiny.engine->executor->device->backend = &full;

    mr_event event = {.size = sizeof event};
    mr_request *request = submit_prompt(&tiny, random_prompt(1, 120), SAMPLED);
    assert_fails(mr_request_next(&event, request, true, &err), MR_ERR_MEMORY, "of 120 tokens");
    mr_request_free(request);
    mr_request_options endless = {.ignore_eos = true};
    tiny_reply reply = generate(&tiny, random_prompt(2, 5), endless);
    assert_int_equal(reply.finish, MR_FINISH_LENGTH);
    assert_in_range(reply.n_tokens, 1, 100);

    tiny.engine->executor->device->backend = whole;
    assert_int_equal(generate(&tiny, random_prompt(2, 5), endless).n_tokens, TINY_CONTEXT - 5);
    close_tiny_engine(&tiny);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_seeded_reply_is_the_same_however_it_is_run),
        cmocka_unit_test(a_second_turn_reuses_the_first_reply),
        cmocka_unit_test(a_stop_leaves_no_wrong_state_behind),
        cmocka_unit_test(profiling_spoils_no_snapshot),
        cmocka_unit_test(requests_submitted_together_share_their_prompt),
        cmocka_unit_test(a_cached_prompt_is_still_scored_in_full),
        cmocka_unit_test(no_step_is_run_beyond_max_tokens_and_none_when_idle),
        cmocka_unit_test(what_cannot_fit_is_refused_and_what_outgrows_the_cache_ends),
        cmocka_unit_test(the_context_bounds_prompt_and_reply),
        cmocka_unit_test(a_full_queue_refuses_until_it_has_room),
        cmocka_unit_test(cancelling_works_in_every_state),
        cmocka_unit_test(many_threads_share_an_engine),
        cmocka_unit_test(a_fault_fails_everything),
        cmocka_unit_test(a_device_that_runs_out_of_memory_ends_only_what_cannot_fit),
        cmocka_unit_test(a_late_mask_changes_no_reply),
        cmocka_unit_test(prefixes_are_shared_only_under_the_same_salt),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
