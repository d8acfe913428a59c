/* attention_decode: attention for sequences of one new token, with its input step.
 *
 * Bound    Memory at long contexts, latency at short ones. Old keys and values are fetched before
 *          the wait, so a short context is in shared memory by the time that its query exists.
 * Block    (up to 8 query heads of one KV head, sequence, split). The grid is fixed, and a block
 *          works out from the sequence's length what is its to do, so one graph serves every
 *          length. A short context is direct: split 0 does it all. A longer one is cut into
 *          partitions that the splits take in turn, and one block merges the results in order.
 * Warp     Takes every WARPS-th tile of 16 tokens through a ring of its own. Tokens are on the
 *          16-row side of the mma and heads on the narrow one, for scores and for values alike.
 *          The new token is one more tile, made in shared memory, whose 16 rows are all one row.
 * Defines  Those of heads.cuh; WARPS; SLOTS, each of 16 keys or 16 values. */
#include "backend/cuda/attention/split_kv.cuh"

constexpr int PITCH = CACHE_ROW | 16;  /* an odd number of chunks keeps ldmatrix off one bank */
constexpr int STRIPS = HEAD_SIZE / 16; /* of 16 columns */

struct Shared {
    union {
        alignas(16) u8 ring[SLOTS][16 * PITCH];
        Partial partials[BUNDLE_HEADS];
    } warps[WARPS];
    alignas(16) u16 queries[BUNDLE_HEADS][HEAD_SIZE + 8];
    alignas(16) u8 fresh[2][CACHE_ROW];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

/* Whether the token's own key and value are in the cache already. */
INLINE bool is_cached(const mr_attention_arguments &a)
{
    return READS_ONLY || a.written;
}

constexpr int LONG_TILES = 128; /* this much is worth a split even on a card that is full */

/* The cached tokens [begin, end) of a sequence, and this block's tiles of them. */
struct Work {
    int begin, end, partition, n_splits, n_own;

    INLINE Work(const mr_attention_arguments &a, int position)
    {
        begin = window_start(position), end = position + is_cached(a);
        int n_tiles = divide_up(end, 16) - begin / 16, grid = gridDim.z;
        int parts =
            max(min(divide_up(16 * n_tiles, a.min_split_tokens), a.filling), n_tiles / LONG_TILES);
        partition =
            a.partition ? divide_up(a.partition, 16) : divide_up(n_tiles, max(1, min(parts, grid)));
        if (position + 1 - begin < a.threshold || !n_tiles) partition = max(n_tiles, 1);
        n_splits = max(1, min(grid, divide_up(n_tiles, partition)));
        int left_over = n_tiles % (grid * partition) - int(blockIdx.z) * partition;
        n_own = n_tiles / (grid * partition) * partition + max(0, min(left_over, partition));
    }
    INLINE int first_position(u32 own) const
    {
        u32 round = own < partition ? 0 : own / partition;
        return 16 * (begin / 16 + (blockIdx.z + round * (gridDim.z - 1)) * partition + own);
    }
};

/* The card widens FP8 to f16 in one instruction, and to bf16 in four. A query that f16 cannot hold
 * would give NaN, but is over a hundred times the largest key that FP8 can. */
constexpr Type OPERAND = FP8_CACHE ? F16 : ACTIVATION;

/* Bytes 0 and 2, and bytes 1 and 3, as two pairs. */
INLINE uint2 widen_by_turns(u32 codes)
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

/* Sixteen columns of a tile as an mma's first operand: keys as they lie, values transposed. FP8
 * bytes pair up with their next neighbour but one, which query_operand() and column_of() follow. */
template <Role ROLE> INLINE uint4 cache_operand(const u8 *tile, int pitch, int strip)
{
    int lane = threadIdx.x % 32;
    if (!FP8_CACHE) {
        uint4 m =
            ldmatrix_x4<ROLE == VALUE>(tile + lane % 16 * pitch + 32 * strip + lane / 16 * 16);
        return ROLE == KEY ? m : uint4{m.x, m.z, m.y, m.w};
    }
    uint2 m = ldmatrix_x2<ROLE == VALUE>(tile + lane % 16 * pitch + 16 * strip);
    uint2 upper = widen_by_turns(m.x), lower = widen_by_turns(m.y);
    return ROLE == KEY ? uint4{upper.x, lower.x, upper.y, lower.y}
                       : uint4{upper.x, upper.y, lower.x, lower.y};
}

INLINE uint2 query_operand(const u16 *query, int strip)
{
    auto pairs = reinterpret_cast<const u32 *>(query + 16 * strip);
    int t = threadIdx.x % 4;
    if (!FP8_CACHE) return {pairs[t], pairs[t + 4]};
    float2 front = unpair<ACTIVATION>(pairs[2 * t]), back = unpair<ACTIVATION>(pairs[2 * t + 1]);
    return {pair<OPERAND>(front.x, back.x), pair<OPERAND>(front.y, back.y)};
}

/* A lane's operands stay in registers, unless the head is so large that its sums need them. */
struct Query {
    static constexpr bool HELD = HEAD_SIZE <= 256;
    const u16 *row;
    uint2 held[STRIPS];

