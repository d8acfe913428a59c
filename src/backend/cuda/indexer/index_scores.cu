/* index_scores: each token's score of each key block, the sum over its heads of relu(q . key).
 *
 * Bound    Memory in decode, where each pooled key is read once. In prefill L1, which holds the
 *          queries.
 * Block    (share of the key blocks, tile_tokens tokens). Each finds the context's length for
 * itself, so one CUDA graph serves every length. Warp     Holds 16 pooled keys as mma's A, and
 * takes the tokens 8 at a time as its N. Both go from global memory straight into fragments, 16
 * bytes to a lane. That permutes their columns, but alike. Defines  Those of indexer.cuh. Check The
 * CPU back end's indexer. */
#include "backend/cuda/indexer/indexer.cuh"

constexpr int STEPS = HEAD_SIZE / 32;

/* A lane's vectors of one row. */
struct Row {
    uint4 vecs[STEPS];

    INLINE explicit Row(const u16 *from)
    {
#pragma unroll
        for (int i = 0; i < STEPS; i++)
            vecs[i] = reinterpret_cast<const uint4 *>(from)[4 * i + threadIdx.x % 4];
    }
};

/* `upper` and `lower` are keys g and g + 8, and `queries` those of token g. */
INLINE void score_tile(float (&scores)[4], const Row &upper, const Row &lower, const u16 *queries)
{
#pragma unroll(HEAD_SIZE <= 128 ? 4 : 2)
    for (int head = 0; head < HEADS; head++) {
        const Row query(queries + head * HEAD_SIZE);
        float dots[4] = {};
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            const uint4 u = upper.vecs[i], l = lower.vecs[i], q = query.vecs[i];
            mma<ACTIVATION>(dots, {u.x, l.x, u.y, l.y}, q.x, q.y);
            mma<ACTIVATION>(dots, {u.z, l.z, u.w, l.w}, q.z, q.w);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) scores[i] += fmaxf(dots[i], 0);
    }
}

/* The tokens from `begin` to before `end` are of one sequence. All are scored against the last
 * one's key blocks. */
INLINE void score_run(const mr_indexer_arguments &a, int sequence, int begin, int end)
{
    const int n_blocks = count_blocks(a, end - 1), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    if (n_blocks <= TOP_K) return;
    const PagedKeys cache(a, sequence);
    for (int first = 16 * (blockIdx.x * WARPS + threadIdx.x / 32); first < n_blocks;
         first += 16 * WARPS * gridDim.x) {
        const Row upper(cache.pooled(min(first + g, n_blocks - 1)));
        const Row lower(cache.pooled(min(first + g + 8, n_blocks - 1)));
#pragma unroll 1
        for (int tile = begin; tile < end; tile += 8) {
            float scores[4] = {};
            score_tile(scores, upper, lower,
                       a.queries + size_t(min(tile + g, end - 1)) * HEADS * HEAD_SIZE);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int token = tile + 2 * t + i % 2, block = first + g + i / 2 * 8;
                if (token < end && block < n_blocks)
                    a.scores[size_t(token - a.first) * a.score_pitch + block] = scores[i];
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 4)
    index_scores(const mr_indexer_arguments a)
{
    const int first = a.first + blockIdx.y * a.tile_tokens,
              last = min(first + a.tile_tokens, a.end);
    pdl_wait();
    for (int begin = first, end; begin < last; begin = end) {
        const int sequence = a.sequences[begin];
        end = min(a.first_token[sequence + 1], last);
        score_run(a, sequence, begin, end);
    }
}
