/* attention_verify: paged attention for the short runs of a round of speculation, by split-KV. It
 * reads a sequence's KV once for all of a run's tokens. cache_write has stored the run's keys and
 * values and applied RoPE to its queries, and attention_merge turns the partials into the output.
 *
 * Layout   A row is one query head of one token, and the heads of a GQA group are consecutive rows.
 * Bound    Memory at long contexts, latency at short ones. Positions before the run are fetched
 *          before the PDL wait.
 * Block    (BLOCK_ROWS rows of one KV head, sequence, split). Where a run has more rows,
 *          neighbouring blocks share the KV through L2. Each block finds its own range from the
 *          sequence's length, so one CUDA graph serves every length.
 * Warp     Has WARP_ROWS rows. A team of TEAM_WARPS warps thus covers the block's rows, and shares
 *          a cp.async pipeline that carries every TEAMS-th tile of 16 tokens.
 * Defines  Those of decode.cuh, with STAGES at least 2; TEAMS; TEAM_WARPS; WARP_ROWS, 8 or 16.
 * Check    The CPU back end's attention. */
#include "backend/cuda/attention/decode.cuh"
#include "backend/cuda/attention/verify.cuh"

constexpr int THREADS = 32 * TEAMS * TEAM_WARPS, BLOCK_ROWS = TEAM_WARPS * WARP_ROWS;
constexpr int ROW_TILES = WARP_ROWS / 8;

union Shared {
    struct {
        alignas(16) Stage stages[TEAMS][STAGES];
        alignas(16) u16 queries[BLOCK_ROWS][HEAD_SIZE + 8];
    } in;
    Partial partials[TEAMS][TEAM_WARPS][WARP_ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

/* This block's rows: `count` of them from `first`, among those of its KV head. A row past them
 * stands for the last. */
struct Rows {
    int kv_head, first, count;

    INLINE explicit Rows(const mr_attention_arguments &a)
    {
        u32 total = a.run_tokens * GQA_GROUP, blocks = gridDim.x / KV_HEADS;
        kv_head = blockIdx.x / blocks, first = blockIdx.x % blocks * BLOCK_ROWS;
        count = min(BLOCK_ROWS, int(total) - first);
    }
    /* Counted from the run's first. */
    INLINE int token(int row) const
    {
        return u32(first + min(row, count - 1)) / GQA_GROUP;
    }
    INLINE int head(int row) const
    {
        return kv_head * GQA_GROUP + u32(first + min(row, count - 1)) % GQA_GROUP;
    }
};

/* With plain loads, since a wait for cp.async would also wait for the whole pipeline. */
INLINE void load_queries(Shared &shared, const mr_attention_arguments &a, const Run &run,
                         const Rows &rows)
{
    constexpr int ROW_CHUNKS = HEAD_SIZE / 8, CHUNKS = BLOCK_ROWS * ROW_CHUNKS;
    constexpr int PASSES = divide_up(CHUNKS, THREADS);
    uint4 chunks[PASSES];
#pragma unroll
    for (int pass = 0; pass < 2 * PASSES; pass++) { /* all loads first, then the stores */
        u32 i = pass % PASSES * THREADS + threadIdx.x;
        u32 row = i / ROW_CHUNKS, column = i % ROW_CHUNKS * 8;
        u32 head = (run.first_token + rows.token(row)) * HEADS + rows.head(row);
        if (pass < PASSES)
            chunks[pass] =
                *reinterpret_cast<const uint4 *>(a.rotated_queries + head * HEAD_SIZE + column);
        else if (CHUNKS % THREADS == 0 || i < CHUNKS)
            *reinterpret_cast<uint4 *>(&shared.in.queries[row][column]) = chunks[pass - PASSES];
    }
}

/* Merges the teams' partials for four columns of a row into the block's, in global memory. */
INLINE void store_partial(const Shared &shared, const mr_attention_arguments &a, const Run &run,
                          const Rows &rows, u32 row, u32 vec)
{
    Partial4 parts[TEAMS];
#pragma unroll
    for (int team = 0; team < TEAMS; team++)
        parts[team] = Partial4::of(shared.partials[team][row / WARP_ROWS][row % WARP_ROWS], vec);
    Partial4 total = TEAMS == 1 ? parts[0] : Partial4{};
    if (TEAMS > 1) total.merge(parts);
    Partial &to = partials_of(a, run.first_token + rows.token(row), rows.head(row))[blockIdx.z];
    reinterpret_cast<float4 *>(to.acc)[vec] = total.acc;
    if (vec == 0) to.row_max = total.row_max, to.row_sum = total.row_sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attention_verify(const mr_attention_arguments a)
{
    extern __shared__ __align__(128) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    int team = warp % TEAMS, member = warp / TEAMS, row0 = member * WARP_ROWS;
    if (a.in_model_step) pdl_launch_dependents();
    const Run run(a, blockIdx.y);
    const Rows rows(a);
    const PagedKv cache(a, blockIdx.y, rows.kv_head);
    const KvSplit split = run.split(a);
    if (blockIdx.z >= split.n_splits) return;

    KvPipeline<TEAMS, 32 * TEAM_WARPS> pipeline{cache, split, shared.in.stages[team], team,
                                                32 * member + lane};
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++) {
        int own = pipeline.next_tile();
        if (own < split.n_own_tiles && split.first_position(own) + 16 > run.start) pdl_wait();
        pipeline.fetch_next();
    }
    const Scaling scaling(a, rows.kv_head);
    OnlineSoftmax<ROW_TILES> softmax;
    if (SINKS && blockIdx.z == 0 && team == 0)
        softmax.start_with_sinks([&](int row) { return a.sinks[rows.head(row0 + row)]; });
    pdl_wait();
    load_queries(shared, a, run, rows);
    __syncthreads();

    Query queries[ROW_TILES];
    int positions[2 * ROW_TILES];
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++) {
        if (i < ROW_TILES) queries[i].load(shared.in.queries[row0 + 8 * i + lane / 4]);
        positions[i] = run.start + rows.token(row0 + softmax.row(i));
    }
    /* Waits for a stage, and refills the one before it, which the whole team has now left. */
    auto next_stage = [&] {
        cp_async_wait<STAGES - 2>();
        if (TEAM_WARPS > 1)
            __syncthreads();
        else
            __syncwarp();
        pipeline.fetch_next();
        return pipeline.stages[pipeline.stage];
    };
    /* Every team takes as many turns as the first, since they share the barrier. */
#pragma unroll 1
    for (int own = team; own - team < split.n_own_tiles; own += TEAMS) {
        bool works = own < split.n_own_tiles && row0 < rows.count;
        int first = split.first_position(own);
        auto sees = [&](int i, int key) {
            return first + key >= first_seen(positions[i]) &&
                   first + key < end_of_seen(positions[i], run.length);
        };
        const u8 *keys = next_stage();
        if (works) softmax.update(keys, PITCH, queries, scaling, sees);
        const u8 *values = next_stage();
        if (works) softmax.accumulate(values, PITCH);
    }
    __syncthreads();
    if (row0 < rows.count) softmax.write(shared.partials[team][member]);
    __syncthreads();
    /* Past the end it repeats the last store, so that no branch keeps the four from overlapping. */
    for (u32 base = threadIdx.x, count = rows.count * HEAD_VECS; base < count; base += 4 * THREADS)
#pragma unroll
        for (int j = 0; j < 4; j++) {
            u32 i = min(base + j * THREADS, count - 1);
            store_partial(shared, a, run, rows, i / HEAD_VECS, i % HEAD_VECS);
        }
}
