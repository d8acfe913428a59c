/* The prologue of prologue.cuh as a kernel of its own: RMSNorm or a GLU, and activation
 * quantisation. It runs before a GEMM that does not fuse the prologue, and as the rows operator.
 *
 * Bound    Memory for many tokens; for few, the latency of one load and one store.
 * Block    One for each token.
 * Defines  Those of write_row.cuh, which has the layout.
 * Check    The CPU back end's rows operator. */
#include "backend/cuda/rows/write_row.cuh"

/* Zeroes the padding of NVFP4's scales, whose tiles are 128 tokens by 4 scales. A token's own
 * thread block clears the end of its row. The thread blocks past the last token clear the padding
 * rows, four scales at a time. */
INLINE void pad_nvfp4_scales(const mr_rows_arguments &a, int token)
{
    constexpr int BLOCKS = COLUMNS / 16, WORDS = divide_up(BLOCKS, 4);
    u8 *scales = static_cast<u8 *>(a.output_scales);
    if (token < a.n_tokens) {
        if (BLOCKS + threadIdx.x < 4 * WORDS)
            scales[tiled_scale_offset(token, BLOCKS + threadIdx.x)] = 0;
        return;
    }
    int n_padding = -a.n_tokens & 127, stride = (gridDim.x - a.n_tokens) * blockDim.x;
    for (int i = (token - a.n_tokens) * blockDim.x + threadIdx.x; i < 128 * WORDS; i += stride) {
        int in_tile = i % 4 * 32 + i / 4 % 32, padded = a.n_tokens / 128 * 128 + in_tile;
        if (in_tile >= 128 - n_padding)
            *reinterpret_cast<u32 *>(scales + tiled_scale_offset(padded, i / 128 * 4)) = 0;
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) rows(const mr_rows_arguments a)
{
    __shared__ RowScratch scratch;
    int token = blockIdx.x;
    if (a.early_pdl) pdl_launch_dependents();
    NormWeight weight(a.prologue);
    pdl_wait();
    if (CODES && SCHEME == NVFP4) pad_nvfp4_scales(a, token);
    if (token >= a.n_tokens) return;

    write_row(a, Row(a.prologue, weight, token, scratch, a.copy), token);
}
