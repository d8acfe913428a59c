/* How the kernels of the recurrent form keep a head's S in a block's registers. A warp owns 16
 * columns, which are independent of the others. Lane (g, t) has four of them, in an eighth of the
 * rows, so a sum over all rows is a warp_reduce<4>(). */
#pragma once

#include "backend/cuda/recurrent/delta.cuh"

constexpr int WARPS = VALUE_SIZE / 16, THREADS = 32 * WARPS, ROWS = KEY_SIZE / 8;

/* A value head's own channels of the convolution: its q | k | v. */
constexpr int OWN_CHANNELS = 2 * KEY_SIZE + VALUE_SIZE;

INLINE int input_column(int own, int head)
{
    return own >= 2 * KEY_SIZE ? V_COLUMN + head * VALUE_SIZE + own - 2 * KEY_SIZE
                               : Q_COLUMN + own / KEY_SIZE * (K_COLUMN - Q_COLUMN) +
                                     head / GQA_GROUP * KEY_SIZE + own % KEY_SIZE;
}

/* Of the value heads that share q and k, only the first stores their conv state. */
INLINE bool stores_channel(int own, int head)
{
    return own >= 2 * KEY_SIZE || head % GQA_GROUP == 0;
}

/* A lane's share of S. Its rows come ADJACENT at a time. */
template <int ADJACENT> struct Columns {
    float rows[ROWS][4];

    static INLINE int row(int i)
    {
        return (i / ADJACENT * 8 + threadIdx.x % 32 / 4) * ADJACENT + i % ADJACENT;
    }
    static INLINE int first_column()
    {
        return threadIdx.x / 32 * 16 + threadIdx.x % 4 * 4;
    }
    static INLINE float4 own_columns(const float *vector)
    {
        return *reinterpret_cast<const float4 *>(vector + first_column());
    }

    INLINE void set_row(int i, float4 four)
    {
        rows[i][0] = four.x, rows[i][1] = four.y, rows[i][2] = four.z, rows[i][3] = four.w;
    }

    INLINE void store(float *state, int head) const
    {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            *reinterpret_cast<float4 *>(state + matrix_element(head, row(i), first_column())) = {
                rows[i][0], rows[i][1], rows[i][2], rows[i][3]};
    }
};
