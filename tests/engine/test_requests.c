/* What a request's options do to its reply. A session's logits say what that should be. */
#include <math.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/json.h"
#include "text/stops.h"
#include "tiny_engine.h"

static int open_engine(void **state)
{
    static tiny_engine tiny;
    tiny = open_tiny_engine(NO_WINDOWS, (mr_engine_options){.prefill_chunk = 16});
    *state = &tiny;
    return 0;
}

static int close_engine(void **state)
{
    close_tiny_engine(*state);
    return 0;
}

static void last_logits(float *logits, const tiny_engine *tiny, const int32_t *ids, size_t n_ids)
{
    mr_session *session;
    assert_ok(mr_session_create(&session, tiny->engine, &err));
    assert_ok(mr_session_append(logits, 1, session, ids, n_ids, &err));
    mr_session_free(session);
}

/* ---- Sampling -------------------------------------------------------------------------------- */

static int32_t best_after_penalties(const tiny_engine *tiny, const tiny_prompt *text,
                                    size_t n_prompt, const mr_request_options *options)
{
    float logits[TINY_VOCABULARY];
    last_logits(logits, tiny, text->ids, text->length);
    int32_t best = 0;
    for (int32_t token = 0; token < TINY_VOCABULARY; token++) {
        int seen = 0, generated = 0;
        for (size_t i = 0; i < text->length; i++) {
            seen += text->ids[i] == token;
            generated += text->ids[i] == token && i >= n_prompt;
        }
        float *logit = &logits[token], divisor = options->repetition_penalty;
        if (seen && divisor) *logit = *logit > 0 ? *logit / divisor : *logit * divisor;
        if (generated) *logit -= options->presence_penalty + generated * options->frequency_penalty;
        for (size_t i = 0; i < options->n_logit_bias; i++)
            if (options->logit_bias[i].token == token) *logit += options->logit_bias[i].value;
        if (*logit > logits[best]) best = token;
    }
    return best;
}

static void each_request_of_a_batch_has_its_own_penalties(void **state)
{
    const tiny_engine *tiny = *state;
    const mr_token_value bias[] = {{7, 2}, {9, -INFINITY}, {7, 1.5f}, {11, 3}};
    mr_request_options *options[] = {
        &(mr_request_options){.max_tokens = 10},
        &(mr_request_options){.max_tokens = 80, .repetition_penalty = 1.7f},
        &(mr_request_options){.max_tokens = 40, .presence_penalty = -1, .frequency_penalty = 0.4f},
        &(mr_request_options){
            .max_tokens = 30, .frequency_penalty = 0.5f, .logit_bias = bias, .n_logit_bias = 4},
        &(mr_request_options){.max_tokens = 10, .temperature = 1e-4f},
        &(mr_request_options){.max_tokens = 10, .temperature = 1, .top_p = 1e-4f},
        &(mr_request_options){.max_tokens = 10, .temperature = 1e-40f},
        &(mr_request_options){.max_tokens = 10, .temperature = 1, .top_k = 1, .top_logprobs = 5},
    };
    mr_request *requests[MR_COUNT(options)];
    tiny_gate gate;
    close_gate(&gate, tiny);
    for (size_t i = 0; i < MR_COUNT(options); i++) {
        options[i]->ignore_eos = true;
        requests[i] = submit_prompt(tiny, random_prompt(i, 20), *options[i]);
    }
    open_gate(&gate);
    for (size_t i = 0; i < MR_COUNT(options); i++) {
        tiny_reply reply = read_reply(requests[i]);
        tiny_prompt text = random_prompt(i, 20);
        assert_int_equal(reply.n_tokens, options[i]->max_tokens);
        for (int32_t t = 0; t < reply.n_tokens; t++) {
            assert_int_equal(reply.tokens[t], best_after_penalties(tiny, &text, 20, options[i]));
            text.ids[text.length++] = reply.tokens[t];
        }
    }
}

static void seeds_decide_a_sampled_reply(void **state)
{
    mr_request_options options = {.max_tokens = 30, .temperature = 1, .ignore_eos = true};
    tiny_reply first = generate(*state, random_prompt(1, 5), options);
    tiny_reply again = generate(*state, random_prompt(1, 5), options);
    options.seed = 1;
    tiny_reply other = generate(*state, random_prompt(1, 5), options);
    assert_string_equal(first.text, again.text);
    assert_string_not_equal(first.text, other.text);
}

