/* The arguments of this folder's kernels. Both the host and the kernels include this file. The
 * first three structs are the device's forms of mr_logit_adjustment, mr_sample and
 * mr_sample_result. */
#pragma once

#define MR_SAMPLER_MAX_DRAFTS 15 /* MR_MAX_DRAFTS */
#define MR_SAMPLER_MAX_SLICES 32
#define MR_SAMPLER_MAX_CANDIDATES 128 /* of a slice */

typedef struct mr_sampler_adjustment {
    int token;
    float divisor, addend;
} mr_sampler_adjustment;

typedef struct mr_sampler_input {
    unsigned long long noise;
    const mr_sampler_adjustment *adjustments, *revisions;
    const unsigned *mask;
    int row, slot, forced, top_k, n_adjustments, n_revisions, n_top, logprobs;
    int draft, n_in_sequence; /* in a round; the second counts the samples of its sequence */
    float temperature, top_p, min_p;
} mr_sampler_input;

typedef struct mr_sampler_result {
    int token;
    float logprob;
    int rank;
    struct {
        int token;
        float logprob;
    } top[20];
} mr_sampler_result;

/* One block's partial result, for its slice of the vocabulary. */
typedef struct mr_sampler_slice {
    float raw_max, raw_sum; /* for logprobs, before adjustments; a NaN counts as +infinity */
    float max_logit, score; /* after adjustments; `score` is token's, relative to max_logit */
    int token;
    float mass;       /* for top-p without top-k: the sum of probabilities, over max_logit's */
    int n_candidates; /* over MR_SAMPLER_MAX_CANDIDATES if they did not fit */
} mr_sampler_slice;

typedef struct mr_sampler_candidate {
    int token;
    float logit;
} mr_sampler_candidate;

/* What a sample of a round would give to its slot. The token is -1 if the draft holds. */
typedef struct mr_sampler_verdict {
    int token, slot;
} mr_sampler_verdict;

/* Where the blocks of a launch leave their results for each other. */
typedef struct mr_sampler_scratch {
    mr_sampler_candidate *candidates; /* [samples][slices][MR_SAMPLER_MAX_CANDIDATES] */
    mr_sampler_slice *slices;         /* [samples][slices] */
    mr_sampler_verdict *verdicts;     /* [samples] */
    unsigned
        *counters; /* [2][samples]: a sample's slices, and a sequence's samples, that are done */
} mr_sampler_scratch;

typedef struct mr_sampler_arguments {
    const float *logits;
    const mr_sampler_input *samples; /* in pinned host memory, like `results` */
    mr_sampler_result *results;
    int *slots;
    int *accepted, *slot_accepted; /* these three are mr_round's */
    int round_tokens;
    mr_sampler_scratch scratch;
} mr_sampler_arguments;

typedef struct mr_advance_arguments {
    int *positions;
    const int *slots, *slot_accepted;
    int count;
} mr_advance_arguments;
