/* Sessions: however a sequence is cut up, rewound or crowded out, its logits are the same. */
#include <string.h>

#include "base/numbers.h"
#include "tiny_engine.h"

typedef float logit_rows[TINY_CONTEXT][TINY_VOCABULARY];

static mr_session *open_session(const tiny_engine *tiny)
{
    mr_session *session;
    assert_ok(mr_session_create(&session, tiny->engine, &err));
    return session;
}

static void in_one_piece(logit_rows rows, const tiny_engine *tiny, const tiny_prompt *text)
{
    mr_session *session = open_session(tiny);
    assert_ok(mr_session_append(rows[0], text->length, session, text->ids, text->length, &err));
    mr_session_free(session);
}

/* Appends the next `count` tokens of the text, and compares the last `n_rows` rows. */
static void append_and_check(mr_session *session, const tiny_prompt *text, size_t count,
                             size_t n_rows, logit_rows expected)
{
    logit_rows rows;
    size_t start = mr_session_length(session);
    assert_ok(mr_session_append(rows[0], n_rows, session, text->ids + start, count, &err));
    assert_int_equal(mr_session_length(session), start + count);
    const float *reference = expected[start + count - n_rows];
    if (n_rows > 0)
        assert_true(relative_error(rows[0], reference, n_rows * TINY_VOCABULARY) < 1e-5);
}

static void any_appends_and_rewinds_give_the_same_logits(void **state)
{
    (void)state;
    for (tiny_layers layers = NO_WINDOWS; layers < N_KINDS; layers++) {
        tiny_engine tiny =
            open_tiny_engine(layers, (mr_engine_options){.block_size = 8, .prefill_chunk = 24});
        mr_session *session = open_session(&tiny);
        tiny_prompt text = random_prompt(1, TINY_CONTEXT);
        uint64_t random = layers;
        for (int round = 0; round < 12; round++) {
            logit_rows expected;
            in_one_piece(expected, &tiny, &text);
            while (mr_session_length(session) < TINY_CONTEXT) {
                size_t most = MR_MIN(TINY_CONTEXT - mr_session_length(session), 40);
                size_t count = 1 + random_below(&random, most);
                append_and_check(session, &text, count, random_below(&random, count + 1), expected);
            }
            /* By turns within the window's pages, and far behind them; then on to other tokens. */
            size_t kept = TINY_CONTEXT - 1 - random_below(&random, round % 2 ? 5 : TINY_CONTEXT);
            assert_ok(mr_session_rewind(session, kept, &err));
            tiny_prompt other = random_prompt(2 + round, TINY_CONTEXT);
            memcpy(text.ids + kept, other.ids, (TINY_CONTEXT - kept) * sizeof *text.ids);
        }
        assert_ok(mr_session_rewind(session, 0, &err));
        assert_true(stats_of(&tiny).cache_use == 0);
        mr_session_free(session);
        close_tiny_engine(&tiny);
    }
}

static void more_sessions_than_the_cache_holds_take_turns(void **state)
{
    (void)state;
    enum { N_SESSIONS = 12 };
    tiny_engine tiny = open_tiny_engine(SOME_WINDOWS, (mr_engine_options){.max_batch = 1});
    static logit_rows expected[N_SESSIONS];
    mr_session *sessions[N_SESSIONS];
    tiny_prompt texts[N_SESSIONS];
    for (int i = 0; i < N_SESSIONS; i++) {
        texts[i] = random_prompt(i, 120);
        in_one_piece(expected[i], &tiny, &texts[i]);
        sessions[i] = open_session(&tiny);
    }
    for (int round = 0; round < 4; round++)
        for (int i = 0; i < N_SESSIONS; i++)
            append_and_check(sessions[i], &texts[i], 30, 2, expected[i]);
    assert_true(stats_of(&tiny).preemptions > 0);
    mr_request_options endless = {.ignore_eos = true};
    assert_int_equal(generate(&tiny, random_prompt(1, 8), endless).n_tokens, TINY_CONTEXT - 8);
    for (int i = 0; i < N_SESSIONS; i++) mr_session_free(sessions[i]);
    close_tiny_engine(&tiny);
}

static void a_refused_append_changes_nothing(void **state)
{
    (void)state;
    tiny_engine tiny = open_tiny_engine(NO_WINDOWS, (mr_engine_options){.context = 20});
    tiny_prompt text = random_prompt(1, 20);
    logit_rows expected;
    in_one_piece(expected, &tiny, &text);
    mr_session *session = open_session(&tiny);
    append_and_check(session, &text, 15, 1, expected);

    float row[TINY_VOCABULARY];
    assert_fails(mr_session_append(row, 1, session, text.ids, 6, &err), MR_ERR_TOO_LONG,
                 "has 21 tokens, but the context is 20");
    assert_fails(mr_session_append(row, 1, session, (int32_t[]){1, 97}, 2, &err), MR_ERR_ARGUMENT,
                 "the id 97 at position 16");
    assert_fails(mr_session_append(row, 1, session, NULL, 0, &err), MR_ERR_ARGUMENT, "of 0 tokens");
    assert_fails(mr_session_rewind(session, 16, &err), MR_ERR_ARGUMENT, "has only 15");
    char *json;
    assert_fails(mr_engine_profile(&json, tiny.engine, 1, 1, 10, &err), MR_ERR_BUSY, "sessions");
    append_and_check(session, &text, 5, 5, expected);
    mr_session_free(session);
    close_tiny_engine(&tiny);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_appends_and_rewinds_give_the_same_logits),
        cmocka_unit_test(more_sessions_than_the_cache_holds_take_turns),
        cmocka_unit_test(a_refused_append_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
