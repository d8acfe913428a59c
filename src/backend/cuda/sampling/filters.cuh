/* Sampling under top-k, top-p and min-p. The probabilities for top-p are fixed-point integers, so
 * their sum is the same in any order, and every path here gives the same token. */
#pragma once

#include "backend/cuda/sampling/gumbel.cuh"
#include "backend/cuda/sampling/selection.cuh"

INLINE bool has_filters(const mr_sampler_input &params)
{
    return params.temperature > 0 && (params.top_k > 0 || params.top_p < 1 || params.min_p > 0);
}

/* The arithmetic of the filters, for a row with the largest logit `max_logit`. */
struct Filters {
    const mr_sampler_input &params = shared.params;
    bool has_top_k = params.top_k > 0, has_top_p = params.top_p < 1;
    bool needs_row_mass = has_top_p && !has_top_k;
    float scale = fminf(LOG2_E / params.temperature, 0x1p127f);
    float log_min_p = params.min_p > 0 ? logf(params.min_p) : -INFINITY;
    float max_logit;

    INLINE explicit Filters(float max_logit) : max_logit(max_logit)
    {
    }

    INLINE float z(float logit) const
    {
        return (logit - max_logit) / params.temperature;
    }

    /* A token's unnormalised probability, in units of 2^-40. */
    INLINE u64 mass(float logit) const
    {
        return u64(fast_exp2(fmaf(logit - max_logit, scale, 40)));
    }

    /* The mass that top-p keeps at least. */
    INLINE u64 needed(u64 total) const
    {
        return max(u64(ceil(total * double(params.top_p))), 1ull);
    }

    /* The argmax_key() of a token that top-k and top-p have kept, or none if min-p drops it. */
    INLINE u64 draw(int token, float logit) const
    {
        return z(logit) >= log_min_p ? argmax_key(z(logit) + gumbel(params.noise, token), token)
                                     : 0;
    }
};

/* These two sample from a list that holds every token that top-k and top-p keep. `total` is the
 * mass of the whole row, which only top-p without top-k needs. */

INLINE int sample_by_bisection(const Shortlist &list, const Filters &filters, u64 total)
{
    auto mass = [&](float logit) { return filters.mass(logit); };
    float floor = list.bound;
    if (filters.has_top_k) floor = threshold(list, shared.params.top_k, one);
    if (filters.has_top_k && filters.has_top_p) total = weight_from(list, floor, mass);
    if (filters.has_top_p) floor = fmaxf(floor, threshold(list, filters.needed(total), mass));
    u64 best = 0;
    list.for_each([&](int token, float logit) {
        if (logit >= floor) best = max(best, filters.draw(token, logit));
    });
    return token_of(reduce(best, Max{}));
}

/* The list is shared.list, with at most FEW entries. A filter keeps a token if the larger logits
 * do not yet satisfy it. */
INLINE int sample_by_ranking(int count, const Filters &filters, u64 total)
{
    bool kept = threadIdx.x < count;
    Entry own = shared.list[kept ? threadIdx.x : 0];
    if (kept) shared.masses[threadIdx.x] = filters.mass(own.logit);
    __syncthreads();
    int n_larger = 0;
    u64 larger_mass = 0;
    if (kept)
#pragma unroll 4
        for (int i = 0; i < count; i++) {
            bool larger = shared.list[i].logit > own.logit;
            n_larger += larger;
            larger_mass += larger * shared.masses[i];
        }
    if (filters.has_top_k) kept &= n_larger < shared.params.top_k;
    if (filters.has_top_k && filters.has_top_p)
        total = reduce(kept ? shared.masses[threadIdx.x] : 0, Sum{});
    if (filters.has_top_p) kept = kept && larger_mass < filters.needed(total);
    return token_of(reduce(kept ? filters.draw(own.token, own.logit) : 0, Max{}));
}

/* One block goes through the whole row. */
INLINE int sample_from_row(const float *row, const Filters &filters)
{
    auto mass = [&](float logit) { return filters.mass(logit); };
    Logits logits(row, 0, VOCABULARY, true);
    ThreadMaxima maxima = {-INFINITY};
    u64 total = 0;
    logits.for_each([&](int, float logit) {
        maxima.own = fmaxf(maxima.own, logit);
        if (filters.needs_row_mass) total += mass(logit);
    });
    total = reduce(total, Sum{});
    float bound = filters.has_top_k   ? threshold(maxima, shared.params.top_k, one)
                  : filters.has_top_p ? threshold(maxima, filters.needed(total), mass)
                                      : -INFINITY;
    Shortlist list(logits, maxima.own, bound);
    return list.count <= FEW ? sample_by_ranking(list.count, filters, total)
                             : sample_by_bisection(list, filters, total);
}
