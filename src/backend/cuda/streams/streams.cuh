/* What the kernels of mr_hyper_connection_op share.
 *
 * Layout   A row of the streams is f32: [STREAMS][WIDTH], and then each stream's weight for the
 *          next injection.
 * Defines  ACTIVATION; STREAMS; WIDTH and RANK, both multiples of 8; STREAMS_PITCH; LOW_PITCH, of
 *          the first matrix's products; WARPS. */
#pragma once

#include "backend/cuda/runtime/common.cuh"
#include "backend/cuda/streams/arguments.h"

constexpr int ALL_COLUMNS = STREAMS * WIDTH, THREADS = 32 * WARPS;

/* The fused kernels' launch bound, which holds a thread to 80 registers. A block of ten warps then
 * fits an SM beside one of the other kernel, or of a GEMV, and loads its weights while that runs.
 */
constexpr int FUSED_BOUND = 768;

enum Injection { NOTHING, FIRST, GATED };

/* What streams_down leaves for streams_up, of one stream of one token. */
struct Partial {
    float products[LOW_PITCH]; /* of the first matrix's rows with the normed stream */
    float norm_factor, weight; /* the second is this injection's, which streams_up overwrites */
};

INLINE Partial *partials_of(const mr_streams_arguments &a, int token)
{
    return reinterpret_cast<Partial *>(a.low) + token * STREAMS;
}

INLINE float *stream_of(const mr_streams_arguments &a, size_t token, int stream)
{
    return a.streams + token * STREAMS_PITCH + stream * WIDTH;
}

INLINE float &weight_of(const mr_streams_arguments &a, size_t token, int stream)
{
    return stream_of(a, token, STREAMS)[stream];
}

/* A value that the injection does not use may be anything, NaN included. */
INLINE float inject(const mr_streams_arguments &a, float x, float weight, float y)
{
    return a.injection == GATED ? fmaf(weight, y, x) : a.injection == FIRST ? y : x;
}

/* Eight columns of a stream, after the injection. */
INLINE void load_injected(float (&x)[8], const mr_streams_arguments &a, size_t token, int stream,
                          int column)
{
    float y[8], weight = weight_of(a, token, stream);
    load8<F32>(x, stream_of(a, token, stream), column);
    load8<F32>(y, a.branch, token * WIDTH + column);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = inject(a, x[i], weight, y[i]);
}

INLINE float norm_factor(const mr_streams_arguments &a, float squares)
{
    return rsqrtf(fmaf(squares, 1.0f / WIDTH, a.norm.epsilon));
}

/* What becomes of a product with the first matrix: an input of the second, or a weight. */
INLINE float low_activation(float product)
{
    return activate<SILU>(product * (1.0f / STREAMS));
}

INLINE float injection_weight(float product)
{
    return 2 * fast_sigmoid(product * (1.0f / STREAMS));
}

/* Adds the products of eight 16-bit weights and eight values to a sum. */
INLINE float dot8(float sum, uint4 weights, const float (&x)[8])
{
    u32 pairs[] = {weights.x, weights.y, weights.z, weights.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        /* Hoisted out of the loop over the tokens, widened weights would take twice the registers.
         */
        asm volatile("" : "+r"(pairs[i]));
        float2 w = unpair<ACTIVATION>(pairs[i]);
        sum = fmaf(w.y, x[2 * i + 1], fmaf(w.x, x[2 * i], sum));
    }
    return sum;
}
