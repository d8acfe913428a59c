/* delta_scan: takes a state through a run's chunks in order. See delta_chunk.cuh.
 *
 * Bound    The time that one warp needs for a chunk, since each waits for the last.
 * Block    (strips of 16 columns, value head, sequence). Its warps share only the chunks, which
 *          arrive ahead of their use.
 * Warp     Keeps a strip of S in f32 registers throughout. It works on the transposes of S and N,
 *          because the sums of one product are then laid out as an operand of the next.
 * Defines  Those of delta.cuh; CHUNK_BYTES; WARPS; STAGES, the chunks in shared memory. */
#include "backend/cuda/recurrent/delta_chunk.cuh"

constexpr int THREADS = 32 * WARPS;

struct Stage {
    ChunkFactors factors;
    Strip v[WARPS];
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES, "the host's plan must cover this");

template <class T> INLINE void copy_whole(T &to, const void *from)
{
#pragma unroll
    for (int pass = 0; pass < divide_up(sizeof(T), 16 * THREADS); pass++) {
        u32 at = 16 * (pass * THREADS + threadIdx.x);
        if (at < sizeof(T))
            cp_async(reinterpret_cast<u8 *>(&to) + at, static_cast<const u8 *>(from) + at);
    }
}

struct Scan {
    Sums state[KEY_TILES];    /* S^T */
    uint4 rounded[KEY_TILES]; /* the same, at the start of the chunk */
    Sums news[TOKEN_TILES];   /* N^T */

    INLINE void find_news(const ChunkFactors &chunk, const Strip &v)
    {
        Sums recalled[TOKEN_TILES];
#pragma unroll
        for (int j = 0; j < KEY_TILES; j++) {
            rounded[j] = state[j].narrowed();
#pragma unroll
            for (int i = 0; i < TOKEN_TILES; i++)
                recalled[i].add_product(rounded[j], load_tile(chunk.k, i, j));
        }
#pragma unroll
        for (Sums &tile : news) tile = {};
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; j++) {
            uint4 values = load_tile<true>(v, j, 0);
            u32 words[] = {values.x, values.y, values.z, values.w};
#pragma unroll
            for (int e = 0; e < 8; e++)
                recalled[j][e] = widen<ACTIVATION>(words[e / 2] >> e % 2 * 16 & 0xFFFF) -
                                 chunk.kept_before[16 * j + Sums::column(e)] * recalled[j][e];
            uint4 missing = recalled[j].narrowed();
#pragma unroll
            for (int i = j; i < TOKEN_TILES; i++)
                news[i].add_product(missing, chunk.t.load_tile(i, j));
        }
    }

    INLINE void write_outputs(u16 *to, int n_tokens, const ChunkFactors &chunk)
    {
        Sums outputs[TOKEN_TILES];
#pragma unroll
        for (int j = 0; j < KEY_TILES; j++)
#pragma unroll
            for (int i = 0; i < TOKEN_TILES; i++)
                outputs[i].add_product(load_tile(chunk.q, i, j), rounded[j]);
#pragma unroll
        for (int i = 0; i < TOKEN_TILES; i++) {
#pragma unroll
            for (int e = 0; e < 8; e++) outputs[i][e] *= chunk.kept_before[16 * i + Sums::row(e)];
#pragma unroll
            for (int j = 0; j <= i; j++)
                outputs[i].add_product(chunk.p.load_tile(i, j), news[j].narrowed());
        }
#pragma unroll
        for (int i = 0; i < TOKEN_TILES; i++)
#pragma unroll
            for (int e = 0; e < 8; e += 2) {
                int token = 16 * i + Sums::row(e);
                if (token < n_tokens)
                    *reinterpret_cast<u32 *>(to + token * OUTPUT_PITCH + Sums::column(e)) =
                        outputs[i].pair_at(e);
            }
    }

    INLINE void update_state(const ChunkFactors &chunk)
    {
        float kept = chunk.kept_before[CHUNK - 1];
#pragma unroll
        for (int e = 0; e < 8 * KEY_TILES; e++) state[e / 8][e % 8] *= kept;
#pragma unroll
        for (int i = 0; i < TOKEN_TILES; i++) {
#pragma unroll
            for (int e = 0; e < 8; e++) news[i][e] *= chunk.kept_after[16 * i + Sums::column(e)];
            uint4 faded = news[i].narrowed();
#pragma unroll
            for (int j = 0; j < KEY_TILES; j++)
                state[j].add_product(faded, load_tile<true>(chunk.k, i, j));
        }
    }
};

/* A sequence's blocks share this out. It could not be done while delta_solve read the old one. */
INLINE void store_history(const mr_delta_arguments &a, const Run &run)
{
    int first = (blockIdx.y * gridDim.x + blockIdx.x) * THREADS + threadIdx.x;
    for (int column = first; column < CHANNELS; column += gridDim.y * gridDim.x * THREADS)
#pragma unroll
        for (int back = 1; back < TAPS; back++) {
            int token = run.count - back, at = run.history(token) + column;
            run.to[at] = token >= 0 ? load<ACTIVATION>(a.input, run.input(token) + column)
                         : run.from ? run.from[at]
                                    : 0;
        }
}

extern "C" __global__ void __launch_bounds__(THREADS) delta_scan(const mr_delta_arguments a)
{
    extern __shared__ __align__(16) u8 memory[];
    Stage *stages = reinterpret_cast<Stage *>(memory);
    int head = blockIdx.y, warp = threadIdx.x / 32, column = 16 * (blockIdx.x * WARPS + warp);
    Run run(a, a.first + blockIdx.z);
    const Chunk *chunks = first_chunk(a, run, head);
    auto fetch = [&](int c) {
        if (c * CHUNK < run.count) {
            const Chunk &chunk = chunks[size_t(c) * VALUE_HEADS];
            copy_whole(stages[c % STAGES].factors, &chunk.factors);
            copy_whole(stages[c % STAGES].v, &chunk.v[blockIdx.x * WARPS]);
        }
        cp_async_commit();
    };
    auto element = [&](int e) {
        return matrix_element(head, e / 8 * 16 + Sums::column(e % 8), column + Sums::row(e % 8));
    };

    Scan scan;
#pragma unroll
    for (int e = 0; e < 8 * KEY_TILES; e++)
        scan.state[e / 8][e % 8] = run.from ? run.from[element(e)] : 0;
    pdl_wait();
#pragma unroll 1
    for (int c = 0; c < STAGES - 1; c++) fetch(c);
    store_history(a, run);

#pragma unroll 1
    for (int c = 0; c * CHUNK < run.count; c++) {
        cp_async_wait<STAGES - 2>();
        __syncthreads(); /* this chunk has arrived, and all warps have finished with the last */
        fetch(c + STAGES - 1);
        const Stage &stage = stages[c % STAGES];
        size_t row = size_t(run.first_token + c * CHUNK) * OUTPUT_PITCH;
        scan.find_news(stage.factors, stage.v[warp]);
        scan.write_outputs(a.output + row + head * VALUE_SIZE + column, run.count - c * CHUNK,
                           stage.factors);
        scan.update_state(stage.factors);
    }
#pragma unroll
    for (int e = 0; e < 8 * KEY_TILES; e++) run.to[element(e)] = scan.state[e / 8][e % 8];
}
