/* The chunked (chunkwise parallel) form of the gated delta rule, 64 tokens at a time [Yang et al.,
 * Gated Delta Networks]. The rows of Q, K and V are a chunk's tokens, G is the cumulative sum of
 * the log decays g, D[i][j] = exp(G[i] - G[j]), and o is the elementwise product. The matrices
 *
 *   T = (I + the strictly lower part of diag(beta) (K K^T o D))^-1 diag(beta)
 *   P = the lower part of Q K^T o D
 *
 * do not depend on the state, so delta_solve computes them for all chunks in parallel. delta_scan
 * then takes the state S through the chunks in order:
 *
 *   N = T (V - diag(exp G) K S)                          the new values, v_new
 *   O = diag(exp G) Q S + P N                            the output
 *   S = exp(G[last]) S + K^T diag(exp(G[last] - G)) N
 *
 * and delta_norm normalises and gates O. Tokens past the end of a run are zeros, and so change
 * nothing.
 *
 * With MAMBA this is the SSD algorithm [Dao and Gu, Transformers are SSMs]. N = diag(beta) V needs
 * no solve, and mamba_scores folds beta into its other factors, so that the scan takes V for N. */
#pragma once

#include "backend/cuda/recurrent/delta.cuh"

constexpr int CHUNK = MR_DELTA_CHUNK, TOKEN_TILES = CHUNK / 16, KEY_TILES = KEY_SIZE / 16;
constexpr int LOWER_TILES = TOKEN_TILES * (TOKEN_TILES + 1) / 2;

/* ---- Tiles of 16 x 16 ------------------------------------------------------------------------ *
 * A tile of 16-bit elements is an A fragment of mma(): a uint4 in each lane. */

/* A tile of f32 accumulators: two C fragments, side by side. */
struct Acc {
    float halves[2][4] = {};

    /* Element i of a lane's eight, and its row and column in the tile. */
    INLINE float &operator[](int i)
    {
        return halves[i / 4][i % 4];
    }
    static INLINE int row(int i)
    {
        return threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
    }
    static INLINE int column(int i)
    {
        return threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8;
    }

    /* Adds a b^T. */
    INLINE void add_mma(uint4 a, uint4 b)
    {
        mma<ACTIVATION>(halves[0], a, b.x, b.z);
        mma<ACTIVATION>(halves[1], a, b.y, b.w);
    }

    /* Elements i and i + 1, for an even i, as a pair of the activation type. */
    INLINE u32 pair_at(int i)
    {
        return pair<ACTIVATION>((*this)[i], (*this)[i + 1]);
    }
    INLINE uint4 to_fragment()
    {
        return {pair_at(0), pair_at(2), pair_at(4), pair_at(6)};
    }
};

/* Loads tile (i, j) of a matrix in shared memory, or the transpose of that tile. */
template <bool TRANSPOSED = false, int ROWS, int PITCH>
INLINE uint4 load_tile(const u16 (&matrix)[ROWS][PITCH], int i, int j)
{
    int lane = threadIdx.x % 32;
    uint4 m = ldmatrix_x4<TRANSPOSED>(&matrix[16 * i + lane % 16][16 * j + lane / 16 * 8]);
    return TRANSPOSED ? uint4{m.x, m.z, m.y, m.w} : m;
}

/* A lower-triangular CHUNK x CHUNK matrix: the tiles on and below the diagonal, each stored as
 * [left, right][16 rows][8]. */
struct LowerTriangle {
    alignas(16) u16 tiles[LOWER_TILES][2][16][8];

    INLINE u16 *at(int row, int column)
    {
        int i = row / 16;
        return &tiles[i * (i + 1) / 2 + column / 16][column / 8 % 2][row % 16][column % 8];
    }
    INLINE uint4 load_tile(int i, int j) const
    {
        int lane = threadIdx.x % 32;
        return ldmatrix_x4(tiles[i * (i + 1) / 2 + j][lane / 16][lane % 16]);
    }
};

/* ---- What delta_scan is given ---------------------------------------------------------------- */

using Keys = u16[CHUNK][KEY_SIZE + 8]; /* padded against bank conflicts */
using ValueSlice = u16[CHUNK][16];

#if MAMBA
struct GroupFactors {
    alignas(16) Keys q, k;
};

struct HeadFactors {
    LowerTriangle p;        /* P diag(beta), with the skip connection added to its diagonal */
    float decay_in[CHUNK];  /* exp G */
    float decay_out[CHUNK]; /* beta exp(G[last] - G) */
};

/* A head's, in delta_scan's shared memory. */
struct ChunkFactors : GroupFactors, HeadFactors {
};

/* A chunk of all heads, which share their group's q and k. */
struct Chunk {
    GroupFactors groups[KEY_HEADS];
    struct {
        HeadFactors factors;
        ValueSlice v[VALUE_SIZE / 16];
    } heads[VALUE_HEADS];
};
constexpr int CHUNK_STRIDE = 1;
#else
/* The part of a chunk that every value column needs. q has unit length, without its factor of 1 /
 * sqrt(KEY_SIZE), since smaller values lose bits in f16. */
struct ChunkFactors {
    alignas(16) Keys q, k;
    LowerTriangle t, p;
    float decay_in[CHUNK];  /* exp G: from the chunk's start to a token */
    float decay_out[CHUNK]; /* exp(G[last] - G): from a token to the chunk's end */
};

/* A chunk of one head. */
struct Chunk {
    ChunkFactors factors;
    ValueSlice v[VALUE_SIZE / 16];
};
constexpr int CHUNK_STRIDE = VALUE_HEADS;
#endif
static_assert(sizeof(Chunk) == CHUNK_BYTES, "the host counts another size");

/* A run's first chunk in the scratch, where the next is CHUNK_STRIDE on; blockIdx.z is the
 * sequence, counted from a.first. Each earlier run is allowed one spare chunk for its partial last
 * one, so runs never overlap and need no prefix sum of their chunk counts. */
INLINE Chunk *first_chunk(const mr_delta_arguments &a, const Run &run, int head)
{
    size_t index = (run.first_token - a.first_token[a.first]) / CHUNK + blockIdx.z;
    return static_cast<Chunk *>(a.chunks) + index * CHUNK_STRIDE + (MAMBA ? 0 : head);
}
