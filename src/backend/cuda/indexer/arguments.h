/* The arguments of the indexer's kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/runtime/arguments.h"

typedef struct mr_indexer_arguments {
    const unsigned short *input;
    int *chosen;
    unsigned char *cache; /* this layer's part of page 0 */
    unsigned long long page_bytes;
    const int *positions, *sequences, *first_token, *first_page, *pages;
    const float *frequencies;
    mr_rmsnorm_arguments query_norm, key_norm;
    float rope_gain;
    unsigned short *queries; /* scratch: [tokens][heads][head size], normed and rotated */
    /* index_scores and index_top_k take the tokens from `first` to before `end`. */
    int first, end;
    float *scores;   /* scratch: a row for each of those, with a score for each block */
    int score_pitch; /* a multiple of 4 */
    int tile_tokens; /* that a thread block of index_scores takes */
} mr_indexer_arguments;
