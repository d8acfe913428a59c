/* The arguments of the sampling kernel. Both the host and the kernel include this file. The first
 * three structs are the device's forms of mr_logit_adjustment, mr_sample and mr_sample_result. */
#pragma once

typedef struct mr_sampler_adjustment {
    int token;
    float divisor, addend;
} mr_sampler_adjustment;

typedef struct mr_sampler_input {
    unsigned long long noise;
    const mr_sampler_adjustment *adjustments;
    const unsigned *mask;
    int row, slot, forced, top_k, n_adjustments, n_top, logprobs;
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
} mr_sampler_slice;

typedef struct mr_sampler_arguments {
    const float *logits;
    const mr_sampler_input *samples; /* in pinned host memory, like `results` */
    mr_sampler_result *results;
    int *slots;
    mr_sampler_slice *slices;
    unsigned *counters;
} mr_sampler_arguments;
