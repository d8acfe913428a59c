/* The first half of DFlash 2's selector (mr_selector_op): the TOP_K largest logits of each row.
 *
 * Layout   A row is cut into chunks of CHUNK logits. The largest TOP_K logits lie in the TOP_K
 *          chunks with the largest maxima, so only those chunks are read twice.
 * Bound    L2 bandwidth for the maxima, and then the latency of two selections.
 * Block    (stretch of the vocabulary, row). A warp finds the maxima of WARP_CHUNKS chunks. The
 *          last block of a row selects among the maxima, and then among the chosen chunks' logits.
 *          Its time does not depend on the values.
 * Defines  VOCABULARY, LOGITS_PITCH; TOP_K, at most 32; CHUNK, a multiple of 32; WARP_CHUNKS;
 *          WARPS.
 * Check    The CPU back end's selector. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/drafting/candidates.cuh"

constexpr int THREADS = 32 * WARPS, CHUNKS = divide_up(VOCABULARY, CHUNK);

/* Zero past the end of the row. It has no branch, which would keep a thread's loads apart. */
INLINE u64 logit_key(const float *row, int token)
{
    float logit = row[min(token, VOCABULARY - 1)];
    return candidate_key(logit, token) & -u64(token < VOCABULARY);
}

/* Gives lane i the warp's i-th largest key, for i < TOP_K. Keys other than zero are distinct. */
template <int N> INLINE u64 warp_top_k(const u64 (&keys)[N])
{
    u64 own = 0, previous = ~0ull;
#pragma unroll 1
    for (int i = 0; i < TOP_K; i++) {
        u64 best = 0;
#pragma unroll
        for (int k = 0; k < N; k++) best = max(best, keys[k] < previous ? keys[k] : 0);
        previous = warp_max(best);
        if (threadIdx.x % 32 == i) own = previous;
    }
    return own;
}

/* Writes the TOP_K largest of key(0) to key(COUNT - 1) to `top`, padded with zeros. */
template <int COUNT, class Key> INLINE void block_top_k(u64 *top, Key key)
{
    constexpr int FINALISTS = WARPS * TOP_K;
    __shared__ u64 finalists[FINALISTS];
    int lane = threadIdx.x % 32;
    u64 keys[divide_up(COUNT, THREADS)], last_keys[divide_up(FINALISTS, 32)];
#pragma unroll
    for (int k = 0; k * THREADS < COUNT; k++)
        keys[k] = COUNT % THREADS == 0 || k * THREADS + threadIdx.x < COUNT
                      ? key(k * THREADS + threadIdx.x)
                      : 0;
    u64 own = warp_top_k(keys);
    if (lane < TOP_K) finalists[threadIdx.x / 32 * TOP_K + lane] = own;
    __syncthreads();

    if (threadIdx.x < 32) {
#pragma unroll
        for (int k = 0; k * 32 < FINALISTS; k++)
            last_keys[k] = k * 32 + lane < FINALISTS ? finalists[k * 32 + lane] : 0;
        own = warp_top_k(last_keys);
        if (lane < TOP_K) top[lane] = own;
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) selector_top_k(const mr_selector_arguments a)
{
    pdl_wait();
    const float *row = a.logits + size_t(blockIdx.y) * LOGITS_PITCH;
    u64 *maxima = a.chunk_maxima + blockIdx.y * CHUNKS;
    int lane = threadIdx.x % 32, first = (blockIdx.x * WARPS + threadIdx.x / 32) * WARP_CHUNKS;
    u64 best[WARP_CHUNKS] = {};
#pragma unroll
    for (int c = 0; c < WARP_CHUNKS; c++)
#pragma unroll
        for (int i = 0; i < CHUNK; i += 32)
            best[c] = max(best[c], logit_key(row, (first + c) * CHUNK + i + lane));
#pragma unroll
    for (int c = 0; c < WARP_CHUNKS; c++) {
        u64 largest = warp_max(best[c]);
        if (lane == 0 && first + c < CHUNKS) maxima[first + c] = largest;
    }
    if (!is_last_block(a.counters + blockIdx.y, gridDim.x)) return;

    __shared__ u64 chosen[TOP_K];
    block_top_k<CHUNKS>(chosen, [&](int chunk) { return __ldcg(maxima + chunk); });
    block_top_k<TOP_K * CHUNK>(a.candidates + blockIdx.y * TOP_K, [&](int i) {
        u64 maximum = chosen[i / CHUNK];
        int start = maximum ? token_of(maximum) / CHUNK * CHUNK : VOCABULARY;
        return logit_key(row, start + i % CHUNK);
    });
}
