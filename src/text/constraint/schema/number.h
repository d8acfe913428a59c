/* Grammar rules for JSON numbers. Bounds and "multipleOf" are enforced digit by digit, in exact
 * decimal arithmetic. */
#pragma once

#include "text/constraint/grammar.h"

/* Long doubles hold both JSON's 64-bit integers and its doubles exactly. */
typedef struct mr_number_limits {
    long double low, high; /* inclusive, and infinite where there is none */
    long double multiple;  /* or 0 */
    bool integer;
} mr_number_limits;

/* The rule for such a number. Only one without limits may have an exponent. */
int32_t mr_number_rule(mr_grammar *grammar, mr_number_limits limits);

/* Writes a finite number with the fewest digits that read back as it. */
void mr_number_print(char text[32], long double value);
