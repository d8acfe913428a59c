/* On a GPU the kernels depend on the batch, so replies agree only within rounding. These tests
 * sample at so high a temperature that the noise alone picks the tokens; every run then sees the
 * same text, and the model's logprobs for it can be compared. */
#include <math.h>
#include <string.h>

#include "tiny_engine.h"

/* Each of two runs rounds to bf16 some twenty times on the way to a logit (nine in each layer, and
 * before the head), by up to 2^-8 each time. Independent errors add in squares. */
#define TOLERANCE (sqrt(2 * 20) * 0x1p-8)

enum { LARGEST_BATCH = 20 };

static const mr_request_options BY_NOISE = {
    .max_tokens = 24, .temperature = 1e9f, .ignore_eos = true, .logprobs = true};

/* Against the spread of the logprobs, since their mean is mostly the size of the vocabulary. */
static double difference(const tiny_reply *ours, const tiny_reply *reference)
{
    int32_t count = reference->n_tokens;
    assert_int_equal(ours->n_tokens, count);
    assert_memory_equal(ours->tokens, reference->tokens, sizeof ours->tokens);
    float mean = 0, centred[2][TINY_CONTEXT];
    for (int32_t i = 0; i < count; i++) mean += reference->logprobs[i] / count;
    for (int32_t i = 0; i < count; i++) {
        centred[0][i] = ours->logprobs[i] - mean;
        centred[1][i] = reference->logprobs[i] - mean;
    }
    return relative_error(centred[0], centred[1], count);
}

static void assert_close(double error, const char *what, int number)
{
    if (!(error <= TOLERANCE))
        fail_msg("%s %d: error %.3g exceeds %.3g", what, number, error, TOLERANCE);
}

static void a_wrong_page_would_show(void **state)
{
    (void)state;
    tiny_engine tiny = open_tiny_engine(NO_WINDOWS, tested_device());
    tiny_prompt prompt = random_prompt(1, 50);
    tiny_reply right = generate(&tiny, prompt, BY_NOISE);
    memcpy(prompt.ids, random_prompt(2, 16).ids, 16 * sizeof *prompt.ids);
    tiny_reply wrong = generate(&tiny, prompt, BY_NOISE);
    assert_true(difference(&wrong, &right) > 3 * TOLERANCE);
    close_tiny_engine(&tiny);
}

static void a_late_mask_changes_no_reply(void **state)
{
    (void)state;
    for (tiny_layers layers = NO_WINDOWS; layers < N_KINDS; layers++) {
        tiny_reply replies[2][N_RIVALS];
        run_constrained(replies, layers, tested_device(), BY_NOISE);
        for (int i = 0; i < N_RIVALS; i++)
            assert_close(difference(&replies[IN_A_BATCH][i], &replies[ALONE][i]), "rival", i);
    }
}

static void logprobs_agree_however_a_request_is_run(void **state)
{
    (void)state;
    for (tiny_layers layers = NO_WINDOWS; layers < N_KINDS; layers++) {
        tiny_reply replies[N_WAYS][N_RIVALS];
        run_in_every_way(replies, layers, tested_device(), BY_NOISE);
        for (int way = ALONE + 1; way < N_WAYS; way++)
            for (int i = 0; i < N_RIVALS; i++)
                assert_close(difference(&replies[way][i], &replies[ALONE][i]), "way", way);
    }
}

static mr_request *submit_member(const tiny_engine *tiny, int member)
{
    mr_request_options options = BY_NOISE;
    options.seed = member;
    return submit_prompt(tiny, random_prompt(member, 1 + 37 * member % 90), options);
}

static void logprobs_agree_at_every_batch_size(void **state)
{
    (void)state;
    mr_engine_options options = tested_device();
    options.max_batch = LARGEST_BATCH;
    options.no_prefix_cache = true;
    tiny_engine tiny = open_tiny_engine(SOME_WINDOWS, options);
    tiny_reply alone[LARGEST_BATCH];
    for (int i = 0; i < LARGEST_BATCH; i++) alone[i] = read_reply(submit_member(&tiny, i));

    for (int batch = 1; batch <= LARGEST_BATCH; batch++) {
        mr_request *requests[LARGEST_BATCH];
        tiny_gate gate;
        close_gate(&gate, &tiny);
        for (int i = 0; i < batch; i++) requests[i] = submit_member(&tiny, i);
        open_gate(&gate);
        for (int i = 0; i < batch; i++) {
            tiny_reply reply = read_reply(requests[i]);
            assert_close(difference(&reply, &alone[i]), "batch", batch);
        }
    }
    close_tiny_engine(&tiny);
}

