/* The first half of mr_centroid_head_op: chooses the top-k clusters, and fills the row of logits
 * with -infinity. A cluster's rank is the number of clusters that precede it in a total order, so
 * each of the TOP_K places is written exactly once, whatever the scores hold.
 *
 * Bound    Latency. Counting is quadratic, but needs no barrier and spreads over the whole GPU.
 * Block    MR_CENTROID_BLOCK clusters of one row, and an equal share of its logits.
 * Warp     Compares its few clusters with all, a lane taking every 32nd.
 * Defines  CLUSTERS, CLUSTER_SIZE, TOP_K.
 * Check    The CPU back end's centroid head. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int THREADS = 32 * MR_LOGITS_WARPS, PER_WARP = MR_CENTROID_BLOCK / MR_LOGITS_WARPS;
constexpr int VOCABULARY = CLUSTERS * CLUSTER_SIZE;

/* Larger for a cluster that is chosen earlier. No two clusters have the same. */
INLINE u64 priority(const float *scores, int cluster)
{
    float score = scores[cluster];
    return u64(score == score ? ordered_key(score) : ~0u) << 32 | ~u32(cluster);
}

extern "C" __global__ void __launch_bounds__(THREADS) centroid_top_k(const mr_centroid_arguments a)
{
    pdl_wait();
    size_t row = blockIdx.y;
    const float *scores = a.scores + row * CLUSTERS;
    int lane = threadIdx.x % 32,
        first = blockIdx.x * MR_CENTROID_BLOCK + threadIdx.x / 32 * PER_WARP;

    u64 own[PER_WARP];
    int ranks[PER_WARP] = {};
#pragma unroll
    for (int i = 0; i < PER_WARP; i++) own[i] = priority(scores, min(first + i, CLUSTERS - 1));
#pragma unroll 16
    for (int other = lane; other < CLUSTERS; other += 32) {
        u64 theirs = priority(scores, other);
#pragma unroll
        for (int i = 0; i < PER_WARP; i++) ranks[i] += theirs > own[i];
    }
#pragma unroll
    for (int i = 0; i < PER_WARP; i++) {
        int rank = __reduce_add_sync(ALL_LANES, ranks[i]);
        if (lane == 0 && first + i < CLUSTERS && rank < TOP_K)
            a.chosen[row * TOP_K + rank] = first + i;
    }

    for (int id = blockIdx.x * THREADS + threadIdx.x; id < VOCABULARY; id += gridDim.x * THREADS)
        a.logits[row * VOCABULARY + id] = -INFINITY;
}
