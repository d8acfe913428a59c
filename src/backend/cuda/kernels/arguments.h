/* What each kernel is given at run time. Both the host and the kernels include this. */
#pragma once

#ifndef __cplusplus
#include <stdalign.h>
#endif

/* A matrix as weights.cuh describes it. */
typedef struct mr_matrix_arguments {
    const unsigned char *elements, *cells;
    const float *row_factors;
} mr_matrix_arguments;

/* The input step of row.cuh. */
typedef struct mr_prologue_arguments {
    const void *x, *up;
    const void *scales;     /* of an x that is already quantised */
    const int *picked_rows; /* row i is x[picked_rows[i]]; may be NULL */
    const int *permutation;
    const float *norm_weight;
    float epsilon;
    float scale, bound, zero; /* the quantiser's */
} mr_prologue_arguments;

typedef struct mr_rows_arguments {
    mr_prologue_arguments input;
    void *output, *output_scales;
    int n_tokens;
    int admits_early; /* the product that follows may start to fetch its weights */
} mr_rows_arguments;

typedef struct mr_rmsnorm_arguments {
    const float *weight;
    float epsilon;
} mr_rmsnorm_arguments;

typedef struct mr_merge_arguments {
    const void *input, *second;
    float *output;
    mr_rmsnorm_arguments norms[3]; /* of the input, the second and their sum */
    float scale;
} mr_merge_arguments;

/* Weights to bring into L2: `size` bytes for each warp, `stride` apart. */
typedef struct mr_prefetch_arguments {
    const unsigned char *base; /* NULL outside a model's step */
    unsigned stride, size;
} mr_prefetch_arguments;

/* For our products and for the output kernel. */
typedef struct mr_gemm_arguments {
    mr_matrix_arguments matrix;
    mr_prologue_arguments input;
    void *sums; /* [splits][n_tokens][rows], where the output step is a kernel of its own */
    const float *bias;
    void *output;
    float factor; /* the output kernel's, where there are no token factors */
    float cap;
    int n_tokens;
    mr_prefetch_arguments ahead; /* of the next matrix */
} mr_gemm_arguments;

/* A CUtensorMap. */
typedef struct mr_tensor_map {
    alignas(128) unsigned long long opaque[16];
} mr_tensor_map;

typedef struct mr_tma_gemm_arguments {
    mr_tensor_map weights, x;
    mr_gemm_arguments product;
} mr_tma_gemm_arguments;

typedef struct mr_choice {
    int expert;
    float weight;
} mr_choice;

typedef struct mr_routing_arguments {
    const float *logits, *factors; /* the factors may be NULL */
    int logit_pitch;
} mr_routing_arguments;

/* Uses `first` to `first + count - 1` of the lists, all of one expert. */
typedef struct mr_expert_tile {
    int expert, first, count;
} mr_expert_tile;

typedef struct mr_moe_arguments {
    mr_gemm_arguments product;
    mr_routing_arguments routing;
    unsigned *counters;
    /* What moe_group leaves for the kernels after it. */
    int *uses; /* [experts][tokens] */
    float *weights;
    mr_expert_tile *tiles;
    int *n_tiles;
} mr_moe_arguments;

/* Rows of a matrix, decoded: for each token, or for a range. */
typedef struct mr_dequantize_arguments {
    mr_matrix_arguments matrix;
    const int *tokens, *slots, *permutation;
    void *output;
    int first_row;
    float scale;
} mr_dequantize_arguments;

typedef struct mr_attention_arguments {
    const unsigned short *queries, *keys, *values;
    unsigned short *rotated_queries; /* [tokens][heads * size], between the two prefill kernels */
    unsigned short *output;
    unsigned char *cache; /* this layer's part of page 0 */
    unsigned long long page_bytes;
    const int *positions, *sequences, *first_token, *first_page, *pages;
    const float *frequencies, *key_scales, *value_scales, *sinks;
    mr_rmsnorm_arguments query_norm, key_norm, value_norm;
    float rope_gain, scale, cap;
    int first; /* the first token or sequence that this launch takes */
    /* Decode only. A partition of 0 cuts a context evenly, into up to `filling` parts of about
     * `least` tokens or more. */
    int partition, threshold, least, filling;
    int written; /* cache_write has stored the keys and values */
    int in_step; /* of a model, so that the next kernel may start at once */
    int polls;   /* the last split may wait for the others; see merge_and_write() */
    void *mail;  /* a partial result for each block, then atomic counters; zero between kernels */
} mr_attention_arguments;

#define MR_DELTA_CHUNK 64 /* tokens */

typedef struct mr_delta_arguments {
    const unsigned short *input;
    unsigned short *output;
    unsigned char *states; /* this layer's part of state 0 */
    unsigned long long state_bytes;
    const int *positions, *first_token, *old_states, *new_states;
    const float *convolution, *decay, *a_bias, *norm;
    float epsilon;
    int first;    /* the first token or sequence that this launch takes */
    void *chunks; /* between the prefill kernels */
} mr_delta_arguments;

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
    float raw_largest, raw_mass; /* a NaN counts as +infinity */
    float largest, score;        /* after edits; the best score is relative to that largest */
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

typedef struct mr_memory_arguments {
    void *to;
    const void *from;
    unsigned long long count, seed;
    int type; /* an mr_float_type, or -1 for bytes */
    float scale;
} mr_memory_arguments;
