#include "model/partition.h"

/* Two 4-bit weights share a byte. */
enum { SMALLEST_UNIT = 2 };

/* Where part `index` of `count` starts. The first part is among the largest. */
static int32_t boundary(int32_t size, int32_t index, int32_t count)
{
    return (int32_t)MR_DIVIDE_UP((int64_t)size * index, count);
}

mr_partition mr_partition_evenly(int32_t size, int32_t unit, int32_t n_ranks)
{
    while (unit > SMALLEST_UNIT && size / unit < n_ranks) unit /= 2;
    mr_partition partition = {.n_ranks = n_ranks};
    for (int32_t r = 0; r <= n_ranks; r++)
        partition.starts[r] = MR_MIN(boundary(MR_DIVIDE_UP(size, unit), r, n_ranks) * unit, size);
    return partition;
}

mr_partition mr_partition_heads(int32_t n_heads, int32_t n_groups, int32_t n_ranks)
{
    int32_t each = n_heads / n_groups;
    if (n_groups >= n_ranks)
        return mr_partition_times(mr_partition_evenly(n_groups, 1, n_ranks), each);
    mr_partition partition = {.n_ranks = n_ranks};
    for (int32_t group = 0; group < n_groups; group++) {
        int32_t first = boundary(n_ranks, group, n_groups);
        int32_t count = boundary(n_ranks, group + 1, n_groups) - first;
        for (int32_t r = 0; r <= count; r++)
            partition.starts[first + r] = group * each + boundary(each, r, count);
    }
    return partition;
}

mr_partition mr_partition_times(mr_partition heads, int32_t size)
{
    for (int32_t r = 0; r <= heads.n_ranks; r++) heads.starts[r] *= size;
    return heads;
}

/* A size of 0 is that of something which the model does not have. */
static int32_t limit(int32_t most, int32_t size, int32_t unit)
{
    return size ? MR_MIN(most, MR_MAX(size / unit, 1)) : most;
}

int32_t mr_most_ranks(const mr_architecture *architecture)
{
    int32_t most = limit(MR_MAX_RANKS, architecture->vocabulary, SMALLEST_UNIT);
    most = limit(most, architecture->width, SMALLEST_UNIT);
    for (int32_t i = 0; i < architecture->n_layers; i++) {
        const mr_layer *layer = &architecture->layers[i];
        most = limit(most, layer->attention.n_heads, 1);
        most = limit(most, layer->delta.n_value_heads, 1);
        most = limit(most, mr_ngram_heads(&layer->ngrams), 1);
        most = limit(most, layer->mamba.n_heads, 1);
        most = limit(most, layer->ffn_width, SMALLEST_UNIT);
        most = limit(most, layer->experts.width, SMALLEST_UNIT);
        most = limit(most, layer->experts.shared_width, SMALLEST_UNIT);
    }
    return most;
}
