/* attention_decode: paged attention for sequences with one new token, by split-KV (FlashDecoding).
 * One launch also does the RMSNorm and RoPE prologue, the cache write and the merge of the splits.
 *
 * Layout   See heads.cuh. The output is [sequence][HEADS][HEAD_SIZE]. Accumulation is in f32.
 * Bound    Memory at long contexts, latency at short ones. Cached keys and values are fetched
 *          before the PDL wait, so a short context is in shared memory before its query exists.
 * Block    (up to 8 query heads of one KV head, sequence, split). Each block finds its own range
 *          from the sequence's length, so one CUDA graph serves every length. Split 0 takes the
 *          whole of a short context. A longer one is cut into partitions, which are dealt to the
 *          splits round-robin, and one block merges the partial results in a fixed order.
 * Warp     Takes every WARPS-th tile of 16 tokens, with its own cp.async pipeline and online
 *          softmax. The new token is one more tile: a row in shared memory, of pitch 0.
 * Defines  Those of decode.cuh; WARPS.
 * Check    The CPU back end's attention. */
#include "backend/cuda/attention/decode.cuh"
#include "backend/cuda/attention/split_buffers.cuh"

constexpr int LONG_TILES = 128; /* tiles that are worth a split even when every SM is busy */

/* Whether the token sees a key and a value that an earlier kernel of this step may have cached. */
constexpr bool READS_OWN = READS_ONLY && !SKIPS_OWN;

struct Shared {
    union {
        alignas(16) Stage stages[STAGES];
        Partial partials[TILE_HEADS];
    } warps[WARPS];
    alignas(16) u16 queries[TILE_HEADS][HEAD_SIZE + 8];
    alignas(16) u8 new_kv[2][CACHE_ROW];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

/* This block's query heads: `count` of them from `first`, all in one GQA group. */
struct HeadTile {
    int sequence = blockIdx.y, kv_head = blockIdx.x / GQA_TILES;
    int first = kv_head * GQA_GROUP + blockIdx.x % GQA_TILES * 8;
    int count = GQA_TILES == 1 ? GQA_GROUP : min(8, (kv_head + 1) * GQA_GROUP - first);
};

/* Applies RMSNorm and RoPE to the new token's heads, a warp to a head. They go to shared memory,
 * and the key and value also to the cache. Item 0 is the key, 1 the value, and the rest are
 * queries. */
INLINE void prologue(Shared &shared, const mr_attention_arguments &a, const HeadTile &block,
                     const HeadConstants &constants, u8 *own_cache_row, bool has_new_token)
{
    constexpr int ROUNDS = divide_up(2 + TILE_HEADS, WARPS);
    Head heads[ROUNDS];
#pragma unroll
    for (int pass = 0; pass < 2 * ROUNDS; pass++) { /* all loads first, then the arithmetic */
        Head &head = heads[pass % ROUNDS];
        int item = pass % ROUNDS * WARPS + threadIdx.x / 32;
        Role role = Role(min(item, int(QUERY)));
        if (role == QUERY ? item - 2 >= block.count : !has_new_token) continue;
        if (pass < ROUNDS) {
            head.read(a, role, block.sequence,
                      role == QUERY ? block.first + item - 2 : block.kv_head);
            continue;
        }
        head.norm_and_rope(a, role, constants);
        if (role == QUERY) head.write(shared.queries[item - 2]);
        if (role != QUERY) head.write_cached(shared.new_kv[role], a, role, block.kv_head);
        if (role != QUERY && blockIdx.x % GQA_TILES == 0)
            head.write_cached(own_cache_row, a, role, block.kv_head);
    }
}

/* Merges the warps' partials, and then the splits', and writes the output. With `a.polls`, the last
 * split merges, and spin-waits for the others' partials; the host allows that only where it cannot
 * deadlock. Otherwise no block waits: each stores its partial and increments an atomic counter, and
 * the last to finish merges them all, with the last split first as when polling. */
INLINE void merge_and_write(const Shared &shared, const mr_attention_arguments &a,
                            const HeadTile &block, int n_splits, float factor)
{
    int tile_index = blockIdx.y * gridDim.x + blockIdx.x;
    SplitBuffer *all_buffers = static_cast<SplitBuffer *>(a.split_buffers),
                *buffers = all_buffers + size_t(tile_index) * gridDim.z;
    u16 *output = a.output + (size_t(block.sequence) * HEADS + block.first) * HEAD_SIZE;
    bool polls = a.polls || n_splits == 1, is_last = polls && blockIdx.z == n_splits - 1;

    for (u32 i = threadIdx.x; i < block.count * HEAD_VECS; i += 32 * WARPS) {
        u32 head = i / HEAD_VECS, vec = i % HEAD_VECS;
        uint2 gates =
            is_last ? read_gates(a, block.sequence, block.first + head, 4 * vec) : uint2{};
        Partial4 total, parts[WARPS];
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++)
            parts[warp] = Partial4::of(shared.warps[warp].partials[head], vec);
        total.merge(parts);
        if (!is_last) {
            buffers[blockIdx.z].store(i, EncodedPartial::encode(total));
            continue;
        }
        if (n_splits <= 5)
            poll_and_merge<4>(total, buffers, i, n_splits - 1);
        else
            poll_and_merge<8>(total, buffers, i, n_splits - 1);
        total.write_output(output + 4 * i, factor, gates);
    }
    if (polls) return;

