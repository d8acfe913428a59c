/* The operators that only drafters have. */
#pragma once

#include "program/operators/common.h"

/* Joins rows, each after a norm of its own, if it has one. The sources are f32, and dst.column says
 * where in a row of dst they start:  dst[token] = [norm(src[0]); norm(src[1]); norm(src[2])] */
typedef struct mr_concat_op {
    int32_t widths[MR_MAX_SRC]; /* the columns that it takes of each source; 0 if there is none */
    mr_rmsnorm norms[MR_MAX_SRC];
} mr_concat_op;

/* Gives each position the hidden state of the position before, even if another step computed that
 * or the prefix cache supplied it. For that, a slice of each KV page holds two rows of `width`, of
 * the activation type: position p goes to row p % 2. The second row lets a run of one token be
 * undone. The rows of src[0] and dst are f32.
 *
 *   load    dst[token] = src[0][token - 1]; for the first of a run, the cache's row for the
 * position before, or zeros at position 0. Without a source, every run has one token. store stores
 * a run's last row in each page that the run reaches. In a round, a run ends after its accepted
 * drafts. There is no dst. */
typedef struct mr_shift_op {
    int32_t width;
    bool stores;
    mr_cache_layout cache; /* its type is the activation type */
} mr_shift_op;

static inline size_t mr_shift_slice_bytes(int32_t width, mr_float_type type)
{
    return MR_ROUND_UP(2 * width * mr_float_size(type), 16);
}

/* Samples a draft from each row of f32 logits in src[0], as mr_round describes. There is no dst. A
 * row that has nothing to choose from, or is not finite, gives token 0. */
typedef struct mr_sample_op {
    int32_t vocabulary; /* only the first so many of a row may be chosen */
} mr_sample_op;

/* Spreads the logits of a reduced vocabulary over a row of the whole one, all in f32:
 * dst[token][tokens[i]] = src[0][token][i], and -infinity elsewhere. */
typedef struct mr_scatter_op {
    const int32_t *tokens; /* [src[0].width] distinct, and below dst.width */
} mr_scatter_op;

/* An LM head for a vocabulary that is divided into clusters of equal size, which reads only the
 * rows of the best clusters. src[0] is x, and src[1] has a score for each cluster's centroid, both
 * in f32. The top_k scores choose: ties go to the lowest index, and a NaN counts as the largest.
 *
 *   dst[token][id] = head[id] norm(x) if id is in a chosen cluster, and -infinity elsewhere */
typedef struct mr_centroid_head_op {
    const mr_weight *head; /* [dst.width][src[0].width] */
    mr_rmsnorm norm;       /* not optional */
    const int32_t *tokens; /* [cluster][dst.width / src[1].width] every id, once */
    int32_t top_k;
} mr_centroid_head_op;

/* DFlash 2's dynamic convolution: causal and depthwise, within a run and with zeros before it. A
 * tap is the sum of a weight for each column, and one that the token computes for each group of
 * columns. Those are d[taps][dst.width / group_size], in a row of src[1], which is f32.
 *
 *   y[t][c] = sum over j < taps of (base[j][c] + d[t][j][c / group_size]) * src[0][t - j][c]
 *
 * src[0] is as wide as dst, and is not dst. */
typedef struct mr_convolution_op {
    int32_t taps, group_size;
    int32_t dynamic_column; /* where d starts in a row of src[1] */
    const float *base;      /* [taps][dst.width]; the first tap is the token's own */
    mr_epilogue epilogue;   /* stores or adds */
} mr_convolution_op;

#define MR_MAX_CANDIDATES 32

/* DFlash 2's candidate selector, which drafts a whole block as mr_round describes. src[0] is f32
 * logits, and src[1] has an f32 row h for each of their rows. There is no dst. A row's candidates
 * are its top_k logits. After the token a, which is the run's first token or the draft before, it
 * chooses the candidate b with the largest
 *
 *   logits[b] + dot(predecessors[a] * h, successors[b]) + temperature * mr_gumbel(b)
 *
 * A NaN counts as -infinity, and ties go to the lowest id. The sampler's filters do not apply. */
typedef struct mr_selector_op {
    const mr_weight *predecessors, *successors; /* codebooks [vocabulary][rank], not quantised */
    int32_t top_k; /* at most MR_MAX_CANDIDATES, and at most the vocabulary */
} mr_selector_op;
