/* cache_write: the prologue of prefill attention. It applies RMSNorm and RoPE to the new tokens,
 * appends their keys and values to the paged KV cache, and stores their queries in rotated_queries.
 *
 * Bound    Memory; latency for a few tokens.
 * Block    (token, share of its heads). A token has several blocks only if there are few tokens.
 * Warp     Loads UNROLL heads before it works on any, to keep loads in flight.
 * Defines  Those of heads.cuh.
 * Check    The CPU back end's attention. */
#include "backend/cuda/attention/heads.cuh"

constexpr int WARPS = 4, UNROLL = 4;
constexpr int ITEMS = HEADS + (READS_ONLY ? 0 : 2 * KV_HEADS); /* queries, keys, then values */

INLINE Role role_of(int item)
{
    return item < HEADS ? QUERY : item < HEADS + KV_HEADS ? KEY : VALUE;
}

INLINE int head_of(int item)
{
    return item < HEADS ? item : (item - HEADS) % KV_HEADS;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) cache_write(const mr_attention_arguments a)
{
    int token = a.first + blockIdx.x, position = a.positions[token], sequence = a.sequences[token];
    if (a.in_model_step) pdl_launch_dependents();
    int page = READS_ONLY ? 0 : PagedKv(a, sequence, 0).page(position);
    HeadConstants constants(a, position);
    pdl_wait();

    int warp = blockIdx.y * WARPS + threadIdx.x / 32;
    for (int first = warp * UNROLL; first < ITEMS; first += gridDim.y * WARPS * UNROLL) {
        Head heads[UNROLL];
#pragma unroll
        for (int i = 0; i < UNROLL; i++)
            if (first + i < ITEMS) heads[i].read(a, role_of(first + i), token, head_of(first + i));
#pragma unroll
        for (int i = 0; i < UNROLL; i++) {
            if (first + i >= ITEMS) break;
            Role role = role_of(first + i);
            int head = head_of(first + i);
            heads[i].norm_and_rope(a, role, constants);
            if (role == QUERY)
                heads[i].write(a.rotated_queries + (size_t(token) * HEADS + head) * HEAD_SIZE);
            else
                heads[i].write_cached(PagedKv(a, sequence, head).row(role, position, page), a, role,
                                      head);
        }
    }
}