    INLINE explicit Query(const u16 *row) : row(row)
    {
#pragma unroll
        for (int strip = 0; HELD && strip < STRIPS; strip++)
            held[strip] = query_operand(row, strip);
    }
    INLINE uint2 operator[](int strip) const
    {
        return HELD ? held[strip] : query_operand(row, strip);
    }
};

INLINE int column_of(int strip, int half)
{
    int g = threadIdx.x % 32 / 4;
    return 16 * strip + (FP8_CACHE ? 2 * g + half : g + 8 * half);
}

/* A warp's running softmax. A lane holds heads 2t and 2t + 1. */
struct Softmax {
    float weighted[STRIPS][4] = {}, largest[2] = {-1e30f, -1e30f}, mass[2] = {};

    /* A sink is a key without a value. One warp of one split starts with it, so it counts once. */
    INLINE void start_with_sinks(const float *sinks, int count)
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float sink = sinks[min(int(threadIdx.x % 4 * 2 + i), count - 1)];
            largest[i] = fmaxf(largest[i], sink * LOG2_E);
            mass[i] = threadIdx.x % 32 < 4;
        }
    }

    /* Scores a tile's rows [begin, end), and returns their weights as an mma's second operand. */
    INLINE uint2 weigh(const u8 *keys, int pitch, const Query &query, const Scoring &scoring,
                       int begin, int end)
    {
        float chains[2][4] = {}, p[4];
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            mma<OPERAND>(chains[strip % 2], cache_operand<KEY>(keys, pitch, strip), query[strip].x,
                         query[strip].y);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = threadIdx.x % 32 / 4 + i / 2 * 8;
            float score = scoring.capped(chains[0][i] + chains[1][i]) * scoring.factor;
            p[i] = row >= begin && row < end ? score : -INFINITY;
        }
#pragma unroll
        for (int head = 0; head < 2; head++) {
            float top =
                fmaxf(largest[head], warp_reduce<4, 16>(fmaxf(p[head], p[head + 2]), Max{}));
            float fade = fast_exp2(largest[head] - top);
            largest[head] = top;
            p[head] = fast_exp2(p[head] - top), p[head + 2] = fast_exp2(p[head + 2] - top);
            mass[head] = mass[head] * fade + p[head] + p[head + 2];
#pragma unroll
            for (auto &sums : weighted) sums[head] *= fade, sums[head + 2] *= fade;
        }
        return {movmatrix_trans(pair<OPERAND>(p[0], p[1])),
                movmatrix_trans(pair<OPERAND>(p[2], p[3]))};
    }

    INLINE void add(const u8 *values, int pitch, uint2 weights)
    {
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            mma<OPERAND>(weighted[strip], cache_operand<VALUE>(values, pitch, strip), weights.x,
                         weights.y);
    }

    INLINE void write(Partial *partials) const
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int head = threadIdx.x % 4 * 2 + i;
            float total = warp_reduce<4, 16>(mass[i], Sum{});
            if (head >= BUNDLE_HEADS) continue;
            if (threadIdx.x % 32 < 4)
                partials[head].largest = largest[i], partials[head].mass = total;
