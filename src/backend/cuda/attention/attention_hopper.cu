/* attention_hopper: attention_prefill for sm_90a, as in FlashAttention-3.
 *
 * Bound    The tensor cores, whose full speed only a warpgroup's products reach.
 * Block    Three warpgroups. One gathers tiles of keys and values from their pages into a ring,
 *          widening FP8 on the way. Two attend, each for 64 rows. They take turns at the tensor
 *          cores, so that the softmax of one hides under the products of the other. With no more
 *          rows than 64, as in deterministic decoding, the first works alone.
 * Ring     Holds keys 0, keys 1, values 0, keys 2, values 1, ...: a turn starts the scores of the
 *          next tile and then the values of the last, which run while those scores are weighed.
 * Defines  Those of prefill.cuh, with one of TILES and 128 QUERIES; SLOTS, at least 3. */
#include "backend/cuda/attention/prefill.cuh"
#include "backend/cuda/runtime/hopper.cuh"

constexpr int GROUP = 128, ATTENDING = 2 * GROUP; /* threads */
/* The block starts with 168 registers for each thread, and these add up to as many. */
constexpr int GATHERING_REGISTERS = 72, ATTENDING_REGISTERS = 216;

struct Shared {
    u8 queries[QUERIES * HEAD_SIZE * 2], ring[SLOTS][KEYS * HEAD_SIZE * 2];
    MBarrier filled[SLOTS], emptied[SLOTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

/* ---- Gathering ------------------------------------------------------------------------------- */

/* A team takes 16 rows at a time, so that few threads look up each page. */
constexpr int TEAM = HEAD_SIZE <= 128 ? 32 : HEAD_SIZE / 4;

template <class F> INLINE void each_own_strip(F visit)
{
#pragma unroll 1
    for (u32 row = threadIdx.x / TEAM * 16; row < KEYS; row += GROUP / TEAM * 16) visit(row);
}

/* Sixteen rows of a slot. A chunk of FP8 codes lands on one of the two chunks that it will become,
 * chosen so that 8 neighbouring threads reach all the banks. */
struct Landing {
    Swizzled<KEYS> tile;

    INLINE Landing(u8 *slot, u32 first_row) : tile{slot + first_row * 128}
    {
    }
    static INLINE bool on_second(u32 byte)
    {
        return byte & 64;
    }
    INLINE u8 *at(u32 row, u32 byte) const
    {
        return tile.at(row, FP8_CACHE ? 2 * byte + 16 * on_second(byte) : byte);
    }
};

template <int COLUMNS>
INLINE void fetch(u8 *slot, const Cache &cache, const Span &span, Role role, int key, int column)
{
    each_own_strip([&](u32 row) {
        cache.fetch<TEAM, false, COLUMNS>(Landing(slot, row), role, key + row, span.begin, span.end,
                                          threadIdx.x % TEAM, column);
    });
}

/* In place: a thread widens the chunks that it fetched itself, so it need wait for no other. */
template <int COLUMNS> INLINE void widen_slot(u8 *slot)
{
    each_own_strip([&](u32 first_row) {
        const Landing landing(slot, first_row);
        uint4 codes[COLUMNS / TEAM];
        each_chunk<TEAM, COLUMNS>(threadIdx.x % TEAM, [&](u32 row, u32 byte, u32 i) {
            codes[i / TEAM] = *reinterpret_cast<const uint4 *>(landing.at(row, byte));
        });
        each_chunk<TEAM, COLUMNS>(threadIdx.x % TEAM, [&](u32 row, u32 byte, u32 i) {
            uint2 low = {codes[i / TEAM].x, codes[i / TEAM].y};
            uint2 high = {codes[i / TEAM].z, codes[i / TEAM].w};
            bool second = Landing::on_second(byte);
            *reinterpret_cast<uint4 *>(landing.at(row, byte)) = widen_codes(second ? high : low);
            *reinterpret_cast<uint4 *>(landing.tile.at(row, 2 * byte + 16 * !second)) =
                widen_codes(second ? low : high);
        });
    });
}

INLINE void gather(Shared &shared, const Cache &cache, const Rows &rows, const Span &span)
{
    int count = 2 * divide_up(span.end - span.first, KEYS);
    auto role_of = [&](int n) { return n == 0 || (n % 2 && n < count - 1) ? KEY : VALUE; };
    auto is_slice = [&](int n) { return SLICES > 1 && role_of(n) == VALUE; };
    PipelineState<SLOTS> cursor;
    /* FP8 takes a round more, since a tile is widened while the next is on its way. */
    for (int n = 0, last_slot = 0; n < count + FP8_CACHE; n++) {
        if (n < count) {
            Role role = role_of(n);
            int key = span.first + (role == KEY ? n + 1 : n - 1) / 2 * KEYS;
            u8 *slot = shared.ring[cursor.slot];
            shared.emptied[cursor.slot].wait(cursor.parity ^ 1);
            if (is_slice(n))
                fetch<VALUE_COLUMNS>(slot, cache, span, role, key, rows.first_column);
            else
                fetch<HEAD_SIZE>(slot, cache, span, role, key, 0);
            if (!FP8_CACHE) shared.filled[cursor.slot].cp_async_arrive();
        }
        cp_async_commit();
        if (FP8_CACHE && n > 0) {
            cp_async_wait<1>();
            if (is_slice(n - 1))
                widen_slot<VALUE_COLUMNS>(shared.ring[last_slot]);
            else
                widen_slot<HEAD_SIZE>(shared.ring[last_slot]);
            fence_proxy_async();
            shared.filled[last_slot].arrive();
        }
        last_slot = cursor.slot;
        cursor.advance();
    }
    cp_async_wait<0>();
}

/* ---- Attending ------------------------------------------------------------------------------- */

INLINE int attending_threads(const Rows &rows)
{
    return rows.count > QUERIES / 2 ? ATTENDING : GROUP;
}

/* One of the two warpgroups. */
struct Attender {
    Shared &shared;
    int group, threads; /* of those that attend */
    PipelineState<SLOTS> cursor;
    Softmax softmax;
    uint4 weights[KEYS / 16];

    INLINE Attender(Shared &shared, int group, int threads)
        : shared(shared), group(group), threads(threads)
    {
    }

    INLINE void take_turn() const
    {
        named_barrier_sync(1 + group, threads);
    }
    INLINE void pass_turn() const
    {
        if (threads == ATTENDING) named_barrier_arrive(2 - group, ATTENDING);
    }

    INLINE void wait_for_slot() const
    {
        shared.filled[cursor.slot].wait(cursor.parity);
    }
    INLINE u32 take_slot()
    {
        u32 slot = cursor.slot;
        cursor.advance();
        return slot;
    }

    /* Waits for the products that read a slot, which PENDING groups follow, and gives it back. */
    template <int PENDING, int N> INLINE void collect(float (&results)[N][4], u32 slot)
    {
        wgmma_wait<PENDING>();
        wgmma_fence_operands(results);
        if (threadIdx.x % 32 == 0) shared.emptied[slot].arrive();
    }

    INLINE void start_scores(u32 slot)
    {
        /* Or the descriptors, which never change, would each keep two registers for good. */
        asm volatile("" : "+r"(group));
        const Swizzled<QUERIES> queries{shared.queries + 64 * 128 * group};
        const Swizzled<KEYS> keys{shared.ring[slot]};
        wgmma_fence_operands(softmax.scores[0]);
        wgmma_fence();
        wgmma_ss<ACTIVATION, KEYS, false>(softmax.scores[0], queries.descriptor(0, 0),
                                          keys.descriptor(0, 0));
#pragma unroll
        for (int column = 16; column < HEAD_SIZE; column += 16)
            wgmma_ss<ACTIVATION, KEYS, true>(softmax.scores[0], queries.descriptor(0, column),
                                             keys.descriptor(0, column));
        wgmma_commit();
    }

    INLINE void start_values(u32 slot)
    {
        constexpr int AT_ONCE = VALUE_COLUMNS < 128 ? VALUE_COLUMNS : 128;
        const Swizzled<KEYS> values{shared.ring[slot]};
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < KEYS; key += 16)
#pragma unroll
            for (int column = 0; column < VALUE_COLUMNS; column += AT_ONCE)
                wgmma_rs<ACTIVATION, AT_ONCE>(softmax.weighted[0] + column / 8, weights[key / 16],
                                              values.descriptor(key, column));
        wgmma_commit();
    }

    /* Only while no product is under way. */
    INLINE void take_weights()
    {
        softmax.fade_sums();
#pragma unroll
        for (int strip = 0; strip < KEYS / 16; strip++) weights[strip] = softmax.weights(0, strip);
        wgmma_fence_operands(softmax.weighted[0]);
        wgmma_fence_operands(weights);
    }
};

INLINE void attend(Shared &shared, const mr_attention_arguments &a, const Rows &rows,
                   const Span &span, int warp)
{
    const Swizzled<QUERIES> queries{shared.queries};
    int top = 16 * warp;
    fetch_queries(queries, a, rows, top);
    cp_async_commit();
    const Scoring scoring(a, rows.kv_head);
    Attender self(shared, warp / 4, attending_threads(rows));
    Softmax &softmax = self.softmax;
    auto weigh = [&](int key) {
        softmax.cap(scoring);
        if (span.needs_mask(key)) softmax.mask(rows, top, key);
        softmax.weigh(scoring.factor);
        wgmma_fence_operands(softmax.scores[0]);
    };
    if (self.group == 1) self.pass_turn();
    cp_async_wait<0>();
    fence_proxy_async(); /* taking a turn is the barrier */

    self.wait_for_slot();
    u32 keys = self.take_slot();
    self.take_turn();
    self.start_scores(keys);
    self.pass_turn();
    self.collect<0>(softmax.scores[0], keys);
    weigh(span.first);
    self.take_weights();
    self.wait_for_slot();

#pragma unroll 1
    for (int key = span.first + KEYS; key < span.end; key += KEYS) {
        keys = self.take_slot();
        self.take_turn();
        self.start_scores(keys);
        self.wait_for_slot();
        u32 values = self.take_slot();
        self.start_values(values);
        self.pass_turn();
        self.collect<1>(softmax.scores[0], keys);
        weigh(key);
        /* Here, its loop also keeps ptxas from lifting the next wait above the softmax. */
        self.wait_for_slot();
        self.collect<0>(softmax.weighted[0], values);
        self.take_weights();
    }

    u32 values = self.take_slot();
    self.take_turn(); /* which also shows that the whole group has done with its queries */
    self.start_values(values);
    if (self.group == 0) self.pass_turn();
    self.collect<0>(softmax.weighted[0], values);
    softmax.finish(queries, a, rows, top, scoring.factor);
    store_results(queries, a, rows, top);
}

extern "C" __global__ void __launch_bounds__(GROUP + ATTENDING, 1)
    attention_hopper(const mr_attention_arguments a)
{
    extern __shared__ __align__(1024) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const Rows rows(a);
    if (threadIdx.x < SLOTS) {
        shared.filled[threadIdx.x].init(GROUP);
        shared.emptied[threadIdx.x].init(attending_threads(rows) / 32);
    }
    const Span span(rows);
    const Cache cache(a, rows.sequence, rows.kv_head);
    __syncthreads();
    pdl_wait();
    if (rows.count <= 0 || 32 * warp >= GROUP + attending_threads(rows)) return;

    if (warp < GROUP / 32) {
        setmaxnreg_dec<GATHERING_REGISTERS>();
        gather(shared, cache, rows, span);
    } else {
        setmaxnreg_inc<ATTENDING_REGISTERS>();
        attend(shared, a, rows, span, warp - GROUP / 32);
    }
}
