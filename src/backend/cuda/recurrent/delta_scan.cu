/* delta_scan: the serial half of the chunked delta rule, and of Mamba-2 (delta_chunk.cuh). It takes
 * the state through a run's chunks in order, and writes their outputs.
 *
 * Bound    Latency: the time that one warp needs for a chunk, since each depends on the last.
 * Block    (WARPS slices of 16 value columns, value head, sequence). Its warps share only the
 *          chunks, which arrive through a cp.async pipeline.
 * Warp     Keeps 16 columns of S in f32 registers throughout. It works on the transposes of S and
 *          N, because the accumulators of one MMA then have the layout of an operand of the next.
 * Defines  Those of delta.cuh; CHUNK_BYTES; WARPS; STAGES, the chunks in shared memory.
 * Check    The CPU back end's delta and Mamba operators. */
#include "backend/cuda/recurrent/delta_chunk.cuh"

constexpr int THREADS = 32 * WARPS;

struct Stage {
    ChunkFactors factors;
    ValueSlice v[WARPS];
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES, "the host asks for too little memory");

template <class T> INLINE void copy_struct(T &to, const void *from)
{
#pragma unroll
    for (int pass = 0; pass < divide_up(sizeof(T), 16 * THREADS); pass++) {
        u32 at = 16 * (pass * THREADS + threadIdx.x);
        if (at < sizeof(T))
            cp_async(reinterpret_cast<u8 *>(&to) + at, static_cast<const u8 *>(from) + at);
    }
}

INLINE void fetch_chunk(Stage &stage, const Chunk &chunk, int head)
{
#if MAMBA
    copy_struct<GroupFactors>(stage.factors, &chunk.groups[head / GQA_GROUP]);
    copy_struct<HeadFactors>(stage.factors, &chunk.heads[head].factors);
    copy_struct(stage.v, &chunk.heads[head].v[blockIdx.x * WARPS]);
#else
    copy_struct(stage.factors, &chunk.factors);
    copy_struct(stage.v, &chunk.v[blockIdx.x * WARPS]);
#endif
}

struct Scan {
    Acc state[KEY_TILES];     /* S^T */
    uint4 rounded[KEY_TILES]; /* S^T at the start of the chunk, in 16 bits */
    Acc v_new[TOKEN_TILES];   /* N^T */

#if MAMBA
    using Output = float;

    INLINE void compute_v_new(const ChunkFactors &, const ValueSlice &v)
    {
#pragma unroll
        for (int j = 0; j < KEY_TILES; j++) rounded[j] = state[j].to_fragment();
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; j++) {
            uint4 values = load_tile<true>(v, j, 0);
            u32 words[] = {values.x, values.y, values.z, values.w};
#pragma unroll
            for (int e = 0; e < 8; e++)
                v_new[j][e] = widen<ACTIVATION>(words[e / 2] >> e % 2 * 16 & 0xFFFF);
        }
    }

    static INLINE void store_two(Output *to, Acc &tile, int e)
    {
        *reinterpret_cast<float2 *>(to) = {tile[e], tile[e + 1]};
    }
#else
    using Output = u16;

    INLINE void compute_v_new(const ChunkFactors &chunk, const ValueSlice &v)
    {
        Acc predicted[TOKEN_TILES];
#pragma unroll
        for (int j = 0; j < KEY_TILES; j++) {
            rounded[j] = state[j].to_fragment();
#pragma unroll
            for (int i = 0; i < TOKEN_TILES; i++)
                predicted[i].add_mma(rounded[j], load_tile(chunk.k, i, j));
        }
#pragma unroll
        for (Acc &tile : v_new) tile = {};
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; j++) {
            uint4 values = load_tile<true>(v, j, 0);
            u32 words[] = {values.x, values.y, values.z, values.w};
#pragma unroll
            for (int e = 0; e < 8; e++)
                predicted[j][e] = widen<ACTIVATION>(words[e / 2] >> e % 2 * 16 & 0xFFFF) -
                                  chunk.decay_in[16 * j + Acc::column(e)] * predicted[j][e];
            uint4 residual = predicted[j].to_fragment();
#pragma unroll
            for (int i = j; i < TOKEN_TILES; i++)
                v_new[i].add_mma(residual, chunk.t.load_tile(i, j));
        }
    }

    static INLINE void store_two(Output *to, Acc &tile, int e)
    {
        *reinterpret_cast<u32 *>(to) = tile.pair_at(e);
    }
