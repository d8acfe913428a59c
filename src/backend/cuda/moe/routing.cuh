/* From a token's router logits to its experts and their weights, as mr_moe_op defines them.
 * A warp does it in registers, cheaply enough for every block that needs the answer to do it again.
 *
 * Defines  ROUTED, TOP_K, SHARED_EXPERT, RENORMALIZE. */
#pragma once

#include "backend/cuda/moe/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int N_EXPERTS = ROUTED + SHARED_EXPERT, CHOICES = TOP_K + SHARED_EXPERT;
static_assert(CHOICES <= 32, "a lane holds a choice");

/* Lane i gets choice i. The logits come from L2, as a kernel may read them before its wait. */
INLINE mr_choice choose_experts(const mr_routing_arguments &r, int token)
{
    constexpr int OWN = ROUTED ? divide_up(ROUTED, 32) : 1;
    const float *logits = r.logits + size_t(token) * r.logit_pitch;
    u32 lane = threadIdx.x % 32, keys[OWN];
    float own[OWN], shared_logit = SHARED_EXPERT ? __ldcg(logits + ROUTED) : 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        bool present = 32 * i + lane < ROUTED;
        own[i] = present ? __ldcg(logits + 32 * i + lane) : -INFINITY;
        keys[i] = present ? max(ordered_key(own[i]), 1u) : 0; /* even NaN picks a real expert */
    }

    mr_choice choice = {ROUTED, -INFINITY};
#pragma unroll
    for (int place = 0; place < TOP_K; place++) {
        u32 best = 0, first = ~0u;
#pragma unroll
        for (u32 key : keys) best = max(best, key);
        best = __reduce_max_sync(ALL_LANES, best);
#pragma unroll
        for (int i = OWN - 1; i >= 0; i--) first = keys[i] == best ? 32 * i + lane : first;
        first = __reduce_min_sync(ALL_LANES, first);
#pragma unroll
        for (int i = 0; i < OWN; i++) keys[i] = first == 32 * i + lane ? 0 : keys[i];
        if (lane == place) choice = {int(first), from_ordered_key(best)};
    }

    float largest = __shfl_sync(ALL_LANES, choice.weight, 0), total = 0;
    choice.weight = __expf(choice.weight - largest);
#pragma unroll
    for (float logit : own) total += __expf(logit - largest);
    choice.weight /= warp_reduce(RENORMALIZE ? choice.weight : total, Sum{});
    if (r.factors && lane < TOP_K) choice.weight *= r.factors[choice.expert];
    if (lane == TOP_K) choice.weight = 1 / (1 + __expf(-shared_logit));
    return choice;
}
