/* attention_hopper: attention_prefill for sm_90a, with wgmma and warp specialisation as in
 * FlashAttention-3. The producer gathers pages with cp.async rather than TMA.
 *
 * Layout   Tiles in shared memory have the 128-byte swizzle. The pipeline carries K0, K1, V0, K2,
 *          V1 and so on: a consumer issues Q K^T for the next tile and then P V for the previous
 *          one, which runs during the next tile's softmax.
 * Bound    The tensor cores, whose full rate only wgmma reaches.
 * Block    Three warpgroups. The producer loads tiles of keys and values, and converts FP8 to the
 *          activation type. Two consumers take 64 query rows each, and alternate on the tensor
 *          cores (ping-pong), so that one's softmax overlaps the other's GEMMs. With at most 64
 *          rows, as in deterministic decoding, the first works alone. prefill.cuh has the grid.
 * Defines  Those of prefill.cuh, with M_TILES = 1 and BLOCK_M = 128; STAGES, at least 3.
 * Check    The CPU back end's attention. */
#include "backend/cuda/attention/prefill.cuh"
#include "backend/cuda/runtime/hopper.cuh"

constexpr int WARPGROUP = 128, CONSUMER_THREADS = 2 * WARPGROUP; /* in threads */
/* Registers per thread. The block starts with 168, and 72 + 2 * 216 = 3 * 168. */
constexpr int PRODUCER_REGISTERS = 72, CONSUMER_REGISTERS = 216;

struct Shared {
    u8 queries[BLOCK_M * HEAD_SIZE * 2], stages[STAGES][BLOCK_N * HEAD_SIZE * 2];
    MBarrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

/* ---- Producer -------------------------------------------------------------------------------- */

/* The threads that load a tile of 16 rows together. They are few, since each looks up its page. */
constexpr int LOADERS = HEAD_SIZE <= 128 ? 32 : HEAD_SIZE / 4;

template <class F> INLINE void for_own_tiles(F visit)
{
#pragma unroll 1
    for (u32 row = threadIdx.x / LOADERS * 16; row < BLOCK_N; row += WARPGROUP / LOADERS * 16)
        visit(row);
}

/* Where 16 rows of a stage are copied to. A 16-byte chunk of FP8 goes to one of the two chunks that
 * it will fill once converted, chosen so that 8 neighbouring threads reach all the banks. */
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

/* Converts a stage from FP8 in place. A thread converts only the chunks that it fetched itself, so
 * no barrier is needed. */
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
    /* FP8 takes one more iteration, since a tile is converted while the next one is in flight. */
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

/* ---- Consumers ------------------------------------------------------------------------------- */

INLINE int consumer_threads(const Rows &rows)
{
    return rows.count > BLOCK_M / 2 ? CONSUMER_THREADS : WARPGROUP;
}

/* A consumer warpgroup. */
struct Consumer {
    Shared &shared;
    int group, threads; /* which consumer this is; the threads of all active consumers */
    PipelineState<STAGES> pipeline;
    OnlineSoftmax softmax;
    uint4 p_fragment[BLOCK_N / 16];

    INLINE Consumer(Shared &shared, int group, int threads)
        : shared(shared), group(group), threads(threads)
    {
    }

    /* Ping-pong: a consumer waits at its own named barrier before it issues wgmma, and then arrives
     * at the other's. */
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

    /* Waits until at most PENDING wgmma groups are in flight. That completes the group that read
     * `stage`, which goes back to the producer. */
    template <int PENDING, int N> INLINE void wait_and_release(float (&results)[N][4], u32 stage)
    {
        wgmma_wait<PENDING>();
        wgmma_fence_operands(results);
        if (threadIdx.x % 32 == 0) shared.empty[stage].arrive();
    }

    INLINE void start_qk(u32 stage)
    {
        /* Hides that the query descriptors never change; otherwise each would be hoisted out of the
         * loop, and hold two registers throughout. */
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

    /* Rescales the accumulators and packs P for start_pv(). No wgmma may be in flight. */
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
    fence_proxy_async(); /* take_turn() is the barrier that must follow */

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
        /* Placed here, this spin loop also keeps ptxas from hoisting the next wgmma wait above the
         * softmax. */
        self.wait_for_stage();
        self.wait_and_release<0>(softmax.acc[0], values);
        self.prepare_pv();
    }

    u32 values = self.take_stage();
    self.take_turn(); /* also a barrier before finish() overwrites the queries */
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