#endif

    INLINE void write_outputs(Output *to, int n_tokens, const ChunkFactors &chunk)
    {
        Acc outputs[TOKEN_TILES];
#pragma unroll
        for (int j = 0; j < KEY_TILES; j++)
#pragma unroll
            for (int i = 0; i < TOKEN_TILES; i++)
                outputs[i].add_mma(load_tile(chunk.q, i, j), rounded[j]);
#pragma unroll
        for (int i = 0; i < TOKEN_TILES; i++) {
#pragma unroll
            for (int e = 0; e < 8; e++) outputs[i][e] *= chunk.decay_in[16 * i + Acc::row(e)];
#pragma unroll
            for (int j = 0; j <= i; j++)
                outputs[i].add_mma(chunk.p.load_tile(i, j), v_new[j].to_fragment());
        }
#pragma unroll
        for (int i = 0; i < TOKEN_TILES; i++)
#pragma unroll
            for (int e = 0; e < 8; e += 2) {
                int token = 16 * i + Acc::row(e);
                if (token < n_tokens)
                    store_two(to + token * OUTPUT_PITCH + Acc::column(e), outputs[i], e);
            }
    }

    INLINE void update_state(const ChunkFactors &chunk)
    {
        float decay = chunk.decay_in[CHUNK - 1];
#pragma unroll
        for (int e = 0; e < 8 * KEY_TILES; e++) state[e / 8][e % 8] *= decay;
#pragma unroll
        for (int i = 0; i < TOKEN_TILES; i++) {
#pragma unroll
            for (int e = 0; e < 8; e++) v_new[i][e] *= chunk.decay_out[16 * i + Acc::column(e)];
            uint4 decayed = v_new[i].to_fragment();
#pragma unroll
            for (int j = 0; j < KEY_TILES; j++)
                state[j].add_mma(decayed, load_tile<true>(chunk.k, i, j));
        }
    }
};

/* Writes the new conv state, shared among the sequence's blocks. The kernel before cannot do that,
 * since its other blocks are still reading the old one. */
INLINE void share_conv_state(const mr_delta_arguments &a, const Run &run)
{
    int first = (blockIdx.y * gridDim.x + blockIdx.x) * THREADS + threadIdx.x;
    for (int column = first; column < CHANNELS; column += gridDim.y * gridDim.x * THREADS)
        store_conv_state(a, run, column);
}

/* Brings a warp's columns of S^T up to date with the tokens in the head's log. */
INLINE void replay(Acc (&state)[KEY_TILES], const Run &run, int head, int first_column)
{
    const Log &log = Log::of(run.from, head);
#pragma unroll 1
    for (u32 i = 0; i < run.count_entries(log.bases[first_column / 16], head); i++)
#pragma unroll
        for (int e = 0; e < 8 * KEY_TILES; e++)
            state[e / 8][e % 8] = log.decays[i] * state[e / 8][e % 8] +
                                  log.entries[i].k[e / 8 * 16 + Acc::column(e % 8)] *
                                      log.entries[i].u[first_column + Acc::row(e % 8)];
}

extern "C" __global__ void __launch_bounds__(THREADS) delta_scan(const mr_delta_arguments a)
{
    extern __shared__ __align__(16) u8 memory[];
    Stage *stages = reinterpret_cast<Stage *>(memory);
    int head = blockIdx.y, warp = threadIdx.x / 32, column = 16 * (blockIdx.x * WARPS + warp);
    Run run(a, a.first + blockIdx.z);
    const Chunk *chunks = first_chunk(a, run, head);
    auto fetch = [&](int c) {
        if (c * CHUNK < run.count)
            fetch_chunk(stages[c % STAGES], chunks[size_t(c) * CHUNK_STRIDE], head);
        cp_async_commit();
    };
    auto element = [&](int e) {
        return matrix_element(head, e / 8 * 16 + Acc::column(e % 8), column + Acc::row(e % 8));
    };

    Scan scan;
#pragma unroll
    for (int e = 0; e < 8 * KEY_TILES; e++)
        scan.state[e / 8][e % 8] = run.from ? run.from[element(e)] : 0;
    if (run.from) replay(scan.state, run, head, column);
    pdl_wait();
#pragma unroll 1
    for (int c = 0; c < STAGES - 1; c++) fetch(c);
    share_conv_state(a, run);

#pragma unroll 1
    for (int c = 0; c * CHUNK < run.count; c++) {
        cp_async_wait<STAGES - 2>();
        __syncthreads(); /* this chunk has arrived, and all warps have finished with the last */
        fetch(c + STAGES - 1);
        const Stage &stage = stages[c % STAGES];
        size_t row = size_t(run.first_token + c * CHUNK) * OUTPUT_PITCH;
        scan.compute_v_new(stage.factors, stage.v[warp]);
        scan.write_outputs(static_cast<Scan::Output *>(a.output) + row + head * VALUE_SIZE + column,
                           run.count - c * CHUNK, stage.factors);
        scan.update_state(stage.factors);
    }
#pragma unroll
    for (int e = 0; e < 8 * KEY_TILES; e++) run.to[element(e)] = scan.state[e / 8][e % 8];
    if (threadIdx.x % 32 == 0) Log::of(run.to, head).bases[column / 16] = run.start + run.count;
}
