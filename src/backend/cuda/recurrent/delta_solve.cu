/* delta_solve: the parallel half of the chunked delta rule (delta_chunk.cuh). For each chunk it
 * computes all that does not depend on S: the convolution, the decays, P, and T by a triangular
 * solve.
 *
 * Layout   The output is a Chunk in scratch for each chunk and value head.
 * Bound    Memory and the convolution's arithmetic, about equally.
 * Block    (value head, chunk, sequence).
 * Defines  Those of delta.cuh; CHUNK_BYTES, the host's count of sizeof(Chunk).
 * Check    The CPU back end's delta operator. */
#include "backend/cuda/recurrent/delta_chunk.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS;

struct Shared {
    alignas(16) Keys q, k;
    alignas(16) float lower[CHUNK][CHUNK + 4]; /* diag(beta) (K K^T o D) */
    float log_decay[CHUNK], beta[CHUNK];       /* log_decay is G, in base 2 */
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

/* The causal convolution and SiLU of one head of q, k or v, and with L2NORM its normalisation. A
 * thread takes eight channels through a few consecutive tokens, so that each input is read little
 * more than once. It calls emit(token in the chunk, channel in the head, eight results). */
template <int SIZE, bool L2NORM, class Emit>
INLINE void convolve(const mr_delta_arguments &a, const Run &run, int head_column, Emit emit)
{
    constexpr int LANES = SIZE / 8, TOKENS = CHUNK * LANES / THREADS;
    int channel = threadIdx.x % LANES * 8, column = head_column + channel;
    int first = threadIdx.x / LANES * TOKENS, in_run = blockIdx.y * CHUNK + first;

    float weights[TAPS][8], x[TOKENS + TAPS - 1][8] = {};
#pragma unroll
    for (int i = 0; i < TAPS; i++) load8<F32>(weights[i], a.convolution, column * TAPS + 8 * i);
#pragma unroll
    for (int i = 0; i < TOKENS + TAPS - 1; i++) {
        int token = in_run + i - (TAPS - 1);
        if (i >= TAPS - 1 || token >= 0)
            load_inputs(x[i], a, run.input(min(token, run.count - 1)) + column);
        else if (run.from)
            load8<F32>(x[i], run.from, run.conv_state(token) + column);
    }
#pragma unroll
    for (int i = 0; i < TOKENS; i++) {
        float y[8] = {}, squares = 0;
#pragma unroll
        for (int c = 0; c < 8; c++) {
#pragma unroll
            for (int tap = 0, w = c * TAPS; tap < TAPS; tap++, w++)
                y[c] += weights[w / 8][w % 8] * x[i + tap][c];
            y[c] = in_run + i < run.count ? activate<SILU>(y[c]) : 0;
            squares += y[c] * y[c];
        }
        if (L2NORM) {
            float scale = rsqrtf(warp_reduce<1, LANES / 2>(squares, Sum()) + L2NORM_EPSILON);
#pragma unroll
            for (float &value : y) value *= scale;
        }
        emit(first + i, channel, pairs_of<ACTIVATION>(y));
    }
}

INLINE void store_pairs(u16 *to, uint4 pairs)
{
    *reinterpret_cast<uint4 *>(to) = pairs;
}

/* Computes the gates, and G as a prefix sum. One warp calls this, with two tokens to a lane. */
INLINE void sum_decays(Shared &shared, ChunkFactors &out, const mr_delta_arguments &a,
                       const Run &run, int head)
{
    int lane = threadIdx.x, first = blockIdx.y * CHUNK + 2 * lane;
    Gates tokens[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (first + i < run.count)
            tokens[i] = {load<ACTIVATION>(a.input, run.input(first + i) + A_COLUMN + head),
                         load<ACTIVATION>(a.input, run.input(first + i) + B_COLUMN + head),
                         a.decay[head], a.a_bias[head]};

    float sum = tokens[0].log_decay + tokens[1].log_decay;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane >= distance) sum += earlier;
    }
    float last = __shfl_sync(ALL_LANES, sum, 31), before = __shfl_up_sync(ALL_LANES, sum, 1);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float log_decay = i ? sum : (lane ? before : 0) + tokens[0].log_decay;
        shared.log_decay[2 * lane + i] = log_decay;
        shared.beta[2 * lane + i] = tokens[i].beta;
        out.decay_in[2 * lane + i] = fast_exp2(log_decay);
        out.decay_out[2 * lane + i] = fast_exp2(last - log_decay);
    }
}

