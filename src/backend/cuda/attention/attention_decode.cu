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
 *          softmax. It computes K Q^T and V^T P^T, so that tokens fill mma's M of 16 and heads
 *          only its N of 8. The new token is one more tile: a row in shared memory, of pitch 0.
 * Defines  Those of heads.cuh; WARPS; STAGES, each of which holds 16 keys or 16 values.
 * Check    The CPU back end's attention. */
#include "backend/cuda/attention/split_kv.cuh"

/* An odd number of 16-byte chunks in a row keeps ldmatrix free of bank conflicts. */
constexpr int PITCH = CACHE_ROW | 16;
constexpr int D_TILES = HEAD_SIZE / 16; /* tiles of 16 columns in a head */

struct Shared {
    union {
        alignas(16) u8 stages[STAGES][16 * PITCH];
        Partial partials[TILE_HEADS];
    } warps[WARPS];
    alignas(16) u16 queries[TILE_HEADS][HEAD_SIZE + 8];
    alignas(16) u8 new_kv[2][CACHE_ROW];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

/* Whether the token's own key and value are in the cache already. */
INLINE bool is_cached(const mr_attention_arguments &a)
{
    return READS_ONLY || a.kv_written;
}

constexpr int LONG_TILES = 128; /* tiles that are worth a split even when every SM is busy */

/* How the cached tokens [begin, end) of a sequence are split. `partition` counts tiles of 16
 * tokens, and n_own_tiles of the tiles are this block's. */
struct KvSplit {
    int begin, end, partition, n_splits, n_own_tiles;

