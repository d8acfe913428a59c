/* Tiled tensor-core GEMM that dequantises weights in registers. It serves batches too large for the
 * GEMV, but too small to repay dequantising the matrix for cuBLASLt. tile.cuh describes the tiling,
 * and tiled_mma.cuh and tiled_wgmma.cuh have the two main loops and their bounds.
 *
 * Block    (token tile, row tile, split). Blocks that read the same weights are adjacent in the
 *          grid, so the later ones hit in L2. A block starts to load weights before its PDL wait.
 * Defines  Those of tile.cuh; HOPPER for the wgmma form; BLOCKS_PER_SM, for the launch bounds.
 * Check    The CPU back end's linear. */
#if HOPPER
#include "backend/cuda/gemm/tiled_wgmma.cuh"
#else
#include "backend/cuda/gemm/tiled_mma.cuh"
#define CLUSTER
#endif

extern "C" __global__ void CLUSTER __launch_bounds__(THREADS, BLOCKS_PER_SM)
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