/* Computes tile (i, j) of P and of shared.lower. */
INLINE void compute_score_tile(Shared &shared, LowerTriangle &p, int i, int j)
{
    Acc with_q, with_k;
#pragma unroll
    for (int key_tile = 0; key_tile < KEY_TILES; key_tile++) {
        uint4 keys = load_tile(shared.k, j, key_tile);
        with_q.add_mma(load_tile(shared.q, i, key_tile), keys);
        with_k.add_mma(load_tile(shared.k, i, key_tile), keys);
    }
#pragma unroll
    for (int e = 0; e < 8; e++) {
        int row = 16 * i + Acc::row(e), column = 16 * j + Acc::column(e);
        float decay =
            column <= row ? fast_exp2(shared.log_decay[row] - shared.log_decay[column]) : 0;
        shared.lower[row][column] = shared.beta[row] * with_k[e] * decay;
        with_q[e] *= decay;
        if (e % 2) *reinterpret_cast<u32 *>(p.at(row, column - 1)) = with_q.pair_at(e - 1);
    }
}

/* Computes one row of T: solves t (I + L) = that row of I by back substitution in f32, where L is
 * the strictly lower part of shared.lower. A thread keeps its whole row in registers, and all lanes
 * read the same element of L at a time, as a broadcast. */
INLINE void invert_row(LowerTriangle &out, const Shared &shared, int row)
{
    float t[CHUNK];
#pragma unroll
    for (int j = 0; j < CHUNK; j++) t[j] = j == row;
#pragma unroll
    for (int i = CHUNK - 1; i > 0; i--)
#pragma unroll
        for (int j = 0; j < i; j += 4) {
            float4 four = *reinterpret_cast<const float4 *>(&shared.lower[i][j]);
            float lower[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int c = 0; c < 4; c++)
                if (j + c < i) t[j + c] -= t[i] * lower[c];
        }
#pragma unroll
    for (int j = 0; j < CHUNK; j += 8) {
        float scaled[8];
#pragma unroll
        for (int c = 0; c < 8; c++) scaled[c] = t[j + c] * shared.beta[j + c];
        if (j / 16 <= row / 16) store_pairs(out.at(row, j), pairs_of<ACTIVATION>(scaled));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) delta_solve(const mr_delta_arguments a)
{
    extern __shared__ __align__(16) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    int head = blockIdx.x, warp = threadIdx.x / 32;
    Run run(a, a.first + blockIdx.z);
    if (blockIdx.y * CHUNK >= run.count) return;
    Chunk &chunk = first_chunk(a, run, head)[blockIdx.y * VALUE_HEADS];
    pdl_wait();

    if (warp == 0) sum_decays(shared, chunk.factors, a, run, head);
#pragma unroll 1
    for (int is_key = 0; is_key < 2; is_key++) {
        Keys &in_shared = is_key ? shared.k : shared.q,
             &in_global = is_key ? chunk.factors.k : chunk.factors.q;
        convolve<KEY_SIZE, true>(a, run, is_key * K_COLUMN + head / GQA_GROUP * KEY_SIZE,
                                 [&](int token, int channel, uint4 pairs) {
                                     store_pairs(&in_shared[token][channel], pairs);
                                     store_pairs(&in_global[token][channel], pairs);
                                 });
    }
    convolve<VALUE_SIZE, false>(a, run, V_COLUMN + head * VALUE_SIZE,
                                [&](int token, int channel, uint4 pairs) {
                                    store_pairs(&chunk.v[channel / 16][token][channel % 16], pairs);
                                });
    __syncthreads();

#pragma unroll 1
    for (int tile = warp; tile < LOWER_TILES; tile += WARPS) {
        int i = 0, j = tile;
        while (j > i) j -= ++i;
        compute_score_tile(shared, chunk.factors.p, i, j);
    }
    __syncthreads();
    if (threadIdx.x < CHUNK) invert_row(chunk.factors.t, shared, threadIdx.x);
}