static void logprobs_are_the_models_own(void **state)
{
    const tiny_engine *tiny = *state;
    tiny_prompt text = random_prompt(3, 40);
    mr_request *request = submit_prompt(tiny, text,
                                        (mr_request_options){.max_tokens = 3,
                                                             .temperature = 0.5f,
                                                             .top_k = 1,
                                                             .top_logprobs = 4,
                                                             .logit_bias = &(mr_token_value){7, 50},
                                                             .n_logit_bias = 1,
                                                             .score_prompt = true});
    text.ids[40] = text.ids[41] = text.ids[42] = 7;
    mr_event event = {.size = sizeof event};
    for (size_t position = 1; position < 43; position++) {
        assert_ok(mr_request_next(&event, request, true, &err));
        assert_int_equal(event.kind, position < 40 ? MR_EVENT_PROMPT : MR_EVENT_TOKEN);
        assert_int_equal(event.token, text.ids[position]);

        float logits[TINY_VOCABULARY], largest = -INFINITY;
        last_logits(logits, tiny, text.ids, position);
        double sum = 0;
        for (int32_t t = 0; t < TINY_VOCABULARY; t++) sum += exp((double)logits[t]);
        for (int32_t t = 0; t < TINY_VOCABULARY; t++) largest = fmaxf(largest, logits[t]);
        assert_true(fabs(event.logprob - (logits[event.token] - log(sum))) < 1e-4);
        int32_t n_likelier = 0;
        for (int32_t t = 0; t < TINY_VOCABULARY; t++) n_likelier += logits[t] > logits[event.token];
        assert_int_equal(event.rank, 1 + n_likelier);
        assert_int_equal(event.n_top, 4);
        assert_true(logits[event.top[0].token] == largest);
        assert_true(fabs(event.top[3].value - (logits[event.top[3].token] - log(sum))) < 1e-4);
    }
    for (int repeat = 0; repeat < 2; repeat++) {
        assert_ok(mr_request_next(&event, request, true, &err));
        assert_true(event.kind == MR_EVENT_END && event.finish == MR_FINISH_LENGTH);
        assert_true(event.seconds > event.queue_seconds && event.queue_seconds > 0);
    }
    mr_request_free(request);
}

static void a_constraint_masks_every_token(void **state)
{
    const tiny_engine *tiny = *state;
    mr_constraint *constraint;
    assert_ok(mr_constraint_from_schema(&constraint, tiny->model,
                                        "{\"enum\": [\"left\", \"right\"]}", &err));
    /* The constraint overrides min_tokens and ignore_eos once its value is complete. */
    mr_request_options options = {.temperature = 1, .constraint = constraint, .min_tokens = 100};
    options.stop_tokens = &(int32_t){'t' - ' '}; /* which must not cut the value */
    options.n_stop_tokens = 1;
    mr_request *requests[6];
    for (int i = 0; i < 6; i++) {
        options.seed = i;
        options.ignore_eos = i % 2;
        requests[i] = submit_prompt(tiny, random_prompt(i, 5), options);
    }
    mr_constraint_free(constraint);
    for (int i = 0; i < 6; i++) {
        tiny_reply reply = read_reply(requests[i]);
        assert_int_equal(reply.finish, MR_FINISH_STOP);
        json_t *value = json_loads(reply.text, JSON_DECODE_ANY, NULL);
        assert_true(json_is_string(value));
        assert_true(!strcmp(json_string_value(value), "left") ||
                    !strcmp(json_string_value(value), "right"));
        json_decref(value);
    }
}

/* ---- Ending ---------------------------------------------------------------------------------- */

