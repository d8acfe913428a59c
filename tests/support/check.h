/* cmocka, and what our tests add to it. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "millrace.h"

/* The call may use `&err`. A failure prints its message. */
#define assert_ok(call)                                                                            \
    do {                                                                                           \
        mr_error err = {0};                                                                        \
        if ((call) != MR_OK) fail_test(#call, err.message);                                        \
    } while (0)

/* The call must fail with this status, and with these words in its message. */
#define assert_fails(call, expected, words)                                                        \
    do {                                                                                           \
        mr_error err = {0};                                                                        \
        assert_int_equal((call), (expected));                                                      \
        assert_contains(err.message, (words));                                                     \
    } while (0)

_Noreturn void fail_test(const char *what, const char *why);
void assert_contains(const char *text, const char *words);

/* |ours - reference| / |reference| over the arrays; infinite if either holds a NaN. */
double relative_error(const float *ours, const float *reference, size_t count);

/* Seeded random numbers; `state` starts as the seed. */
uint32_t random_below(uint64_t *state, uint32_t limit);
float random_normal(uint64_t *state);
