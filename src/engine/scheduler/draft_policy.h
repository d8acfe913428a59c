/* Chooses how many drafts a round has, down to none: the number that gives the most tokens a
 * second.
 *
 * The tokens to expect follow from how often each sequence's drafts have held lately. The time is
 * measured, for each batch size and number of drafts. A number that has not been timed is assumed
 * to be cheap, so it is tried as soon as it might pay.
 *
 * Both kinds of estimate go stale where they are not used: at no drafts, nothing would ever show
 * that the text has become predictable. So a small share of the time goes to *probes*, steps with
 * the next higher or lower number. */
#pragma once

#include "engine/cache/sequence.h"

enum {
    MR_MAX_ROUND_SEQUENCES = MR_MAX_ROUND_TOKENS / 2,
    MR_STEP_TIMES = 3,
};

/* The last few times of one kind of step. Their median ignores a step that captured a CUDA graph.
 */
typedef struct mr_step_times {
    float seconds[MR_STEP_TIMES]; /* latest first; 0 where there is none yet */
} mr_step_times;

/* A zeroed policy never drafts. */
typedef struct mr_draft_policy {
    int32_t max_drafts;
    mr_acceptance acceptance; /* of all sequences, which stands in for a new one's own */
    double credit;            /* the seconds that probes may lose */
    bool probes_down;         /* the direction of the next probe, where there are two */
    mr_step_times times[1 + MR_MAX_ROUND_SEQUENCES][1 + MR_MAX_DRAFTS]; /* by batch and drafts */
} mr_draft_policy;

/* What the sequences of a step offer. Set `room`, zero the rest, and add each sequence. */
typedef struct mr_draft_offers {
    int32_t room; /* the most drafts that the round could have */
    int32_t n_sequences;
    int32_t most, fixed;        /* the largest offer, and the largest that must be taken */
    double held[MR_MAX_DRAFTS]; /* the sequences whose draft i is expected to be accepted */
} mr_draft_offers;

void mr_draft_policy_init(mr_draft_policy *policy, int32_t max_drafts);

void mr_draft_offers_add(mr_draft_offers *offers, const mr_draft_policy *policy,
                         const mr_sequence *sequence, int32_t n_drafts);

/* The drafts for the next step; and whether there would be any, which changes nothing. */
int32_t mr_draft_policy_choose(mr_draft_policy *policy, const mr_draft_offers *offers);
bool mr_draft_policy_would_draft(const mr_draft_policy *policy, const mr_draft_offers *offers);

/* Learn from the time of a step that only decoded, and from one sequence's part in a round. */
void mr_draft_policy_observe(mr_draft_policy *policy, int32_t n_sequences, int32_t n_drafts,
                             double seconds);
void mr_draft_policy_learn(mr_draft_policy *policy, mr_sequence *sequence, int32_t n_drafts,
                           int32_t n_accepted);
