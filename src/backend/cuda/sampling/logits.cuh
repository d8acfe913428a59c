/* What a block of a sampling kernel works with: its shared memory, reductions, and a row of logits
 * as a sample's adjustments and token mask leave it.
 *
 * Defines  VOCABULARY; ADJUSTS, which is 0 if no sample has adjustments or a mask. */
#pragma once

#include "backend/cuda/runtime/common.cuh"
#include "backend/cuda/sampling/arguments.h"

constexpr int WARPS = 32, THREADS = 32 * WARPS, WORDS = divide_up(VOCABULARY, 32);
constexpr int MAX_LISTED = 2048;
/* So many values are ranked by comparing each with all the others, a thread for each. */
constexpr int FEW = MR_SAMPLER_MAX_CANDIDATES;
constexpr int NOT_FINITE = -1, NO_CANDIDATE = -2;

using Entry = mr_sampler_candidate;

struct Shared {
    u32 group_maxima[FEW];
    u64 masses[FEW];
    u64 scratch[WARPS];
    mr_sampler_input params;
    Entry list[MAX_LISTED];
    int n_listed;
    mr_sampler_adjustment revisions[MR_SAMPLER_MAX_DRAFTS];
    u32 unadjusted[WORDS]; /* bit set: tokens that are allowed and have no adjustment */
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

extern __shared__ __align__(16) u8 memory[];
#define shared (*reinterpret_cast<Shared *>(memory))

/* Reductions over a warp. With 32 warps in a block, shuffles would queue for the SM's one unit, so
 * integers go by redux.sync, in pieces that its 32 bits can hold. */
INLINE u32 across_warp(u32 value, Max)
{
    return __reduce_max_sync(ALL_LANES, value);
}

INLINE u64 across_warp(u64 value, Max)
{
    u32 high = across_warp(u32(value >> 32), Max{});
    return u64(high) << 32 | across_warp(value >> 32 == high ? u32(value) : 0u, Max{});
}

INLINE u64 across_warp(u64 value, Sum)
{
    constexpr int BITS = 22;
    u64 total = 0;
#pragma unroll
    for (int shift = 0; shift < 64; shift += BITS)
        total += u64(__reduce_add_sync(ALL_LANES, u32(value >> shift) % (1 << BITS))) << shift;
    return total;
}

INLINE float across_warp(float value, Max)
{
    return from_ordered_key(across_warp(ordered_key(value), Max{}));
}

INLINE float across_warp(float value, Sum)
{
    return warp_reduce(value, Sum{});
}

template <class T, class Op> INLINE T reduce(T value, Op op)
{
    __syncthreads();
    T *scratch = reinterpret_cast<T *>(shared.scratch);
    value = across_warp(value, op);
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
    __syncthreads();
    return across_warp(scratch[threadIdx.x % 32], op);
}

/* A key for argmax: larger for a higher score, and on a tie for a lower token. Zero means none. */
INLINE u64 argmax_key(float score, int token)
{
    return u64(ordered_key(score)) << 32 | ~u32(token);
}

INLINE int token_of(u64 key)
{
    return key ? ~u32(key) : NO_CANDIDATE;
}

INLINE float score_of(u64 key)
{
    return key ? from_ordered_key(key >> 32) : -INFINITY;
}

/* The logits of tokens [begin, end): raw, or after the sample's adjustments and token mask. The
 * whole block constructs it. */
struct Logits {
    const float *row;
    int begin, end;
    int n_changes; /* adjustments, and then revisions */
    bool adjusted;

    INLINE Logits(const float *row, int begin, int end, bool with_adjustments)
        : row(row), begin(begin), end(end),
          n_changes(shared.params.n_adjustments + shared.params.n_revisions),
          adjusted(ADJUSTS && with_adjustments && (shared.params.mask || n_changes))
    {
        if (!adjusted) return;
        const mr_sampler_input &params = shared.params;
        __syncthreads();
        if (threadIdx.x < params.n_revisions)
            shared.revisions[threadIdx.x] = params.revisions[threadIdx.x];
        for (int word = begin / 32 + threadIdx.x; 32 * word < end; word += THREADS)
            shared.unadjusted[word] = params.mask ? params.mask[word] : ~0u;
        __syncthreads();
        for (int i = threadIdx.x; i < n_changes; i += THREADS) {
            int token = change(i).token;
            atomicAnd(&shared.unadjusted[token / 32], ~(1u << token % 32));
        }
        __syncthreads();
    }

    static INLINE mr_sampler_adjustment change(int index)
    {
        int revision = index - shared.params.n_adjustments;
        return revision < 0 ? shared.params.adjustments[index] : shared.revisions[revision];
    }

    /* Whether a later revision replaces the change at `index`, which is of `token`. */
    static INLINE bool is_replaced(int index, int token)
    {
        const mr_sampler_input &params = shared.params;
        bool replaced = false;
#pragma unroll 1
        for (int i = max(index + 1 - params.n_adjustments, 0); i < params.n_revisions; i++)
            replaced |= shared.revisions[i].token == token;
        return replaced;
    }

    /* Calls visit(token, logit) for this thread's share of the tokens, skipping -infinity. */
    template <class F> INLINE void for_each(F visit) const
    {
        constexpr int UNROLL = 8;
        for (int first = begin + threadIdx.x; first < end; first += UNROLL * THREADS) {
            float logits[UNROLL];
#pragma unroll
            for (int i = 0; i < UNROLL; i++)
                logits[i] = first + i * THREADS < end ? row[first + i * THREADS] : -INFINITY;
#pragma unroll
            for (int i = 0; i < UNROLL; i++) {
                u32 token = first + i * THREADS;
                if (logits[i] != -INFINITY &&
                    (!adjusted || shared.unadjusted[token / 32] >> token % 32 & 1))
                    visit(token, logits[i]);
            }
        }
        const mr_sampler_input &params = shared.params;
#pragma unroll 1
        for (int i = threadIdx.x; adjusted && i < n_changes; i += THREADS) {
            mr_sampler_adjustment adjustment = change(i);
            if (adjustment.token < begin || adjustment.token >= end) continue;
            if (params.mask && !(params.mask[adjustment.token / 32] >> adjustment.token % 32 & 1))
                continue;
            if (is_replaced(i, adjustment.token)) continue;
            float logit = row[adjustment.token];
            logit = __fadd_rn(logit > 0 ? logit / adjustment.divisor : logit * adjustment.divisor,
                              adjustment.addend);
            if (logit > -INFINITY) visit(adjustment.token, fminf(logit, 0x1.fffffep127f));
        }
    }
};
