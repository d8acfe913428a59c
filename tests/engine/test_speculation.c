/* Speculation changes how many steps a reply takes, and nothing else about it. */
#include <math.h>

#include "base/memory.h"
#include "engine/scheduler/scheduler.h"
#include "engine/speculation/drafter.h"
#include "tiny_engine.h"

/* ---- The drafter ----------------------------------------------------------------------------- */

/* Asserts how many tokens are drafted after each letter of the reply, and what the last are. */
static void assert_drafts(const char *prompt, const char *reply, const char *counts,
                          const char *last)
{
    int32_t tokens[128], n_tokens = 0;
    char seen[64] = "", drafts[MR_MAX_DRAFTS + 1];
    for (; prompt[n_tokens]; n_tokens++) tokens[n_tokens] = (unsigned char)prompt[n_tokens];
    mr_drafter *drafter = mr_ngram_drafter_create(tokens, n_tokens, 4096);
    assert_non_null(drafter);
    for (size_t i = 0; reply[i]; i++) {
        tokens[n_tokens++] = (unsigned char)reply[i];
        int32_t count = drafter->propose(drafter, tokens, n_tokens, 7);
        seen[i] = (char)('0' + count);
        for (int32_t d = 0; d < count; d++) drafts[d] = (char)tokens[n_tokens + d];
        drafts[count] = '\0';
    }
    assert_string_equal(seen, counts);
    assert_string_equal(drafts, last);
    mr_free(drafter);
}

static void drafts_copy_the_context_and_grow_while_they_hold(void **state)
{
    (void)state;
    assert_drafts("abcdefghijklmnopq:", "zyx", "000", "");
    assert_drafts("abcdefghijklmnopq:", "abcdefgh", "04444477", "ijklmno");
    assert_drafts("abcdefghijklmnopq:", "abcd_fg", "0444004", "hijk");
    assert_drafts(":", "ababa", "00044", "baba");
    assert_drafts("wxab1234 yzab5678 wx", "ab", "44", "1234"); /* the longer match, not the later */
}

static void misses_raise_the_match_that_is_required_and_hits_lower_it(void **state)
{
    (void)state;
    const char *prompt = "abcdefghijklmnopqrstuvwxyz:";
    assert_drafts(prompt, "ab1cd2efg3hij4klmn", "040000004000000004", "opqr");
    assert_drafts(prompt, "ab1cdefgh2ij", "040004444004", "klmn");
}

/* ---- Replies --------------------------------------------------------------------------------- */

static const mr_engine_options SPECULATING = {
    .speculate = MR_SPECULATE_NGRAM, .block_size = 4, .fixed_drafts = true};

/* Little but these letters: a text full of repeats, of which some go on and some do not. */
static const mr_token_value FEW_LETTERS[] = {{'a' - ' ', 32}, {'b' - ' ', 30}, {'c' - ' ', 29}};

static void assert_same_reply(const tiny_reply *ours, const tiny_reply *plain)
{
    assert_int_equal(ours->n_tokens, plain->n_tokens);
    assert_memory_equal(ours->tokens, plain->tokens, sizeof ours->tokens);
    assert_string_equal(ours->text, plain->text);
    assert_int_equal(ours->finish, plain->finish);
    for (int32_t i = 0; i < ours->n_tokens; i++)
        assert_true(fabsf(ours->logprobs[i] - plain->logprobs[i]) < 1e-4f);
}

/* Compares two replies with plain decoding's, and returns what the engine counted. */
static mr_engine_stats compare(tiny_layers layers, mr_engine_options engine_options,
                               mr_request_options options)
{
    tiny_engine plain = open_tiny_engine(layers, (mr_engine_options){0});
    tiny_engine tiny = open_tiny_engine(layers, engine_options);
    for (options.seed = 0; options.seed < 2; options.seed++) {
        tiny_prompt prompt = random_prompt(options.seed, 5 + options.seed);
        tiny_reply expected = generate(&plain, prompt, options);
        tiny_reply reply = generate(&tiny, prompt, options);
        assert_same_reply(&reply, &expected);
    }
    mr_engine_stats stats = stats_of(&tiny);
    assert_int_equal(stats.generated_tokens, stats_of(&plain).generated_tokens);
    assert_true(stats.cache_use == 0 && stats_of(&plain).drafts == 0);
    close_tiny_engine(&tiny);
    close_tiny_engine(&plain);
    return stats;
}

static mr_request_options in_few_letters(mr_request_options options)
{
    options.logit_bias = FEW_LETTERS;
    options.n_logit_bias = MR_COUNT(FEW_LETTERS);
    options.logprobs = true;
    return options;
}

static void assert_some_drafts_held(mr_engine_stats stats)
{
    assert_in_range(stats.accepted_tokens, 1, stats.drafted_tokens - 1);
}