static void any_end_token_ends_a_reply_unless_suppressed(void **state)
{
    for (int32_t end = TINY_END; end <= TINY_OTHER_END; end++) {
        mr_request_options options = {.max_tokens = 9, .keep_special = true};
        options.logit_bias = &(mr_token_value){end, 100};
        options.n_logit_bias = 1;
        for (options.min_tokens = 0; options.min_tokens < 4; options.min_tokens += 3) {
            tiny_reply reply = generate(*state, random_prompt(1, 5), options);
            assert_int_equal(reply.finish, MR_FINISH_STOP);
            assert_int_equal(reply.n_tokens, options.min_tokens + 1);
            assert_int_equal(reply.tokens[options.min_tokens], end);
            assert_int_equal(strlen(reply.text), options.min_tokens);
        }
        options.ignore_eos = true;
        tiny_reply reply = generate(*state, random_prompt(1, 5), options);
        assert_true(reply.finish == MR_FINISH_LENGTH && reply.n_tokens == 9 && !*reply.text);
    }
}

static void a_stop_token_is_an_end_token_even_under_ignore_eos(void **state)
{
    mr_request_options options = {.max_tokens = 9, .ignore_eos = true};
    options.logit_bias = (mr_token_value[]){{7, 100}, {8, 50}};
    options.n_logit_bias = 2;
    options.stop_tokens = (int32_t[]){3, 7, 7};
    options.n_stop_tokens = 3;
    for (options.min_tokens = 0; options.min_tokens < 4; options.min_tokens += 3) {
        tiny_reply reply = generate(*state, random_prompt(1, 5), options);
        assert_int_equal(reply.finish, MR_FINISH_STOP);
        assert_int_equal(reply.n_tokens, options.min_tokens + 1);
        assert_int_equal(reply.tokens[options.min_tokens], 7);
        assert_string_equal(reply.text, options.min_tokens ? "(((" : "");
    }
}

static void a_stop_string_ends_a_reply_and_stays_out_of_it(void **state)
{
    mr_request_options options = {.max_tokens = 30, .temperature = 2};
    options.logit_bias = (mr_token_value[]){{TINY_END, -100}, {TINY_OTHER_END, -100}};
    options.n_logit_bias = 2;
    tiny_reply whole = generate(*state, random_prompt(1, 5), options);
    char stop[4] = {whole.text[10], whole.text[11], whole.text[12]};
    assert_ptr_equal(strstr(whole.text, stop), whole.text + 10);
    options.stop = (const char *[]){"never there", stop};
    options.n_stop = 2;

    tiny_reply reply = generate(*state, random_prompt(1, 5), options);
    assert_true(reply.finish == MR_FINISH_STOP && reply.n_tokens == 13 && strlen(reply.text) == 10);
    options.max_tokens = 13; /* both at once count as a stop */
    assert_int_equal(generate(*state, random_prompt(1, 5), options).finish, MR_FINISH_STOP);
    options.max_tokens = 12; /* what was held back is delivered */
    reply = generate(*state, random_prompt(1, 5), options);
    assert_true(reply.finish == MR_FINISH_LENGTH && strlen(reply.text) == 12);
    options.max_tokens = 30;
    options.min_tokens = 13;
    reply = generate(*state, random_prompt(1, 5), options);
    assert_string_equal(reply.text, whole.text);
}

/* Pieces of text, and what is passed on for each, are separated by '|'. '$' is a stop. */
static void assert_filtered(const char *first, const char *second, const char *pieces,
                            const char *expected)
{
    mr_stops stops;
    mr_buffer passed = {0}, text = {0};
    assert_true(mr_stops_init(&stops, (const char *[]){first, second}, second ? 2 : 1));
    bool stopped = false;
    while (*pieces && !stopped) {
        size_t length = strcspn(pieces, "|");
        mr_buffer_truncate(&text, 0);
        mr_buffer_append(&text, pieces, length);
        pieces += length + (pieces[length] == '|');
        stopped = mr_stops_filter(&text, &stops, true);
        mr_buffer_printf(&passed, "%s%c", text.data, stopped ? '$' : '|');
    }
    mr_stops_flush(&passed, &stops);
    assert_string_equal(passed.data, expected);
    mr_buffer_release(&passed);
    mr_buffer_release(&text);
    mr_stops_release(&stops);
}

