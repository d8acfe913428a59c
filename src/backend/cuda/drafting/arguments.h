/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/runtime/arguments.h"
#include "backend/cuda/sampling/arguments.h"
#include "backend/cuda/weights/arguments.h"

/* ---- Concat, shift and sample ---------------------------------------------------------------- */

typedef struct mr_concat_part {
    const float *input;
    mr_rmsnorm_arguments norm;
    int pitch, width;
    int column; /* where it goes in a row of the output */
} mr_concat_part;

typedef struct mr_concat_arguments {
    mr_concat_part parts[3];
    void *output;
    int output_pitch;
} mr_concat_arguments;

/* The arrays of integers are mr_batch's. */
typedef struct mr_shift_arguments {
    const float *input;
    float *output;
    unsigned char *cache; /* the operator's slice of page 0 */
    const int *positions, *sequences, *first_token, *first_page, *pages;
    const int *accepted; /* NULL outside a round */
    unsigned long long page_bytes;
    int input_pitch, output_pitch, block_size;
} mr_shift_arguments;

/* The device's form of mr_draft_params. */
typedef struct mr_draft_sampling {
    unsigned long long seed;
    float temperature;
    int top_k;
    float top_p, min_p;
} mr_draft_sampling;

typedef struct mr_sample_drafts_arguments {
    const float *logits;
    int pitch, rows_each; /* of logits; the second is for a sequence */
    /* These four are mr_round's. */
    const mr_draft_sampling *params;
    const int *starts;
    int *drafts;
    int first_draft;
    mr_sampler_scratch scratch;
} mr_sample_drafts_arguments;

/* ---- Logits for a part of the vocabulary ----------------------------------------------------- */

/* Each of these kernels has blocks of so many warps. */
enum { MR_LOGITS_WARPS = 8 };

/* What a block takes: logits in scatter.cu, centroids in centroid_top_k.cu, and rows of the head in
 * centroid_logits.cu. At batch 1, real shapes then make about one wave. */
enum { MR_SCATTER_BLOCK = 1024, MR_CENTROID_BLOCK = 32, MR_HEAD_ROW_BLOCK = 32 };

typedef struct mr_scatter_arguments {
    const float *reduced;
    const int *columns; /* for each token id, its column of `reduced`, or -1 */
    float *logits;
} mr_scatter_arguments;

typedef struct mr_centroid_arguments {
    mr_matrix_arguments head;
    const int *permutation; /* of the head's columns; may be NULL */
    const int *tokens;      /* [cluster][CLUSTER_SIZE] */
    mr_rmsnorm_arguments norm;
    const float *x, *scores;
    int *chosen; /* [row][TOP_K] clusters, from the first kernel to the second */
    float *logits;
} mr_centroid_arguments;

/* ---- DFlash 2 -------------------------------------------------------------------------------- */

typedef struct mr_convolution_arguments {
    const void *input;
    const float *dynamic, *base;
    void *output;
    const int *sequences, *first_token;
} mr_convolution_arguments;

/* The arrays of 64 bits hold logits with their tokens, as candidate_key() packs them. */
typedef struct mr_selector_arguments {
    const float *logits, *hidden;
    const unsigned char *predecessors, *successors;
    unsigned long long *chunk_maxima, *candidates;
    unsigned *counters; /* one for each row */
    const int *tokens, *slots, *first_token, *starts;
    const mr_draft_sampling *params;
    int *drafts;
    int n_drafts; /* of each sequence */
} mr_selector_arguments;