    INLINE KvSplit(const mr_attention_arguments &a, int position)
    {
        begin = window_start(position), end = position + is_cached(a);
        int n_tiles = divide_up(end, 16) - begin / 16, grid = gridDim.z;
        int parts = max(min(divide_up(16 * n_tiles, a.min_split_tokens), a.splits_to_fill),
                        n_tiles / LONG_TILES);
        partition =
            a.partition ? divide_up(a.partition, 16) : divide_up(n_tiles, max(1, min(parts, grid)));
        if (position + 1 - begin < a.threshold || !n_tiles) partition = max(n_tiles, 1);
        n_splits = max(1, min(grid, divide_up(n_tiles, partition)));
        int left_over = n_tiles % (grid * partition) - int(blockIdx.z) * partition;
        n_own_tiles = n_tiles / (grid * partition) * partition + max(0, min(left_over, partition));
    }
    /* The first position of this block's tile number `own`. */
    INLINE int first_position(u32 own) const
    {
        u32 round = own < partition ? 0 : own / partition;
        return 16 * (begin / 16 + (blockIdx.z + round * (gridDim.z - 1)) * partition + own);
    }
};

/* The type of the mma operands. With an FP8 cache it is f16, to which FP8 converts in one
 * instruction, against four for bf16. A query beyond f16's range would give NaN, but would be over
 * a hundred times the largest key that FP8 can hold. */
constexpr Type OPERAND = FP8_CACHE ? F16 : ACTIVATION;

/* Converts four E4M3 values to two pairs of f16: bytes 0 and 2, and bytes 1 and 3. */
INLINE uint2 widen_even_odd(u32 codes)
{
#if __CUDA_ARCH__ >= 890
    uint2 pairs;
    asm("{\n\t.reg .b16 low, high;\n\tmov.b32 {low, high}, %2;\n\t"
        "cvt.rn.f16x2.e4m3x2 %0, low;\n\tcvt.rn.f16x2.e4m3x2 %1, high;\n}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(__byte_perm(codes, 0, 0x3120)));
    return pairs;
#else
    return {pair_from_odd_bytes<F16, E4M3>(codes << 8), pair_from_odd_bytes<F16, E4M3>(codes)};
#endif
}

/* The A fragment of columns [16 d, 16 d + 16) of a KV tile: keys as they are, values transposed.
 * With FP8, a pair holds columns c and c + 2; query_operand() and column_of() match that order. */
template <Role ROLE> INLINE uint4 cache_operand(const u8 *tile, int pitch, int d)
{
    int lane = threadIdx.x % 32;
    if (!FP8_CACHE) {
        uint4 m = ldmatrix_x4<ROLE == VALUE>(tile + lane % 16 * pitch + 32 * d + lane / 16 * 16);
        return ROLE == KEY ? m : uint4{m.x, m.z, m.y, m.w};
    }
    uint2 m = ldmatrix_x2<ROLE == VALUE>(tile + lane % 16 * pitch + 16 * d);
    uint2 upper = widen_even_odd(m.x), lower = widen_even_odd(m.y);
    return ROLE == KEY ? uint4{upper.x, lower.x, upper.y, lower.y}
                       : uint4{upper.x, upper.y, lower.x, lower.y};
}

/* The B fragment of columns [16 d, 16 d + 16) of a query. */
INLINE uint2 query_operand(const u16 *query, int d)
{
    auto pairs = reinterpret_cast<const u32 *>(query + 16 * d);
    int t = threadIdx.x % 4;
    if (!FP8_CACHE) return {pairs[t], pairs[t + 4]};
    float2 front = unpair<ACTIVATION>(pairs[2 * t]), back = unpair<ACTIVATION>(pairs[2 * t + 1]);
    return {pair<OPERAND>(front.x, back.x), pair<OPERAND>(front.y, back.y)};
}

/* A lane's query fragments. They stay in registers, unless the head is so large that the
 * accumulators need those. */
struct Query {
    static constexpr bool HELD = HEAD_SIZE <= 256;
    const u16 *row;
    uint2 held[D_TILES];

    INLINE explicit Query(const u16 *row) : row(row)
    {
#pragma unroll
        for (int d = 0; HELD && d < D_TILES; d++) held[d] = query_operand(row, d);
    }
    INLINE uint2 operator[](int d) const
    {
        return HELD ? held[d] : query_operand(row, d);
    }
};

/* The column of the head that is in row g + 8 half of the accumulators acc[d]. */
INLINE int column_of(int d, int half)
{
    int g = threadIdx.x % 32 / 4;
    return 16 * d + (FP8_CACHE ? 2 * g + half : g + 8 * half);
}

/* A warp's online softmax, with its output accumulators. A lane holds heads 2t and 2t + 1. */
struct OnlineSoftmax {
    float acc[D_TILES][4] = {}, row_max[2] = {-1e30f, -1e30f}, row_sum[2] = {};

    /* An attention sink is one more score, with no value. Only one warp of one split starts with
     * it, so it counts once. */
    INLINE void start_with_sinks(const float *sinks, int count)
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float sink = sinks[min(int(threadIdx.x % 4 * 2 + i), count - 1)];
            row_max[i] = fmaxf(row_max[i], sink * LOG2_E);
            row_sum[i] = threadIdx.x % 32 < 4;
        }
    }

    /* Scores the keys in rows [begin, end) of a tile, updates the running maximum and sum, and
     * rescales the accumulators. Returns the unnormalised probabilities as a B fragment. */
    INLINE uint2 update(const u8 *keys, int pitch, const Query &query, const Scaling &scaling,
                        int begin, int end)
    {
        float dots[2][4] = {}, p[4];
#pragma unroll
        for (int d = 0; d < D_TILES; d++)
            mma<OPERAND>(dots[d % 2], cache_operand<KEY>(keys, pitch, d), query[d].x, query[d].y);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = threadIdx.x % 32 / 4 + i / 2 * 8;
            float score = scaling.softcap(dots[0][i] + dots[1][i]) * scaling.factor;
            p[i] = row >= begin && row < end ? score : -INFINITY;
        }
#pragma unroll
        for (int head = 0; head < 2; head++) {
            float new_max =
                fmaxf(row_max[head], warp_reduce<4, 16>(fmaxf(p[head], p[head + 2]), Max{}));
            float rescale = fast_exp2(row_max[head] - new_max);
            row_max[head] = new_max;
            p[head] = fast_exp2(p[head] - new_max), p[head + 2] = fast_exp2(p[head + 2] - new_max);
            row_sum[head] = row_sum[head] * rescale + p[head] + p[head + 2];
#pragma unroll
            for (auto &sums : acc) sums[head] *= rescale, sums[head + 2] *= rescale;
        }
        return {movmatrix_trans(pair<OPERAND>(p[0], p[1])),
                movmatrix_trans(pair<OPERAND>(p[2], p[3]))};
    }

    INLINE void accumulate(const u8 *values, int pitch, uint2 weights)
    {
#pragma unroll
        for (int d = 0; d < D_TILES; d++)
            mma<OPERAND>(acc[d], cache_operand<VALUE>(values, pitch, d), weights.x, weights.y);
    }

    INLINE void write(Partial *partials) const
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int head = threadIdx.x % 4 * 2 + i;
            float total = warp_reduce<4, 16>(row_sum[i], Sum{});
            if (head >= TILE_HEADS) continue;
            if (threadIdx.x % 32 < 4)
                partials[head].row_max = row_max[i], partials[head].row_sum = total;