static void every_option_gives_the_reply_of_plain_decoding(void **state)
{
    (void)state;
    const char *stop[] = {"aaaaab", "abab"};
    const mr_request_options cases[] = {
        {.temperature = 0, .max_tokens = 30},
        {.temperature = 1}, /* to the context's end */
        {.temperature = 1, .max_tokens = 41, .top_k = 2, .top_p = 0.95f, .top_logprobs = 3},
        {.temperature = 1, .max_tokens = 40, .repetition_penalty = 3},
        {.temperature = 1, .max_tokens = 40, .presence_penalty = 1, .frequency_penalty = 0.3f},
        {.temperature = 1, .max_tokens = 40, .score_prompt = true},
        {.temperature = 1, .stop = stop, .n_stop = 2},
        {.temperature = 1, .stop = stop, .n_stop = 2, .min_tokens = 25},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        assert_true(compare(SOME_WINDOWS, SPECULATING, in_few_letters(cases[i])).accepted_tokens);
        assert_true(compare(RECURRENT, SPECULATING, in_few_letters(cases[i])).accepted_tokens);
    }
}

static void an_end_token_comes_as_soon_as_min_tokens_allows(void **state)
{
    (void)state;
    const mr_token_value bias[] = {{TINY_END, 200}, {1, 100}};
    mr_request_options options = {.logit_bias = bias, .n_logit_bias = 2};
    for (options.min_tokens = 9; options.min_tokens < 17; options.min_tokens++)
        assert_true(compare(NO_WINDOWS, SPECULATING, options).accepted_tokens);
}

static void a_drafted_end_token_ends_the_reply(void **state)
{
    (void)state;
    tiny_engine tiny = open_tiny_engine(NO_WINDOWS, SPECULATING);
    mr_request_options options = {.max_tokens = 60, .temperature = 1e9f};
    int n_drafted_ends = 0;
    for (options.seed = 0; options.seed < 10; options.seed++) {
        tiny_prompt prompt = foretelling_prompt(&tiny, options);
        options.no_speculation = true;
        tiny_reply expected = generate(&tiny, prompt, options);
        options.no_speculation = false;
        tiny_reply reply = generate(&tiny, prompt, options);
        assert_same_reply(&reply, &expected);
        n_drafted_ends += reply.finish == MR_FINISH_STOP && reply.n_tokens > 5;
    }
    assert_true(n_drafted_ends >= 3);
    close_tiny_engine(&tiny);
}

static void small_limits_only_shorten_the_drafts(void **state)
{
    (void)state;
    mr_request_options options =
        in_few_letters((mr_request_options){.temperature = 1, .max_tokens = 60});
    mr_engine_options limited = SPECULATING;
    limited.max_batch = limited.block_size = 1;
    mr_engine_stats stats = compare(ALL_WINDOWS, limited, options);
    assert_some_drafts_held(stats);
    assert_true(stats.drafted_tokens > 3 * stats.drafts);
    limited.prefill_chunk = 2;
    stats = compare(ALL_WINDOWS, limited, options);
    assert_some_drafts_held(stats);
    assert_int_equal(stats.drafted_tokens, stats.drafts);
}

static void a_request_can_decline(void **state)
{
    (void)state;
    mr_request_options options = {.max_tokens = 30, .no_speculation = true};
    assert_int_equal(compare(NO_WINDOWS, SPECULATING, in_few_letters(options)).drafts, 0);
}

/* ---- Among other requests -------------------------------------------------------------------- */

static void a_reply_is_the_same_however_it_is_run(void **state)
{
    (void)state;
    mr_request_options options = in_few_letters((mr_request_options){.temperature = 1});
    tiny_reply plain[N_WAYS][N_RIVALS], replies[N_WAYS][N_RIVALS];
    run_in_every_way(plain, SOME_WINDOWS, (mr_engine_options){0}, options);
    run_in_every_way(replies, SOME_WINDOWS, SPECULATING, options);
    for (int way = ALONE; way < N_WAYS; way++)
        for (int i = 0; i < N_RIVALS; i++) assert_same_reply(&replies[way][i], &plain[ALONE][i]);
}

