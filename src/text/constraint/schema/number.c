#include "text/constraint/schema/number.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "text/constraint/intern.h"

/* A digit's place is its power of ten. The number of digits is limited, so that the model must end
 * a number. The limits match what a 64-bit integer and a double can hold, unless the schema's
 * bounds lie further out. */
enum { HIGHEST_PLACE = 17, LOWEST_PLACE = -20, MAX_MODULUS = 4096 };

typedef struct decimal {
    char digits[32]; /* no zeros at either end, so zero has none */
    int top, bottom; /* the places of the first and the last */
} decimal;

typedef struct magnitudes {
    mr_grammar *grammar;
    decimal low, high;
    int lowest_place;
    int modulus, unit_place; /* a multiple of modulus x 10^unit_place */
    int32_t next;
    mr_interner built; /* memo: the node built for each `progress` */
} magnitudes;

/* The DFA state before the digit at `place`. `remainder` is the value so far, modulo `modulus`. */
typedef struct progress {
    int place, remainder;
    int at_low, at_high; /* the digits so far equal the bound's, so it limits the next */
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

static bool may_end_before(const magnitudes *m, progress at)
{
    if (at.place >= 0 || (at.at_low && m->low.bottom <= at.place)) return false;
    for (int place = at.place; place >= m->unit_place && at.remainder; place--)
        at.remainder = at.remainder * 10 % m->modulus;
    return !at.remainder;
}

static int32_t rest_of_number(magnitudes *m, progress at);

static int32_t next_digit(magnitudes *m, progress at, int least)
{
    int low = digit_at(&m->low, at.place), high = digit_at(&m->high, at.place);
    int first = MR_MAX(at.at_low ? low : 0, least), last = at.at_high ? high : 9;
    bool counts = at.place >= m->unit_place;
    if (!counts) last = 0;

    int32_t targets[10], start = MR_DEAD;
    for (int digit = first; digit <= last; digit++) {
        int remainder = counts ? (at.remainder * 10 + digit) % m->modulus : at.remainder;
        targets[digit] =
            rest_of_number(m, (progress){at.place - 1, remainder, at.at_low && digit == low,
                                         at.at_high && digit == high});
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
        progress at = {place, 0, true, m.high.top <= place};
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
    magnitudes m = {.grammar = grammar, .modulus = 1, .unit_place = -400, .next = MR_RETURN};
    if (limits.multiple) {
        decimal multiple = to_decimal(limits.multiple);
        long long modulus = strtoll(multiple.digits, NULL, 10);
        if (modulus > MAX_MODULUS)
            return mr_grammar_fail(
                grammar, MR_ERR_UNSUPPORTED,
                "\"multipleOf\" can be enforced only for a whole number up to %d "
                "times a power of ten",
                MAX_MODULUS);
        m.modulus = modulus;
        m.unit_place = multiple.bottom;
    } else if (!limits.integer && isinf(limits.low) && isinf(limits.high)) {
        m.next = optional_exponent(grammar);
    }
    int32_t positive = unsigned_number(m, limits.low, limits.high, limits.integer);
    int32_t negative =
        limits.low < 0 ? unsigned_number(m, -limits.high, -limits.low, limits.integer) : MR_DEAD;
    return mr_grammar_either(grammar, positive, mr_grammar_text(grammar, "-", negative));
}
