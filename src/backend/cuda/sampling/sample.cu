/* sample: the draws of sampling.h, without a sort.
 *
 * Block    (slice, draw). Each reduces its slice of the row to a largest logit and a best score.
 *          Without filters the last block to finish only has to compare those. With filters, or for
 *          top logprobs, it goes through the row alone: it finds a bound that keeps a short list,
 *          and bisects on that list for the exact threshold.
 * Order    Masses are integers, so no result depends on the order in which threads add them.
 * Defines  VOCABULARY. */
#include "backend/cuda/runtime/common.cuh"
#include "backend/cuda/sampling/arguments.h"

constexpr int WARPS = 32, THREADS = 32 * WARPS, WORDS = divide_up(VOCABULARY, 32), LIST = 2048;
constexpr int NOT_FINITE = -1, NO_CANDIDATE = -2;

struct Entry {
    int token;
    float logit;
};

struct Shared {
    u64 scratch[WARPS];
    mr_sampler_input draw;
    Entry list[LIST];
    int n_listed;
    u32 plain[WORDS]; /* tokens that are allowed and not edited */
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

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

/* Larger for a higher score, and then for a lower token. Zero stands for none. */
INLINE u64 rank_of(float score, int token)
{
    return u64(ordered_key(score)) << 32 | ~u32(token);
}

INLINE int token_of(u64 rank)
{
    return rank ? ~u32(rank) : NO_CANDIDATE;
}

/* mr_gumbel() of the host. */
INLINE float gumbel(u64 noise, int token)
{
    return -logf(-log1pf(-(float(u32(mix(noise + token) >> 33)) + 0.5f) * 0x1.fffffep-32f));
}

/* The logits of tokens [begin, end), as they are or after the draw's edits and mask. */
struct Logits {
    const float *row;
    int begin, end;
    bool adjusted;

    INLINE Logits(const float *row, int begin, int end, bool with_edits)
        : row(row), begin(begin), end(end),
          adjusted(with_edits && (shared.draw.mask || shared.draw.n_adjustments))
    {
        if (!adjusted) return;
        const mr_sampler_input &draw = shared.draw;
        __syncthreads();
        for (int word = begin / 32 + threadIdx.x; 32 * word < end; word += THREADS)
            shared.plain[word] = draw.mask ? draw.mask[word] : ~0u;
        __syncthreads();
        for (int i = threadIdx.x; i < draw.n_adjustments; i += THREADS)
            atomicAnd(&shared.plain[draw.adjustments[i].token / 32],
                      ~(1u << draw.adjustments[i].token % 32));
        __syncthreads();
    }

    /* Shares the tokens among the threads, leaving out any at -infinity. */
    template <class F> INLINE void each(F visit) const
    {
        constexpr int AT_ONCE = 8;
        for (int first = begin + threadIdx.x; first < end; first += AT_ONCE * THREADS) {
            float logits[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                logits[i] = first + i * THREADS < end ? row[first + i * THREADS] : -INFINITY;
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                u32 token = first + i * THREADS;
                if (logits[i] != -INFINITY &&
                    (!adjusted || shared.plain[token / 32] >> token % 32 & 1))
                    visit(token, logits[i]);
            }
        }
        const mr_sampler_input &draw = shared.draw;
        for (int i = threadIdx.x; adjusted && i < draw.n_adjustments; i += THREADS) {
            mr_sampler_adjustment adjustment = draw.adjustments[i];
            if (adjustment.token < begin || adjustment.token >= end) continue;
            if (draw.mask && !(draw.mask[adjustment.token / 32] >> adjustment.token % 32 & 1))
                continue;
            float logit = row[adjustment.token];
            logit = __fadd_rn(logit > 0 ? logit / adjustment.divisor : logit * adjustment.divisor,
                              adjustment.addend);
            if (logit > -INFINITY) visit(adjustment.token, fminf(logit, 0x1.fffffep127f));
        }
    }
};

/* The logits that reach a bound: from a list if they fit in it, and else from the row each time. */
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
        logits.each([&](int token, float logit) {
            if (logit < bound || place >= LIST) return;
            place = atomicAdd(&shared.n_listed, 1);
            if (place < LIST) shared.list[place] = {token, logit};
        });
        __syncthreads();
        count = shared.n_listed;
    }

    template <class F> INLINE void each(F visit) const
    {
        if (count > LIST)
            return logits.each([&](int token, float logit) {
                if (logit >= bound) visit(token, logit);
            });
        for (int i = threadIdx.x; i < count; i += THREADS)
            visit(shared.list[i].token, shared.list[i].logit);
    }
};

