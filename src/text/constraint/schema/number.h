/* Grammar rules for JSON numbers. Bounds and "multipleOf" are enforced digit by digit, in exact
 * decimal arithmetic. */
#pragma once

#include <jansson.h>

#include "text/constraint/grammar.h"

enum { MR_MAX_MODULUS = 4096 };

/* Long doubles hold both JSON's 64-bit integers and its doubles exactly. */
typedef struct mr_number_limits {
    long double low, high; /* inclusive, and infinite where there is none */
    long double multiple,
        not_multiple; /* it must be a multiple of one and not of the other; or 0 */
    bool integer;
} mr_number_limits;

/* The rule for such a number. Only one without limits may have an exponent. */
int32_t mr_number_rule(mr_grammar *grammar, mr_number_limits limits);

/* Writes a finite number with the fewest digits that read back as it. */
void mr_number_print(char text[32], long double value);

long double mr_number_of(const json_t *number);

/* Whether `factor` is a whole number up to MR_MAX_MODULUS times a power of ten. All the factors
 * given to the other functions must be. */
bool mr_number_can_divide(long double factor);
bool mr_number_is_multiple(mr_grammar *grammar, long double value, long double factor);

/* The least common multiple, or 0 if that is not such a factor. */
long double mr_number_common_multiple(long double a, long double b);
