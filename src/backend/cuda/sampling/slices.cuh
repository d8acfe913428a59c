/* Choosing a token as backend/sampling.h specifies, by the Gumbel-max trick, for the sample that
 * shared.params describes.
 *
 * Block    (slice of the vocabulary, sample). Each block reduces its slice to a maximum and a best
 *          token, and the last block to finish merges those. Under filters, each block also lists
 *          its slice's largest logits as *candidates*, and the last block samples from those. Only
 *          if the filters keep more than MAX_SMALL_K tokens may it go through the whole row alone.
 */
#pragma once

#include "backend/cuda/sampling/filters.cuh"

/* How many of its largest logits a slice must list; 0 if candidates would be of no use. */
INLINE int candidates_wanted(const mr_sampler_input &params)
{
    if (!has_filters(params) || params.top_k > MAX_SMALL_K) return 0;
    return params.top_k > 0 ? params.top_k : MAX_SMALL_K;
}

/* ---- Every block ----------------------------------------------------------------------------- */

INLINE float slice_mass(const Logits &logits, float max_logit)
{
    const Filters filters(max_logit);
    u64 total = 0;
    logits.for_each([&](int, float logit) { total += filters.mass(logit); });
    return float(reduce(total, Sum{})) * 0x1p-40f;
}

/* Reduces this block's slice of the row. Its token is the argmax: of the Gumbel-perturbed scores
 * when sampling without filters, and otherwise of the logits. Candidates go to shared.list. */
INLINE mr_sampler_slice summarize(const float *row)
{
    const mr_sampler_input &params = shared.params;
    int width = divide_up(WORDS, gridDim.x) * 32;
    int begin = blockIdx.x * width, end = min(begin + width, VOCABULARY);
    mr_sampler_slice slice = {};
    u64 best = 0;
    auto keep_best = [&](int token, float logit) { best = max(best, argmax_key(logit, token)); };

    Logits raw(row, begin, end, false);
    raw.for_each(
        [&](int token, float logit) { keep_best(token, logit < INFINITY ? logit : INFINITY); });
    u64 winner = reduce(best, Max{});
    slice.raw_max = score_of(winner);
    if (params.logprobs) {
        raw.for_each([&](int, float logit) { slice.raw_sum += expf(logit - slice.raw_max); });
        slice.raw_sum = reduce(slice.raw_sum, Sum{});
    }

    Logits logits(row, begin, end, true);
    if (logits.adjusted) {
        best = 0;
        logits.for_each(keep_best);
        winner = reduce(best, Max{});
    }
    slice.max_logit = score_of(winner);
    if (int k = candidates_wanted(params)) {
        float own = score_of(best);
        slice.n_candidates = list_from(logits, own, small_k_bound(own, k));
        if (params.top_k <= 0 && params.top_p < 1) slice.mass = slice_mass(logits, slice.max_logit);
    } else if (params.temperature > 0 && !has_filters(params) && params.forced < 0) {
        best = 0;
        logits.for_each([&](int token, float logit) {
            keep_best(token,
                      (logit - slice.max_logit) / params.temperature + gumbel(params.noise, token));
        });
        winner = reduce(best, Max{});
    }
    slice.score = score_of(winner), slice.token = token_of(winner);
    return slice;
}

/* Leaves the slice's results in the scratch. True in the last block of the sample to do so. */
INLINE bool scan_slice(const float *row, const mr_sampler_scratch &scratch)
{
    size_t block = blockIdx.y * gridDim.x + blockIdx.x;
    mr_sampler_slice slice = summarize(row);
    if (threadIdx.x == 0) scratch.slices[block] = slice;
    if (threadIdx.x < min(slice.n_candidates, FEW))
        scratch.candidates[block * FEW + threadIdx.x] = shared.list[threadIdx.x];
    return is_last_block(scratch.counters + blockIdx.y, gridDim.x);
}

/* ---- The last block -------------------------------------------------------------------------- */

/* All slices' candidates, in registers. Those of one slice go to different groups of
 * small_k_bound(), so the bound is at least each slice's own, and every logit of the row that
 * reaches it is a candidate. Each slice starts at another group, which keeps the bound tight. */
struct Candidates {
    static constexpr int SLICES_AT_ONCE = THREADS / FEW;
    static constexpr int ROTATION = 79; /* FEW over the golden ratio */
    Entry entries[MR_SAMPLER_MAX_SLICES / SLICES_AT_ONCE];

