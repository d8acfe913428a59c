#include "engine/scheduler/throttle.h"

#include <math.h>
#include <stdlib.h>

/* The time that each heavy client may add, as a fraction of the base's time. Budgets are sized for
 * TARGET, which leaves room for noise, and time beyond LIMIT becomes debt. LIMIT is below 1 because
 * the client also costs the host some time that no step shows. */
#define TARGET 0.6
#define LIMIT 0.8

enum {
    MAX_BASE_AGE = 32, /* steps after which the base is measured again */
    /* Short prompts are exempt, so there may never be a step without extra tokens. After this many
     * stale steps, a step that has some is taken as the base. */
    MAX_STALE = 6,
    /* In multiples of the base's time, so that one stall of the host does not stop prefill for
       long. */
    MAX_DEBT = 64,
    MAX_TOKENS = 1 << 30,
};

int32_t mr_throttle_budget(const mr_throttle *throttle, int32_t n_heavy)
{
    if (n_heavy == 0) return MAX_TOKENS;
    if (throttle->debt > 0 || throttle->n_stale > 0) return 0;
    if (throttle->token_seconds == 0) return throttle->min_chunk;
    double tokens = TARGET * n_heavy * throttle->base_seconds / throttle->token_seconds;
    return (int32_t)fmin(fmax(tokens, 1), MAX_TOKENS);
}

/* A moving average that no single measurement changes by more than half. */
static double blend(double average, double measure)
{
    return average == 0 ? measure : (average + fmin(fmax(measure, 0), 2 * average)) / 2;
}

/* Whether base_seconds applies to a base of this size: within a quarter of the one measured. */
static bool knows_base(const mr_throttle *throttle, int32_t n_base)
{
    return 4 * abs(n_base - throttle->base_tokens) <= throttle->base_tokens;
}

static void observe_base(mr_throttle *throttle, int32_t n_base, double seconds)
{
    throttle->base_seconds =
        blend(knows_base(throttle, n_base) ? throttle->base_seconds : 0, seconds);
    throttle->base_tokens = n_base;
    throttle->base_age = 0;
}

static void observe_extra(mr_throttle *throttle, const mr_step_load *load, double seconds)
{
    double base = throttle->base_seconds;
    /* A few tokens that fitted say little about the cost of many, so learn only from a step that
     * was expected to use half of the target, or that overran it. */
    double predicted = load->n_extra * throttle->token_seconds,
           target = TARGET * load->n_heavy * base;
    if (throttle->token_seconds == 0)
        throttle->token_seconds = fmax(seconds - base, target / 2) / load->n_extra;
    else if (2 * predicted > target || seconds - base > target)
        throttle->token_seconds = blend(throttle->token_seconds, (seconds - base) / load->n_extra);
}

/* The fraction of a step's extra tokens that count against the budget. */
static double charged_share(const mr_step_load *load)
{
    return load->n_extra > 0 ? 1 - (double)load->n_exempt / load->n_extra : 0;
}

void mr_throttle_observe(mr_throttle *throttle, const mr_step_load *load, const mr_step_load *next,
                         double seconds)
{
    bool is_plain = load->n_extra == 0 && next->n_extra == 0;
    if (load->n_base > 0 && (is_plain || throttle->n_stale >= MAX_STALE))
        observe_base(throttle, load->n_base, seconds);
    else
        throttle->base_age += throttle->base_age <= MAX_BASE_AGE;

    bool known = knows_base(throttle, load->n_base);
    bool is_stale = load->n_heavy > 0 && (!known || throttle->base_age > MAX_BASE_AGE);
    throttle->n_stale = is_stale ? throttle->n_stale + 1 : 0;
    if (load->n_heavy == 0) throttle->debt = 0;
    if (load->n_heavy == 0 || !known) return;

    double base = throttle->base_seconds;
    double added = (seconds - base) * charged_share(load->n_extra > 0 ? load : next);
    if (load->n_extra > load->n_exempt) observe_extra(throttle, load, seconds);
    throttle->debt += added - LIMIT * load->n_heavy * base;
    throttle->debt = fmin(fmax(throttle->debt, -base), MAX_DEBT * base);
}
