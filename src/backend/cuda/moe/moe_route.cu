/* The start of MoE for a batch: top-k routing, grouping of the tokens by expert, and the prologue
 * of the gate-and-up GEMM.
 *
 * Bound    Latency. x is older than the router's logits, so the prologue is computed before the PDL
 *          wait.
 * Block    One for each token. Its first warp routes the token, and appends its assignments to
 *          their experts' lists with atomics.
 * Order    The order within a list varies from run to run. That changes no result, because an
 *          assignment's sums do not depend on its place in a tile.
 * Defines  Those of routing.cuh and write_row.cuh.
 * Check    The CPU back end's MoE operator. */
#include "backend/cuda/moe/routing.cuh"
#include "backend/cuda/rows/write_row.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS) moe_route(const mr_route_arguments a)
{
    __shared__ RowScratch scratch;
    const mr_routing_arguments &r = a.routing;
    const int token = blockIdx.x, k = threadIdx.x;
    const NormWeight weight(a.rows.prologue);
    const Router router(r);
    __threadfence(); /* L1 may still hold a stale x */
    const Row row(a.rows.prologue, weight, token, scratch);
    pdl_wait();
    write_row(a.rows, row, token);
    if (k >= 32) return;

    mr_active_expert active = router.route(token);
    if (k >= N_ACTIVE) return;
    if (is_absent(active.expert)) {
        r.weights[token * N_ACTIVE + k] = 0;
        return;
    }
    /* A shared expert has every token, and needs no count. */
    int place = k < TOP_K ? atomicAdd(r.counters + active.expert * MR_COUNT_STRIDE, 1) : token;
    r.weights[token * N_ACTIVE + k] = active.weight;
    r.assignments[active.expert * a.rows.n_tokens + place] = token * N_ACTIVE + k;
}
