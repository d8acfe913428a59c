/* MoE for a few tokens: the gate-and-up or the down projection of each token's active experts, on
 * the GEMV of gemv.cuh with TOKENS = 1.
 *
 * Bound    Memory: the active experts' weights, once for each token.
 * Block    (active expert and row block, token). Every block repeats the top-k routing, which saves
 *          a kernel. Before its PDL wait, a block uses what the kernel before the previous one
 *          wrote. For gate and up that is x, if the prologue is fused; their weights must wait for
 *          the router. For down it is the router's logits, so down starts to load its weights
 *          early.
 * Order    Down leaves each expert's weighted result in scratch. The last block to finish a row
 *          block adds them up in top-k order, so the result is repeatable.
 * Defines  Those of gemv.cuh and routing.cuh; ADDS to add the result to the output.
 * Check    The CPU back end's MoE operator. */
#include "backend/cuda/gemm/gemv.cuh"
#include "backend/cuda/moe/routing.cuh"

constexpr bool DOWN = EPILOGUE != GLU;

/* Adds up the active experts' weighted results, for this block's outputs. */
INLINE void combine(const mr_moe_arguments &e, const Partition &part, int token)
{
    for (int i = threadIdx.x; i < part.n_outputs; i += 32 * WARPS) {
        int output = part.first_output + i;
        auto results =
            static_cast<const float *>(e.gemm.sums) + token * N_ACTIVE * OUTPUTS + output;
        float *to = static_cast<float *>(e.gemm.output) + token * OUTPUT_PITCH + output;
        float old = ADDS ? *to : 0, total = 0;
#pragma unroll
        for (int k = 0; k < N_ACTIVE; k++) total += __ldcg(results + k * OUTPUTS);
        *to = old + total;
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) moe_gemv(const mr_moe_arguments e)
{
    int token = blockIdx.y, k = blockIdx.x / BLOCKS, row_block = blockIdx.x % BLOCKS,
        assignment = token * N_ACTIVE + k;
    /* Trigger early, as in gemv.cu. Only down is given a matrix to prefetch. */
    if (e.gemm.prefetch.base) pdl_launch_dependents();
    if (k >= N_ACTIVE) {
        /* A spare block, which pads the grid to one block per SM. It holds its SM until the next
         * kernel's blocks have been placed, so that they spread evenly; see mr_launch(). */
        pdl_wait();
        return __nanosleep(2000);
    }
    Gemv block(row_block, 0);
    NormWeight norm_weight(e.gemm.prologue);
    constexpr bool EARLY_X = !DOWN && FUSED;
    if (EARLY_X) {
        __threadfence(); /* L1 may still hold a stale x */
        block.load_x(e.gemm, norm_weight, token);
    }
    if (!DOWN) pdl_wait();
    mr_active_expert active = route_token(e.routing, token);
    float weight = __shfl_sync(ALL_LANES, active.weight, k);
    mr_gemm_arguments a = of_expert(e.gemm, __shfl_sync(ALL_LANES, active.expert, k));
    block.start(a);
    if (DOWN) pdl_wait();

    if (!EARLY_X) block.load_x(a, norm_weight, DOWN ? assignment : token);
    block.multiply(a.matrix, e.gemm.prefetch);
    block.for_each_output(a, [&](int, int output, const EpilogueTerms &terms, float sum, float up) {
        if (DOWN)
            static_cast<float *>(a.sums)[assignment * OUTPUTS + output] =
                weight * apply_epilogue(a, terms, sum, up);
        else
            write_output(a, assignment, output, apply_epilogue(a, terms, sum, up));
    });
    if (DOWN && is_last_block(e.counters + token * BLOCKS + row_block, N_ACTIVE))
        combine(e, block.part, token);
}
