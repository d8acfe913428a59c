/* The tiles of a grouped GEMM: each expert's list of assignments is cut into equal parts of at most
 * TOKENS, and each part is a tile for every one of BLOCKS row blocks. Every thread block works this
 * out for itself from the experts' counts, which is quicker than a kernel that leaves a table.
 *
 * Layout   Gate and up gather their tokens' rows of x. Down reads a row for each assignment, and
 *          both write a row for each assignment. Tiles are numbered by expert, row block and part,
 *          so those that read the same weights run at once and share them in L2.
 * Defines  Those of routing.cuh and epilogue.cuh; TOKENS, BLOCKS; DOWN_PROJECTION. */
#pragma once

#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/moe/routing.cuh"

#define WEIGHTED_INPUT (SCALES_INPUT && !DOWN_PROJECTION)

constexpr bool DOWN = DOWN_PROJECTION;
constexpr int LANE_EXPERTS = divide_up(N_EXPERTS, 32);

/* `count` entries of the lists of assignments, from `first`. */
struct ExpertTile {
    int expert, row_block, first, count;
    bool whole_list;
};

/* In shared memory. Lane i has the experts from i * LANE_EXPERTS, as [expert][i]. */
struct ExpertTiles {
    int counts[LANE_EXPERTS][32];
    int ends[LANE_EXPERTS][32]; /* the parts of all experts up to and including this one */

    /* __syncthreads() must follow. The counts are read past L1, because down calls this before its
     * PDL wait. */
    INLINE void build(const mr_moe_arguments &e)
    {
        const int lane = threadIdx.x;
        if (lane >= 32) return;
        u32 own[LANE_EXPERTS], parts = 0;
#pragma unroll
        for (int i = 0, expert = lane * LANE_EXPERTS; i < LANE_EXPERTS; i++, expert++)
            own[i] = expert < HELD        ? __ldcg(e.routing.counters + expert * MR_COUNT_STRIDE)
                     : expert < N_EXPERTS ? e.gemm.n_tokens
                                          : 0;
#pragma unroll
        for (u32 count : own) parts += (count + TOKENS - 1) / TOKENS;
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) {
            u32 earlier = __shfl_up_sync(ALL_LANES, parts, distance);
            if (lane >= distance) parts += earlier;
        }
#pragma unroll
        for (int i = LANE_EXPERTS - 1; i >= 0; i--) {
            counts[i][lane] = own[i], ends[i][lane] = parts;
            parts -= (own[i] + TOKENS - 1) / TOKENS;
        }
    }

    INLINE int count() const
    {
        return ends[LANE_EXPERTS - 1][31] * BLOCKS;
    }

    /* A whole warp calls this. */
    INLINE ExpertTile find(u32 index, int n_tokens) const
    {
        u32 before = 0;
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++)
            before += ends[i][threadIdx.x % 32] <= index / BLOCKS;
        u32 expert = __reduce_add_sync(ALL_LANES, before);
        u32 i = expert % LANE_EXPERTS, lane = expert / LANE_EXPERTS;
        u32 count = counts[i][lane], parts = (count + TOKENS - 1) / TOKENS;
        u32 place = index - (ends[i][lane] - parts) * BLOCKS;
        if (parts == 1) return {int(expert), int(place), int(expert * n_tokens), int(count), true};
        u32 size = (count + 16 * parts - 1) / (16 * parts) * 16, first = place % parts * size;
        return {int(expert), int(place / parts), int(expert * n_tokens + first),
                int(min(size, count - first)), false};
    }
};

INLINE int input_row_of(u32 assignment)
{
    return DOWN ? assignment : assignment / N_ACTIVE;
}
