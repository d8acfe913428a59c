/* delta_solve: the parallel half of the chunked delta rule (delta_chunk.cuh). For each chunk it
 * computes all that does not depend on S: the convolution, the decays, P, and T by a triangular
 * solve.
 *
 * Layout   The output is a Chunk in scratch for each chunk and value head.
 * Bound    Memory and the convolution's arithmetic, about equally.
 * Block    (value head, chunk, sequence).
 * Defines  Those of delta.cuh; CHUNK_BYTES, the host's count of sizeof(Chunk).
 * Check    The CPU back end's delta operator. */
#include "backend/cuda/recurrent/delta_inputs.cuh"

struct Shared {
    alignas(16) Keys q, k;
    alignas(16) float lower[CHUNK][CHUNK + 4]; /* diag(beta) (K K^T o D) */
    ChunkGates gates;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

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
        float decay = column <= row
                          ? fast_exp2(shared.gates.log_decay[row] - shared.gates.log_decay[column])
                          : 0;
        shared.lower[row][column] = shared.gates.beta[row] * with_k[e] * decay;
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
        for (int c = 0; c < 8; c++) scaled[c] = t[j + c] * shared.gates.beta[j + c];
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
    Chunk &chunk = first_chunk(a, run, head)[blockIdx.y * CHUNK_STRIDE];
    pdl_wait();

    if (warp == 0) sum_decays(shared.gates, chunk.factors, a, run, head, threadIdx.x);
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
