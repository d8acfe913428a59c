/* attention_prefill: causal attention over pages for runs of new tokens, as in FlashAttention-2.
 *
 * Bound    The tensor cores. Keys arrive while values are multiplied, and values while keys are.
 * Defines  Those of prefill.cuh, which also says how the work is divided. */
#include "backend/cuda/attention/prefill.cuh"

constexpr int THREADS = 32 * QUERIES / (16 * TILES);
template <Role ROLE> constexpr int WIDTH = ROLE == VALUE ? VALUE_COLUMNS : HEAD_SIZE;
template <Role ROLE> constexpr int PITCH = 2 * WIDTH<ROLE> + 16;

struct Shared {
    alignas(16) u8 queries[QUERIES * PITCH<QUERY>];
    alignas(16) u8 keys[KEYS * PITCH<KEY>], values[KEYS * PITCH<VALUE>];
    alignas(16) u8 codes[FP8_CACHE ? KEYS * HEAD_SIZE : 16]; /* an FP8 tile on its way in */

    INLINE u8 *tile(Role role)
    {
        return role == KEY ? keys : values;
    }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

template <Role ROLE>
INLINE void fetch(Shared &shared, const Cache &cache, const Rows &rows, const Span &span, int first)
{
    constexpr int TO_PITCH = FP8_CACHE ? WIDTH<ROLE> : PITCH<ROLE>;
    u8 *to = FP8_CACHE ? shared.codes : shared.tile(ROLE);
#pragma unroll
    for (int row = 0; row < KEYS; row += 16)
        cache.fetch<THREADS, false, WIDTH<ROLE>>(Pitched<TO_PITCH>{to + row * TO_PITCH}, ROLE,
                                                 first + row, span.begin, span.end, threadIdx.x,
                                                 ROLE == VALUE ? rows.first_column : 0);
    cp_async_commit();
}

/* Waits for the last fetch, and widens it if it is FP8. */
template <Role ROLE> INLINE void receive(Shared &shared)
{
    constexpr int ACROSS = WIDTH<ROLE> / 8;
    cp_async_wait<0>();
    __syncthreads();
    if (!FP8_CACHE) return;
#pragma unroll
    for (u32 pass = 0; pass < divide_up(KEYS * ACROSS, THREADS); pass++) {
        u32 i = pass * THREADS + threadIdx.x;
        if (i >= KEYS * ACROSS) break;
        u8 *to = shared.tile(ROLE) + i / ACROSS * PITCH<ROLE> + i % ACROSS * 16;
        *reinterpret_cast<uint4 *>(to) = widen_codes(reinterpret_cast<uint2 *>(shared.codes)[i]);
    }
    __syncthreads();
}

INLINE void score(float (&scores)[TILES][KEYS / 8][4], const u8 *queries, const u8 *keys)
{
    int lane = threadIdx.x % 32, own = lane % 16 * PITCH<QUERY> + lane / 16 * 16;
#pragma unroll
    for (int i = 0; i < TILES * KEYS / 2; i++)
        scores[i / (KEYS / 2)][i / 4 % (KEYS / 8)][i % 4] = 0;
#pragma unroll
    for (int strip = 0; strip < HEAD_SIZE / 16; strip++) {
        uint4 q[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            q[tile] = ldmatrix_x4(queries + 16 * tile * PITCH<QUERY> + own + 32 * strip);
#pragma unroll
        for (int j = 0; j < KEYS / 8; j += 2) {
            /* Matrices in the order (keys, columns): (0, 0), (0, 8), (8, 0), (8, 8). */
            int row = 8 * j + lane / 16 * 8 + lane % 8;
            uint4 k = ldmatrix_x4(keys + row * PITCH<KEY> + 32 * strip + lane / 8 % 2 * 16);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                mma<ACTIVATION>(scores[tile][j], q[tile], k.x, k.y);
                mma<ACTIVATION>(scores[tile][j + 1], q[tile], k.z, k.w);
            }
        }
    }
}

INLINE void add_values(Softmax &softmax, const u8 *values)
{
    int lane = threadIdx.x % 32, own = lane % 16 * PITCH<VALUE> + lane / 16 * 16;
#pragma unroll
    for (int j = 0; j < KEYS / 16; j++) {
        uint4 p[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) p[tile] = softmax.weights(tile, j);
#pragma unroll
        for (int strip = 0; strip < VALUE_COLUMNS / 16; strip++) {
            uint4 v = ldmatrix_x4<true>(values + 16 * j * PITCH<VALUE> + own + 32 * strip);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                mma<ACTIVATION>(softmax.weighted[tile][2 * strip], p[tile], v.x, v.y);
                mma<ACTIVATION>(softmax.weighted[tile][2 * strip + 1], p[tile], v.z, v.w);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attention_prefill(const mr_attention_arguments a)
{
    extern __shared__ __align__(128) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const Pitched<PITCH<QUERY>> queries{shared.queries};
    int top = threadIdx.x / 32 * 16 * TILES;
    const Rows rows(a);
    const Cache cache(a, rows.sequence, rows.kv_head);
    pdl_wait();
    if (rows.count <= 0) return;

    fetch_queries(queries, a, rows, top);
    const Span span(rows);
    const Scoring scoring(a, rows.kv_head);
    Softmax softmax;

    fetch<KEY>(shared, cache, rows, span, span.first);
    for (int key = span.first; key < span.end; key += KEYS) {
        receive<KEY>(shared);
        fetch<VALUE>(shared, cache, rows, span, key);
        score(softmax.scores, queries.at(top, 0), shared.keys);
        softmax.cap(scoring);
        if (span.needs_mask(key)) softmax.mask(rows, top, key);
        receive<VALUE>(shared);
        if (key + KEYS < span.end) fetch<KEY>(shared, cache, rows, span, key + KEYS);
        softmax.weigh(scoring.factor);
        softmax.fade_sums();
        add_values(softmax, shared.values);
    }
    const Rows again(a); /* the loop has no registers to keep what it does not use */
    softmax.finish(queries, a, again, top, scoring.factor);
    store_results(queries, a, again, top);
}
