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

constexpr bool DOWN = EPILOGUE != GATED;

INLINE void add_choices(const mr_moe_arguments &e, const Share &share, int token)
{
    for (int i = threadIdx.x; i < share.n_outputs; i += 32 * WARPS) {
        int output = share.first_output + i;
        auto results =
            static_cast<const float *>(e.product.sums) + token * CHOICES * OUTPUTS + output;
        float *to = static_cast<float *>(e.product.output) + token * OUTPUT_PITCH + output;
        float old = ADDS ? *to : 0, total = 0;
#pragma unroll
        for (int choice = 0; choice < CHOICES; choice++)
            total += __ldcg(results + choice * OUTPUTS);
        *to = old + total;
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) moe_gemv(const mr_moe_arguments e)
{
    int token = blockIdx.y, choice = blockIdx.x / BLOCKS, run = blockIdx.x % BLOCKS,
        use = token * CHOICES + choice;
    if (e.product.ahead.base)
        pdl_launch_dependents(); /* as in stream.cu; only down is told what follows */
    if (choice >= CHOICES) {
        /* A spare block holds its multiprocessor till the next kernel lands; see mr_launch(). */
        pdl_wait();
        return __nanosleep(2000);
    }
    Stream block(run, 0);
    NormWeight norm_weight(e.product.input);
    constexpr bool OLD_X = !DOWN && FUSED;
    if (OLD_X) {
        __threadfence(); /* L1 may hold an older x still */
        block.take_x(e.product, norm_weight, token);
    }
    if (!DOWN) pdl_wait();
    mr_choice choices = choose_experts(e.routing, token);
    float weight = __shfl_sync(ALL_LANES, choices.weight, choice);
    mr_gemm_arguments a = of_expert(e.product, __shfl_sync(ALL_LANES, choices.expert, choice));
    block.start(a);
    if (DOWN) pdl_wait();

    if (!OLD_X) block.take_x(a, norm_weight, DOWN ? use : token);
    block.multiply(a.matrix, e.product.ahead);
    block.each_output(a, [&](int, int output, const Terms &terms, float sum, float up) {
        if (DOWN)
            static_cast<float *>(a.sums)[use * OUTPUTS + output] =
                weight * finish(a, terms, sum, up);
        else
            write_output(a, use, output, finish(a, terms, sum, up));
    });
    if (DOWN && is_last_block(e.counters + token * BLOCKS + run, CHOICES))
        add_choices(e, block.share, token);
}
