/* attention_prefill: causal attention over the paged KV cache for sequences with several new
 * tokens, as in FlashAttention-2. It uses mma and cp.async, so it runs on sm_80 and later.
 *
 * Bound    The tensor cores. Values load during Q K^T, and the next keys during P V.
 * Block    Four warps, with one tile of keys and one of values in shared memory. prefill.cuh
 *          describes the grid, the layout and a warp's rows.
 * Defines  Those of prefill.cuh.
 * Check    The CPU back end's attention. */
#include "backend/cuda/attention/prefill.cuh"

constexpr int THREADS = 32 * BLOCK_M / (16 * M_TILES);
template <Role ROLE> constexpr int WIDTH = ROLE == VALUE ? VALUE_COLUMNS : HEAD_SIZE;
template <Role ROLE> constexpr int PITCH = 2 * WIDTH<ROLE> + 16;

struct Shared {
    alignas(16) u8 queries[BLOCK_M * PITCH<QUERY>];
    alignas(16) u8 keys[BLOCK_N * PITCH<KEY>], values[BLOCK_N * PITCH<VALUE>];
    /* An FP8 tile, until it is converted. */
    alignas(16) u8 codes[FP8_CACHE ? BLOCK_N * HEAD_SIZE : 16];

    INLINE u8 *tile(Role role)
    {
        return role == KEY ? keys : values;
    }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

template <Role ROLE>
INLINE void fetch(Shared &shared, const PagedKv &cache, const Rows &rows, const KeyRange &range,
                  int first)
{
    constexpr int TO_PITCH = FP8_CACHE ? WIDTH<ROLE> : PITCH<ROLE>;
    u8 *to = FP8_CACHE ? shared.codes : shared.tile(ROLE);
#pragma unroll
    for (int row = 0; row < BLOCK_N; row += 16)
        cache.fetch<THREADS, false, WIDTH<ROLE>>(Pitched<TO_PITCH>{to + row * TO_PITCH}, ROLE,
                                                 first + row, range.begin, range.end, threadIdx.x,
                                                 ROLE == VALUE ? rows.first_column : 0);
    cp_async_commit();
}

/* Waits for the tile in flight, and converts it to the activation type if it is FP8. */
template <Role ROLE> INLINE void wait_for_tile(Shared &shared)
{
    constexpr int ROW_CHUNKS = WIDTH<ROLE> / 8;
    cp_async_wait<0>();
    __syncthreads();
    if (!FP8_CACHE) return;
#pragma unroll
    for (u32 pass = 0; pass < divide_up(BLOCK_N * ROW_CHUNKS, THREADS); pass++) {
        u32 i = pass * THREADS + threadIdx.x;
        if (i >= BLOCK_N * ROW_CHUNKS) break;
        u8 *to = shared.tile(ROLE) + i / ROW_CHUNKS * PITCH<ROLE> + i % ROW_CHUNKS * 16;
        *reinterpret_cast<uint4 *>(to) = widen_codes(reinterpret_cast<uint2 *>(shared.codes)[i]);
    }
    __syncthreads();
}

INLINE void multiply_qk(float (&scores)[M_TILES][BLOCK_N / 8][4], const u8 *queries, const u8 *keys)
{
    int lane = threadIdx.x % 32, own = lane % 16 * PITCH<QUERY> + lane / 16 * 16;
#pragma unroll
    for (int i = 0; i < M_TILES * BLOCK_N / 2; i++)
        scores[i / (BLOCK_N / 2)][i / 4 % (BLOCK_N / 8)][i % 4] = 0;
#pragma unroll
    for (int d = 0; d < HEAD_SIZE / 16; d++) {
        uint4 q[M_TILES];
#pragma unroll
        for (int tile = 0; tile < M_TILES; tile++)
            q[tile] = ldmatrix_x4(queries + 16 * tile * PITCH<QUERY> + own + 32 * d);
#pragma unroll
        for (int j = 0; j < BLOCK_N / 8; j += 2) {
            /* The four matrices start at (key, column) = (0, 0), (0, 8), (8, 0) and (8, 8). */
            int row = 8 * j + lane / 16 * 8 + lane % 8;
            uint4 k = ldmatrix_x4(keys + row * PITCH<KEY> + 32 * d + lane / 8 % 2 * 16);
#pragma unroll
            for (int tile = 0; tile < M_TILES; tile++) {
                mma<ACTIVATION>(scores[tile][j], q[tile], k.x, k.y);
                mma<ACTIVATION>(scores[tile][j + 1], q[tile], k.z, k.w);
            }
        }
    }
}

INLINE void multiply_pv(OnlineSoftmax &softmax, const u8 *values)
{
    int lane = threadIdx.x % 32, own = lane % 16 * PITCH<VALUE> + lane / 16 * 16;
#pragma unroll
    for (int j = 0; j < BLOCK_N / 16; j++) {
        uint4 p[M_TILES];
#pragma unroll
        for (int tile = 0; tile < M_TILES; tile++) p[tile] = softmax.p_fragment(tile, j);
#pragma unroll
        for (int d = 0; d < VALUE_COLUMNS / 16; d++) {
            uint4 v = ldmatrix_x4<true>(values + 16 * j * PITCH<VALUE> + own + 32 * d);
#pragma unroll
            for (int tile = 0; tile < M_TILES; tile++) {
                mma<ACTIVATION>(softmax.acc[tile][2 * d], p[tile], v.x, v.y);
                mma<ACTIVATION>(softmax.acc[tile][2 * d + 1], p[tile], v.z, v.w);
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
    int row0 = threadIdx.x / 32 * 16 * M_TILES;
    const Rows rows(a);
    const PagedKv cache(a, rows.sequence, rows.kv_head);
    pdl_wait();
    if (rows.count <= 0) return;

    fetch_queries(queries, a, rows, row0);
    const KeyRange range(rows);
    const Scaling scaling(a, rows.kv_head);
    OnlineSoftmax softmax;

    fetch<KEY>(shared, cache, rows, range, range.first);
    for (int key = range.first; key < range.end; key += BLOCK_N) {
        wait_for_tile<KEY>(shared);
        fetch<VALUE>(shared, cache, rows, range, key);
        multiply_qk(softmax.scores, queries.at(row0, 0), shared.keys);
        softmax.cap(scaling);
        if (range.needs_mask(key)) softmax.mask(rows, row0, key);
        wait_for_tile<VALUE>(shared);
        if (key + BLOCK_N < range.end) fetch<KEY>(shared, cache, rows, range, key + BLOCK_N);
        softmax.update(scaling.factor);
        softmax.rescale_acc();
        multiply_pv(softmax, shared.values);
    }
    const Rows again(a); /* recomputed, since the loop has no registers to spare */
    softmax.finish(queries, a, again, row0, scaling.factor);
    store_results(queries, a, again, row0);
}