static void the_prefix_cache_keeps_a_reply_and_no_rejected_draft(void **state)
{
    (void)state;
    tiny_engine plain = open_tiny_engine(NO_WINDOWS, (mr_engine_options){0});
    tiny_engine tiny = open_tiny_engine(NO_WINDOWS, SPECULATING);
    mr_request_options options = {.temperature = 1, .ignore_eos = true, .logprobs = true};
    for (int32_t length = 20; length < 24; length++) {
        tiny_prompt chat = random_prompt(length, 10);
        mr_request_options first = {.max_tokens = length, .ignore_eos = true, .random_drafts = 7};
        tiny_reply reply = generate(&tiny, chat, first);
        for (int32_t i = 0; i < length; i++) chat.ids[chat.length++] = reply.tokens[i];

        options.max_tokens = 5;
        tiny_reply expected = generate(&plain, chat, options);
        reply = generate(&tiny, chat, options);
        assert_same_reply(&reply, &expected);
        assert_int_equal(reply.cached_tokens, (chat.length - 1) / 4 * 4);
    }
    close_tiny_engine(&tiny);
    close_tiny_engine(&plain);
}

static void cancelling_spoils_neither_the_reply_nor_the_cache(void **state)
{
    (void)state;
    tiny_engine plain = open_tiny_engine(SOME_WINDOWS, (mr_engine_options){0});
    tiny_engine tiny = open_tiny_engine(SOME_WINDOWS, SPECULATING);
    for (int32_t n_read = 3; n_read < 7; n_read++) {
        tiny_prompt chat = random_prompt(n_read, 9);
        mr_request_options options = {.temperature = 1, .ignore_eos = true, .logprobs = true};
        tiny_reply whole = generate(&plain, chat, options);
        options.random_drafts = 4;
        mr_request *request = submit_prompt(&tiny, chat, options);
        mr_event event = {.size = sizeof event};
        for (int32_t i = 0; event.kind != MR_EVENT_END; i++) {
            if (i == n_read) mr_request_cancel(request);
            assert_ok(mr_request_next(&event, request, true, &err));
            assert_true(event.kind == MR_EVENT_END || event.token == whole.tokens[i]);
        }
        mr_request_free(request);
        assert_true(stats_of(&tiny).cache_use == 0);

        for (int32_t i = 0; i < 30; i++) chat.ids[chat.length++] = whole.tokens[i];
        options = (mr_request_options){.max_tokens = 3, .logprobs = true};
        tiny_reply expected = generate(&plain, chat, options);
        tiny_reply reply = generate(&tiny, chat, options);
        assert_same_reply(&reply, &expected);
    }
    close_tiny_engine(&tiny);
    close_tiny_engine(&plain);
}

/* ---- Bad input ------------------------------------------------------------------------------- */

static void what_cannot_speculate_is_refused_by_name(void **state)
{
    (void)state;
    mr_model *model = open_tiny_model(NO_WINDOWS);
    mr_engine *engine;
    mr_engine_options options = {sizeof options, "cpu", .speculate = MR_SPECULATE_MTP,
                                 .random_weights = true};
    assert_fails(mr_engine_create(&engine, model, &options, &err), MR_ERR_ARGUMENT, "no MTP head");
    options.draft = model;
    assert_fails(mr_engine_create(&engine, model, &options, &err), MR_ERR_ARGUMENT, "only one");
    options.speculate++;
    assert_fails(mr_engine_create(&engine, model, &options, &err), MR_ERR_ARGUMENT,
                 "speculate is 4");
    options.speculate = MR_SPECULATE_OFF, options.draft_tokens = 16;
    assert_fails(mr_engine_create(&engine, model, &options, &err), MR_ERR_ARGUMENT,
                 "draft_tokens is 16");
    mr_model_free(model);

    tiny_engine plain = open_tiny_engine(NO_WINDOWS, (mr_engine_options){0});
    mr_request *request;
    mr_request_options timing = {sizeof timing, .random_drafts = 4};
    assert_fails(mr_engine_submit(&request, plain.engine, (int32_t[]){1}, 1, &timing, &err),
                 MR_ERR_ARGUMENT, "can speculate");
    timing.random_drafts = 16;
    assert_fails(mr_engine_submit(&request, plain.engine, (int32_t[]){1}, 1, &timing, &err),
                 MR_ERR_ARGUMENT, "random_drafts is 16");
    close_tiny_engine(&plain);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drafts_copy_the_context_and_grow_while_they_hold),
        cmocka_unit_test(misses_raise_the_match_that_is_required_and_hits_lower_it),
        cmocka_unit_test(every_option_gives_the_reply_of_plain_decoding),
        cmocka_unit_test(an_end_token_comes_as_soon_as_min_tokens_allows),
        cmocka_unit_test(a_drafted_end_token_ends_the_reply),
        cmocka_unit_test(small_limits_only_shorten_the_drafts),
        cmocka_unit_test(a_request_can_decline),
        cmocka_unit_test(a_reply_is_the_same_however_it_is_run),
        cmocka_unit_test(the_prefix_cache_keeps_a_reply_and_no_rejected_draft),
        cmocka_unit_test(cancelling_spoils_neither_the_reply_nor_the_cache),
        cmocka_unit_test(what_cannot_speculate_is_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
