/* Split-K reduction and epilogue of gemm_tma.cu. It needs no second kernel.
 *
 * Block    The SPLIT_K blocks of a tile are one cluster. Each block leaves its partial sums in its
 *          own shared memory. Each then reduces a share of the outputs through distributed shared
 *          memory, in split order, so the result is repeatable.
 * Defines  Those of epilogue.cuh; TOKENS. */
#pragma once

#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/runtime/hopper.cuh"

#if SPLIT_K > 1
#define CLUSTER __cluster_dims__(1, 1, SPLIT_K)
#else
#define CLUSTER
#endif

/* A block's partial sums for N_ROWS rows. With a GLU, 8 gate rows alternate with their up rows. */
template <int N_ROWS> struct SplitKSums {
    float sums[TOKENS][N_ROWS + 4]; /* the padding avoids bank conflicts in put() */

    /* Stores a warp's accumulators, for the 16 rows from `top`. */
    INLINE void put(int top, const float (&tile)[TOKENS / 8][4])
    {
        u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < TOKENS / 2; i++)
            sums[i / 4 * 8 + 2 * t + i % 2][top + i / 2 % 2 * 8 + g] = tile[i / 4][i % 4];
    }

    /* The same for accumulators of 16 tokens from `first`, by GROUPS row groups from `top`. */
    template <int GROUPS>
    INLINE void put_token_major(int first, int top, const float (&tile)[GROUPS][4])
    {
        u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++)
            *reinterpret_cast<float2 *>(&sums[first + i % 2 * 8 + g][top + i / 2 * 8 + 2 * t]) = {
                tile[i / 2][i % 2 * 2], tile[i / 2][i % 2 * 2 + 1]};
    }

    /* Reduces the splits, applies the epilogue, and writes the results of `count` tokens from
     * `first`. Every thread of the cluster must call this. */
    template <int N_THREADS>
    INLINE void write(const mr_gemm_arguments &a, int first_output, int split, int first,
                      int count) const
    {
        SPLIT_K > 1 ? cluster_sync<true>() : __syncthreads();
        constexpr int ACROSS = N_ROWS / (EPILOGUE == GLU ? 2 : 1) / VECTOR;
#pragma unroll 2
        for (u32 i = (threadIdx.x / 32 * SPLIT_K + split) * 32 + threadIdx.x % 32;
             i < count * ACROSS; i += SPLIT_K * N_THREADS) {
            u32 token = i / ACROSS, place = i % ACROSS * VECTOR;
            int row = EPILOGUE == GLU ? place / 8 * 16 + place % 8 : place;
            if (first_output + place < OUTPUTS)
                write_vector(a, first + token, first_output + place, reduce_split_k(token, row),
                             EPILOGUE == GLU ? reduce_split_k(token, row + 8) : Vector{});
        }
        /* A block must not exit while others may still read its shared memory. */
        if (SPLIT_K > 1) cluster_sync<false>();
    }

  private:
    /* With four floats for each lane, a warp reads whole lines of the other blocks' memory. */
    static constexpr int VECTOR = OUTPUT_ALIGNED ? 4 : 1;
    struct alignas(4 * VECTOR) Vector {
        float values[VECTOR];
    };

    INLINE Vector reduce_split_k(int token, int row) const
    {
        auto own = reinterpret_cast<const Vector *>(&sums[token][row]);
        Vector total = {};
#pragma unroll
        for (int split = 0; split < SPLIT_K; split++) {
            Vector part = SPLIT_K > 1 ? *map_shared_rank(own, split) : *own;
#pragma unroll
            for (int i = 0; i < VECTOR; i++) total.values[i] += part.values[i];
        }
        return total;
    }

    static INLINE void write_vector(const mr_gemm_arguments &a, int output_row, int first,
                                    Vector sum, Vector up)
    {
        float y[4];
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            y[i] = apply_epilogue(a, {a, first + i}, sum.values[i], up.values[i]);

        size_t at = size_t(output_row) * OUTPUT_PITCH + first;
        if (VECTOR == 1)
            write_output(a, output_row, first, y[0]);
        else if (EPILOGUE == ADD)
            red_add_v4(static_cast<float *>(a.output) + at, y);
        else if (OUTPUT_TYPE == F32)
            static_cast<float4 *>(a.output)[at / 4] = {y[0], y[1], y[2], y[3]};
        else
            static_cast<uint2 *>(a.output)[at / 4] = {pair<OUTPUT_TYPE>(y[0], y[1]),
                                                      pair<OUTPUT_TYPE>(y[2], y[3])};
    }
};
