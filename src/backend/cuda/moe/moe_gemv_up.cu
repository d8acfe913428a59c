/* MoE for a few tokens: the gate-and-up projection of each token's active experts, on the GEMV of
 * gemv.cuh with TOKENS = 1.
 *
 * Bound    Memory: the active experts' weights, once for each token.
 * Block    (active expert and row block, token). Every block repeats the top-k routing, which saves
 *          a kernel. x is older than the router's logits, so a fused prologue runs before the PDL
 *          wait; the weights must wait for the router.
 * Defines  Those of gemv.cuh and routing.cuh.
 * Check    The CPU back end's MoE operator. */
#include "backend/cuda/gemm/gemv.cuh"
#include "backend/cuda/moe/routing.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) moe_gemv_up(const mr_moe_arguments e)
{
    /* Spare blocks pad the grid to one block per SM, so that the next kernel's spread evenly; see
     * mr_launch(). They repeat the work of others, so as to last as long, and write nothing. */
    const int token = blockIdx.y, k = blockIdx.x / BLOCKS % N_ACTIVE;
    const bool spare = blockIdx.x >= N_ACTIVE * BLOCKS;
    Gemv block(blockIdx.x % BLOCKS, 0);
    NormWeight norm_weight(e.gemm.prologue);
    const Router router(e.routing);
    if (FUSED) {
        __threadfence(); /* L1 may still hold a stale x */
        block.load_x(e.gemm, norm_weight, token);
    }
    pdl_wait();
    const mr_active_expert active = router.route(token);
    const int expert = __shfl_sync(ALL_LANES, active.expert, k);
    const float weight = SCALES_INPUT ? __shfl_sync(ALL_LANES, active.weight, k) : 1;
    if (is_absent(expert)) return; /* the whole block, since every warp finds the same expert */
    mr_gemm_arguments a = of_expert(e.gemm, expert);
    block.start(a);
    if (!FUSED) block.load_x(a, norm_weight, token);
    block.multiply(a.matrix, {});
    block.for_each_output(a, [&](int, int output, const EpilogueTerms &terms, float sum, float up) {
        if (SCALES_INPUT) sum *= weight, up *= weight;
        if (!spare)
            write_output(a, token * N_ACTIVE + k, output, apply_epilogue(a, terms, sum, up));
    });
}
