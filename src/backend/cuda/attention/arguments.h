/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/runtime/arguments.h"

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
    int partition, threshold, min_split_tokens, splits_to_fill;
    int kv_written;      /* cache_write has stored the keys and values */
    int in_model_step;   /* of a model, so that the next kernel may start at once */
    int polls;           /* the last split may wait for the others; see merge_and_write() */
    void *split_buffers; /* a partial result for each block, then atomic counters; zero between
                            kernels */
} mr_attention_arguments;
