#include "text/constraint/schema/number.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "text/constraint/intern.h"

/* A digit's place is its power of ten. The number of digits is limited, so that the model must end
 * a number. The limits match what a 64-bit integer and a double can hold, unless the schema's
 * bounds lie further out. */
enum { HIGHEST_PLACE = 17, LOWEST_PLACE = -20 };

/* A number that must not be a multiple has only the digits that a double keeps. */
enum { EXACT_DIGITS = 15 };

enum { NO_MULTIPLE = -1 }; /* a remainder, once a digit below the divisor's last is not 0 */

typedef struct decimal {
    char digits[32]; /* no zeros at either end, so zero has none */
    int top, bottom; /* the places of the first and the last */
} decimal;

/* modulus x 10^unit_place */
typedef struct divisor {
    long long modulus;
    int unit_place;
} divisor;

typedef struct magnitudes {
    mr_grammar *grammar;
    decimal low, high;
    int lowest_place;
    divisor required, forbidden; /* each with a modulus of 0 if there is none */
    int32_t next;
    mr_interner built; /* memo: the node built for each `progress` */
} magnitudes;

/* The DFA state before the digit at `place`. */
typedef struct progress {
    int place;
    int required, forbidden; /* the remainders of the digits so far, by each divisor */
    int at_low, at_high;     /* the digits so far equal the bound's, so it limits the next */
} progress;

void mr_number_print(char text[32], long double value)
{
    if (value == truncl(value) && fabsl(value) <= 0x1p63L) {
        snprintf(text, 32, "%.0Lf", value);
        return;
    }
    for (int precision = 1; precision <= 17; precision++) {
        snprintf(text, 32, "%.*g", precision, (double)value);
        if (strtod(text, NULL) == (double)value) break;
    }
    char *point = text + strspn(text, "-+e0123456789"); /* the locale's */
    if (*point) *point = '.';
}

static decimal to_decimal(long double magnitude)
{
    if (isinf(magnitude)) return (decimal){"1", 400, 400};
    char text[32];
    mr_number_print(text, fabsl(magnitude));
    const char *exponent = strchr(text, 'e');
    int place = (int)strcspn(text, ".e") - 1 + (exponent ? strtol(exponent + 1, NULL, 10) : 0);
    decimal out = {0};
    int count = 0;
    for (const char *c = text; *c && *c != 'e'; c++) {
        if (*c == '.') continue;
        if (!count) out.top = place;
        if (*c != '0') out.bottom = place;
        if (count || *c != '0') out.digits[count++] = *c;
        place--;
    }
    if (!count) return (decimal){0};
    out.digits[out.top - out.bottom + 1] = '\0';
    return out;
}

static int digit_at(const decimal *number, int place)
{
    bool inside = number->digits[0] && place <= number->top && place >= number->bottom;
    return inside ? number->digits[number->top - place] - '0' : 0;
}

long double mr_number_of(const json_t *number)
{
    if (json_is_integer(number)) return json_integer_value(number);
    return json_real_value(number);
}

static divisor to_divisor(long double value)
{
    decimal number = to_decimal(value);
    return (divisor){strtoll(number.digits, NULL, 10), number.bottom};
}

static int remainder_after(divisor by, int remainder, int place, int digit)
{
    if (!by.modulus || remainder == NO_MULTIPLE) return remainder;
    if (place < by.unit_place) return digit ? NO_MULTIPLE : remainder;
    return (remainder * 10 + digit) % by.modulus;
}

/* Whether a number that ends before `place` is a multiple. */
static bool ends_as_multiple(divisor by, int remainder, int place)
{
    for (; place >= by.unit_place && remainder > 0; place--)
        remainder = remainder_after(by, remainder, place, 0);
    return !remainder;
}

bool mr_number_can_divide(long double factor)
{
    return to_divisor(factor).modulus <= MR_MAX_MODULUS;
}

bool mr_number_is_multiple(mr_grammar *grammar, long double value, long double factor)
{
    enum { PRINT_STEPS = 256 };
    mr_grammar_count_steps(grammar, PRINT_STEPS);
    decimal number = to_decimal(value);
    divisor by = to_divisor(factor);
    int remainder = 0;
    for (int place = number.top; place >= number.bottom; place--)
        remainder = remainder_after(by, remainder, place, digit_at(&number, place));
    return ends_as_multiple(by, remainder, number.bottom - 1);
}

long double mr_number_common_multiple(long double a, long double b)
{
    enum { MAX_PLACES_APART = 9 };
    divisor fine = to_divisor(a), coarse = to_divisor(b);
    if (fine.unit_place > coarse.unit_place) return mr_number_common_multiple(b, a);
    if (coarse.unit_place - fine.unit_place > MAX_PLACES_APART) return 0;
    for (int place = fine.unit_place; place < coarse.unit_place; place++) coarse.modulus *= 10;
    long long common = coarse.modulus;
    while (common % fine.modulus) common += coarse.modulus;
    char text[48];
    snprintf(text, sizeof text, "%llde%d", common, fine.unit_place);
    double multiple = strtod(text, NULL);
    return isfinite(multiple) && mr_number_can_divide(multiple) ? multiple : 0;
}

