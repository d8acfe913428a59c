/* Sampling a token from a row of logits. The sampler keeps no state, and a sample does not depend
 * on the others of its batch. In order:
 *
 *  1. Logprobs come from the row as it is. A NaN or +infinity in it fails the sample.
 *  2. The logit adjustments apply, and tokens outside the mask become -infinity.
 *  3. At temperature 0 the largest wins. Otherwise z = (logit - largest) / temperature.
 *  4. top_k keeps all that reach the k-th largest z; top_p then keeps the fewest largest values
 *     whose share of what is left reaches p; min_p then keeps z >= log(min_p). Equal values are
 *     kept or dropped together.
 *  5. The largest z + mr_gumbel() wins, which samples from softmax(z): the Gumbel-max trick.
 *
 * Ties for the largest go to the lowest id.
 *
 * In a round, a sequence's samples are consecutive, and are of its first so many rows. The first
 * whose token differs from its `draft` is the sequence's last: only that token goes to the slot,
 * and the number of samples before it is mr_round.accepted. All of them still get a result. */
#pragma once

#include <math.h>

#include "base/numbers.h"
#include "millrace.h"

/* One token's logit bias and penalties:
 * logit = (logit > 0 ? logit / divisor : logit * divisor) + addend */
typedef struct mr_logit_adjustment {
    int32_t token;
    float divisor, addend;
} mr_logit_adjustment;

/* A request for one token. */
typedef struct mr_sample {
    int32_t row;    /* among the step's rows of logits */
    int32_t slot;   /* where the device keeps the token for the next step, or -1 */
    int32_t forced; /* a token to report instead of choosing one, or -1 */
    float temperature;
    int32_t top_k;      /* 0 for all */
    float top_p, min_p; /* 1 and 0 for all */
    bool logprobs;
    int32_t n_top; /* at most MR_MAX_TOP_LOGPROBS */
    int32_t n_adjustments;
    const mr_logit_adjustment *adjustments; /* at most one for a token */
    int32_t draft; /* in a round: the next row's token, or -1 in the sequence's last sample */
    /* Up to MR_MAX_DRAFTS more, each of which replaces any earlier adjustment of its token. The
     * rows of a round thus share one list of adjustments, though each follows other drafts. */
    int32_t n_revisions;
    const mr_logit_adjustment *revisions;
    const uint32_t *mask; /* bit t % 32 of word t / 32 allows token t; NULL allows all */
    uint64_t noise;       /* mr_sample_noise() */
} mr_sample;

/* How a drafter samples for a sequence. With the target's own noise, its drafts hold more often. */
typedef struct mr_draft_params {
    uint64_t seed;
    float temperature;
    int32_t top_k;
    float top_p, min_p;
} mr_draft_params;

/* The Gumbel noise depends only on the seed and the position, so batching, preemption and
 * speculation cannot change it. */
static inline uint64_t mr_sample_noise(uint64_t seed, int32_t position)
{
    return mr_mix(mr_mix(seed) + (uint64_t)position);
}

#define MR_SAMPLE_NOT_FINITE (-1)
#define MR_SAMPLE_NO_CANDIDATE (-2)

typedef struct mr_sample_result {
    int32_t token; /* or one of the failures above, when the slot gets token 0 */
    float logprob;
    int32_t rank; /* with logprobs: 1, plus the number of larger logits in the row as it is */
    mr_token_value top[MR_MAX_TOP_LOGPROBS]; /* likeliest first, then lowest id */
} mr_sample_result;

static inline float mr_gumbel(uint64_t noise, int32_t token)
{
    /* An exponential variate by log1p of a small uniform one, so that the tail that decides the
     * sample has the fine spacing of floats near zero. */
    float uniform = ((float)(mr_mix(noise + (uint64_t)token) >> 33) + 0.5f) * 0x1.fffffep-32f;
    return -logf(-log1pf(-uniform));
}
