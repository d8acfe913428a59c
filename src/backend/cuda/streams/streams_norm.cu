/* streams_norm: injects the last branch's output into the streams, and norms each for the first
 * GEMM of a hyper-connection.
 *
 * Bound    Memory.
 * Block    (token, stream), with the stream in registers.
 * Defines  Those of streams.cuh.
 * Check    The CPU back end's hyper-connection. */
#include "backend/cuda/streams/streams.cuh"

constexpr int VECS = divide_up(WIDTH, 8 * THREADS);

extern "C" __global__ void __launch_bounds__(THREADS) streams_norm(const mr_streams_arguments a)
{
    __shared__ float scratch[WARPS];
    const size_t token = blockIdx.x;
    const int stream = blockIdx.y;
    float x[VECS][8] = {}, squares = 0;
    pdl_wait();

#pragma unroll
    for (int vec = 0, column = 8 * threadIdx.x; vec < VECS; vec++, column += 8 * THREADS)
        if (column < WIDTH) load_injected(x[vec], a, token, stream, column);
#pragma unroll
    for (int vec = 0, column = 8 * threadIdx.x; vec < VECS; vec++, column += 8 * THREADS) {
        if (column < WIDTH && a.injection) store8<F32>(stream_of(a, token, stream), column, x[vec]);
#pragma unroll
        for (float value : x[vec]) squares = fmaf(value, value, squares);
    }
    if (!a.normed) return;

    const float factor = norm_factor(a, block_reduce<WARPS>(squares, Sum{}, scratch));
#pragma unroll
    for (int vec = 0, column = 8 * threadIdx.x; vec < VECS; vec++, column += 8 * THREADS) {
        if (column >= WIDTH) break;
        float weights[8];
        load8<F32>(weights, a.norm.weight, stream * WIDTH + column);
#pragma unroll
        for (int i = 0; i < 8; i++) x[vec][i] *= factor * weights[i];
        store8<ACTIVATION>(a.normed, token * ALL_COLUMNS + stream * WIDTH + column, x[vec]);
    }
}
