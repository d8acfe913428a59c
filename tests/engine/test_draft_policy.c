/* The choice of the number of drafts, on a pretend device with known costs and acceptance. */
#include <math.h>

#include "check.h"
#include "engine/scheduler/draft_policy.h"

enum { MOST_DRAFTS = 7, LARGEST_BATCH = 64 };

typedef struct simulation {
    mr_draft_policy policy;
    mr_sequence sequences[LARGEST_BATCH];
    bool captured[1 + MOST_DRAFTS];
    uint64_t random;
} simulation;

typedef struct load {
    int32_t batch;
    double acceptance;
    double draft_cost; /* what each draft adds to a plain step's time of 1 */
} load;

static double uniform(simulation *s)
{
    return random_below(&s->random, 1 << 20) / (double)(1 << 20);
}

/* Tokens a second for each sequence, so that plain decoding gives 1. Times are noisy, and the first
 * round of each kind captures its graphs. */
static double simulate(simulation *s, load l, int n_steps)
{
    double tokens = 0, seconds = 0;
    for (int step = 0; step < n_steps; step++) {
        mr_draft_offers offers = {.room = MR_MIN(MOST_DRAFTS, MR_MAX_ROUND_TOKENS / l.batch - 1)};
        for (int32_t i = 0; i < l.batch; i++)
            mr_draft_offers_add(&offers, &s->policy, &s->sequences[i], MOST_DRAFTS);
        int32_t n_drafts = mr_draft_policy_choose(&s->policy, &offers);
        for (int32_t i = 0; i < l.batch; i++) {
            int32_t accepted = 0;
            while (accepted < n_drafts && uniform(s) < l.acceptance) accepted++;
            if (n_drafts) mr_draft_policy_learn(&s->policy, &s->sequences[i], n_drafts, accepted);
            tokens += 1 + accepted;
        }
        double time =
            (1 + l.draft_cost * n_drafts) * (0.98 + 0.04 * uniform(s)) + !s->captured[n_drafts];
        s->captured[n_drafts] = true;
        mr_draft_policy_observe(&s->policy, l.batch, n_drafts, time);
        seconds += time;
    }
    return tokens / l.batch / seconds;
}

static double best_rate(load l)
{
    double best = 1, tokens = 1;
    for (int32_t n = 1; n <= MOST_DRAFTS && l.batch * (1 + n) <= MR_MAX_ROUND_TOKENS; n++) {
        tokens += pow(l.acceptance, n);
        best = fmax(best, tokens / (1 + l.draft_cost * n));
    }
    return best;
}

static simulation *start(void)
{
    static simulation s;
    s = (simulation){.random = 1};
    mr_draft_policy_init(&s.policy, MOST_DRAFTS);
    return &s;
}

static void the_choice_comes_close_to_the_best_fixed_number(void **state)
{
    (void)state;
    const double acceptances[] = {0, 0.3, 0.6, 0.8, 0.95}, costs[] = {0.02, 0.08, 0.3, 0.9};
    for (int32_t batch = 1; batch <= LARGEST_BATCH; batch *= 8)
        for (size_t i = 0; i < MR_COUNT(acceptances) * MR_COUNT(costs); i++) {
            load l = {batch, acceptances[i / MR_COUNT(costs)], costs[i % MR_COUNT(costs)]};
            double rate = simulate(start(), l, 4000);
            if (rate < 0.95 * best_rate(l) || rate < 0.98)
                fail_msg("batch %d, acceptance %g, cost %g: %g against %g", batch, l.acceptance,
                         l.draft_cost, rate, best_rate(l));
        }
}

static void the_choice_follows_the_text_and_the_cost(void **state)
{
    (void)state;
    const load loads[] = {{1, 0, 0.1}, {1, 0.85, 0.1}, {1, 0, 0.1}, {1, 0.8, 1}, {1, 0.8, 0.05}};
    simulation *s = start();
    for (size_t i = 0; i < MR_COUNT(loads); i++) {
        simulate(s, loads[i], 1000);
        double rate = simulate(s, loads[i], 2000);
        if (rate < 0.95 * best_rate(loads[i]))
            fail_msg("load %zu: %g against %g", i, rate, best_rate(loads[i]));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_choice_comes_close_to_the_best_fixed_number),
        cmocka_unit_test(the_choice_follows_the_text_and_the_cost),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
