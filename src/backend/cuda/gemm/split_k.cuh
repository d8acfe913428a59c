/* Split-K reduction and epilogue of the wgmma kernels (sm_90a). It needs no second kernel.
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

/* A block's partial sums for N_ROWS rows. With a GLU, GLU_STRIDE gate rows alternate with their up
 * rows. */
template <int N_ROWS, int GLU_STRIDE> struct SplitKSums {
    float sums[TOKENS][N_ROWS + 4]; /* the padding avoids bank conflicts in put() */

    /* Stores a warp's accumulators, for the 16 rows from `top`. */
    INLINE void put(int top, const float (&tile)[TOKENS / 8][4])
    {
        u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < TOKENS / 2; i++)
            sums[i / 4 * 8 + 2 * t + i % 2][top + i / 2 % 2 * 8 + g] = tile[i / 4][i % 4];
    }

    /* Reduces the splits, applies the epilogue, and writes token i's results to row row_of(i) of
     * the output. Every thread of the cluster must call this. */
    template <int N_THREADS, class F>
    INLINE void write(const mr_gemm_arguments &a, int first_output, int split, int count,
                      F row_of) const
    {
        SPLIT_K > 1 ? cluster_sync<true>() : __syncthreads();
        constexpr int ACROSS = N_ROWS / (EPILOGUE == GLU ? 2 : 1) / VECTOR;
#pragma unroll 2
        for (u32 i = (threadIdx.x / 32 * SPLIT_K + split) * 32 + threadIdx.x % 32;
             i < count * ACROSS; i += SPLIT_K * N_THREADS) {
            u32 token = i / ACROSS, place = i % ACROSS * VECTOR;
            int row =
                EPILOGUE == GLU ? place / GLU_STRIDE * 2 * GLU_STRIDE + place % GLU_STRIDE : place;
            if (first_output + place < OUTPUTS)
                write_vector(a, row_of(token), first_output + place, reduce_split_k(token, row),
                             EPILOGUE == GLU ? reduce_split_k(token, row + GLU_STRIDE) : Vector{});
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
