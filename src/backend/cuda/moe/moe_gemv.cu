/* moe_gemv: one of the two products of a token's chosen experts, for a few tokens.
 *
 * Block    (choice and run of outputs, token), as streaming.cuh describes, with TOKENS = 1. Each
 *          works the routing out for itself, which saves a kernel. Gate and up must wait for the
 *          router before they can fetch anything, but share its x, which is two kernels old. So
 *          are the logits for down, which fetches before its wait.
 * Order    Down leaves each expert's weighted result in scratch, and the last block to finish a run
 *          of outputs adds them up in the order of the choices.
 * Defines  Those of streaming.cuh and routing.cuh; ADDS if the total joins the output. */
#include "backend/cuda/gemm/gemv.cuh"
#include "backend/cuda/moe/routing.cuh"

constexpr bool DOWN = EPILOGUE != GLU;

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
    if (e.gemm.prefetch.base)
        pdl_launch_dependents(); /* as in stream.cu; only down is told what follows */
    if (k >= N_ACTIVE) {
        /* A spare block holds its multiprocessor till the next kernel lands; see mr_launch(). */
        pdl_wait();
        return __nanosleep(2000);
    }
    Gemv block(row_block, 0);
    NormWeight norm_weight(e.gemm.prologue);
    constexpr bool EARLY_X = !DOWN && FUSED;
    if (EARLY_X) {
        __threadfence(); /* L1 may hold an older x still */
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
