/* GEMV for decode: a linear for 1 to 8 tokens. The epilogue is fused unless there is split-K, and
 * with FUSED so is the prologue.
 *
 * Each linear is a kernel of its own, overlapped by PDL, and not a phase of one persistent kernel.
 * Resident blocks that poll for their input are 1 to 2.5% slower in bf16 and FP8 and no faster in
 * int4, and could hang on a shared card.
 *
 * Block    (row block, split). gemv.cuh has the layout, the bound, the warps' work and the defines.
 * Check    The CPU back end's linear. */
#include "backend/cuda/gemm/gemv.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) gemv(const mr_gemm_arguments a)
{
    /* Within a model's step, trigger the next kernel before our own PDL wait. Its blocks then
     * replace the previous kernel's, and fill their pipelines while DRAM would idle between that
     * kernel and this one. Triggering after the wait is slower, since their loads compete with
     * ours. */
    if (a.prefetch.base) pdl_launch_dependents();
    Gemv block(blockIdx.x, blockIdx.y);
    block.start(a);
    NormWeight weight(a.prologue);
    /* The branch would cost a 4-bit step 1 to 2%, so it is compiled only where it can be taken. */
    const bool concurrent = ROWS <= MR_FEW_ROWS && a.concurrent;
    concurrent ? __threadfence() : pdl_wait(); /* the fence clears L1 of a stale x */
    block.load_x(a, weight, 0);
    block.multiply(a.matrix, a.prefetch);
    auto write = [&](int token, int output, const EpilogueTerms &terms, float sum, float up) {
        if (token < a.n_tokens) write_result(a, blockIdx.y, token, output, terms, sum, up);
    };
    block.for_each_output(a, write);
    if (concurrent) pdl_wait();
}
