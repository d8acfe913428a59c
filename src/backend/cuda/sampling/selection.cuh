/* Finding the largest logits with no sort: a lower bound on the threshold comes from the threads'
 * own maxima, the logits that reach the bound are listed, and the rest is done on that short list.
 *
 * A *set* is anything with a for_each() like that of Logits. The whole block calls each function.
 */
#pragma once

#include "backend/cuda/sampling/logits.cuh"

template <class Set> INLINE float thread_maximum(const Set &set)
{
    float own = -INFINITY;
    set.for_each([&](int, float logit) { own = fmaxf(own, logit); });
    return own;
}

/* On average 89 logits reach small_k_bound() at this k, give or take 6, so they are still FEW. */
constexpr int MAX_SMALL_K = FEW / 2;

/* A lower bound on a set's k-th largest logit, given each thread's maximum: the k-th largest of the
 * maxima of FEW groups of threads. Likely tokens often have neighbouring ids, so neighbouring
 * threads go to different groups. */
INLINE float small_k_bound(float own, int k)
{
    if (threadIdx.x < FEW) shared.group_maxima[threadIdx.x] = 0;
    __syncthreads();
    if (own > -INFINITY) atomicMax(&shared.group_maxima[threadIdx.x % FEW], ordered_key(own));
    __syncthreads();
    u32 key = 0;
    if (threadIdx.x < FEW) {
        key = shared.group_maxima[threadIdx.x];
        int n_reaching = 0;
#pragma unroll 32
        for (u32 other : shared.group_maxima) n_reaching += other >= key;
        if (n_reaching < k) key = 0;
    }
    key = reduce(key, Max{});
    return key ? from_ordered_key(key) : -INFINITY;
}

/* Puts the logits that reach `bound` in shared.list, and returns their number, which is over
 * MAX_LISTED if they did not fit. `own` is the thread's maximum. */
template <class Set> INLINE int list_from(const Set &set, float own, float bound)
{
    __syncthreads();
    if (threadIdx.x == 0) shared.n_listed = 0;
    __syncthreads();
    int place = 0;
    if (own >= bound)
        set.for_each([&](int token, float logit) {
            if (logit < bound || place >= MAX_LISTED) return;
            place = atomicAdd(&shared.n_listed, 1);
            if (place < MAX_LISTED) shared.list[place] = {token, logit};
        });
    __syncthreads();
    return shared.n_listed;
}

/* The logits that reach `bound`. They are listed in shared memory if they fit, and otherwise read
 * from the row again on every visit. */
struct Shortlist {
    const Logits &logits;
    float bound;
    int count;

    INLINE Shortlist(const Logits &logits, float own, float bound)
        : logits(logits), bound(bound), count(list_from(logits, own, bound))
    {
    }

    template <class F> INLINE void for_each(F visit) const
    {
        if (count > MAX_LISTED)
            return logits.for_each([&](int token, float logit) {
                if (logit >= bound) visit(token, logit);
            });
#pragma unroll 1
        for (int i = threadIdx.x; i < count; i += THREADS)
            visit(shared.list[i].token, shared.list[i].logit);
    }
};

/* Each thread's largest logit. These are a subset of the row, so a threshold that is found among
 * them is a lower bound on the true one. */
struct ThreadMaxima {
    float own;

    template <class F> INLINE void for_each(F visit) const
    {
        if (own > -INFINITY) visit(0, own);
    }
};

template <class Set, class Weight>
INLINE u64 weight_from(const Set &set, float floor, Weight weight)
{
    u64 total = 0;
    set.for_each([&](int, float logit) { total += logit >= floor ? weight(logit) : 0; });
    return reduce(total, Sum{});
}

/* The highest logit such that the weights of the logits at or above it add up to `needed`, or
 * -infinity if there is none. It bisects on the 32 bits of ordered_key(). */
template <class Set, class Weight> INLINE float threshold(const Set &set, u64 needed, Weight weight)
{
    u32 key = 0;
#pragma unroll 1
    for (u32 bit = 1u << 31; bit; bit /= 2)
        if (weight_from(set, from_ordered_key(key | bit), weight) >= needed) key |= bit;
    return key ? from_ordered_key(key) : -INFINITY;
}

INLINE u64 one(float)
{
    return 1;
}
