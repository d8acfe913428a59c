/* streams_down: the first half of a hyper-connection in decode. It fuses the injection, the norm
 * and the first GEMV, which is split along K by stream. The norm's factor then goes on the sums, so
 * that one reduction serves it and the products.
 *
 * Other blocks are reading the same stream, so this kernel leaves it as it was, and streams_up
 * repeats the injection.
 *
 * Layout   The matrix is row-major, in the activation type. The result is a Partial.
 * Bound    Latency. A block's weights are all in registers before its PDL wait, and after that it
 *          makes one trip to L2 for each token.
 * Block    (ROWS rows, stream), about one for each SM. A thread has eight columns of every row.
 * Defines  Those of streams.cuh; ROWS.
 * Check    The CPU back end's hyper-connection. */
#include "backend/cuda/streams/streams.cuh"

static_assert(8 * THREADS >= WIDTH, "a block covers a stream");

extern "C" __global__ void __launch_bounds__(FUSED_BOUND, 1)
    streams_down(const mr_streams_arguments a)
{
    /* Each warp's products, and last its sum of squares. */
    __shared__ float sums[MR_FUSED_STREAM_TOKENS][WARPS][ROWS + 1];
    if (a.early_pdl) pdl_launch_dependents();
    const int stream = blockIdx.y, first_row = blockIdx.x * ROWS;
    const bool active = 8 * threadIdx.x < WIDTH;
    const int column = active ? 8 * threadIdx.x : 0;
    uint4 weights[ROWS];
    float norm[8];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        size_t row = min(first_row + r, a.down_rows - 1);
        weights[r] =
            *reinterpret_cast<const uint4 *>(a.down + row * ALL_COLUMNS + stream * WIDTH + column);
    }
    load8<F32>(norm, a.norm.weight, stream * WIDTH + column);
    pdl_wait();

#pragma unroll 1
    for (int token = 0; token < a.n_tokens; token++) {
        float x[8], own[ROWS + 1] = {};
        load_injected(x, a, token, stream, column);
#pragma unroll
        for (int i = 0; i < 8; i++) own[ROWS] = fmaf(x[i], x[i], own[ROWS]), x[i] *= norm[i];
#pragma unroll
        for (int r = 0; r < ROWS; r++) own[r] = dot8(0, weights[r], x);
#pragma unroll
        for (float &sum : own) sum = warp_reduce(active ? sum : 0, Sum{});
#pragma unroll
        for (int r = 0; r <= ROWS; r++)
            if (threadIdx.x % 32 == 0) sums[token][threadIdx.x / 32][r] = own[r];
    }
    __syncthreads();

    for (int i = threadIdx.x; i < a.n_tokens * ROWS; i += THREADS) {
        const int token = i / ROWS, r = i % ROWS;
        float product = 0, squares = 0;
#pragma unroll
        for (const auto &warp : sums[token]) product += warp[r], squares += warp[ROWS];
        const float factor = norm_factor(a, squares);
        Partial &partial = partials_of(a, token)[stream];
        if (first_row + r < a.down_rows) partial.products[first_row + r] = product * factor;
        if (first_row + r == 0)
            partial.norm_factor = factor, partial.weight = weight_of(a, token, stream);
    }
}