#pragma unroll
            for (int j = 0; j < 2 * STRIPS; j++)
                partials[head].weighted[column_of(j / 2, j % 2)] = weighted[j / 2][i + j % 2 * 2];
        }
    }
};

/* The heads of this block. */
struct Bundle {
    int sequence = blockIdx.y, kv_head = blockIdx.x / BUNDLES;
    int first = kv_head * GQA_GROUP + blockIdx.x % BUNDLES * 8;
    int count = BUNDLES == 1 ? GQA_GROUP : min(8, (kv_head + 1) * GQA_GROUP - first);
};

/* The input step. Item 0 is the key, 1 the value, and the rest are queries. */
INLINE void make_heads(Shared &shared, const mr_attention_arguments &a, const Bundle &bundle,
                       const HeadConstants &constants, u8 *own_cache_row, bool has_fresh)
{
    constexpr int ROUNDS = divide_up(2 + BUNDLE_HEADS, WARPS);
    Head heads[ROUNDS];
#pragma unroll
    for (int pass = 0; pass < 2 * ROUNDS; pass++) { /* read them all, then work on them */
        Head &head = heads[pass % ROUNDS];
        int item = pass % ROUNDS * WARPS + threadIdx.x / 32;
        Role role = Role(min(item, int(QUERY)));
        if (role == QUERY ? item - 2 >= bundle.count : !has_fresh) continue;
        if (pass < ROUNDS) {
            head.read(a, role, bundle.sequence,
                      role == QUERY ? bundle.first + item - 2 : bundle.kv_head);
            continue;
        }
        head.norm_and_turn(a, role, constants);
        if (role == QUERY) head.write(shared.queries[item - 2]);
        if (role != QUERY) head.write_cached(shared.fresh[role], a, role, bundle.kv_head);
        if (role != QUERY && blockIdx.x % BUNDLES == 0)
            head.write_cached(own_cache_row, a, role, bundle.kv_head);
    }
}

/* With `a.polls`, the last split merges, and polls for the others' partial results. The host asks
 * for that only if the polling blocks cannot keep the others off the card. Otherwise no block
 * waits: each stores its result, and whichever finishes last merges them all. */