#pragma unroll
            for (int j = 0; j < 2 * D_TILES; j++)
                partials[head].acc[column_of(j / 2, j % 2)] = acc[j / 2][i + j % 2 * 2];
        }
    }
};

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
        for (int warp = 0; warp < WARPS; warp++) {
            const Partial &p = shared.warps[warp].partials[head];
            parts[warp] = {reinterpret_cast<const float4 *>(p.acc)[vec], p.row_max, p.row_sum};
        }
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
    const KvSplit split(a, position);
    if (blockIdx.z >= split.n_splits) return;
    bool has_new_token = !is_cached(a) && blockIdx.z == split.n_splits - 1;

    /* Tiles of keys and of values alternate in the pipeline. The lanes look up the pages of the
     * next 32 tiles at once, so that a fetch does not wait for the page table. */
    auto stages = shared.warps[warp].stages;
    int n_fetched = 0, stage = 0, firsts, pages;
    auto fetch_next = [&] {
        int round = n_fetched / 2, own = round * WARPS + warp;
        if (own < split.n_own_tiles) {
            if (n_fetched % 64 == 0) {
                firsts = split.first_position(min(own + lane * WARPS, split.n_own_tiles - 1));
                pages = cache.page_of_tile(firsts, split.begin, split.end);
            }
            cache.fetch_from<32, true>(__shfl_sync(ALL_LANES, pages, round),
                                       Pitched<PITCH>{stages[stage]}, Role(n_fetched % 2),
                                       __shfl_sync(ALL_LANES, firsts, round), split.begin,
                                       split.end, lane);
        }
        cp_async_commit();
        n_fetched++, stage = stage + 1 < STAGES ? stage + 1 : 0;
    };
    if (is_cached(a)) pdl_wait(); /* the previous kernel may have written this cache */
#pragma unroll 1
    for (int i = 0; i < STAGES; i++) fetch_next();
    OnlineSoftmax softmax;
    if (SINKS && blockIdx.z == 0 && warp == 0)
        softmax.start_with_sinks(a.sinks + block.first, block.count);
    const Scaling scaling(a, block.kv_head);
    float value_scale = value_factor(a, block.kv_head);
    u8 *own_cache_row = has_new_token ? cache.row(Role(warp % 2), position) : nullptr;
    HeadConstants constants(a, position);
    if (!is_cached(a)) pdl_wait();
    prologue(shared, a, block, constants, own_cache_row, has_new_token);
    __syncthreads();

    const Query query(shared.queries[min(lane / 4, block.count - 1)]);
    for (int own = warp; own < split.n_own_tiles + has_new_token; own += WARPS) {
        bool is_new = own == split.n_own_tiles;
        int first = split.first_position(own), pitch = is_new ? 0 : PITCH;
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        uint2 weights =
            softmax.update(is_new ? shared.new_kv[KEY] : stages[stage], pitch, query, scaling,
                           is_new ? 0 : split.begin - first, is_new ? 1 : split.end - first);
        __syncwarp();
        fetch_next();
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        softmax.accumulate(is_new ? shared.new_kv[VALUE] : stages[stage], pitch, weights);
        __syncwarp();
        fetch_next();
    }
    softmax.write(shared.warps[warp].partials);
    __syncthreads();
    merge_and_write(shared, a, block, split.n_splits, value_scale);
}