/* One logit for each thread. A threshold found among these is a bound on the true one. */
struct Peaks {
    float own;

    template <class F> INLINE void each(F visit) const
    {
        if (own > -INFINITY) visit(0, own);
    }
};

template <class Set, class Weight> INLINE u64 weigh_from(const Set &set, float floor, Weight weight)
{
    u64 total = 0;
    set.each([&](int, float logit) { total += logit >= floor ? weight(logit) : 0; });
    return reduce(total, Sum{});
}

/* The highest threshold at and above which the weights reach `needed`, or -infinity. */
template <class Set, class Weight> INLINE float threshold(const Set &set, u64 needed, Weight weight)
{
    u32 key = 0;
#pragma unroll 1
    for (u32 bit = 1u << 31; bit; bit /= 2)
        if (weigh_from(set, from_ordered_key(key | bit), weight) >= needed) key |= bit;
    return key ? from_ordered_key(key) : -INFINITY;
}

INLINE u64 one(float)
{
    return 1;
}

INLINE bool has_filters(const mr_sampler_input &draw)
{
    return draw.temperature > 0 && (draw.top_k > 0 || draw.top_p < 1 || draw.min_p > 0);
}

INLINE int draw_filtered(const Logits &logits, float largest)
{
    const mr_sampler_input &draw = shared.draw;
    float sharpness = fminf(LOG2_E / draw.temperature, 0x1p127f);
    auto mass = [=](float logit) { return u64(fast_exp2(fmaf(logit - largest, sharpness, 40))); };
    auto needed = [&](u64 total) { return max(u64(ceil(total * double(draw.top_p))), 1ull); };
    bool by_count = draw.top_k > 0, by_mass = draw.top_p < 1;

    Peaks peaks = {-INFINITY};
    u64 total = 0;
    logits.each([&](int, float logit) {
        peaks.own = fmaxf(peaks.own, logit);
        if (by_mass && !by_count) total += mass(logit);
    });
    total = reduce(total, Sum{});
    float floor = by_count  ? threshold(peaks, draw.top_k, one)
                  : by_mass ? threshold(peaks, needed(total), mass)
                            : -INFINITY;

    Shortlist list(logits, floor);
    if (by_count) floor = threshold(list, draw.top_k, one);
    if (by_count && by_mass) total = weigh_from(list, floor, mass);
    if (by_mass) floor = fmaxf(floor, threshold(list, needed(total), mass));

    float least = draw.min_p > 0 ? logf(draw.min_p) : -INFINITY;
    u64 best = 0;
    list.each([&](int token, float logit) {
        float z = (logit - largest) / draw.temperature;
        if (logit >= floor && z >= least)
            best = max(best, rank_of(z + gumbel(draw.noise, token), token));
    });
    return token_of(reduce(best, Max{}));
}

INLINE void report_top(mr_sampler_result &result, const Logits &logits, float largest,
                       float log_mass)
{
    Peaks peaks = {-INFINITY};
    logits.each([&](int, float logit) { peaks.own = fmaxf(peaks.own, logit); });
    Shortlist list(logits, threshold(peaks, shared.draw.n_top, one));
    u64 previous = ~0ull;
    for (int i = 0, hole = 0; i < min(shared.draw.n_top, VOCABULARY); i++) {
        u64 best = 0;
        list.each([&](int token, float logit) {
            if (rank_of(logit, token) < previous) best = max(best, rank_of(logit, token));
        });
        previous = reduce(best, Max{});
        if (threadIdx.x > 0) continue;
        while (!previous && logits.row[hole] > -INFINITY) hole++; /* too few were finite */
        result.top[i].token = previous ? token_of(previous) : hole++;
        result.top[i].logprob =
            previous ? from_ordered_key(previous >> 32) - largest - log_mass : -INFINITY;
    }
}