static void only_what_may_become_a_stop_string_is_held_back(void **state)
{
    (void)state;
    assert_filtered("END NOW", NULL, "a |END| N|OW!", "a |||$");
    assert_filtered("END NOW", NULL, "a END| N", "a ||END N");
    assert_filtered("END NOW", NULL, "END| N|EVER", "||END NEVER|");
    assert_filtered("aab", NULL, "a|a|a|b", "||a|$");
    assert_filtered("abcd", "bc", "xab|c", "x|a$");
    assert_filtered("late", "early", "so early, so late", "so $");
    assert_filtered("é!", NULL, "è|é|?|é|!", "è||é?||$");
}

/* ---- Bad input ------------------------------------------------------------------------------- */

static void bad_requests_are_refused_by_name(void **state)
{
    const tiny_engine *tiny = *state;
    const struct {
        mr_request_options options;
        const char *words;
    } cases[] = {
        {{.temperature = NAN}, "temperature is nan"},
        {{.temperature = -1}, "temperature is -1"},
        {{.top_p = 1.5f}, "top_p is 1.5"},
        {{.top_k = -2}, "top_k is -2"},
        {{.max_tokens = -1}, "max_tokens is -1"},
        {{.max_tokens = 3, .min_tokens = 4}, "min_tokens is 4"},
        {{.repetition_penalty = -1}, "repetition_penalty is -1"},
        {{.frequency_penalty = INFINITY}, "frequency_penalty is inf"},
        {{.top_logprobs = 21}, "top_logprobs is 21"},
        {{.logit_bias = &(mr_token_value){97, 1}, .n_logit_bias = 1}, "token 97"},
        {{.logit_bias = &(mr_token_value){3, NAN}, .n_logit_bias = 1}, "token 3 is nan"},
        {{.stop_tokens = &(int32_t){97}, .n_stop_tokens = 1}, "a stop token is 97"},
        {{.stop_tokens = (int32_t[257]){0}, .n_stop_tokens = 257}, "at most 256"},
        {{.stop = (const char *[]){""}, .n_stop = 1}, "stop string 1 is empty"},
        {{.stop = (const char *[]){"\xC3"}, .n_stop = 1}, "not UTF-8"},
        {{.stop = (const char *[]){"a"}, .n_stop = 1, .ids_only = true}, "ids_only"},
    };
    mr_request *request;
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        mr_request_options options = cases[i].options;
        options.size = sizeof options;
        assert_fails(mr_engine_submit(&request, tiny->engine, (int32_t[]){1}, 1, &options, &err),
                     MR_ERR_ARGUMENT, cases[i].words);
    }
    assert_fails(mr_engine_submit(&request, tiny->engine, NULL, 0, NULL, &err), MR_ERR_ARGUMENT,
                 "no tokens");
    assert_fails(mr_engine_submit(&request, tiny->engine, (int32_t[]){1, -1}, 2, NULL, &err),
                 MR_ERR_ARGUMENT, "the id -1 at position 1");
}

static void a_request_with_no_token_left_fails_alone(void **state)
{
    mr_token_value bans[TINY_VOCABULARY];
    for (int32_t t = 0; t < TINY_VOCABULARY; t++) bans[t] = (mr_token_value){t, -INFINITY};
    mr_request_options options = {.max_tokens = 20, .ignore_eos = true};
    mr_request *neighbour = submit_prompt(*state, random_prompt(1, 5), options);
    options.logit_bias = bans;
    options.n_logit_bias = TINY_VOCABULARY;
    mr_request *request = submit_prompt(*state, random_prompt(2, 5), options);
    mr_event event = {.size = sizeof event};
    assert_fails(mr_request_next(&event, request, true, &err), MR_ERR_ARGUMENT, "allow no token");
    mr_request_free(request);
    assert_int_equal(read_reply(neighbour).n_tokens, 20);
}

/* A thread of ours that left the signal open would take it, and the process would die. */
static void signals_wait_for_the_programs_own_threads(void **state)
{
    (void)state;
    tiny_engine tiny = open_tiny_engine(NO_WINDOWS, (mr_engine_options){.threads = 3});
    generate(&tiny, random_prompt(1, 60), (mr_request_options){.max_tokens = 20});
    sigset_t wanted, previous;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &wanted, &previous);
    kill(getpid(), SIGUSR1);
    assert_int_equal(sigwaitinfo(&wanted, NULL), SIGUSR1);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    close_tiny_engine(&tiny);
}

