/* Warp-specialised GEMM for sm_90a, with one tile for each block and split-K in clusters. It serves
 * decode batches, where a grid of one wave has to spread the weights evenly over the SMs.
 *
 * Layout   As pipeline.cuh describes.
 * Bound    Memory, up to about 128 tokens, or 32 with 4-bit weights. A block fills its pipeline
 *          with weights before its PDL wait, which covers the gap between two kernels.
 * Block    (token tile, row tile, split). Where it can, the host chooses BLOCK_ROWS so that the
 *          grid has one block per SM.
 * Order    The order of summation depends only on SPLIT_K.
 * Defines  Those of mainloop.cuh and split_k.cuh, with TILES = 1; BLOCKS_PER_SM, for the launch
 *          bounds.
 * Check    The CPU back end's linear. */
#include "backend/cuda/tma/arguments.h"
#include "backend/cuda/tma/split_k.cuh"
#if TOKEN_MAJOR
#include "backend/cuda/tma/mainloop_token_major.cuh"
#else
#include "backend/cuda/tma/mainloop.cuh"
#endif

struct Shared {
    union {
        Buffers buffers;
        SplitKSums<BLOCK_ROWS> results;
    };
    Barriers barriers;
    float token_scales[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

INLINE void compute(Shared &shared, Pipeline &pipeline, const mr_gemm_arguments &a, int warp,
                    const Tile &tile)
{
    if (threadIdx.x < BLOCK_OUTPUTS) prefetch_terms(a, tile.first_output + threadIdx.x);
    if (!a.concurrent) pdl_wait();
    if (TOKEN_SCALES && threadIdx.x < tile.count)
        shared.token_scales[threadIdx.x] = token_scale(a, tile.first + threadIdx.x);
    Sums sums = {};
    multiply(sums, pipeline, warp, tile);
    named_barrier_sync(1, CONSUMER_THREADS); /* the results overwrite the stages */
#if TOKEN_MAJOR
    shared.results.put_token_major(first_token_of(warp), first_row_of(warp), sums);
#else
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) {
        int token = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        sums[0][i / 4][i % 4] *= TOKEN_SCALES ? SUM_SCALE * shared.token_scales[token] : SUM_SCALE;
    }
    if (16 * warp < BLOCK_ROWS) shared.results.put(16 * warp, sums[0]);
#endif
}

extern "C" __global__ void CLUSTER __launch_bounds__(32 * WARPS, BLOCKS_PER_SM)
    gemm_tma(const __grid_constant__ mr_tma_gemm_arguments a)
{
    extern __shared__ __align__(1024) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    if (a.gemm.prefetch.base) pdl_launch_dependents(); /* early, for the reason in gemv.cu */
    shared.barriers.init();
    __syncthreads();

    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), first = blockIdx.x * a.tile_tokens;
    const Tile tile = {0,
                       int(blockIdx.y) * BLOCK_OUTPUTS,
                       first,
                       min(a.tile_tokens, a.gemm.n_tokens - first),
                       gridDim.x == 1,
                       first_column_of_split(blockIdx.z),
                       first_column_of_split(blockIdx.z + 1)};
    Pipeline pipeline(shared.buffers, shared.barriers);
    if (warp < CONSUMER_WARPS) {
        compute(shared, pipeline, a.gemm, warp, tile);
    } else if (warp == CONSUMER_WARPS) {
        produce_weights(pipeline, a.weights, a.gemm.matrix, tile);
    } else {
        prefetch_tensor_map(a.x);
        if (!a.gemm.concurrent) pdl_wait();
        produce_x(pipeline, &a.x, a.tile_tokens, a.gemm.prologue, tile, [](int i) { return i; });
    }
    __syncwarp();
    prefetch_l2_bulk(a.gemm.prefetch);
    shared.results.write<32 * WARPS>(a.gemm, tile.first_output, blockIdx.z, first, tile.count);
    if (a.gemm.concurrent) pdl_wait();
}
