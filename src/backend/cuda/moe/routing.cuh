/* MoE top-k routing: from a token's router logits to its active experts and their weights, as
 * mr_moe_op defines them.
 *
 * Warp     Does all of it in registers, cheaply enough for every block that needs the routing to
 *          repeat it. Lane i has the experts i, i + 32 and so on. Experts are compared as integer
 *          keys, of which one instruction finds the warp's largest.
 * Defines  ROUTED, the number of routed experts, of which this rank has HELD; TOP_K;
 *          SHARED_EXPERTS; GROUPS, or 0, and TOP_GROUPS; SUM_EPSILON, as the bits of an f32;
 *          SIGMOID, CHOICE_BIAS, RANKS_BY_SCORES, RENORMALIZE, SHARED_GATE and SCALES_INPUT, each 0
 *          or 1. */
#pragma once

#include "backend/cuda/moe/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int N_EXPERTS = HELD + SHARED_EXPERTS, N_ACTIVE = TOP_K + SHARED_EXPERTS;
static_assert(N_ACTIVE <= 32 && GROUPS <= 32, "a lane holds one active expert, or one group");

constexpr bool EXPERT_PARALLEL = HELD < ROUTED;

/* Whether another rank holds the expert. Nothing writes the scratch rows of such an assignment, so
 * they may hold NaN, and must be left out rather than multiplied by zero. */
INLINE bool is_absent(int expert)
{
    return EXPERT_PARALLEL && expert < 0;
}

/* What an expert's result is multiplied by. */
INLINE float output_weight(float weight)
{
    return SCALES_INPUT ? 1 : weight;
}

/* It may be made before a PDL wait, which then hides the load of the choice bias. */
struct Router {
    static constexpr int PER_LANE = ROUTED ? divide_up(ROUTED, 32) : 1;
    const mr_routing_arguments &r;
    float biases[PER_LANE] = {};

    INLINE explicit Router(const mr_routing_arguments &r) : r(r)
    {
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            if (CHOICE_BIAS && exists(i)) biases[i] = r.choice_bias[32 * i + lane()];
    }

    /* Returns the token's k-th active expert in lane k; the shared ones are last. The logits are
     * read past L1, because a kernel may call this before its PDL wait. */
    INLINE mr_active_expert route(int token) const
    {
        const float *logits = r.logits + size_t(token) * r.logit_pitch;
        u32 keys[PER_LANE];
        float own[PER_LANE], shared_logit = SHARED_GATE ? __ldcg(logits + ROUTED) : 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            own[i] = exists(i) ? __ldcg(logits + 32 * i + lane()) : -INFINITY;
            float rank = RANKS_BY_SCORES ? __fadd_rn(sigmoid(own[i]), biases[i]) : own[i];
            keys[i] = exists(i) ? max(ordered_key(rank), 1u) : 0; /* even NaN picks a real expert */
        }
        if constexpr (GROUPS > 0) limit_to_groups(keys);

