/* The gated delta rule by chunks of 64 tokens [Yang et al., Gated Delta Networks]. With the rows of
 * Q, K and V being a chunk's tokens, G the running sum of g, and D[i][j] = exp(G[i] - G[j]):
 *
 *   T = (I + the strictly lower part of diag(beta) (K K^T o D))^-1 diag(beta)
 *   P = the lower part of Q K^T o D
 *
 * need no state, so delta_solve finds them for all chunks at once. delta_scan then goes in order:
 *
 *   N = T (V - diag(exp G) K S)
 *   O = diag(exp G) Q S + P N
 *   S = exp(G[last]) S + K^T diag(exp(G[last] - G)) N
 *
 * and delta_norm finishes O. Tokens past the end of a run are all zeros, and so change nothing. */
#pragma once

#include "backend/cuda/recurrent/delta.cuh"

constexpr int CHUNK = MR_DELTA_CHUNK, TOKEN_TILES = CHUNK / 16, KEY_TILES = KEY_SIZE / 16;
constexpr int LOWER_TILES = TOKEN_TILES * (TOKEN_TILES + 1) / 2;

/* ---- Tiles of 16 x 16 ------------------------------------------------------------------------ *
 * In 16 bits a tile is a uint4 in each lane: the `a` of mma(). */

/* A tile in f32. */
struct Acc {
    float halves[2][4] = {};

    /* A lane's eight elements, and where each is. */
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

    /* Elements i and i + 1, for an even i. */
    INLINE u32 pair_at(int i)
    {
        return pair<ACTIVATION>((*this)[i], (*this)[i + 1]);
    }
    INLINE uint4 to_fragment()
    {
        return {pair_at(0), pair_at(2), pair_at(4), pair_at(6)};
    }
};

/* Tile (i, j) of a matrix in shared memory, or the transpose of that tile. */
template <bool TRANSPOSED = false, int ROWS, int PITCH>
INLINE uint4 load_tile(const u16 (&matrix)[ROWS][PITCH], int i, int j)
{
    int lane = threadIdx.x % 32;
    uint4 m = ldmatrix_x4<TRANSPOSED>(&matrix[16 * i + lane % 16][16 * j + lane / 16 * 8]);
    return TRANSPOSED ? uint4{m.x, m.z, m.y, m.w} : m;
}

/* The tiles of a chunk's square on and below its diagonal, each as [left, right][16 rows][8]. */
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

/* ---- From delta_solve to delta_scan ---------------------------------------------------------- */

using Keys = u16[CHUNK][KEY_SIZE + 8]; /* padded, to spread a tile's rows over the banks */
using ValueSlice = u16[CHUNK][16];

/* What all columns of a head need. q has unit length, since smaller values lose bits in f16. */
struct ChunkFactors {
    alignas(16) Keys q, k;
    LowerTriangle t, p;
    float decay_in[CHUNK];  /* exp G */
    float decay_out[CHUNK]; /* exp(G[last] - G) */
};

struct Chunk {
    ChunkFactors factors;
    ValueSlice v[VALUE_SIZE / 16];
};
static_assert(sizeof(Chunk) == CHUNK_BYTES, "the host counts another size");

/* A run's first chunk, as [chunk][head]. The grid's z is the sequence, from a.first on. No run has
 * more chunks than one plus those that begin among its tokens, when all are counted together. */
INLINE Chunk *first_chunk(const mr_delta_arguments &a, const Run &run, int head)
{
    size_t index = (run.first_token - a.first_token[a.first]) / CHUNK + blockIdx.z;
    return static_cast<Chunk *>(a.chunks) + index * VALUE_HEADS + head;
}
