/* The second half of mr_centroid_head_op: the logits of the tokens in the chosen clusters.
 *
 * Layout   The head is as weights.cuh describes, and is dequantised in f32.
 * Bound    Latency: a cluster's number, then its token ids, then their rows of the head.
 * Block    MR_HEAD_ROW_BLOCK tokens of one row. It keeps x, times the norm's weights and in the
 *          order of the head's columns, in shared memory; the norm's factor goes on the sums.
 * Warp     A few of the tokens at once, a lane taking 8 columns at a time.
 * Defines  Those of weights.cuh; CLUSTER_SIZE, TOP_K.
 * Check    The CPU back end's centroid head. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/weights/weights.cuh"

constexpr int THREADS = 32 * MR_LOGITS_WARPS, PER_WARP = MR_HEAD_ROW_BLOCK / MR_LOGITS_WARPS;
constexpr int CANDIDATES = TOP_K * CLUSTER_SIZE, PADDED_COLUMNS = divide_up(COLUMNS, 8) * 8;

/* Fills `staged`, with zeros past COLUMNS, and returns the norm's factor. */
INLINE float stage_input(float *staged, const mr_centroid_arguments &a, size_t row)
{
    __shared__ float scratch[MR_LOGITS_WARPS];
    float squares = 0;
    for (int column = threadIdx.x; column < PADDED_COLUMNS; column += THREADS) {
        staged[column] = 0;
        if (column >= COLUMNS) continue;
        int input = a.permutation ? a.permutation[column] : column;
        float x = a.x[row * COLUMNS + input];
        squares = fmaf(x, x, squares);
        staged[column] = x * a.norm.weight[input];
    }
    squares = block_reduce<MR_LOGITS_WARPS>(squares, Sum{}, scratch); /* also the barrier */
    return rsqrtf(fmaf(squares, 1.0f / COLUMNS, a.norm.epsilon));
}

extern "C" __global__ void __launch_bounds__(THREADS) centroid_logits(const mr_centroid_arguments a)
{
    __shared__ alignas(16) float staged[PADDED_COLUMNS];
    pdl_wait();
    size_t row = blockIdx.y;
    int lane = threadIdx.x % 32,
        first = blockIdx.x * MR_HEAD_ROW_BLOCK + threadIdx.x / 32 * PER_WARP;

    int ids[PER_WARP];
#pragma unroll
    for (int i = 0; i < PER_WARP; i++) {
        int candidate = min(first + i, CANDIDATES - 1);
        int cluster = a.chosen[row * TOP_K + candidate / CLUSTER_SIZE];
        ids[i] = a.tokens[cluster * CLUSTER_SIZE + candidate % CLUSTER_SIZE];
    }
    float factor = stage_input(staged, a, row), sums[PER_WARP] = {};

    for (int column = lane * 8; column < COLUMNS; column += 32 * 8) {
        float x[8], w[8];
        load8<F32>(x, staged, column);
#pragma unroll
        for (int i = 0; i < PER_WARP; i++) {
            read_weights(w, a.head, ids[i], column);
#pragma unroll
            for (int c = 0; c < 8; c++) sums[i] = fmaf(w[c], x[c], sums[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < PER_WARP; i++) {
        float logit = warp_reduce(sums[i], Sum{}) * factor * row_factor(a.head, ids[i]);
        if (lane == 0 && first + i < CANDIDATES) a.logits[row * ROWS + ids[i]] = logit;
    }
}
