/* latent_output: merges the split-KV partials of latent_absorbed, in a fixed order, and multiplies
 * each head's average latent by its V.
 *
 * Layout   The output is [tokens][HEADS][VALUE_SIZE].
 * Bound    Latency. V is in registers before the PDL wait, and the partials are in L2.
 * Block    (head, slice of V's rows, group of tokens). It takes tile_tokens tokens at a time.
 * Warp     Holds 8 rows of V as mma's B. A lane has 8 adjacent columns of every 32, which is not
 *          mma's order of k, but A is loaded in the same order.
 * Defines  Those of latent.cuh.
 * Check    The CPU back end's latent attention. */
#include "backend/cuda/latent/latent.cuh"

constexpr int WARPS = MR_LATENT_OUTPUT_ROWS / 8, THREADS = 32 * WARPS;
constexpr int CHUNKS = RANK / 8, STEPS = divide_up(RANK, 32);
constexpr int UNROLL = 6; /* the partials that a thread loads at once; V has half its registers */

/* The padding puts neighbouring tokens in different halves of the banks. */
using Averages = u16[MR_LATENT_OUTPUT_TOKENS][RANK + 32];
static_assert(sizeof(Averages) <= SHARED_BYTES, "the host asks for too little memory");

/* Eight columns of a weighted sum of partials. A weight is exp2(log_sum - largest). */
struct Merged {
    float sums[8] = {}, total = 0, largest = -1e30f;

    INLINE void raise(float new_largest)
    {
        float rescale = fast_exp2(largest - new_largest);
#pragma unroll
        for (float &sum : sums) sum *= rescale;
        total *= rescale, largest = new_largest;
    }

    /* Adds the partials `first`, first + step and so on: UNROLL of them, or those before `end`. */
    INLINE void add(const mr_latent_arguments &a, int first, int step, int end, int column)
    {
        uint4 values[UNROLL];
        float log_sums[UNROLL], new_largest = largest;
#pragma unroll
        for (int i = 0; i < UNROLL; i++) {
            size_t row = size_t(first + i * step) * HEADS + blockIdx.x;
            bool exists = first + i * step < end;
            log_sums[i] = exists ? a.log_sums[row] : -INFINITY;
            values[i] = exists ? chunk_at(a.partials + row * RANK + column) : uint4{};
            new_largest = fmaxf(new_largest, log_sums[i]);
        }
        raise(new_largest);
#pragma unroll
        for (int i = 0; i < UNROLL; i++) {
            float weight = fast_exp2(log_sums[i] - largest), x[8];
            load8<ACTIVATION>(x, &values[i], 0);
            total += weight;
#pragma unroll
            for (int j = 0; j < 8; j++) sums[j] = fmaf(weight, x[j], sums[j]);
        }
    }

    INLINE void add_lane(int bit)
    {
        raise(fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, bit)));
#pragma unroll
        for (float &sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, bit);
        total += __shfl_xor_sync(ALL_LANES, total, bit);
    }
};

/* merge_lanes adjacent lanes share eight columns of a token, and take turns at its partials. */
INLINE void merge(Averages &averages, const mr_latent_arguments &a, int first_token, int n_tokens)
{
    int lanes = a.merge_lanes, part = threadIdx.x % lanes, n_items = n_tokens * CHUNKS;
    for (int first = 0; first < n_items; first += THREADS / lanes) {
        int item = first + threadIdx.x / lanes, token = item / CHUNKS, column = item % CHUNKS * 8;
        auto splits = item < n_items ? a.splits[first_token + token] : mr_latent_splits{};
        Merged merged;
#pragma unroll 1
        for (int i = part; i < splits.count; i += UNROLL * lanes)
            merged.add(a, splits.first + i, lanes, splits.first + splits.count, column);
        for (int bit = 1; bit < lanes; bit *= 2) merged.add_lane(bit);
        if (item >= n_items || part) continue;
        float factor = 1 / merged.total;
#pragma unroll
        for (float &sum : merged.sums) sum *= factor;
        store8<ACTIVATION>(averages[token], column, merged.sums);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) latent_output(const mr_latent_arguments a)
{
    extern __shared__ __align__(128) u8 memory[];
    Averages &averages = *reinterpret_cast<Averages *>(memory);
    if (a.in_model_step) pdl_launch_dependents();
    int head = blockIdx.x, first_row = blockIdx.y * MR_LATENT_OUTPUT_ROWS + threadIdx.x / 32 * 8;
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    auto chunk_of = [t](const u16 *row, int step) {
        int column = 32 * step + 8 * t;
        return 32 * (step + 1) <= RANK || column < RANK ? chunk_at(row + column) : uint4{};
    };
    size_t row = head * HEAD_ROWS + PLAIN_SIZE + min(first_row + g, VALUE_SIZE - 1);
    uint4 weights[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        weights[step] = chunk_of(a.up_projection + row * RANK, step);
    pdl_wait();

    for (int first = blockIdx.z * a.tile_tokens; first < a.n_absorbed_tokens;
         first += gridDim.z * a.tile_tokens) {
        int n_tokens = min(a.tile_tokens, a.n_absorbed_tokens - first);
        merge(averages, a, first, n_tokens);
        __syncthreads();
        float sums[2][4] = {};
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint4 x = chunk_of(averages[min(g, n_tokens - 1)], step), w = weights[step];
            mma<ACTIVATION>(sums[0], {x.x, 0, x.y, 0}, w.x, w.y);
            mma<ACTIVATION>(sums[1], {x.z, 0, x.w, 0}, w.z, w.w);
        }
        u16 *to = a.output + (size_t(first + g) * HEADS + head) * VALUE_SIZE + first_row;
        if (g < n_tokens && first_row < VALUE_SIZE)
            reinterpret_cast<u32 *>(to)[t] =
                pair<ACTIVATION>(sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]);
        __syncthreads();
    }
}