static void decoding_agrees_with_prefill(void **state)
{
    (void)state;
    static float prefilled[100][TINY_VOCABULARY], decoded[100][TINY_VOCABULARY];
    tiny_engine tiny = open_tiny_engine(SOME_WINDOWS, tested_device());
    tiny_prompt text = random_prompt(1, 100);
    mr_session *session;
    assert_ok(mr_session_create(&session, tiny.engine, &err));
    assert_ok(mr_session_append(prefilled[0], 100, session, text.ids, 100, &err));
    assert_ok(mr_session_rewind(session, 10, &err));
    for (int i = 10; i < 100; i++) {
        assert_ok(mr_session_append(decoded[i], 1, session, &text.ids[i], 1, &err));
        assert_close(relative_error(decoded[i], prefilled[i], TINY_VOCABULARY), "position", i);
    }
    mr_session_free(session);
    close_tiny_engine(&tiny);
}

/* Both sessions run the same kernels on the same tokens, so nothing may differ. How a hybrid's
 * decode compares with its prefill is for test_families.py, where transformers sets the tolerance.
 */
static void a_rewound_state_is_the_one_that_was_left(void **state)
{
    (void)state;
    float rewound[TINY_VOCABULARY], straight[TINY_VOCABULARY];
    tiny_engine tiny = open_tiny_engine(RECURRENT, tested_device());
    tiny_prompt text = random_prompt(1, 100);
    mr_session *sessions[2];
    for (int i = 0; i < 2; i++) {
        assert_ok(mr_session_create(&sessions[i], tiny.engine, &err));
        assert_ok(mr_session_append(NULL, 0, sessions[i], text.ids, 10, &err));
    }
    assert_ok(mr_session_append(NULL, 0, sessions[0], text.ids + 10, 90, &err));
    assert_ok(mr_session_rewind(sessions[0], 10, &err));
    for (int i = 10; i < 100; i++) {
        assert_ok(mr_session_append(rewound, 1, sessions[0], &text.ids[i], 1, &err));
        assert_ok(mr_session_append(straight, 1, sessions[1], &text.ids[i], 1, &err));
        assert_true(relative_error(rewound, straight, TINY_VOCABULARY) == 0);
    }
    for (int i = 0; i < 2; i++) mr_session_free(sessions[i]);
    close_tiny_engine(&tiny);
}

static void compare_drafting_with_decoding(const tiny_engine *tiny, int batch)
{
    mr_request_options options = BY_NOISE;
    options.max_tokens = 60;
    tiny_prompt prompts[N_RIVALS];
    tiny_reply plain[N_RIVALS];
    options.no_speculation = true;
    for (int i = 0; i < batch; i++) {
        options.seed = i;
        prompts[i] = foretelling_prompt(tiny, options);
        plain[i] = generate(tiny, prompts[i], options);
    }

    mr_engine_stats before = stats_of(tiny);
    mr_request *requests[N_RIVALS];
    tiny_gate gate;
    close_gate(&gate, tiny);
    options.no_speculation = false;
    for (int i = 0; i < batch; i++) {
        options.seed = i;
        requests[i] = submit_prompt(tiny, prompts[i], options);
    }
    open_gate(&gate);
    for (int i = 0; i < batch; i++) {
        tiny_reply reply = read_reply(requests[i]);
        assert_close(difference(&reply, &plain[i]), "drafting in a batch of", batch);
    }
    mr_engine_stats after = stats_of(tiny);
    assert_in_range(after.accepted_tokens - before.accepted_tokens, 15 * batch,
                    after.drafted_tokens - before.drafted_tokens - 1);
}

static void checking_drafts_agrees_with_decoding(void **state)
{
    (void)state;
    mr_engine_options options = tested_device();
    options.speculate = MR_SPECULATE_NGRAM, options.fixed_drafts = true;
    for (options.max_batch = 1; options.max_batch <= N_RIVALS; options.max_batch++) {
        tiny_engine tiny = open_tiny_engine(SOME_WINDOWS, options);
        compare_drafting_with_decoding(&tiny, options.max_batch);
        close_tiny_engine(&tiny);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_wrong_page_would_show),
        cmocka_unit_test(logprobs_agree_however_a_request_is_run),
        cmocka_unit_test(logprobs_agree_at_every_batch_size),
        cmocka_unit_test(decoding_agrees_with_prefill),
        cmocka_unit_test(a_rewound_state_is_the_one_that_was_left),
        cmocka_unit_test(checking_drafts_agrees_with_decoding),
        cmocka_unit_test(a_late_mask_changes_no_reply),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
