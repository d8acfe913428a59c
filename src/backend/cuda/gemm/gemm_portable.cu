/* The simplest GEMM, without tensor cores, for any weight format, shape and card. The tuner checks
 * every other config against it. It is also the last fallback, and runs the formats whose scale
 * groups are too fine for the other kernels.
 *
 * Layout   W is as weights.cuh describes. x is [token][X_PITCH] in the activation type.
 * Bound    Not tuned: W is read again for every TOKENS tokens.
 * Warp     Computes one output for TOKENS tokens. Weights are dequantised in f32, with no rounding
 *          to 16 bits.
 * Defines  Those of weights.cuh and epilogue.cuh; WARPS, TOKENS; X_PITCH, a multiple of 8, with
 *          zeros past COLUMNS.
 * Check    The CPU back end's linear. */
#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/weights/weights.cuh"

INLINE void dot(float (&sums)[TOKENS], const mr_gemm_arguments &a, int row, int first_token)
{
#pragma unroll 2
    for (int column = threadIdx.x % 32 * 8; column < COLUMNS; column += 32 * 8) {
        float w[8], x[8];
        read_weights(w, a.matrix, row, column);
#pragma unroll
        for (int j = 0; j < TOKENS; j++) {
            if (first_token + j >= a.n_tokens) break;
            load8<ACTIVATION>(x, a.prologue.x, size_t(first_token + j) * X_PITCH + column);
#pragma unroll
            for (int i = 0; i < 8; i++) sums[j] = fmaf(w[i], x[i], sums[j]);
        }
    }
#pragma unroll
    for (float &sum : sums) sum = warp_reduce(sum, Sum{});
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) gemm_portable(const mr_gemm_arguments a)
{
    int output = blockIdx.x * WARPS + threadIdx.x / 32, first_token = blockIdx.y * TOKENS;
    pdl_wait();
    if (output >= OUTPUTS) return;

    float sums[TOKENS] = {}, up[TOKENS] = {};
    dot(sums, a, output, first_token);
    if (EPILOGUE == GLU) dot(up, a, OUTPUTS + output, first_token);
#pragma unroll
    for (int j = 0; j < TOKENS; j++) {
        if (threadIdx.x % 32 != j || first_token + j >= a.n_tokens) continue;
        float factor = token_scale(a, first_token + j);
        write_result(a, 0, first_token + j, output, {a, output}, sums[j] * factor, up[j] * factor);
    }
}
