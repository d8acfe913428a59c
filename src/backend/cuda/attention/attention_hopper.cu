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

constexpr int WARPGROUP = 128, CONSUMER_THREADS = 2 * WARPGROUP; /* threads */
/* The block starts with 168 registers for each thread, and these add up to as many. */
constexpr int PRODUCER_REGISTERS = 72, CONSUMER_REGISTERS = 216;

struct Shared {
    u8 queries[BLOCK_M * HEAD_SIZE * 2], stages[STAGES][BLOCK_N * HEAD_SIZE * 2];
    MBarrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

/* ---- Gathering ------------------------------------------------------------------------------- */

/* A team takes 16 rows at a time, so that few threads look up each page. */
constexpr int LOADERS = HEAD_SIZE <= 128 ? 32 : HEAD_SIZE / 4;

template <class F> INLINE void for_own_tiles(F visit)
{
#pragma unroll 1
    for (u32 row = threadIdx.x / LOADERS * 16; row < BLOCK_N; row += WARPGROUP / LOADERS * 16)
        visit(row);
}

/* Sixteen rows of a slot. A chunk of FP8 codes lands on one of the two chunks that it will become,
 * chosen so that 8 neighbouring threads reach all the banks. */
struct StageRows {
    Swizzled<BLOCK_N> tile;

    INLINE StageRows(u8 *stage, u32 first_row) : tile{stage + first_row * 128}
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
INLINE void fetch(u8 *stage, const PagedKv &cache, const KeyRange &range, Role role, int key,
                  int column)
{
    for_own_tiles([&](u32 row) {
        cache.fetch<LOADERS, false, COLUMNS>(StageRows(stage, row), role, key + row, range.begin,
                                             range.end, threadIdx.x % LOADERS, column);
    });
}

/* In place: a thread widens the chunks that it fetched itself, so it need wait for no other. */
template <int COLUMNS> INLINE void widen_stage(u8 *stage)
{
    for_own_tiles([&](u32 first_row) {
        const StageRows to(stage, first_row);
        uint4 codes[COLUMNS / LOADERS];
        for_each_chunk<LOADERS, COLUMNS>(threadIdx.x % LOADERS, [&](u32 row, u32 byte, u32 i) {
            codes[i / LOADERS] = *reinterpret_cast<const uint4 *>(to.at(row, byte));
        });
        for_each_chunk<LOADERS, COLUMNS>(threadIdx.x % LOADERS, [&](u32 row, u32 byte, u32 i) {
            uint2 low = {codes[i / LOADERS].x, codes[i / LOADERS].y};
            uint2 high = {codes[i / LOADERS].z, codes[i / LOADERS].w};
            bool second = StageRows::on_second(byte);
            *reinterpret_cast<uint4 *>(to.at(row, byte)) = widen_codes(second ? high : low);
            *reinterpret_cast<uint4 *>(to.tile.at(row, 2 * byte + 16 * !second)) =
                widen_codes(second ? low : high);
        });
    });
}

INLINE void produce(Shared &shared, const PagedKv &cache, const Rows &rows, const KeyRange &range)
{
    int count = 2 * divide_up(range.end - range.first, BLOCK_N);
    auto role_of = [&](int n) { return n == 0 || (n % 2 && n < count - 1) ? KEY : VALUE; };
    auto is_slice = [&](int n) { return V_SLICES > 1 && role_of(n) == VALUE; };
    PipelineState<STAGES> pipeline;
    /* FP8 takes a round more, since a tile is widened while the next is on its way. */
    for (int n = 0, last_stage = 0; n < count + FP8_CACHE; n++) {
        if (n < count) {
            Role role = role_of(n);
            int key = range.first + (role == KEY ? n + 1 : n - 1) / 2 * BLOCK_N;
            u8 *stage = shared.stages[pipeline.slot];
            shared.empty[pipeline.slot].wait(pipeline.parity ^ 1);
            if (is_slice(n))
                fetch<VALUE_COLUMNS>(stage, cache, range, role, key, rows.first_column);
            else
                fetch<HEAD_SIZE>(stage, cache, range, role, key, 0);
            if (!FP8_CACHE) shared.full[pipeline.slot].cp_async_arrive();
        }
        cp_async_commit();
        if (FP8_CACHE && n > 0) {
            cp_async_wait<1>();
            if (is_slice(n - 1))
                widen_stage<VALUE_COLUMNS>(shared.stages[last_stage]);
            else
                widen_stage<HEAD_SIZE>(shared.stages[last_stage]);
            fence_proxy_async();
            shared.full[last_stage].arrive();
        }
        last_stage = pipeline.slot;
        pipeline.advance();
    }
    cp_async_wait<0>();
}

/* ---- Attending ------------------------------------------------------------------------------- */

INLINE int consumer_threads(const Rows &rows)
{
    return rows.count > BLOCK_M / 2 ? CONSUMER_THREADS : WARPGROUP;
}

/* One of the two warpgroups. */
struct Consumer {
    Shared &shared;
    int group, threads; /* of those that attend */
    PipelineState<STAGES> pipeline;
    OnlineSoftmax softmax;
    uint4 p_fragment[BLOCK_N / 16];

    INLINE Consumer(Shared &shared, int group, int threads)
        : shared(shared), group(group), threads(threads)
    {
    }

    INLINE void take_turn() const
    {
        named_barrier_sync(1 + group, threads);
    }
    INLINE void pass_turn() const
    {
        if (threads == CONSUMER_THREADS) named_barrier_arrive(2 - group, CONSUMER_THREADS);
    }