        mr_active_expert active = top_k(keys);
        if (RANKS_BY_SCORES) active.weight = logit_of(active.expert, own);
        active.weight =
            SIGMOID ? sigmoid_weight(active.weight) : softmax_weight(active.weight, own);
        if (r.factors && lane() < TOP_K) active.weight *= r.factors[active.expert];
        if (SHARED_EXPERTS > 1 ? lane() >= TOP_K : lane() == TOP_K)
            active.weight = SHARED_GATE ? 1 / (1 + __expf(-shared_logit)) : 1;
        if (EXPERT_PARALLEL) {
            active.expert = lane() < TOP_K ? active.expert - r.first_held : HELD;
            if (lane() < TOP_K && (active.expert < 0 || active.expert >= HELD)) active = {-1, 0};
        }
        if (SHARED_EXPERTS > 1 && lane() >= TOP_K) active.expert += lane() - TOP_K;
        return active;
    }

  private:
    static constexpr int GROUP_SIZE = ROUTED / (GROUPS ? GROUPS : 1);

    static INLINE u32 lane()
    {
        return threadIdx.x % 32;
    }
    static INLINE bool exists(int i)
    {
        return 32 * i + lane() < ROUTED;
    }

    /* Every kernel must choose the same experts, so no step here can be fused into an FMA. */
    static INLINE float sigmoid(float logit)
    {
        return __fdividef(1, __fadd_rn(1, fast_exp2(-LOG2_E * logit)));
    }

    /* The key of a group's best expert, or with the sigmoid of the sum of its best two. */
    static INLINE u32 group_key(const u32 (&keys)[PER_LANE], int group)
    {
        const int first = group * GROUP_SIZE;
        u32 best = 0, second = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            if (32 * i + 32 <= first || 32 * i >= first + GROUP_SIZE) continue;
            u32 key = 32 * i + lane() - first < u32(GROUP_SIZE) ? keys[i] : 0;
            second = max(second, min(best, key)), best = max(best, key);
        }
        u32 largest = __reduce_max_sync(ALL_LANES, best);
        if (!SIGMOID) return largest;
        u32 holder = __ffs(__ballot_sync(ALL_LANES, best == largest)) - 1;
        u32 next = __reduce_max_sync(ALL_LANES, lane() == holder ? second : best);
        return ordered_key(from_ordered_key(largest) + from_ordered_key(next));
    }

    /* Clears the keys outside the best groups. Lane g counts the groups that beat group g. */
    static INLINE void limit_to_groups(u32 (&keys)[PER_LANE])
    {
        u32 own = 0, n_better = 0;
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            u32 key = group_key(keys, g);
            if (lane() == g) own = key;
        }
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            u32 other = __shfl_sync(ALL_LANES, own, g);
            n_better += g < lane() ? other >= own : other > own;
        }
        u32 kept = __ballot_sync(ALL_LANES, n_better < TOP_GROUPS);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            if (exists(i) && !(kept >> (32 * i + lane()) / GROUP_SIZE & 1)) keys[i] = 0;
    }

    /* Gives lane k the k-th best expert, with its key's value as the weight, and uses up the keys.
     */
    static INLINE mr_active_expert top_k(u32 (&keys)[PER_LANE])
    {
        /* Unrolled, 22 of 512 would be some 20 KB of instructions that each run once. */
        constexpr int UNROLLED = TOP_K > 0 && TOP_K * PER_LANE <= 160 ? TOP_K : 1;
        mr_active_expert active = {ROUTED, -INFINITY};
#pragma unroll UNROLLED
        for (int k = 0; k < TOP_K; k++) {
            u32 best = 0, first = ~0u;
#pragma unroll
            for (u32 key : keys) best = max(best, key);
            best = __reduce_max_sync(ALL_LANES, best);
#pragma unroll
            for (int i = PER_LANE - 1; i >= 0; i--)
                first = keys[i] == best ? 32 * i + lane() : first;
            first = __reduce_min_sync(ALL_LANES, first);
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) keys[i] = first == 32 * i + lane() ? 0 : keys[i];
            if (lane() == k) active = {int(first), from_ordered_key(best)};
        }
        return active;
    }

    /* In the lanes past TOP_K this gives -INFINITY, as top_k() does. */
    static INLINE float logit_of(u32 expert, const float (&own)[PER_LANE])
    {
        float logit = -INFINITY;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            float candidate = __shfl_sync(ALL_LANES, own[i], expert % 32);
            if (lane() < TOP_K && expert / 32 == i) logit = candidate;
        }
        return logit;
    }

    static INLINE float sigmoid_weight(float logit)
    {
        float score = sigmoid(logit);
        if (!RENORMALIZE) return score;
        return score / (warp_reduce(score, Sum{}) + __uint_as_float(SUM_EPSILON));
    }

    static INLINE float softmax_weight(float logit, const float (&own)[PER_LANE])
    {
        float largest = __shfl_sync(ALL_LANES, logit, 0), term = __expf(logit - largest), all = 0;
#pragma unroll
        for (float other : own) all += __expf(other - largest);
        if (RENORMALIZE && SUM_EPSILON)
            return term / warp_reduce(term + __uint_as_float(SUM_EPSILON) * all, Sum{});
        return term / warp_reduce(RENORMALIZE ? term : all, Sum{});
    }
};