    auto counters = reinterpret_cast<u32 *>(all_buffers + gridDim.x * gridDim.y * gridDim.z);
    if (!is_last_block(counters + tile_index, n_splits)) return;
    for (u32 i = threadIdx.x; i < block.count * HEAD_VECS; i += 32 * WARPS) {
        u32 head = i / HEAD_VECS, vec = i % HEAD_VECS;
        uint2 gates = read_gates(a, block.sequence, block.first + head, 4 * vec);
        Partial4 total = buffers[n_splits - 1].load(i).decode();
        buffers[n_splits - 1].store(i, {});
        poll_and_merge<4>(total, buffers, i, n_splits - 1);
        total.write_output(output + 4 * i, factor, gates);
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    attention_decode(const mr_attention_arguments a)
{
    extern __shared__ __align__(128) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    if (a.in_model_step) pdl_launch_dependents();
    const HeadTile block;
    const PagedKv cache(a, block.sequence, block.kv_head);
    int position = a.positions[block.sequence];
    const KvSplit split(a, first_seen(position), position + READS_OWN, position + 1, gridDim.z,
                        LONG_TILES);
    if (blockIdx.z >= split.n_splits) return;
    bool has_new_token = !READS_ONLY && blockIdx.z == split.n_splits - 1;

    KvPipeline<WARPS, 32> pipeline{cache, split, shared.warps[warp].stages, warp, lane};
    if (READS_OWN) pdl_wait();
#pragma unroll 1
    for (int i = 0; i < STAGES; i++) pipeline.fetch_next();
    OnlineSoftmax<1> softmax;
    if (SINKS && blockIdx.z == 0 && warp == 0)
        softmax.start_with_sinks(
            [&](int row) { return a.sinks[block.first + min(row, block.count - 1)]; });
    const Scaling scaling(a, block.kv_head);
    float value_scale = value_factor(a, block.kv_head);
    u8 *own_cache_row = has_new_token ? cache.row(Role(warp % 2), position) : nullptr;
    HeadConstants constants(a, position);
    if (!READS_OWN) pdl_wait();
    prologue(shared, a, block, constants, own_cache_row, has_new_token);
    __syncthreads();

    Query query[1];
    query->load(shared.queries[min(lane / 4, block.count - 1)]);
    for (int own = warp; own < split.n_own_tiles + has_new_token; own += WARPS) {
        bool is_new = own == split.n_own_tiles;
        int first = split.first_position(own), pitch = is_new ? 0 : PITCH;
        int begin = is_new ? 0 : split.begin - first, end = is_new ? 1 : split.end - first;
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        softmax.update(is_new ? shared.new_kv[KEY] : pipeline.stages[pipeline.stage], pitch, query,
                       scaling, [&](int, int key) { return key >= begin && key < end; });
        __syncwarp();
        pipeline.fetch_next();
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        softmax.accumulate(is_new ? shared.new_kv[VALUE] : pipeline.stages[pipeline.stage], pitch);
        __syncwarp();
        pipeline.fetch_next();
    }
    softmax.write(shared.warps[warp].partials);
    __syncthreads();
    merge_and_write(shared, a, block, split.n_splits, value_scale);
}
