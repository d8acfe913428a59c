/* Grouped GEMM for MoE on sm_90a: the gate-and-up or the down projection of all experts, in one
 * launch of the persistent GEMM.
 *
 * Bound    Memory while each expert has few tokens, and then the tensor cores.
 * Block    Takes every gridDim.x-th tile of expert_tiles.cuh. The routing is two kernels old for
 *          down, which therefore starts to load its weights before its PDL wait.
 * Defines  Those of persistent.cuh, with GATHER, of tile_epilogue.cuh and of expert_tiles.cuh.
 * Check    The CPU back end's MoE operator. */
#include "backend/cuda/moe/expert_tiles.cuh"
#include "backend/cuda/tma/persistent.cuh"
#include "backend/cuda/tma/tile_epilogue.cuh"

struct Shared {
    PersistentGemm gemm;
    EpilogueBuffers epilogue;
    ExpertTiles tiles;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

struct GroupedTiles {
    const ExpertTiles &tiles;
    const mr_moe_arguments &e;

    INLINE int count() const
    {
        return tiles.count();
    }
    INLINE Tile tile(u32 i) const
    {
        ExpertTile t = tiles.find(i, e.gemm.n_tokens);
        return {t.expert, t.row_block * BLOCK_OUTPUTS, t.first, t.count, t.whole_list};
    }
    INLINE int input_row(int entry) const
    {
        return input_row_of(output_row(entry));
    }
    INLINE int output_row(int entry) const
    {
        return e.routing.assignments[entry];
    }
    INLINE float weight(int assignment) const
    {
        return e.routing.weights[assignment];
    }
};

extern "C" __global__ void __launch_bounds__(BOUND_THREADS, 1)
    moe_persistent(const __grid_constant__ mr_moe_tma_arguments a)
{
    extern __shared__ __align__(1024) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    shared.gemm.barriers.init();
    prefetch_tensor_map(a.weights);
    if (!DOWN) pdl_wait();
    shared.tiles.build(a.moe);
    __syncthreads();
    const GroupedTiles tiles = {shared.tiles, a.moe};
    shared.gemm.run(a.moe.gemm, a.weights, nullptr, 0, tiles,
                    [&](Pipeline &pipeline, int warp, const Tile &tile, int turn) {
                        compute_tile(pipeline, shared.epilogue, a.moe.gemm, tiles, warp, tile,
                                     turn);
                    });
}
