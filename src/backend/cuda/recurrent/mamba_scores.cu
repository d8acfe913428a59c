/* mamba_scores: the parallel half of Mamba-2's chunked form (delta_chunk.cuh). For each chunk it
 * computes all that does not depend on S: the convolution, the decays and P.
 *
 * Layout   The output is a Chunk in scratch for each chunk.
 * Bound    Memory and the convolution's arithmetic, about equally.
 * Block    (HEADS heads of one group, chunk, sequence). The heads share Q K^T, and only the group's
 *          first block stores its q and k.
 * Defines  Those of delta.cuh; CHUNK_BYTES, the host's count of sizeof(Chunk); HEADS.
 * Check    The CPU back end's Mamba operator. */
#include "backend/cuda/recurrent/delta_inputs.cuh"

/* The block convolves its values in pieces of a power of two, which may span heads. */
constexpr int VALUES = HEADS * VALUE_SIZE, PIECE = VALUES % 128 ? VALUES & -VALUES : 128;
static_assert(HEADS <= WARPS && GQA_GROUP % HEADS == 0, "a warp sums each head's decays");

struct Shared {
    alignas(16) Keys q, k;
    ChunkGates gates[HEADS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

/* Computes tile (i, j) of each head's P. */
INLINE void compute_score_tiles(Chunk &chunk, const Shared &shared, const mr_delta_arguments &a,
                                int i, int j)
{
    Acc scores;
#pragma unroll
    for (int key_tile = 0; key_tile < KEY_TILES; key_tile++)
        scores.add_mma(load_tile(shared.q, i, key_tile), load_tile(shared.k, j, key_tile));
#pragma unroll
    for (int own = 0, head = blockIdx.x * HEADS; own < HEADS; own++, head++) {
        const ChunkGates &gates = shared.gates[own];
        const float skip = skip_of(a, head);
        LowerTriangle &out = chunk.heads[head].factors.p;
        Acc p;
#pragma unroll
        for (int e = 0; e < 8; e++) {
            int row = 16 * i + Acc::row(e), column = 16 * j + Acc::column(e);
            float decay = fast_exp2(gates.log_decay[row] - gates.log_decay[column]);
            if (column <= row) p[e] = scores[e] * decay * gates.beta[column];
            if (column == row) p[e] += skip;
            if (e % 2) *reinterpret_cast<u32 *>(out.at(row, column - 1)) = p.pair_at(e - 1);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) mamba_scores(const mr_delta_arguments a)
{
    extern __shared__ __align__(16) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const int first_head = blockIdx.x * HEADS, group = first_head / GQA_GROUP;
    const int warp = threadIdx.x / 32;
    const Run run(a, a.first + blockIdx.z);
    if (blockIdx.y * CHUNK >= run.count) return;
    Chunk &chunk = first_chunk(a, run, 0)[blockIdx.y];
    pdl_wait();

    if (warp < HEADS)
        sum_decays(shared.gates[warp], chunk.heads[first_head + warp].factors, a, run,
                   first_head + warp, threadIdx.x % 32);
#pragma unroll 1
    for (int is_key = 0; is_key < 2; is_key++) {
        Keys &in_shared = is_key ? shared.k : shared.q,
             &in_global = is_key ? chunk.groups[group].k : chunk.groups[group].q;
        convolve<KEY_SIZE, false>(a, run, (is_key ? K_COLUMN : Q_COLUMN) + group * KEY_SIZE,
                                  [&](int token, int channel, uint4 pairs) {
                                      store_pairs(&in_shared[token][channel], pairs);
                                      if (first_head % GQA_GROUP == 0)
                                          store_pairs(&in_global[token][channel], pairs);
                                  });
    }
#pragma unroll 1
    for (int first = first_head * VALUE_SIZE; first < first_head * VALUE_SIZE + VALUES;
         first += PIECE)
        convolve<PIECE, false>(a, run, V_COLUMN + first, [&](int token, int channel, uint4 pairs) {
            const u32 head = (first + channel) / VALUE_SIZE,
                      column = (first + channel) % VALUE_SIZE;
            store_pairs(&chunk.heads[head].v[column / 16][token][column % 16], pairs);
        });
    __syncthreads();

#pragma unroll 1
    for (int tile = warp; tile < LOWER_TILES; tile += WARPS) {
        int i = 0, j = tile;
        while (j > i) j -= ++i;
        compute_score_tiles(chunk, shared, a, i, j);
    }
}
