/* The arguments of this folder's kernels. Both the host and the kernels include this. */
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
    struct {
        int token;
        float logprob;
    } top[20];
} mr_sampler_result;

/* What one block found in its slice of a row. */
typedef struct mr_sampler_slice {
    float raw_max, raw_sum; /* a NaN counts as +infinity */
    float max_logit, score; /* after edits; the best score is relative to that largest */
    int token;
} mr_sampler_slice;

typedef struct mr_sampler_arguments {
    const float *logits;
    const mr_sampler_input *samples; /* in host memory, like the results */
    mr_sampler_result *results;
    int *slots;
    mr_sampler_slice *slices;
    unsigned *counters;
} mr_sampler_arguments;
