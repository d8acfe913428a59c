#include "engine/scheduler/draft_policy.h"

#include <math.h>

/* What is assumed of a drafter at first: about the rate that is published for MTP heads. */
#define FIRST_ACCEPTANCE 0.7f
/* The trials that a prior is worth, and how much of its counts a round leaves. */
#define PRIOR_TRIALS 4.0f
#define OWN_DECAY 0.95f
#define SHARED_DECAY 0.98f
/* The share of a step's time that a draft is assumed to add, until that has been measured. */
#define UNTIMED_DRAFT 0.03
/* A step that takes under this share of its usual time shows that the load has changed, as when a
 * long context has ended. The other times are then too high to be tried, and so are forgotten.
 * Times that are too low correct themselves. */
#define SUDDEN_DROP 0.75
/* The share of the time that probes may lose. Each is charged at least LEAST_LOSS of a step, and no
 * more than MOST_CREDIT steps can be saved up. */
#define PROBE_SHARE 0.005
#define LEAST_LOSS 0.05
#define MOST_CREDIT 4

void mr_draft_policy_init(mr_draft_policy *policy, int32_t max_drafts)
{
    *policy = (mr_draft_policy){max_drafts,
                                .acceptance = {FIRST_ACCEPTANCE * PRIOR_TRIALS, PRIOR_TRIALS}};
}

/* ---- Tokens ---------------------------------------------------------------------------------- */

static void count(mr_acceptance *acceptance, float decay, int32_t hits, int32_t trials)
{
    acceptance->hits = decay * acceptance->hits + (float)hits;
    acceptance->trials = decay * acceptance->trials + (float)trials;
}

void mr_draft_policy_learn(mr_draft_policy *policy, mr_sequence *sequence, int32_t n_drafts,
                           int32_t n_accepted)
{
    int32_t trials = n_accepted + (n_accepted < n_drafts); /* those after a miss say nothing */
    count(&sequence->acceptance, OWN_DECAY, n_accepted, trials);
    count(&policy->acceptance, SHARED_DECAY, n_accepted, trials);
}

void mr_draft_offers_add(mr_draft_offers *offers, const mr_draft_policy *policy,
                         const mr_sequence *sequence, int32_t n_drafts)
{
    const mr_acceptance *own = &sequence->acceptance, *shared = &policy->acceptance;
    double rate =
        (own->hits + PRIOR_TRIALS * shared->hits / shared->trials) / (own->trials + PRIOR_TRIALS);
    n_drafts = MR_MIN(n_drafts, offers->room);
    double chance = 1;
    for (int32_t i = 0; i < n_drafts; i++) offers->held[i] += chance *= rate;
    offers->n_sequences++;
    offers->most = MR_MAX(offers->most, n_drafts);
    if (sequence->fixed_drafts) offers->fixed = MR_MAX(offers->fixed, n_drafts);
}

static double expected_tokens(const mr_draft_offers *offers, int32_t n_drafts)
{
    double tokens = offers->n_sequences;
    for (int32_t i = 0; i < n_drafts; i++) tokens += offers->held[i];
    return tokens;
}

/* ---- Time ------------------------------------------------------------------------------------ */

/* The median of three times, the lesser of two, or else 0. */
static double measured_seconds(const mr_step_times *times)
{
    const float *t = times->seconds;
    return fmaxf(fminf(t[0], t[1]), fminf(fmaxf(t[0], t[1]), t[2]));
}

void mr_draft_policy_observe(mr_draft_policy *policy, int32_t n_sequences, int32_t n_drafts,
                             double seconds)
{
    if (n_sequences > MR_MAX_ROUND_SEQUENCES) return;
    mr_step_times *of_batch = policy->times[n_sequences];
    if (seconds < SUDDEN_DROP * measured_seconds(&of_batch[n_drafts]))
        memset(of_batch, 0, sizeof policy->times[n_sequences]);
    float *times = of_batch[n_drafts].seconds;
    memmove(times + 1, times, (MR_STEP_TIMES - 1) * sizeof *times);
    times[0] = (float)seconds;
    policy->credit = fmin(policy->credit + PROBE_SHARE * seconds, MOST_CREDIT * seconds);
}

/* A plain step at this batch size must have been timed. */
static double expected_seconds(const mr_step_times *times, int32_t n_drafts)
{
    int32_t timed = n_drafts;
    while (measured_seconds(&times[timed]) == 0) timed--;
    return measured_seconds(&times[timed]) * (1 + UNTIMED_DRAFT * (n_drafts - timed));
}

/* ---- Choosing -------------------------------------------------------------------------------- */

/* Each number of drafts costs two CUDA graphs for each batch bucket, so only 0, 1, 2, 3, 5, 7, 11
 * and 15 are tried, and the largest offer. Most of these fill a GEMM's batch bucket. */
static int32_t next_number(int32_t n_drafts, int32_t most)
{
    return MR_MIN(n_drafts + (n_drafts < 3 ? 1 : n_drafts < 7 ? 2 : 4), most);
}

typedef struct choice {
    int32_t n_drafts;
    double loss; /* the seconds that a probe is expected to lose; 0 if it is none */
} choice;

static choice decide(const mr_draft_policy *policy, const mr_draft_offers *offers)
{
    if (offers->fixed > 0 || offers->most == 0) return (choice){.n_drafts = offers->fixed};
    const mr_step_times *times = policy->times[offers->n_sequences];
    if (measured_seconds(times) == 0) return (choice){0};

    int32_t best = 0, below = 0;
    double best_rate = expected_tokens(offers, 0) / expected_seconds(times, 0);
    for (int32_t n = 0; n < offers->most;) {
        int32_t previous = n;
        n = next_number(n, offers->most);
        double rate = expected_tokens(offers, n) / expected_seconds(times, n);
        if (rate > best_rate) best = n, below = previous, best_rate = rate;
    }

    bool down = best == offers->most || (best > 0 && policy->probes_down);
    int32_t probe = down ? below : next_number(best, offers->most);
    double seconds = expected_seconds(times, probe);
    double loss = fmax(seconds - expected_tokens(offers, probe) / best_rate, LEAST_LOSS * seconds);
    return loss <= policy->credit ? (choice){probe, loss} : (choice){.n_drafts = best};
}

int32_t mr_draft_policy_choose(mr_draft_policy *policy, const mr_draft_offers *offers)
{
    choice chosen = decide(policy, offers);
    policy->credit -= chosen.loss;
    policy->probes_down ^= chosen.loss > 0;
    return chosen.n_drafts;
}

bool mr_draft_policy_would_draft(const mr_draft_policy *policy, const mr_draft_offers *offers)
{
    return decide(policy, offers).n_drafts > 0;
}
