#include "check.h"

#include <math.h>

#include "base/error.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/sized.h"
#include "base/threads.h"
#include "base/utf8.h"

static void small_floats_round_to_nearest_even(void **state)
{
    (void)state;
    for (int code = 0; code < 0x7BFF; code++) {
        float middle = (mr_from_f16(code) + mr_from_f16(code + 1)) / 2;
        assert_int_equal(mr_to_f16(-mr_from_f16(code)), code | 0x8000);
        assert_int_equal(mr_to_f16(middle), code + code % 2);
        assert_int_equal(mr_to_f16(nextafterf(middle, 0)), code);
    }
    for (int code = 0; code < 0x7E; code++) {
        float middle = (mr_from_e4m3(code) + mr_from_e4m3(code + 1)) / 2;
        assert_int_equal(mr_to_e4m3(middle), code + code % 2);
        assert_int_equal(mr_to_e4m3(nextafterf(middle, INFINITY)), code + 1);
    }
    const float ties[] = {0.25f, 0.75f, 1.25f, 1.75f, 2.5f, 3.5f, 5, 100};
    const float rounded[] = {0, 1, 1, 2, 2, 4, 4, 6};
    for (size_t i = 0; i < MR_COUNT(ties); i++)
        assert_true(mr_from_e2m1(mr_to_e2m1(-ties[i])) == -rounded[i]);
    assert_true(mr_from_f16(0x3C00) == 1 && mr_from_f16(1) == 0x1p-24f);
    assert_true(mr_from_e4m3(0x38) == 1 && mr_from_e5m2(0x3C) == 1 && mr_from_e8m0(127) == 1);
    assert_true(mr_from_e4m3(mr_to_e4m3(1e9f)) == 448 && isinf(mr_from_f16(mr_to_f16(65520))));
    assert_int_equal(mr_to_bf16(1 + 0x1p-8f), 0x3F80);
    assert_int_equal(mr_to_bf16(1 + 0x3p-8f), 0x3F82);
}

static void broken_characters_become_one_replacement_each(void **state)
{
    (void)state;
    const char broken[] = "a\x80\xF0\x9F\x98z\xED\xA0\xC3\xA9\xE2\x82";
    mr_buffer text = {0};
    mr_utf8_append_repaired(&text, broken, strlen(broken));
    assert_string_equal(text.data, "a\uFFFD\uFFFDz\uFFFD\uFFFD\u00E9\uFFFD");
    assert_int_equal(mr_utf8_unfinished(broken, strlen(broken)), 2);
    mr_buffer_release(&text);
}

static void json_takes_what_python_writes(void **state)
{
    (void)state;
    const char text[] = "\xEF\xBB\xBF{\"big\": 1000000000000000019884624838656, \"one\": 1,\r\n"
                        "\"low\": -Infinity, \"nan\": NaN, \"\\u0000\": \"NaN \\\\u0000\"}";
    json_t *json;
    assert_ok(mr_json_parse(&json, text, strlen(text), "x", 0, &err));
    assert_true(json_real_value(json_object_get(json, "big")) == 1e30);
    assert_true(json_is_integer(json_object_get(json, "one")));
    assert_true(json_real_value(json_object_get(json, "low")) < -1e308);
    assert_true(json_real_value(json_object_get(json, "nan")) > 1e308);
    assert_string_equal(json_string_value(json_object_get(json, "\U0010FFFF")), "NaN \\u0000");
    json_decref(json);
    assert_fails(mr_json_parse(&json, "{\n,", 3, "x.json", 0, &err), MR_ERR_FORMAT, "line 2");
}

static void a_requests_huge_integers_are_rounded_towards_zero(void **state)
{
    (void)state;
    json_t *json;
    assert_ok(mr_json_argument(&json, "[18446744073709551615, -18446744073709551616]", "", &err));
    assert_true(json_real_value(json_array_get(json, 0)) == 0x1p64 - 2048);
    assert_true(json_real_value(json_array_get(json, 1)) == -0x1p64);
    json_decref(json);
}

static void bad_json_is_told_with_its_place(void **state)
{
    (void)state;
    const char *cases[][2] = {
        {"", "JSON: column 1: the text ends too soon"},
        {"[1,\n \"\u00E9\" 2]", "line 2, column 6: expected ',' or ']'"},
        {"{\"a\": NaN}", "column 7: expected a value"},
        {"{'a': 1}", "column 2: expected a key in double quotes"},
        {"\"a\xFF\"", "column 3: a string is not UTF-8"},
        {"\"\\ud80g\"", "column 2: a string holds a control character or a bad escape"},
        {"{\"\\u0000\": 1}", "a key holds \\u0000"},
        {"1e999", "a number is too large"},
        {"{} {}", "column 4: more follows the value"},
    };
    json_t *json;
    for (size_t i = 0; i < MR_COUNT(cases); i++)
        assert_fails(mr_json_argument(&json, cases[i][0], "x", &err), MR_ERR_ARGUMENT, cases[i][1]);
    assert_fails(mr_json_decode(&json, "[9223372036854775808]", 21, "x", 0, &err), MR_ERR_ARGUMENT,
                 "a number is too large");
}

static void options_of_other_versions_are_read(void **state)
{
    (void)state;
    struct {
        size_t size;
        int64_t known, newer;
    } theirs = {sizeof theirs, 7, 0}, ours;
    size_t older = sizeof ours - sizeof ours.newer;
    assert_ok(mr_read_options(&ours, older, &theirs, &err));
    assert_int_equal(ours.known, 7);
    theirs.newer = 1;
    assert_fails(mr_read_options(&ours, older, &theirs, &err), MR_ERR_UNSUPPORTED, "newer");
    theirs.size = older;
    assert_ok(mr_read_options(&ours, sizeof ours, &theirs, &err));
    assert_int_equal(ours.newer, 0);
    theirs.size = 0;
    assert_fails(mr_read_options(&ours, sizeof ours, &theirs, &err), MR_ERR_ARGUMENT, "sizeof");
}

static void count_visit(void *context, size_t index, int worker)
{
    (void)worker;
    ((int *)context)[index]++;
}

static void a_pool_runs_each_task_once(void **state)
{
    (void)state;
    mr_pool *pool;
    int visits[100] = {0};
    assert_ok(mr_pool_create(&pool, 4, &err));
    for (int round = 0; round < 2000; round++)
        (round / 100 % 2 ? mr_pool_run_guided : mr_pool_run)(pool, round % 100 + 1, count_visit,
                                                             visits);
    mr_pool_free(pool);
    for (int i = 0; i < 100; i++) assert_int_equal(visits[i], 20 * (100 - i));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_floats_round_to_nearest_even),
        cmocka_unit_test(broken_characters_become_one_replacement_each),
        cmocka_unit_test(json_takes_what_python_writes),
        cmocka_unit_test(a_requests_huge_integers_are_rounded_towards_zero),
        cmocka_unit_test(bad_json_is_told_with_its_place),
        cmocka_unit_test(options_of_other_versions_are_read),
        cmocka_unit_test(a_pool_runs_each_task_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
