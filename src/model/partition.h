/* How tensor parallelism divides a model's dimensions among the ranks, after Megatron-LM. Parts
 * need not be equal, so any number of ranks will do that leaves each of them a head. */
#pragma once

#include "checkpoint/cut.h"
#include "model/families/architecture.h"

/* Rank r has starts[r] to starts[r + 1] - 1. */
typedef struct mr_partition {
    int32_t n_ranks, starts[MR_MAX_RANKS + 1];
} mr_partition;

/* Divides `size` at multiples of `unit`, a power of two; or of a smaller one, if there are too few
 * of those. */
mr_partition mr_partition_evenly(int32_t size, int32_t unit, int32_t n_ranks);

/* Divides heads of which consecutive ones form `n_groups` groups, as query heads share a KV head. A
 * rank gets whole groups. If there are fewer groups than ranks, it gets a part of one. */
mr_partition mr_partition_heads(int32_t n_heads, int32_t n_groups, int32_t n_ranks);

/* The same, counted in elements, for heads of `size` elements. */
mr_partition mr_partition_times(mr_partition heads, int32_t size);

static inline int32_t mr_partition_size(const mr_partition *partition)
{
    return partition->starts[partition->n_ranks];
}

/* A rank's part. An undivided dimension is whole on every rank. */
static inline mr_interval mr_part(const mr_partition *partition, int32_t rank)
{
    const int32_t *start = &partition->starts[partition->n_ranks > 1 ? rank : 0];
    return (mr_interval){start[0], start[1] - start[0]};
}

/* The groups that some heads belong to. */
static inline mr_interval mr_groups_of(mr_interval heads, int32_t n_heads, int32_t n_groups)
{
    int32_t each = n_heads / n_groups;
    return (mr_interval){heads.first / each, MR_DIVIDE_UP(heads.count, each)};
}

/* The elements of some heads of `size`, where head 0 starts at `offset`. */
static inline mr_interval mr_elements_of(mr_interval heads, int32_t size, int32_t offset)
{
    return (mr_interval){offset + heads.first * size, heads.count * size};
}

/* The most ranks that a model can be divided among. */
int32_t mr_most_ranks(const mr_architecture *architecture);
