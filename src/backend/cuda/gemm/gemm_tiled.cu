/* Tiled GEMM on mma.sync, which dequantises weights in registers. On cards without wgmma, it serves
 * batches too large for the GEMV, but too small to repay dequantising the matrix for cuBLASLt.
 * tiled.cuh has the layout, the bound and the main loop.
 *
 * Block    (token tile, row tile, split). Blocks that read the same weights are adjacent in the
 *          grid, so the later ones hit in L2. A block starts to load weights before its PDL wait.
 * Defines  Those of tiled.cuh; BLOCKS_PER_SM, for the launch bounds.
 * Check    The CPU back end's linear. */
#include "backend/cuda/gemm/tiled.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm_tiled(const mr_gemm_arguments a)
{
    int first = blockIdx.x * TOKENS, count = min(TOKENS, a.n_tokens - first);
    auto row_of = [=](int i) { return first + i; };
    TiledGemm block(blockIdx.y, blockIdx.z);
    block.start(a.matrix);
    pdl_wait();
    block.multiply(a, count, row_of);
    prefetch_l2_bulk(a.prefetch);
    block.write(a, blockIdx.z, count, row_of);
}
