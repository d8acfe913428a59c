/* gemv: a linear for 1 to 8 tokens, with its input and output steps. See streaming.cuh. */
#include "backend/cuda/gemm/gemv.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) gemv(const mr_gemm_arguments a)
{
    /* Admitted now, the next kernel takes the place of the last, and fills its rings in the gap
     * between that and this one. Admitted after the wait, it would only compete with this one. */
    if (a.prefetch.base) pdl_launch_dependents();
    Gemv block(blockIdx.x, blockIdx.y);
    block.start(a);
    NormWeight weight(a.prologue);
    pdl_wait();
    block.load_x(a, weight, 0);
    block.multiply(a.matrix, a.prefetch);
    block.for_each_output(
        a, [&](int token, int output, const EpilogueTerms &terms, float sum, float up) {
            if (token < a.n_tokens) write_result(a, blockIdx.y, token, output, terms, sum, up);
        });
}
