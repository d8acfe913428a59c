#include "check.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

void fail_test(const char *what, const char *why)
{
    fail_msg("%s: %s", what, why);
    abort(); /* not reached; cmocka does not declare that fail() never returns */
}

void assert_contains(const char *text, const char *words)
{
    if (!strstr(text, words)) fail_msg("\"%s\" is not in \"%s\"", words, text);
}

double relative_error(const float *ours, const float *reference, size_t count)
{
    double difference = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        difference += pow((double)ours[i] - reference[i], 2);
        size += pow(reference[i], 2);
    }
    double error = difference == 0 ? 0 : sqrt(difference / size);
    return isnan(error) ? INFINITY : error;
}

uint32_t random_below(uint64_t *state, uint32_t limit)
{
    *state = mr_mix(*state);
    return (*state >> 32) * limit >> 32;
}

float random_normal(uint64_t *state)
{
    double radius = sqrt(-2 * log((random_below(state, 1u << 30) + 0.5) / (1u << 30)));
    return (float)(radius * cos(2 * M_PI * random_below(state, 1u << 30) / (1u << 30)));
}