INLINE void merge_and_write(const Shared &shared, const mr_attention_arguments &a,
                            const Bundle &bundle, int n_splits, float factor)
{
    int team = blockIdx.y * gridDim.x + blockIdx.x;
    Mail *all_mail = static_cast<Mail *>(a.mail), *mail = all_mail + size_t(team) * gridDim.z;
    u16 *output = a.output + (size_t(bundle.sequence) * HEADS + bundle.first) * HEAD_SIZE;
    bool polls = a.polls || n_splits == 1, is_last = polls && blockIdx.z == n_splits - 1;

    for (u32 i = threadIdx.x; i < bundle.count * QUADS_ACROSS; i += 32 * WARPS) {
        u32 head = i / QUADS_ACROSS, quad = i % QUADS_ACROSS;
        uint2 gates =
            is_last ? read_gates(a, bundle.sequence, bundle.first + head, 4 * quad) : uint2{};
        Quad total, parts[WARPS];
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            const Partial &p = shared.warps[warp].partials[head];
            parts[warp] = {reinterpret_cast<const float4 *>(p.weighted)[quad], p.largest, p.mass};
        }
        total.merge(parts);
        if (!is_last) {
            mail[blockIdx.z].put(i, Letter::of(total));
            continue;
        }
        if (n_splits <= 5)
            receive<4>(total, mail, i, n_splits - 1);
        else
            receive<8>(total, mail, i, n_splits - 1);
        total.write_answer(output + 4 * i, factor, gates);
    }
    if (polls) return;

    auto counters = reinterpret_cast<u32 *>(all_mail + gridDim.x * gridDim.y * gridDim.z);
    if (!is_last_block(counters + team, n_splits)) return;
    for (u32 i = threadIdx.x; i < bundle.count * QUADS_ACROSS; i += 32 * WARPS) {
        u32 head = i / QUADS_ACROSS, quad = i % QUADS_ACROSS;
        uint2 gates = read_gates(a, bundle.sequence, bundle.first + head, 4 * quad);
        Quad total = mail[n_splits - 1].peek(i).read();
        mail[n_splits - 1].put(i, {});
        receive<4>(total, mail, i, n_splits - 1);
        total.write_answer(output + 4 * i, factor, gates);
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    attention_decode(const mr_attention_arguments a)
{
    extern __shared__ __align__(128) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    if (a.in_step) pdl_launch_dependents();
    const Bundle bundle;
    const Cache cache(a, bundle.sequence, bundle.kv_head);
    int position = a.positions[bundle.sequence];
    const Work work(a, position);
    if (blockIdx.z >= work.n_splits) return;
    bool has_fresh = !is_cached(a) && blockIdx.z == work.n_splits - 1;

    /* The ring carries keys and values in turn. The lanes look up the next 32 tiles together, or
     * else every fetch would wait for its page's number. */
    auto ring = shared.warps[warp].ring;
    int n_fetched = 0, slot = 0, firsts, pages;
    auto refill = [&] {
        int turn = n_fetched / 2, own = turn * WARPS + warp;
        if (own < work.n_own) {
            if (n_fetched % 64 == 0) {
                firsts = work.first_position(min(own + lane * WARPS, work.n_own - 1));
                pages = cache.page_of_tile(firsts, work.begin, work.end);
            }
            cache.fetch_from<32, true>(__shfl_sync(ALL_LANES, pages, turn),
                                       Pitched<PITCH>{ring[slot]}, Role(n_fetched % 2),
                                       __shfl_sync(ALL_LANES, firsts, turn), work.begin, work.end,
                                       lane);
        }
        cp_async_commit();
        n_fetched++, slot = slot + 1 < SLOTS ? slot + 1 : 0;
    };
    if (is_cached(a)) pdl_wait(); /* the kernel before may have written this cache */
#pragma unroll 1
    for (int i = 0; i < SLOTS; i++) refill();
    Softmax softmax;
    if (SINKS && blockIdx.z == 0 && warp == 0)
        softmax.start_with_sinks(a.sinks + bundle.first, bundle.count);
    const Scoring scoring(a, bundle.kv_head);
    float answer_factor = value_factor(a, bundle.kv_head);
    u8 *own_cache_row = has_fresh ? cache.row(Role(warp % 2), position) : nullptr;
    HeadConstants constants(a, position);
    if (!is_cached(a)) pdl_wait();
    make_heads(shared, a, bundle, constants, own_cache_row, has_fresh);
    __syncthreads();

    const Query query(shared.queries[min(lane / 4, bundle.count - 1)]);
    for (int own = warp; own < work.n_own + has_fresh; own += WARPS) {
        bool fresh = own == work.n_own;
        int first = work.first_position(own), pitch = fresh ? 0 : PITCH;
        cp_async_wait<SLOTS - 1>();
        __syncwarp();
        uint2 weights = softmax.weigh(fresh ? shared.fresh[KEY] : ring[slot], pitch, query, scoring,
                                      fresh ? 0 : work.begin - first, fresh ? 1 : work.end - first);
        __syncwarp();
        refill();
        cp_async_wait<SLOTS - 1>();
        __syncwarp();
        softmax.add(fresh ? shared.fresh[VALUE] : ring[slot], pitch, weights);
        __syncwarp();
        refill();
    }
    softmax.write(shared.warps[warp].partials);
    __syncthreads();
    merge_and_write(shared, a, bundle, work.n_splits, answer_factor);
}
