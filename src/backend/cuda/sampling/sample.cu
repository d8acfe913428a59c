/* sample: chooses a token from each row of logits, as backend/sampling.h specifies. It samples by
 * the Gumbel-max trick, and finds the top-k and top-p thresholds by bisection, with no sort.
 *
 * Layout   Logits are f32 [rows][VOCABULARY].
 * Block    (slice of the vocabulary, sample). Each block reduces its slice to a maximum and a best
 *          token, and the last block to finish merges those. For top-k, top-p, min-p or
 *          logprobs, that block then goes through the whole row alone: it finds a lower bound on
 *          the threshold, lists the logits that reach it, and bisects on that short list. The
 *          probabilities for top-p are fixed-point integers, so their sum is the same in any order.
 * Defines  VOCABULARY.
 * Check    The CPU back end's sampler, whose tokens it must choose. */
#include "backend/cuda/sampling/arguments.h"
#include "backend/cuda/sampling/gumbel.cuh"

constexpr int WARPS = 32, THREADS = 32 * WARPS, WORDS = divide_up(VOCABULARY, 32),
              MAX_LISTED = 2048;
constexpr int NOT_FINITE = -1, NO_CANDIDATE = -2;

struct Entry {
    int token;
    float logit;
};

struct Shared {
    u64 scratch[WARPS];
    mr_sampler_input params;
    Entry list[MAX_LISTED];
    int n_listed;
    u32 unadjusted[WORDS]; /* bit set: tokens that are allowed and have no adjustment */
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

extern __shared__ __align__(16) u8 memory[];
#define shared (*reinterpret_cast<Shared *>(memory))

template <class T, class Op> INLINE T reduce(T value, Op op)
{
    __syncthreads();
    T *scratch = reinterpret_cast<T *>(shared.scratch);
    value = warp_reduce(value, op);
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_reduce(scratch[threadIdx.x % 32], op);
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

/* The logits of tokens [begin, end): raw, or after the sample's adjustments and token mask. */
struct Logits {
    const float *row;
    int begin, end;
    bool adjusted;

    INLINE Logits(const float *row, int begin, int end, bool with_adjustments)
        : row(row), begin(begin), end(end),
          adjusted(with_adjustments && (shared.params.mask || shared.params.n_adjustments))
    {
        if (!adjusted) return;
        const mr_sampler_input &params = shared.params;
        __syncthreads();
        for (int word = begin / 32 + threadIdx.x; 32 * word < end; word += THREADS)
            shared.unadjusted[word] = params.mask ? params.mask[word] : ~0u;
        __syncthreads();
        for (int i = threadIdx.x; i < params.n_adjustments; i += THREADS)
            atomicAnd(&shared.unadjusted[params.adjustments[i].token / 32],
                      ~(1u << params.adjustments[i].token % 32));
        __syncthreads();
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
        for (int i = threadIdx.x; adjusted && i < params.n_adjustments; i += THREADS) {
            mr_sampler_adjustment adjustment = params.adjustments[i];
            if (adjustment.token < begin || adjustment.token >= end) continue;
            if (params.mask && !(params.mask[adjustment.token / 32] >> adjustment.token % 32 & 1))
                continue;
            float logit = row[adjustment.token];
            logit = __fadd_rn(logit > 0 ? logit / adjustment.divisor : logit * adjustment.divisor,
                              adjustment.addend);
            if (logit > -INFINITY) visit(adjustment.token, fminf(logit, 0x1.fffffep127f));
        }
    }
};

/* The logits that reach `bound`. They are listed in shared memory if they fit, and otherwise read
 * from the row again on every visit. */
struct Shortlist {
    const Logits &logits;
    float bound;
    int count;

    INLINE Shortlist(const Logits &logits, float bound) : logits(logits), bound(bound)
    {
        __syncthreads();
        if (threadIdx.x == 0) shared.n_listed = 0;
        __syncthreads();
        int place = 0;
        logits.for_each([&](int token, float logit) {
            if (logit < bound || place >= MAX_LISTED) return;
            place = atomicAdd(&shared.n_listed, 1);
            if (place < MAX_LISTED) shared.list[place] = {token, logit};
        });
        __syncthreads();
        count = shared.n_listed;
    }

    template <class F> INLINE void for_each(F visit) const
    {
        if (count > MAX_LISTED)
            return logits.for_each([&](int token, float logit) {
                if (logit >= bound) visit(token, logit);
            });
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

INLINE bool has_filters(const mr_sampler_input &params)
{
    return params.temperature > 0 && (params.top_k > 0 || params.top_p < 1 || params.min_p > 0);
}

/* Applies top-k, top-p and min-p, and samples from what is left. mass() is a token's unnormalised
 * probability, in units of 2^-40. */
INLINE int sample_filtered(const Logits &logits, float max_logit)
{
    const mr_sampler_input &params = shared.params;
    float scale = fminf(LOG2_E / params.temperature, 0x1p127f);
    auto mass = [=](float logit) { return u64(fast_exp2(fmaf(logit - max_logit, scale, 40))); };
    auto needed = [&](u64 total) { return max(u64(ceil(total * double(params.top_p))), 1ull); };
    bool has_top_k = params.top_k > 0, has_top_p = params.top_p < 1;

    ThreadMaxima maxima = {-INFINITY};
    u64 total = 0;
    logits.for_each([&](int, float logit) {
        maxima.own = fmaxf(maxima.own, logit);
        if (has_top_p && !has_top_k) total += mass(logit);
    });
    total = reduce(total, Sum{});
    float floor = has_top_k   ? threshold(maxima, params.top_k, one)
                  : has_top_p ? threshold(maxima, needed(total), mass)
                              : -INFINITY;

    Shortlist list(logits, floor);
    if (has_top_k) floor = threshold(list, params.top_k, one);
    if (has_top_k && has_top_p) total = weight_from(list, floor, mass);
    if (has_top_p) floor = fmaxf(floor, threshold(list, needed(total), mass));

    float log_min_p = params.min_p > 0 ? logf(params.min_p) : -INFINITY;
    u64 best = 0;
    list.for_each([&](int token, float logit) {
        float z = (logit - max_logit) / params.temperature;
        if (logit >= floor && z >= log_min_p)
            best = max(best, argmax_key(z + gumbel(params.noise, token), token));
    });
    return token_of(reduce(best, Max{}));
}

/* 1, plus the number of larger logits. */
INLINE int rank_of(float logit, const Logits &logits)
{
    u64 n_larger = 0;
    logits.for_each([&](int, float other) { n_larger += other > logit; });
    return 1 + int(reduce(n_larger, Sum{}));
}

/* Writes the top logprobs, by repeated argmax over a short list. */
INLINE void report_top(mr_sampler_result &result, const Logits &logits, float max_logit,
                       float log_sum)
{
    ThreadMaxima maxima = {-INFINITY};
    logits.for_each([&](int, float logit) { maxima.own = fmaxf(maxima.own, logit); });
    Shortlist list(logits, threshold(maxima, shared.params.n_top, one));
    u64 previous = ~0ull;
    for (int i = 0, hole = 0; i < min(shared.params.n_top, VOCABULARY); i++) {
        u64 best = 0;
        list.for_each([&](int token, float logit) {
            if (argmax_key(logit, token) < previous) best = max(best, argmax_key(logit, token));
        });
        previous = reduce(best, Max{});
        if (threadIdx.x > 0) continue;
        while (!previous && logits.row[hole] > -INFINITY) hole++; /* pads with -infinity tokens */
        result.top[i].token = previous ? token_of(previous) : hole++;
        result.top[i].logprob =
            previous ? from_ordered_key(previous >> 32) - max_logit - log_sum : -INFINITY;
    }
}

/* Reduces this block's slice of the row. Its token is the argmax: of the Gumbel-perturbed scores
 * when sampling without filters, and otherwise of the logits. */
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
    best = reduce(best, Max{});
    slice.raw_max = best ? from_ordered_key(best >> 32) : -INFINITY;
    if (params.logprobs) {
        raw.for_each([&](int, float logit) { slice.raw_sum += expf(logit - slice.raw_max); });
        slice.raw_sum = reduce(slice.raw_sum, Sum{});
    }

    Logits logits(row, begin, end, true);
    if (logits.adjusted) {
        best = 0;
        logits.for_each(keep_best);
        best = reduce(best, Max{});
    }
    slice.max_logit = best ? from_ordered_key(best >> 32) : -INFINITY;
    if (params.temperature > 0 && !has_filters(params) && params.forced < 0) {
        best = 0;
        logits.for_each([&](int token, float logit) {
            keep_best(token,
                      (logit - slice.max_logit) / params.temperature + gumbel(params.noise, token));
        });
        best = reduce(best, Max{});
    }
    slice.score = from_ordered_key(best >> 32), slice.token = token_of(best);
    return slice;
}

extern "C" __global__ void __launch_bounds__(THREADS) sample(const mr_sampler_arguments a)
{
    if (threadIdx.x < sizeof(mr_sampler_input) / 4)
        reinterpret_cast<u32 *>(&shared.params)[threadIdx.x] =
            reinterpret_cast<const u32 *>(a.samples + blockIdx.y)[threadIdx.x];
    __syncthreads();
    pdl_wait();
    const mr_sampler_input &params = shared.params;
    const float *row = a.logits + size_t(params.row) * VOCABULARY;
    mr_sampler_slice *slices = a.slices + blockIdx.y * gridDim.x, slice = summarize(row);
    if (threadIdx.x == 0) slices[blockIdx.x] = slice;
    if (!is_last_block(a.counters + blockIdx.y, gridDim.x)) return;

    /* Every warp merges the slices, of which there are at most 32. */
    slice = {-INFINITY, 0, -INFINITY, 0, NO_CANDIDATE};
    if (threadIdx.x % 32 < gridDim.x) {
        const mr_sampler_slice *own = slices + threadIdx.x % 32;
        slice = {__ldcg(&own->raw_max), __ldcg(&own->raw_sum), __ldcg(&own->max_logit),
                 __ldcg(&own->score), __ldcg(&own->token)};
    }
    float raw_max = warp_reduce(slice.raw_max, Max{}),
          max_logit = warp_reduce(slice.max_logit, Max{});
    float log_sum = logf(warp_reduce(slice.raw_sum * expf(slice.raw_max - raw_max), Sum{}));
    if (params.temperature > 0) slice.score += (slice.max_logit - max_logit) / params.temperature;
    int token =
        token_of(warp_reduce(slice.token < 0 ? 0 : argmax_key(slice.score, slice.token), Max{}));

    if (raw_max == INFINITY)
        token = NOT_FINITE;
    else if (params.forced >= 0)
        token = params.forced;
    else if (token >= 0 && has_filters(params))
        token = sample_filtered(Logits(row, 0, VOCABULARY, true), max_logit);

    mr_sampler_result &result = a.results[blockIdx.y];
    int rank = 0;
    if (token >= 0 && params.logprobs) {
        Logits raw(row, 0, VOCABULARY, false);
        rank = row[token] == raw_max ? 1 : rank_of(row[token], raw);
        if (params.n_top) report_top(result, raw, raw_max, log_sum);
    }
    if (threadIdx.x > 0) return;
    result.rank = rank;
    result.token = token;
    result.logprob = token >= 0 && params.logprobs ? row[token] - raw_max - log_sum : 0;
    if (params.slot >= 0) a.slots[params.slot] = max(token, 0);
}