    INLINE void wait_for_stage() const
    {
        shared.full[pipeline.slot].wait(pipeline.parity);
    }
    INLINE u32 take_stage()
    {
        u32 stage = pipeline.slot;
        pipeline.advance();
        return stage;
    }

    /* Waits for the products that read a slot, which PENDING groups follow, and gives it back. */
    template <int PENDING, int N> INLINE void wait_and_release(float (&results)[N][4], u32 stage)
    {
        wgmma_wait<PENDING>();
        wgmma_fence_operands(results);
        if (threadIdx.x % 32 == 0) shared.empty[stage].arrive();
    }

    INLINE void start_qk(u32 stage)
    {
        /* Or the descriptors, which never change, would each keep two registers for good. */
        asm volatile("" : "+r"(group));
        const Swizzled<BLOCK_M> queries{shared.queries + 64 * 128 * group};
        const Swizzled<BLOCK_N> keys{shared.stages[stage]};
        wgmma_fence_operands(softmax.scores[0]);
        wgmma_fence();
        wgmma_ss<ACTIVATION, BLOCK_N, false>(softmax.scores[0], queries.descriptor(0, 0),
                                             keys.descriptor(0, 0));
#pragma unroll
        for (int column = 16; column < HEAD_SIZE; column += 16)
            wgmma_ss<ACTIVATION, BLOCK_N, true>(softmax.scores[0], queries.descriptor(0, column),
                                                keys.descriptor(0, column));
        wgmma_commit();
    }

    INLINE void start_pv(u32 stage)
    {
        constexpr int WGMMA_N = VALUE_COLUMNS < 128 ? VALUE_COLUMNS : 128;
        const Swizzled<BLOCK_N> values{shared.stages[stage]};
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < BLOCK_N; key += 16)
#pragma unroll
            for (int column = 0; column < VALUE_COLUMNS; column += WGMMA_N)
                wgmma_rs<ACTIVATION, WGMMA_N>(softmax.acc[0] + column / 8, p_fragment[key / 16],
                                              values.descriptor(key, column));
        wgmma_commit();
    }

    /* Only while no product is under way. */
    INLINE void prepare_pv()
    {
        softmax.rescale_acc();
#pragma unroll
        for (int k = 0; k < BLOCK_N / 16; k++) p_fragment[k] = softmax.p_fragment(0, k);
        wgmma_fence_operands(softmax.acc[0]);
        wgmma_fence_operands(p_fragment);
    }
};

INLINE void consume(Shared &shared, const mr_attention_arguments &a, const Rows &rows,
                    const KeyRange &range, int warp)
{
    const Swizzled<BLOCK_M> queries{shared.queries};
    int row0 = 16 * warp;
    fetch_queries(queries, a, rows, row0);
    cp_async_commit();
    const Scaling scaling(a, rows.kv_head);
    Consumer self(shared, warp / 4, consumer_threads(rows));
    OnlineSoftmax &softmax = self.softmax;
    auto update = [&](int key) {
        softmax.cap(scaling);
        if (range.needs_mask(key)) softmax.mask(rows, row0, key);
        softmax.update(scaling.factor);
        wgmma_fence_operands(softmax.scores[0]);
    };
    if (self.group == 1) self.pass_turn();
    cp_async_wait<0>();
    fence_proxy_async(); /* taking a turn is the barrier */

    self.wait_for_stage();
    u32 keys = self.take_stage();
    self.take_turn();
    self.start_qk(keys);
    self.pass_turn();
    self.wait_and_release<0>(softmax.scores[0], keys);
    update(range.first);
    self.prepare_pv();
    self.wait_for_stage();

#pragma unroll 1
    for (int key = range.first + BLOCK_N; key < range.end; key += BLOCK_N) {
        keys = self.take_stage();
        self.take_turn();
        self.start_qk(keys);
        self.wait_for_stage();
        u32 values = self.take_stage();
        self.start_pv(values);
        self.pass_turn();
        self.wait_and_release<1>(softmax.scores[0], keys);
        update(key);
        /* Here, its loop also keeps ptxas from lifting the next wait above the softmax. */
        self.wait_for_stage();
        self.wait_and_release<0>(softmax.acc[0], values);
        self.prepare_pv();
    }

    u32 values = self.take_stage();
    self.take_turn(); /* which also shows that the whole group has done with its queries */
    self.start_pv(values);
    if (self.group == 0) self.pass_turn();
    self.wait_and_release<0>(softmax.acc[0], values);
    softmax.finish(queries, a, rows, row0, scaling.factor);
    store_results(queries, a, rows, row0);
}

extern "C" __global__ void __launch_bounds__(WARPGROUP + CONSUMER_THREADS, 1)
    attention_hopper(const mr_attention_arguments a)
{
    extern __shared__ __align__(1024) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const Rows rows(a);
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(WARPGROUP);
        shared.empty[threadIdx.x].init(consumer_threads(rows) / 32);
    }
    const KeyRange range(rows);
    const PagedKv cache(a, rows.sequence, rows.kv_head);
    __syncthreads();
    pdl_wait();
    if (rows.count <= 0 || 32 * warp >= WARPGROUP + consumer_threads(rows)) return;

    if (warp < WARPGROUP / 32) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        produce(shared, cache, rows, range);
    } else {
        setmaxnreg_inc<CONSUMER_REGISTERS>();
        consume(shared, a, rows, range, warp - WARPGROUP / 32);
    }
}