static bool may_end_before(const magnitudes *m, progress at)
{
    if (at.place >= 0 || (at.at_low && m->low.bottom <= at.place)) return false;
    return ends_as_multiple(m->required, at.required, at.place) &&
           !(m->forbidden.modulus && ends_as_multiple(m->forbidden, at.forbidden, at.place));
}

static int32_t rest_of_number(magnitudes *m, progress at);

static int32_t next_digit(magnitudes *m, progress at, int least)
{
    int low = digit_at(&m->low, at.place), high = digit_at(&m->high, at.place);
    int first = MR_MAX(at.at_low ? low : 0, least), last = at.at_high ? high : 9;
    if (m->required.modulus && at.place < m->required.unit_place) last = 0;

    int32_t targets[10], start = MR_DEAD;
    for (int digit = first; digit <= last; digit++) {
        progress after = {at.place - 1, remainder_after(m->required, at.required, at.place, digit),
                          remainder_after(m->forbidden, at.forbidden, at.place, digit),
                          at.at_low && digit == low, at.at_high && digit == high};
        targets[digit] = rest_of_number(m, after);
    }
    for (int from = first, to; from <= last; from = to + 1) {
        for (to = from; to < last && targets[to + 1] == targets[from];) to++;
        int32_t run = mr_grammar_range(m->grammar, '0' + from, '0' + to, targets[from]);
        start = mr_grammar_either(m->grammar, start, run);
    }
    return start;
}

static int32_t rest_of_number(magnitudes *m, progress at)
{
    if (mr_grammar_failed(m->grammar)) return MR_DEAD;
    int32_t number = mr_intern(&m->built, &at, sizeof at);
    if (number < 0) return mr_grammar_fail_memory(m->grammar);
    if (m->built.items[number].value >= 0) return m->built.items[number].value;

    int32_t start = at.place >= m->lowest_place ? next_digit(m, at, 0) : MR_DEAD;
    if (at.place == -1) start = mr_grammar_text(m->grammar, ".", start);
    if (may_end_before(m, at)) start = mr_grammar_either(m->grammar, start, m->next);
    return m->built.items[number].value = start;
}

/* Unsigned numbers from `low` to `high`. There is one branch for each possible place of the first
 * digit, and the automaton follows them all at once. */
static int32_t unsigned_number(magnitudes m, long double low, long double high, bool integer)
{
    if (high < 0 || low > high) return MR_DEAD;
    m.low = to_decimal(MR_MAX(low, 0));
    m.high = to_decimal(high);
    m.lowest_place = integer ? 0 : MR_MIN(LOWEST_PLACE, m.high.bottom - 1);
    int highest = m.high.top == HIGHEST_PLACE + 1 ? m.high.top : HIGHEST_PLACE;
    highest = MR_MAX(highest, m.low.top + 1);

    int32_t start = MR_DEAD;
    for (int place = MR_MAX(m.low.top, 0); place <= highest; place++) {
        if (m.forbidden.modulus && !integer) {
            m.lowest_place = MR_MIN(place + 1 - EXACT_DIGITS, 0);
            mr_interner_release(&m.built);
        }
        progress at = {place, 0, 0, true, m.high.top <= place};
        start = mr_grammar_either(m.grammar, start, next_digit(&m, at, place > 0));
    }
    mr_interner_release(&m.built);
    return start;
}

static int32_t optional_exponent(mr_grammar *g)
{
    int32_t digits =
        mr_grammar_repeat(g, mr_grammar_range(g, '0', '9', MR_RETURN), 1, 2, MR_RETURN);
    int32_t sign = mr_grammar_either(g, mr_grammar_one_of(g, "+-", digits), digits);
    return mr_grammar_either(g, mr_grammar_one_of(g, "eE", sign), MR_RETURN);
}

int32_t mr_number_rule(mr_grammar *grammar, mr_number_limits limits)
{
    magnitudes m = {grammar, .required = to_divisor(limits.multiple),
                    .forbidden = to_divisor(limits.not_multiple), .next = MR_RETURN};
    if (!limits.integer && !limits.multiple && !limits.not_multiple && limits.low == -INFINITY &&
        limits.high == INFINITY)
        m.next = optional_exponent(grammar);
    int32_t positive = unsigned_number(m, limits.low, limits.high, limits.integer);
    int32_t negative =
        limits.low < 0 ? unsigned_number(m, -limits.high, -limits.low, limits.integer) : MR_DEAD;
    return mr_grammar_either(grammar, positive, mr_grammar_text(grammar, "-", negative));
}
