/* Learned drafters in the engine: under `deterministic`, a reply has the very bits of plain
 * decoding's, whatever else is asked of it. tests/drafters/ checks the drafters' own logits. */
#include <string.h>

#include "base/memory.h"
#include "tiny_engine.h"

/* So hot that the noise, which drafter and target share, makes about half of the drafts hold. */
#define HOT 12

typedef struct pairing {
    tiny_layers target;
    const char *draft; /* changes to the target's config; NULL for its MTP head */
} pairing;

static const pairing PAIRINGS[] = {
    {RECURRENT, NULL},
    {SOME_WINDOWS, "{\"intermediate_size\": 64}"},
    {RECURRENT, "{\"intermediate_size\": 64}"},
};

static bool on_cpu; /* every test runs twice */

static mr_engine_options plain_options(void)
{
    mr_engine_options options = on_cpu ? (mr_engine_options){0} : tested_device();
    options.deterministic = true;
    return options;
}

/* The caller frees `draft`. */
static mr_engine_options options_for(pairing pair, int32_t n_drafts)
{
    mr_engine_options options = plain_options();
    options.speculate = MR_SPECULATE_AUTO;
    options.draft = pair.draft ? open_changed_model(pair.target, pair.draft) : NULL;
    options.draft_tokens = n_drafts, options.fixed_drafts = n_drafts > 0;
    return options;
}

static void assert_same_bits(const tiny_reply *ours, const tiny_reply *plain)
{
    assert_int_equal(ours->n_tokens, plain->n_tokens);
    assert_memory_equal(ours->tokens, plain->tokens, sizeof ours->tokens);
    assert_memory_equal(ours->logprobs, plain->logprobs, sizeof ours->logprobs);
    assert_string_equal(ours->text, plain->text);
    assert_int_equal(ours->finish, plain->finish);
}

static void compare_every_option(const tiny_engine *tiny, const tiny_engine *plain)
{
    mr_constraint *schema;
    assert_ok(mr_constraint_from_schema(
        &schema, plain->model, "{\"type\": \"string\", \"minLength\": 40, \"maxLength\": 60}",
        &err));
    const int32_t stop_tokens[] = {3, 14, 15};
    const mr_request_options cases[] = {
        {.temperature = HOT, .ignore_eos = true}, /* to the context's end */
        {.temperature = HOT, .max_tokens = 41, .top_k = 60, .top_p = 0.95f, .top_logprobs = 3},
        {.temperature = HOT,
         .max_tokens = 70,
         .repetition_penalty = 3,
         .presence_penalty = 4,
         .frequency_penalty = 2,
         .ignore_eos = true},
        {.temperature = HOT, .stop_tokens = stop_tokens, .n_stop_tokens = 3, .min_tokens = 25},
        {.temperature = HOT, .constraint = schema},
        {.temperature = HOT, .max_tokens = 30, .min_tokens = 30, .score_prompt = true},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        mr_request_options options = cases[i];
        options.seed = i, options.logprobs = true;
        tiny_prompt prompt = random_prompt(i, 1 + 3 * i);
        mr_engine_stats before = stats_of(tiny);
        tiny_reply expected = generate(plain, prompt, options),
                   reply = generate(tiny, prompt, options);
        assert_same_bits(&reply, &expected);
        assert_true(stats_of(tiny).accepted_tokens > before.accepted_tokens);
    }
    assert_true(stats_of(tiny).accepted_tokens + 20 < stats_of(tiny).drafted_tokens);
    mr_constraint_free(schema);
}

static void every_option_gives_the_reply_of_plain_decoding(void **state)
{
    (void)state;
    for (size_t i = 0; i < MR_COUNT(PAIRINGS); i++) {
        mr_engine_options options = options_for(PAIRINGS[i], 7);
        tiny_engine plain = open_tiny_engine(PAIRINGS[i].target, plain_options());
        tiny_engine tiny = open_tiny_engine(PAIRINGS[i].target, options);
        compare_every_option(&tiny, &plain);
        close_tiny_engine(&tiny);
        close_tiny_engine(&plain);
        mr_model_free(options.draft);
    }
}

static void a_reply_is_the_same_however_it_is_run(void **state)
{
    (void)state;
    mr_request_options request = {.temperature = HOT, .presence_penalty = 1};
    for (size_t i = 0; i < MR_COUNT(PAIRINGS); i++) {
        tiny_layers layers = PAIRINGS[i].target;
        tiny_reply plain[N_WAYS][N_RIVALS], replies[N_WAYS][N_RIVALS];
        mr_engine_options options = options_for(PAIRINGS[i], 3);
        run_in_every_way(plain, layers, plain_options(), request);
        run_in_every_way(replies, layers, options, request);
        for (int r = 0; r < N_WAYS * N_RIVALS; r++)
            assert_same_bits(&replies[r / N_RIVALS][r % N_RIVALS], &plain[ALONE][r % N_RIVALS]);

        options.fixed_drafts = i > 0;
        run_constrained(plain, layers, plain_options(), request);
        run_constrained(replies, layers, options, request);
        for (int r = 0; r < 2 * N_RIVALS; r++)
            assert_same_bits(&replies[r / N_RIVALS][r % N_RIVALS], &plain[ALONE][r % N_RIVALS]);
        mr_model_free(options.draft);
    }
}

