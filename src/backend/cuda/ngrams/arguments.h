/* The arguments of the n-gram kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/recurrent/arguments.h"
#include "backend/cuda/runtime/arguments.h"

#define MR_HASHED_TOKENS 8 /* MR_MAX_NGRAM */

/* An mr_ngram_head, with the multipliers of its tokens and then zeros. */
typedef struct mr_hash_head {
    unsigned long long first_row, n_rows, multipliers[MR_HASHED_TOKENS];
} mr_hash_head;

typedef struct mr_ngram_embed_arguments {
    mr_delta_arguments runs;
    const int *tokens, *slots;
    const mr_hash_head *heads;
    const unsigned char *table; /* in pinned host memory */
    unsigned long long held_rows;
    float scale;
    int end_token;
} mr_ngram_embed_arguments;

/* What ngram_gate works out for one stream of one token. */
typedef struct mr_ngram_factors {
    float gate;   /* u = gate * value */
    float normed; /* the convolution's input = normed * value * the norm's weights */
} mr_ngram_factors;

typedef struct mr_ngram_gate_arguments {
    mr_delta_arguments runs; /* its output is the streams */
    mr_rmsnorm_arguments key_norm, query_norm, convolution_norm;
    mr_ngram_factors *factors; /* scratch, [tokens][streams] */
} mr_ngram_gate_arguments;
