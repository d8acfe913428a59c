/* The indexer of block-sparse attention. */
#pragma once

#include "program/operators/attention.h"

/* Chooses the blocks that each token attends to. A row of src[0] is n_heads queries and then one
 * raw key. Queries are normed and rotated. A complete block's *pooled key* is the mean of its raw
 * keys, normed, and rotated at the block's first position. A block scores the sum over the heads of
 * relu(q . pooled key), and the best win; of equal ones, the earlier.
 *
 * A row of dst gets their numbers in rising order, as int32_t whatever the view's type. It is left
 * alone for a token that has no more than top_k complete blocks.
 *
 * The slice of a page is its pooled keys and then its raw keys, so a page must hold whole blocks.
 * Keeping every raw key lets a run start anywhere, as after a prefix hit or rejected drafts. */
typedef struct mr_indexer_op {
    int32_t n_heads, head_size;
    mr_sparsity sparsity; /* without its column */
    mr_rmsnorm query_norm, key_norm;
    mr_rope rope;          /* rotate-half */
    mr_cache_layout cache; /* in the activation type */
} mr_indexer_op;

/* The keys of both kinds in a page. */
static inline int32_t mr_indexer_page_keys(const mr_indexer_op *op, int32_t block_size)
{
    return block_size / op->sparsity.block_tokens + block_size;
}

static inline mr_cost mr_indexer_cost(const mr_indexer_op *op, const mr_step_shape *shape)
{
    size_t raw = shape->n_attended * op->head_size * mr_float_size(op->cache.type);
    size_t pooled = raw / op->sparsity.block_tokens;
    bool chooses = shape->n_attended > (int64_t)shape->n_sequences * mr_most_attended(op->sparsity);
    return (mr_cost){.gathered = chooses ? pooled : 0, .unread = chooses ? raw : raw + pooled};
}
