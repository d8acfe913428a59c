/* index_top_k: lists a token's TOP_K best key blocks, in rising order. A radix select finds the
 * lowest score that wins, and a prefix sum then places the winners. Scores are not negative, so
 * their bits sort as integers.
 *
 * Bound    Latency: four passes over the scores, of which the last three find them in L1.
 * Block    One for each token. A thread takes four adjacent scores at a time.
 * Defines  Those of indexer.cuh.
 * Check    The CPU back end's indexer. */
#include "backend/cuda/indexer/indexer.cuh"

constexpr int THREADS = 32 * WARPS, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
constexpr int THREAD_BINS = BINS / THREADS;
static_assert(THREAD_BINS * THREADS == BINS, "the threads divide the bins");

/* The TOP_K best are all scores above `bits`, and the first `n_equal` that equal it. While the
 * select runs, `bits` has only the leading digits. */
struct Threshold {
    u32 bits, n_equal;
};

struct Shared {
    u32 bins[BINS], warp_sums[WARPS];
    Threshold threshold;
};

/* An exclusive prefix sum over the block. A barrier must come between two of them. */
struct Scan {
    u32 before, total = 0;

    INLINE Scan(Shared &shared, u32 own)
    {
        u32 through = own;
#pragma unroll
        for (int step = 1; step < 32; step *= 2) {
            u32 other = __shfl_up_sync(ALL_LANES, through, step);
            if (threadIdx.x % 32 >= step) through += other;
        }
        if (threadIdx.x % 32 == 31) shared.warp_sums[threadIdx.x / 32] = through;
        __syncthreads();
        before = through - own;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            if (warp < threadIdx.x / 32) before += shared.warp_sums[warp];
            total += shared.warp_sums[warp];
        }
    }
};

/* The scores of four blocks from `first` on, of which `count` exist. */
struct Scores {
    u32 bits[4];
    int count;

    INLINE Scores(const float *row, int first, int n_blocks) : count(n_blocks - first)
    {
        const uint4 v = *reinterpret_cast<const uint4 *>(row + (count > 0 ? first : 0));
        bits[0] = v.x, bits[1] = v.y, bits[2] = v.z, bits[3] = v.w;
    }
};

/* Adds the digit at `shift` to a threshold. */
INLINE Threshold refine(Shared &shared, Threshold known, const float *row, int n_blocks, int shift)
{
    u32 *own = shared.bins + THREAD_BINS * threadIdx.x, sum = 0; /* the largest digit is first */
#pragma unroll
    for (int i = 0; i < THREAD_BINS; i++) own[i] = 0;
    __syncthreads();
#pragma unroll 4
    for (int first = 4 * threadIdx.x; first < n_blocks; first += 4 * THREADS) {
        const Scores scores(row, first, n_blocks);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 digits = scores.bits[i] >> shift;
            if (i < scores.count && digits >> DIGIT_BITS == known.bits)
                atomicAdd(&shared.bins[BINS - 1 - digits % BINS], 1);
        }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < THREAD_BINS; i++) sum += own[i];
    u32 above = Scan(shared, sum).before;
#pragma unroll
    for (int i = 0; i < THREAD_BINS; above += own[i++])
        if (above < known.n_equal && above + own[i] >= known.n_equal)
            shared.threshold = {known.bits * BINS + BINS - 1 - (THREAD_BINS * threadIdx.x + i),
                                known.n_equal - above};
    __syncthreads();
    return shared.threshold;
}

extern "C" __global__ void __launch_bounds__(THREADS) index_top_k(const mr_indexer_arguments a)
{
    __shared__ Shared shared;
    const int token = a.first + blockIdx.x, n_blocks = count_blocks(a, token);
    const float *row = a.scores + size_t(blockIdx.x) * a.score_pitch;
    int *chosen = a.chosen + size_t(token) * CHOSEN_PITCH;
    pdl_wait();
    if (n_blocks <= TOP_K) return;

    Threshold threshold = {0, TOP_K};
#pragma unroll 1
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS)
        threshold = refine(shared, threshold, row, n_blocks, shift);

    /* One sum counts both: the scores above the threshold in its low half, and the equal ones. */
    u32 all_above = 0, all_equal = 0;
    for (int start = 0; start < n_blocks; start += 4 * THREADS) {
        const int first = start + 4 * threadIdx.x;
        const Scores scores(row, first, n_blocks);
        u32 counts = 0;
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (i < scores.count)
                counts +=
                    (scores.bits[i] > threshold.bits) + ((scores.bits[i] == threshold.bits) << 16);
        const Scan scan(shared, counts);
        u32 above = all_above + (scan.before & 0xFFFF), equal = all_equal + (scan.before >> 16);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (i >= scores.count || scores.bits[i] < threshold.bits) continue;
            const bool ties = scores.bits[i] == threshold.bits;
            if (!ties || equal < threshold.n_equal)
                chosen[above + min(equal, threshold.n_equal)] = first + i;
            above += !ties, equal += ties;
        }
        all_above += scan.total & 0xFFFF, all_equal += scan.total >> 16;
        __syncthreads();
    }
}
