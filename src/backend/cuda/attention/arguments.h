/* The arguments of the attention kernels. Both the host and the kernels include this file. */
#pragma once

#include "backend/cuda/runtime/arguments.h"

typedef struct mr_attention_arguments {
    const unsigned short *queries, *keys, *values;
    unsigned short *rotated_queries; /* [tokens][heads][size], from cache_write to prefill */
    unsigned short *output;
    unsigned char *cache; /* this layer's part of page 0 */
    unsigned long long page_bytes;
    const int *positions, *sequences, *first_token, *first_page, *pages;
    const float *frequencies, *key_scales, *value_scales, *sinks;
    mr_rmsnorm_arguments query_norm, key_norm, value_norm;
    float rope_gain, scale, cap;
    float query_strength; /* these three are mr_query_scaling's */
    int query_period, query_offset;
    int first; /* the first token or sequence that cache_write and prefill take */
    /* Split-KV, for decode and verify. A context of fewer than `threshold` tokens is not split. A
     * longer one is cut into partitions of `partition` tokens. If that is 0, it is cut evenly into
     * parts of about min_split_tokens or more, and, unless it is very long, into at most
     * splits_to_fill, the number of splits that gives every SM a block. */
    int partition, threshold, min_split_tokens, splits_to_fill;
    int in_model_step; /* part of a model's step, so the next kernel is triggered at once (PDL) */
    int polls;         /* the last split may spin-wait for the others; see merge_and_write() */
    /* Decode: a split-KV partial for each block, and then the atomic counters, all zero between
     * kernels. Verify and sparse: a Partial for each of [tokens][heads][max_splits]. */
    void *split_buffers;
    /* Verify: the tokens of each run. Sparse too: the grid's splits, and the lanes that share the
     * merge of four columns, a power of two. */
    int run_tokens, max_splits, merge_lanes;
} mr_attention_arguments;
