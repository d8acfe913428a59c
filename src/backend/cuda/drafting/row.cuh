/* A row of values that one block holds in registers, so that all its loads are in flight at once.
 *
 * Defines  COLUMNS, the most that a row has; WARPS; VECTOR, the adjacent values that a thread
 *          takes, which is 4, or 1 unless every width and pitch is a multiple of 4. */
#pragma once

#include "backend/cuda/runtime/common.cuh"

/* A thread's share of the row. What has not been read is zero. */
struct Row {
    static constexpr int VECS = divide_up(COLUMNS, VECTOR * 32 * WARPS);
    float x[VECS][4] = {};

    static INLINE int column(int vec)
    {
        return VECTOR * (threadIdx.x + vec * 32 * WARPS);
    }

    template <class F> INLINE void each(F visit)
    {
#pragma unroll
        for (int i = 0; i < VECS * VECTOR; i++)
            visit(x[i / VECTOR][i % VECTOR], i / VECTOR, i % VECTOR);
    }

    template <Type T> INLINE void read(const void *row, int width)
    {
#pragma unroll
        for (int p = 0; p < VECS; p++) {
            if (column(p) >= width) continue;
            if (VECTOR == 1) {
                x[p][0] = load<T>(row, column(p));
            } else if (T == F32) {
                float4 all = static_cast<const float4 *>(row)[column(p) / 4];
                x[p][0] = all.x, x[p][1] = all.y, x[p][2] = all.z, x[p][3] = all.w;
            } else {
                uint2 pairs = static_cast<const uint2 *>(row)[column(p) / 4];
                float2 low = unpair<T>(pairs.x), high = unpair<T>(pairs.y);
                x[p][0] = low.x, x[p][1] = low.y, x[p][2] = high.x, x[p][3] = high.y;
            }
        }
    }

    template <Type T> INLINE void write(void *row, int width) const
    {
#pragma unroll
        for (int p = 0; p < VECS; p++) {
            if (column(p) >= width) continue;
            const float(&v)[4] = x[p];
            if (VECTOR == 1)
                store<T>(row, column(p), v[0]);
            else if (T == F32)
                static_cast<float4 *>(row)[column(p) / 4] = {v[0], v[1], v[2], v[3]};
            else
                static_cast<uint2 *>(row)[column(p) / 4] = {pair<T>(v[0], v[1]),
                                                            pair<T>(v[2], v[3])};
        }
    }
};