/* This fails if any pass of a round gets a wrong token, position, page or state. */
static void all_drafts_hold_when_a_model_drafts_for_itself(void **state)
{
    (void)state;
    const tiny_layers kinds[] = {SOME_WINDOWS, RECURRENT};
    for (size_t i = 0; i < 2 * MR_COUNT(kinds); i++) {
        mr_engine_options options = options_for((pairing){kinds[i / 2], "{}"}, i % 2 ? 15 : 4);
        tiny_engine tiny = open_tiny_engine(kinds[i / 2], options);
        mr_request *requests[3];
        for (int r = 0; r < 3; r++) {
            mr_request_options request = {.max_tokens = 50 + 9 * r,
                                          .temperature = (float)r,
                                          .top_k = 20,
                                          .seed = r,
                                          .ignore_eos = true};
            requests[r] = submit_prompt(&tiny, random_prompt(1 + r, 5 + 7 * r), request);
        }
        for (int r = 0; r < 3; r++) assert_int_equal(read_reply(requests[r]).n_tokens, 50 + 9 * r);
        mr_engine_stats stats = stats_of(&tiny);
        assert_int_equal(stats.accepted_tokens, stats.drafted_tokens);
        assert_true(stats.accepted_tokens > 120);
        close_tiny_engine(&tiny);
        mr_model_free(options.draft);
    }
}

/* Rounds pass the ends of blocks rather than stop at them, yet leave a snapshot near a reply's end.
 */
static void a_hybrids_next_turn_finds_the_reply_in_the_prefix_cache(void **state)
{
    (void)state;
    mr_engine_options options = options_for(PAIRINGS[0], 7);
    tiny_engine plain = open_tiny_engine(RECURRENT, plain_options());
    tiny_engine tiny = open_tiny_engine(RECURRENT, options);
    for (int32_t length = 38; length < 58; length++) {
        mr_request_options request = {.max_tokens = length,
                                      .temperature = 2 * HOT,
                                      .seed = length,
                                      .ignore_eos = true,
                                      .logprobs = true};
        tiny_prompt chat = random_prompt(length, 10);
        tiny_reply reply = generate(&tiny, chat, request);
        for (int32_t i = 0; i < length; i++) chat.ids[chat.length++] = reply.tokens[i];

        request.max_tokens = 9;
        tiny_reply expected = generate(&plain, chat, request);
        reply = generate(&tiny, chat, request);
        assert_same_bits(&reply, &expected);
        assert_int_equal(reply.cached_tokens, (chat.length - 1) / 16 * 16);
    }
    close_tiny_engine(&tiny);
    close_tiny_engine(&plain);
}

static void auto_takes_the_head_only_if_it_fits(void **state)
{
    (void)state;
    mr_engine_options options = {.speculate = MR_SPECULATE_AUTO, .max_batch = 1};
    tiny_engine tiny = open_tiny_engine(SOME_WINDOWS, options);
    assert_true(!stats_of(&tiny).drafter && !stats_of(&tiny).drafter_reason);
    close_tiny_engine(&tiny);

    for (options.memory = 4 << 20;; options.memory -= options.memory / 50) {
        tiny = open_tiny_engine(RECURRENT, options);
        mr_engine_stats stats = stats_of(&tiny);
        if (!stats.drafter) break;
        assert_string_equal(stats.drafter, "MTP");
        assert_true(stats.draft_tokens == 7 && stats.longest_sequence == TINY_CONTEXT);
        close_tiny_engine(&tiny);
    }
    assert_true(options.memory < 4 << 20);
    assert_non_null(strstr(stats_of(&tiny).drafter_reason, "the cache would hold only"));
    assert_int_equal(stats_of(&tiny).longest_sequence, TINY_CONTEXT);
    close_tiny_engine(&tiny);
}

static void the_size_of_a_step_limits_the_drafts(void **state)
{
    (void)state;
    mr_engine_options options = {
        .speculate = MR_SPECULATE_AUTO, .fixed_drafts = true, .prefill_chunk = 3};
    tiny_engine tiny = open_tiny_engine(RECURRENT, options);
    generate(&tiny, random_prompt(1, 5), (mr_request_options){.max_tokens = 5, .ignore_eos = true});
    assert_int_equal(stats_of(&tiny).draft_tokens, 2);
    assert_in_range(stats_of(&tiny).drafted_tokens, 2, 2 * stats_of(&tiny).drafts);
    close_tiny_engine(&tiny);

    options.prefill_chunk = 1;
    tiny = open_tiny_engine(RECURRENT, options);
    assert_null(stats_of(&tiny).drafter);
    assert_non_null(strstr(stats_of(&tiny).drafter_reason, "needs steps of 2 tokens"));
    close_tiny_engine(&tiny);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_drafts_hold_when_a_model_drafts_for_itself),
        cmocka_unit_test(every_option_gives_the_reply_of_plain_decoding),
        cmocka_unit_test(a_reply_is_the_same_however_it_is_run),
        cmocka_unit_test(a_hybrids_next_turn_finds_the_reply_in_the_prefix_cache),
        cmocka_unit_test(auto_takes_the_head_only_if_it_fits),
        cmocka_unit_test(the_size_of_a_step_limits_the_drafts),
    };
    int n_failed = cmocka_run_group_tests_name("on the GPU", tests, NULL, NULL);
    on_cpu = true;
    return n_failed + cmocka_run_group_tests_name("on the CPU", tests, NULL, NULL);
}
