/* Persistent warp-specialised GEMM for sm_90a, for prefill and for matrices of several waves.
 *
 * Layout   As pipeline.cuh describes.
 * Bound    The tensor cores.
 * Block    Tiles that read the same weights are adjacent, so they run at once and share them in L2.
 *          The host chooses the tokens in a tile so that the last wave is nearly full.
 * Defines  Those of persistent.cuh and tile_epilogue.cuh.
 * Check    The CPU back end's linear. */
#include "backend/cuda/tma/arguments.h"
#include "backend/cuda/tma/persistent.cuh"
#include "backend/cuda/tma/tile_epilogue.cuh"

struct Shared {
    PersistentGemm gemm;
    EpilogueBuffers epilogue;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

struct DenseTiles {
    int n_tokens, tile_tokens;
    u32 across = divide_up(n_tokens, tile_tokens);

    INLINE int count() const
    {
        return across * divide_up(OUTPUTS, BLOCK_OUTPUTS);
    }
    INLINE Tile tile(u32 i) const
    {
        int first = i % across * tile_tokens;
        return {0, int(i / across) * BLOCK_OUTPUTS, first, min(tile_tokens, n_tokens - first),
                across == 1};
    }
    INLINE int input_row(int token) const
    {
        return token;
    }
    INLINE int output_row(int token) const
    {
        return token;
    }
};

extern "C" __global__ void __launch_bounds__(BOUND_THREADS, 1)
    gemm_persistent(const __grid_constant__ mr_tma_gemm_arguments a)
{
    extern __shared__ __align__(1024) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    shared.gemm.barriers.init();
    prefetch_tensor_map(a.x);
    __syncthreads();
    const DenseTiles tiles = {a.gemm.n_tokens, a.tile_tokens};
    shared.gemm.run(a.gemm, a.weights, &a.x, a.tile_tokens, tiles,
                    [&](Pipeline &pipeline, int warp, const Tile &tile, int turn) {
                        compute_tile(pipeline, shared.epilogue, a.gemm, tiles, warp, tile, turn);
                    });
}