    /* Lane i has the `count` of slice i, or 0 if there is none. */
    INLINE Candidates(const Entry *all, int count)
    {
        int slice = threadIdx.x / FEW;
#pragma unroll
        for (Entry &entry : entries) {
            int index = (threadIdx.x + ROTATION * slice) % FEW;
            const Entry *from = all + slice * FEW + index;
            bool present = index < __shfl_sync(ALL_LANES, count, slice);
            entry.token = present ? __ldcg(&from->token) : 0;
            entry.logit = present ? __ldcg(&from->logit) : -INFINITY;
            slice += SLICES_AT_ONCE;
        }
    }

    template <class F> INLINE void for_each(F visit) const
    {
#pragma unroll
        for (Entry entry : entries)
            if (entry.logit > -INFINITY) visit(entry.token, entry.logit);
    }
};

/* The mass of the row, from that of the slice in each lane, is an estimate, since each slice has
 * rounded relative to its own maximum. A mass is off by a few parts in a million, and the margin is
 * 60. Without top-p, or with top-k, both bounds are 0. */
struct RowMass {
    u64 least = 0, most = 0;

    INLINE RowMass(const mr_sampler_slice &slice, const Filters &filters)
    {
        if (!filters.needs_row_mass) return;
        u64 own = slice.token < 0 ? 0 : u64(slice.mass * float(filters.mass(slice.max_logit)));
        u64 estimate = across_warp(own, Sum{}), margin = estimate >> 14;
        least = estimate - margin, most = estimate + margin;
    }
};

/* Whether the filters drop every logit below `bound`. The `count` others are in shared.list. */
INLINE bool drops_the_rest(const Filters &filters, float bound, int count, u64 row_mass)
{
    if (filters.has_top_k || bound == -INFINITY || filters.z(bound) < filters.log_min_p)
        return true;
    u64 own = threadIdx.x < count ? filters.mass(shared.list[threadIdx.x].logit) : 0;
    return filters.has_top_p && reduce(own, Sum{}) >= filters.needed(row_mass);
}

/* `all` is the sample's candidates, and each lane has a slice. */
INLINE int sample_filtered(const float *row, const Entry *all, const mr_sampler_slice &slice,
                           float max_logit)
{
    const Filters filters(max_logit);
    int k = candidates_wanted(shared.params);
    if (k && across_warp(u32(slice.n_candidates), Max{}) <= FEW) {
        const Candidates candidates(all, slice.n_candidates);
        const RowMass mass(slice, filters);
        float own = thread_maximum(candidates), bound = small_k_bound(own, k);
        int count = list_from(candidates, own, bound);
        if (count <= FEW && drops_the_rest(filters, bound, count, mass.most)) {
            /* A token that wins at both bounds on the mass wins at the exact mass too. */
            int token = sample_by_ranking(count, filters, mass.most);
            if (!filters.needs_row_mass || token == sample_by_ranking(count, filters, mass.least))
                return token;
        }
    }
    return sample_from_row(row, filters);
}

struct Choice {
    int token;              /* or NOT_FINITE or NO_CANDIDATE */
    float raw_max, log_sum; /* with logprobs: a raw logit less both is its logprob */
};

/* Every warp merges the slices, one in each lane. */
INLINE Choice choose(const float *row, const mr_sampler_scratch &scratch)
{
    const mr_sampler_input &params = shared.params;
    size_t first_block = blockIdx.y * gridDim.x;
    mr_sampler_slice slice = {-INFINITY, 0, -INFINITY, 0, NO_CANDIDATE, 0, 0};
    if (threadIdx.x % 32 < gridDim.x) {
        const mr_sampler_slice *own = scratch.slices + first_block + threadIdx.x % 32;
        slice = {__ldcg(&own->raw_max),     __ldcg(&own->raw_sum), __ldcg(&own->max_logit),
                 __ldcg(&own->score),       __ldcg(&own->token),   __ldcg(&own->mass),
                 __ldcg(&own->n_candidates)};
    }
    float raw_max = across_warp(slice.raw_max, Max{}), log_sum = 0;
    float max_logit = across_warp(slice.max_logit, Max{});
    if (params.logprobs)
        log_sum = logf(across_warp(slice.raw_sum * expf(slice.raw_max - raw_max), Sum{}));
    if (params.temperature > 0) slice.score += (slice.max_logit - max_logit) / params.temperature;
    int token =
        token_of(across_warp(slice.token < 0 ? 0 : argmax_key(slice.score, slice.token), Max{}));

    if (raw_max == INFINITY)
        token = NOT_FINITE;
    else if (params.forced >= 0 && raw_max > -INFINITY)
        token = params.forced;
    else if (token >= 0 && has_filters(params))
        token = sample_filtered(row, scratch.candidates + first_block * FEW, slice, max_logit);
    return {token, raw_max, log_sum};
}
