/* Split-KV for latent_absorbed: how one flat grid is divided among the sequences.
 *
 * A sequence's query rows, one for each head of each new token, make tiles of ROWS. Its context is
 * cut into splits, and a block takes one row tile and one split. Each sequence gets a share of
 * blocks_to_fill that is in proportion to its work, so a ragged batch still ends in one even wave.
 * Only the device knows the lengths, since one CUDA graph serves them all. So every warp works out
 * the division for itself, before the PDL wait, with a lane for each sequence.
 *
 * The host can bound the result: beyond one split for each sequence, there are at most
 * blocks_to_fill blocks, with partials of ROWS rows each. */
#pragma once

#include "backend/cuda/latent/latent.cuh"

constexpr int KV_TILE = MR_LATENT_KV_TILE;

/* A sequence's new tokens, of which the first is at position `start`. Zeros past the last one. */
struct Run {
    int first_token = 0, n_tokens = 0, start = 0;

    INLINE Run(const mr_latent_arguments &a, int sequence)
    {
        if (sequence >= a.n_absorbed_sequences) return;
        first_token = a.first_token[sequence];
        n_tokens = a.first_token[sequence + 1] - first_token;
        start = a.positions[first_token];
    }
    INLINE int row_tiles() const
    {
        return divide_up(n_tokens * HEADS, ROWS);
    }
    INLINE int kv_tiles() const
    {
        return divide_up(start + n_tokens, KV_TILE);
    }
};

INLINE int inclusive_scan(int value)
{
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        int earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (threadIdx.x % 32 >= distance) value += earlier;
    }
    return value;
}

/* This block's place. The sequence's partials are [token][split], from `first_partial` on. */
struct Share {
    int sequence; /* -1 if the block has nothing to do */
    int index;    /* among the sequence's blocks */
    int n_splits, first_partial;
};

INLINE Share find_share(const mr_latent_arguments &a)
{
    int lane = threadIdx.x % 32;
    float work = 0;
    for (int sequence = lane; sequence < a.n_absorbed_sequences; sequence += 32) {
        const Run run(a, sequence);
        work += float(run.row_tiles()) * run.kv_tiles();
    }
    /* The half keeps a share that is a whole number from being rounded down. */
    float splits_per_tile = (a.blocks_to_fill + 0.5f) / warp_reduce(work, Sum{});

    int index = blockIdx.x, first_partial = 0;
    for (int first = 0; first < a.n_absorbed_sequences; first += 32) {
        const Run run(a, first + lane);
        int most = min(run.kv_tiles() / a.min_split_tiles, a.max_splits);
        int n_splits = max(min(int(run.kv_tiles() * splits_per_tile), most), 1);
        int blocks = n_splits * run.row_tiles(), blocks_end = inclusive_scan(blocks);
        int partials = n_splits * run.n_tokens, partials_end = inclusive_scan(partials);
        if (u32 beyond = __ballot_sync(ALL_LANES, blocks_end > index)) {
            int owner = __ffs(beyond) - 1;
            auto owners = [owner](int value) { return __shfl_sync(ALL_LANES, value, owner); };
            return {first + owner, index - owners(blocks_end - blocks), owners(n_splits),
                    first_partial + owners(partials_end - partials)};
        }
        index -= __shfl_sync(ALL_LANES, blocks_end, 31);
        first_partial += __shfl_sync(ALL_LANES, partials_end, 31);
    }
    return {-1};
}