static void a_stop_string_may_spell_a_token_that_has_no_text(void **state)
{
    const struct {
        const char *stop;
        int32_t n_tokens;
    } cases[] = {{"<end>", 1}, {"<end><end>", 2}, {"<end>x", 9}, {"end", 9}};
    mr_request_options options = {
        .max_tokens = 9, .ignore_eos = true, .n_stop = 1, .n_logit_bias = 1};
    options.logit_bias = &(mr_token_value){TINY_END, 100};
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        options.stop = &cases[i].stop;
        tiny_reply reply = generate(*state, random_prompt(1, 5), options);
        assert_int_equal(reply.n_tokens, cases[i].n_tokens);
        assert_int_equal(reply.finish, reply.n_tokens < 9 ? MR_FINISH_STOP : MR_FINISH_LENGTH);
        assert_string_equal(reply.text, "");
    }
}

static void a_stop_string_never_cuts_a_constrained_value(void **state)
{
    const tiny_engine *tiny = *state;
    mr_constraint *constraint;
    assert_ok(mr_constraint_from_schema(&constraint, tiny->model, "{\"const\": \"x.y\"}", &err));
    mr_request_options options = {.constraint = constraint, .n_stop = 2};
    options.stop = (const char *[]){".", "\""};
    tiny_reply reply = generate(tiny, random_prompt(1, 5), options);
    assert_non_null(strstr(reply.text, "\"x.y\""));
    mr_constraint_free(constraint);
}

static bool names_fork(mr_status status, const mr_error *error)
{
    return status == MR_ERR_ARGUMENT && strstr(error->message, "fork");
}

static void the_child_of_a_fork_is_refused_and_the_parent_goes_on(void **state)
{
    tiny_engine *tiny = *state;
    tiny_prompt prompt = random_prompt(1, 5);
    mr_request *request = submit_prompt(tiny, prompt, (mr_request_options){.ignore_eos = true});
    mr_session *session;
    assert_ok(mr_session_create(&session, tiny->engine, &err));
    pid_t child = fork();
    if (child == 0) {
        mr_error e;
        mr_request *other;
        mr_event event = {.size = sizeof event};
        mr_engine_stats stats = {.size = sizeof stats};
        bool refused =
            names_fork(mr_engine_submit(&other, tiny->engine, prompt.ids, 5, NULL, &e), &e) &&
            names_fork(mr_request_next(&event, request, true, &e), &e) &&
            names_fork(mr_session_append(NULL, 0, session, prompt.ids, 5, &e), &e) &&
            names_fork(mr_session_rewind(session, 0, &e), &e) &&
            names_fork(mr_engine_read_stats(&stats, tiny->engine, &e), &e);
        mr_request_free(request);
        mr_session_free(session);
        mr_engine_free(tiny->engine);
        _exit(!refused);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_int_equal(read_reply(request).finish, MR_FINISH_LENGTH);
    mr_session_free(session);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_request_of_a_batch_has_its_own_penalties),
        cmocka_unit_test(seeds_decide_a_sampled_reply),
        cmocka_unit_test(logprobs_are_the_models_own),
        cmocka_unit_test(a_constraint_masks_every_token),
        cmocka_unit_test(any_end_token_ends_a_reply_unless_suppressed),
        cmocka_unit_test(a_stop_token_is_an_end_token_even_under_ignore_eos),
        cmocka_unit_test(a_stop_string_ends_a_reply_and_stays_out_of_it),
        cmocka_unit_test(only_what_may_become_a_stop_string_is_held_back),
        cmocka_unit_test(bad_requests_are_refused_by_name),
        cmocka_unit_test(a_request_with_no_token_left_fails_alone),
        cmocka_unit_test(signals_wait_for_the_programs_own_threads),
        cmocka_unit_test(a_stop_string_may_spell_a_token_that_has_no_text),
        cmocka_unit_test(a_stop_string_never_cuts_a_constrained_value),
        cmocka_unit_test(the_child_of_a_fork_is_refused_and_the_parent_goes_on),
    };
    return cmocka_run_group_tests(tests, open_engine, close_engine);
}
