/* Stop strings, against a matcher that tries every string at every byte. */
#include "base/numbers.h"
#include "check.h"
#include "text/stops.h"

enum { MOST_STOPS = 4, LONGEST_STOP = 9, REPLY_BYTES = 80 };

static uint64_t samples;

static size_t below(size_t limit)
{
    return mr_mix(samples++) % limit;
}

/* Mostly one letter, so that strings overlap themselves and each other. */
static void scribble(char *text, size_t length)
{
    for (size_t i = 0; i < length; i++) text[i] = "aaabbc"[below(6)];
    text[length] = '\0';
}

/* The longest of the strings, or of their proper prefixes, that ends at `end`. */
static size_t longest_ending(const char *const *strings, size_t count, const char *reply,
                             size_t end, bool whole)
{
    size_t longest = 0;
    for (size_t i = 0; i < count; i++)
        for (size_t n = 1; n <= MR_MIN(strlen(strings[i]), end); n++)
            if (whole == !strings[i][n] && mr_same_bytes(strings[i], reply + end - n, n))
                longest = MR_MAX(longest, n);
    return longest;
}

static bool compare_one_reply(void)
{
    char texts[MOST_STOPS][LONGEST_STOP + 1], reply[REPLY_BYTES + 1];
    const char *strings[MOST_STOPS];
    size_t count = 1 + below(MOST_STOPS), armed_from = below(2) * below(REPLY_BYTES), found = 0;
    for (size_t i = 0; i < count; i++) {
        scribble(texts[i], 1 + below(LONGEST_STOP));
        strings[i] = texts[i];
    }
    scribble(reply, REPLY_BYTES);

    mr_stops stops;
    mr_buffer text = {0}, passed = {0};
    assert_true(mr_stops_init(&stops, strings, count));
    for (size_t end = 0; end < REPLY_BYTES && !found;) {
        size_t length = 1 + below(MR_MIN(REPLY_BYTES - end, 6));
        bool armed = end >= armed_from;
        mr_buffer_truncate(&text, 0);
        mr_buffer_append(&text, reply + end, length);
        while (length-- && !found)
            found = armed * longest_ending(strings, count, reply, ++end, true);

        assert_int_equal(mr_stops_filter(&text, &stops, armed), found > 0);
        mr_buffer_append(&passed, text.data, text.length);
        assert_int_equal(end - passed.length,
                         found ? found : longest_ending(strings, count, reply, end, false));
    }
    size_t before_flush = passed.length;
    mr_stops_flush(&passed, &stops);
    assert_int_equal(passed.length, found ? before_flush : REPLY_BYTES);
    assert_memory_equal(passed.data, reply, passed.length);
    mr_stops_release(&stops);
    mr_buffer_release(&text);
    mr_buffer_release(&passed);
    return found;
}

static void random_replies_stop_where_a_naive_matcher_does(void **state)
{
    (void)state;
    enum { N_REPLIES = 5000 };
    int n_stopped = 0;
    for (int i = 0; i < N_REPLIES; i++) n_stopped += compare_one_reply();
    assert_in_range(n_stopped, N_REPLIES / 10, N_REPLIES * 9 / 10);
}

static void long_strings_that_nearly_match_hold_back_their_length(void **state)
{
    (void)state;
    enum { N_STOPS = 64, RUN = 4094, N_BYTES = 20000 };
    static char texts[N_STOPS][RUN + 2];
    const char *strings[N_STOPS];
    for (int i = 0; i < N_STOPS; i++) {
        strings[i] = memset(texts[i], 'a', RUN);
        texts[i][RUN] = (char)('!' + i);
    }
    mr_stops stops;
    mr_buffer text = {0};
    size_t n_passed = 0;
    assert_true(mr_stops_init(&stops, strings, N_STOPS));
    for (int i = 0; i <= N_BYTES; i++) {
        mr_buffer_truncate(&text, 0);
        mr_buffer_append_byte(&text, i < N_BYTES ? 'a' : '0');
        assert_int_equal(mr_stops_filter(&text, &stops, true), i == N_BYTES);
        n_passed += text.length;
    }
    assert_int_equal(n_passed, N_BYTES - RUN);
    mr_stops_release(&stops);
    mr_buffer_release(&text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_replies_stop_where_a_naive_matcher_does),
        cmocka_unit_test(long_strings_that_nearly_match_hold_back_their_length),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
