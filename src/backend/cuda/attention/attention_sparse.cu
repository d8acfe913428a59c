/* attention_sparse: attention over the positions that the indexer chose (mr_sparsity). Each token
 * has its own, so a prompt's tokens are taken one by one, as decode's are. Without split-KV, a
 * token's sums depend on nothing but its own choice.
 *
 * Layout   See heads.cuh. The queries are those of cache_write. The output is
 *          [tokens][HEADS][HEAD_SIZE], or with several splits a Partial for each of
 *          [tokens][HEADS][splits].
 * Bound    Latency in decode, and L2 in prefill. Neither grows with the context.
 * Block    (token, up to 16 query heads of one KV head, split). It first lists the cache slots of
 *          its positions, so that no fetch waits for the choice or for the page table.
 * Warp     Takes every WARPS-th tile of 16 listed positions, with its own cp.async pipeline and
 *          online softmax.
 * Defines  Those of decode.cuh; WARPS; POOLED, the positions in a block of which TOP_K are chosen;
 *          CHOSEN_COLUMN, where their numbers lie in an input row.
 * Check    The CPU back end's attention. */
#include "backend/cuda/attention/decode.cuh"

constexpr int THREADS = 32 * WARPS, MOST_SEEN = (TOP_K + 1) * POOLED - 1;
constexpr int GQA_TILES = divide_up(GQA_GROUP, 16), TILE_HEADS = GQA_GROUP < 16 ? GQA_GROUP : 16;
constexpr int ROW_TILES = divide_up(TILE_HEADS, 8);

struct Shared {
    union {
        alignas(16) Stage stages[STAGES];
        Partial partials[TILE_HEADS];
    } warps[WARPS];
    u32 slots[divide_up(MOST_SEEN, 16) * 16]; /* page * BLOCK_SIZE + the row in it */
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

/* The block's `count` of the positions that its token sees, from number `begin` on. */
struct Seen {
    int n_blocks, begin, count;

    INLINE explicit Seen(int position) : n_blocks(u32(position + 1) / POOLED)
    {
        int all = position + 1 - max(n_blocks - TOP_K, 0) * POOLED;
        int each = divide_up(all, 16 * WARPS * gridDim.z) * 16 * WARPS;
        begin = blockIdx.z * each, count = max(min(all - begin, each), 0);
    }

    /* A profile has random bits for the choice, hence the modulo. */
    INLINE u32 position(const u32 *chosen, u32 index) const
    {
        if (n_blocks <= TOP_K) return index;
        u32 block = index / POOLED < TOP_K ? chosen[index / POOLED] % n_blocks : n_blocks;
        return block * POOLED + index % POOLED;
    }
};

/* A warp's pipeline, which carries the keys and then the values of each of its tiles. */
struct GatherPipeline {
    const PagedKv &cache;
    const u32 *slots;
    Stage *stages;
    int count, first; /* of the listed positions; `first` starts the tile to be fetched */
    int role = KEY, stage = 0;

    /* Commits a cp.async group, even past the last tile. Rows past the end are zeros. */
    INLINE void fetch_next()
    {
        if (first < count)
            for_each_chunk<32, CACHE_ROW>(threadIdx.x % 32, [&](int row, u32 byte, u32) {
                u32 slot = slots[min(first + row, count - 1)];
                cp_async(stages[stage] + row * PITCH + byte,
                         cache.row(Role(role), slot, slot / BLOCK_SIZE) + byte,
                         first + row < count);
            });
        cp_async_commit();
        first += role * 16 * WARPS, role ^= 1, stage = stage + 1 < STAGES ? stage + 1 : 0;
    }

    INLINE const u8 *wait_for_tile() const
    {
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        return stages[stage];
    }
};

/* Merges the warps' partials, for `n_heads` heads from `first_head` on. */
INLINE void write_results(const Shared &shared, const mr_attention_arguments &a, int kv_head,
                          int first_head, int n_heads)
{
    for (u32 i = threadIdx.x; i < n_heads * HEAD_VECS; i += THREADS) {
        const u32 own = i / HEAD_VECS, vec = i % HEAD_VECS;
        const size_t row = size_t(blockIdx.x) * HEADS + first_head + own;
        Partial4 total, parts[WARPS];
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++)
            parts[warp] = Partial4::of(shared.warps[warp].partials[own], vec);
        total.merge(parts);
        if (gridDim.z == 1) {
            total.write_output(a.output + row * HEAD_SIZE + 4 * vec, value_factor(a, kv_head),
                               read_gates(a, blockIdx.x, first_head + own, 4 * vec));
            continue;
        }
        Partial &to = partials_of(a, blockIdx.x, first_head + own)[blockIdx.z];
        reinterpret_cast<float4 *>(to.acc)[vec] = total.acc;
        if (vec == 0) to.row_max = total.row_max, to.row_sum = total.row_sum;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attention_sparse(const mr_attention_arguments a)
{
    extern __shared__ __align__(128) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), g = threadIdx.x % 32 / 4;
    const size_t token = blockIdx.x;
    const int kv_head = blockIdx.y / GQA_TILES;
    const int first_head = kv_head * GQA_GROUP + blockIdx.y % GQA_TILES * 16;
    const int n_heads =
        GQA_TILES == 1 ? GQA_GROUP : min(16, (kv_head + 1) * GQA_GROUP - first_head);
    const PagedKv cache(a, a.sequences[token], kv_head);
    const Seen seen(a.positions[token]);
    const Scaling scaling(a, kv_head);
    pdl_wait();

    auto chosen = reinterpret_cast<const u32 *>(a.queries + token * INPUT_PITCH + CHOSEN_COLUMN);
#pragma unroll 4
    for (int i = threadIdx.x; i < seen.count; i += THREADS) {
        u32 position = seen.position(chosen, seen.begin + i);
        shared.slots[i] = cache.page(position) * u32(BLOCK_SIZE) + position % BLOCK_SIZE;
    }
    __syncthreads();
    GatherPipeline pipeline{cache, shared.slots, shared.warps[warp].stages, seen.count, 16 * warp};
#pragma unroll 1
    for (int i = 0; i < STAGES; i++) pipeline.fetch_next();
    Query queries[ROW_TILES];
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++)
        queries[tile].load(a.rotated_queries +
                           (token * HEADS + first_head + min(8 * tile + g, n_heads - 1)) *
                               HEAD_SIZE);

    OnlineSoftmax<ROW_TILES> softmax;
#pragma unroll 1
    for (int left = seen.count - 16 * warp; left > 0; left -= 16 * WARPS) {
        softmax.update(pipeline.wait_for_tile(), PITCH, queries, scaling,
                       [left](int, int key) { return key < left; });
        __syncwarp();
        pipeline.fetch_next();
        softmax.accumulate(pipeline.wait_for_tile(), PITCH);
        __syncwarp();
        pipeline.fetch_next();
    }
    softmax.write(shared.warps[warp].partials);
    __syncthreads();
    write_results(shared, a, kv_head, first_head, n_heads);
}