INLINE mr_sampler_slice summarize(const float *row)
{
    const mr_sampler_input &draw = shared.draw;
    int width = divide_up(WORDS, gridDim.x) * 32;
    int begin = blockIdx.x * width, end = min(begin + width, VOCABULARY);
    mr_sampler_slice slice = {};
    u64 best = 0;
    auto rank_logit = [&](int token, float logit) { best = max(best, rank_of(logit, token)); };

    Logits raw(row, begin, end, false);
    raw.each(
        [&](int token, float logit) { rank_logit(token, logit < INFINITY ? logit : INFINITY); });
    best = reduce(best, Max{});
    slice.raw_largest = best ? from_ordered_key(best >> 32) : -INFINITY;
    if (draw.logprobs) {
        raw.each([&](int, float logit) { slice.raw_mass += expf(logit - slice.raw_largest); });
        slice.raw_mass = reduce(slice.raw_mass, Sum{});
    }

    Logits logits(row, begin, end, true);
    if (logits.adjusted) {
        best = 0;
        logits.each(rank_logit);
        best = reduce(best, Max{});
    }
    slice.largest = best ? from_ordered_key(best >> 32) : -INFINITY;
    if (draw.temperature > 0 && !has_filters(draw) && draw.forced < 0) {
        best = 0;
        logits.each([&](int token, float logit) {
            rank_logit(token,
                       (logit - slice.largest) / draw.temperature + gumbel(draw.noise, token));
        });
        best = reduce(best, Max{});
    }
    slice.score = from_ordered_key(best >> 32), slice.token = token_of(best);
    return slice;
}

extern "C" __global__ void __launch_bounds__(THREADS) sample(const mr_sampler_arguments a)
{
    if (threadIdx.x < sizeof(mr_sampler_input) / 4)
        reinterpret_cast<u32 *>(&shared.draw)[threadIdx.x] =
            reinterpret_cast<const u32 *>(a.samples + blockIdx.y)[threadIdx.x];
    __syncthreads();
    pdl_wait();
    const mr_sampler_input &draw = shared.draw;
    const float *row = a.logits + size_t(draw.row) * VOCABULARY;
    mr_sampler_slice *slices = a.slices + blockIdx.y * gridDim.x, slice = summarize(row);
    if (threadIdx.x == 0) slices[blockIdx.x] = slice;
    if (!is_last_block(a.counters + blockIdx.y, gridDim.x)) return;

    /* Every warp merges the slices, of which there are at most 32. */
    slice = {-INFINITY, 0, -INFINITY, 0, NO_CANDIDATE};
    if (threadIdx.x % 32 < gridDim.x) {
        const mr_sampler_slice *own = slices + threadIdx.x % 32;
        slice = {__ldcg(&own->raw_largest), __ldcg(&own->raw_mass), __ldcg(&own->largest),
                 __ldcg(&own->score), __ldcg(&own->token)};
    }
    float raw_largest = warp_reduce(slice.raw_largest, Max{}),
          largest = warp_reduce(slice.largest, Max{});
    float log_mass =
        logf(warp_reduce(slice.raw_mass * expf(slice.raw_largest - raw_largest), Sum{}));
    if (draw.temperature > 0) slice.score += (slice.largest - largest) / draw.temperature;
    int token =
        token_of(warp_reduce(slice.token < 0 ? 0 : rank_of(slice.score, slice.token), Max{}));

    if (raw_largest == INFINITY)
        token = NOT_FINITE;
    else if (draw.forced >= 0)
        token = draw.forced;
    else if (token >= 0 && has_filters(draw))
        token = draw_filtered(Logits(row, 0, VOCABULARY, true), largest);

    mr_sampler_result &result = a.results[blockIdx.y];
    if (token >= 0 && draw.logprobs && draw.n_top)
        report_top(result, Logits(row, 0, VOCABULARY, false), raw_largest, log_mass);
    if (threadIdx.x > 0) return;
    result.token = token;
    result.logprob = token >= 0 && draw.logprobs ? row[token] - raw_largest - log_mass : 0;
    if (draw.slot >= 0) a.slots[draw.slot] = max(token, 0);
}
