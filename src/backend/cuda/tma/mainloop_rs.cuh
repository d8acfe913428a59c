/* The main loop for weights of 2 to 8 bits against 16-bit activations. The consumers dequantise
 * the weights in registers, from where wgmma takes its A operand.
 *
 * Layout   x is permuted by store_for_wgmma() of operand.cuh, so a lane needs only the words of
 *          codes that ldmatrix gives it.
 * Bound    With 4-bit weights, the instructions that dequantise up to about 32 tokens, and then the
 *          tensor cores. Memory is never far behind.
 * Warp     Dequantises the next K block (32 columns) while the tensor cores multiply the last.
 * Order    The order of summation depends on no tile size.
 * Defines  Those of pipeline.cuh; REGISTERS, what a consumer thread may have. */
#pragma once

#include "backend/cuda/tma/pipeline.cuh"

/* K blocks for each wgmma group. Two save on waits, if there are registers for their fragments. */
constexpr int GROUPED_K_BLOCKS =
    REGISTERS >= TILES * TOKENS / 2 + (TILES * TOKENS > 32 ? 96 : 72) ? 2 : 1;
/* Whether one word holds a lane's scales for two K blocks, which are then converted together. */
constexpr bool PAIRED_SCALES = FOLDED_SCALE && (GROUP == 16 || GROUP == 32);
/* Whether each of a row's four lanes works out the groups of one K block in four, for all. A group
 * of Q4_K takes as many instructions as a lane's 8 codes of it. Q6_K has two in a K block. */
constexpr bool SHARED_GROUPS = (RECENTRED && GROUP == 32) || (SUBNORMAL_PLANES && GROUP == 16);

/* Dequantises one of a warp's tiles of 16 rows in a stage. K blocks must be taken in order. */
struct Dequantizer {
    const u8 *codes, *scales; /* the row that this lane points ldmatrix to; the scales of row g */
    u32 swizzle;
    uint4 words;
    ScaleGroup groups[2];
    struct alignas(widest_copy(SCALE_STRIDE)) {
        u32 words[SCALE_STRIDE / 4];
    } scale_codes[2];
    u32 multipliers[2];

    INLINE void start(const Pipeline &pipeline, int first_group, u32 column)
    {
        constexpr int SLICE_BYTES = ROW_BYTES / SLICES;
        u32 lane = threadIdx.x % 32;
        codes = pipeline.stage().weights + (first_group + lane / 8 % 2 * TILES) * 8 * ROW_BYTES +
                lane % 8 * SLICE_BYTES;
        swizzle = swizzled<SLICE_BYTES, 4>(lane % 8, lane / 16 * 16) % SLICE_BYTES;
        scales = pipeline.scales().weights[GROUP ? 8 * first_group + lane / 4 : 0] +
                 (SCALE_BYTES < 4 ? column / 128 * RECORD_BYTES % 4 : 0);
#pragma unroll
        for (int half = 0; PAIRED_SCALES && half < 2; half++)
            scale_codes[half] = *reinterpret_cast<const decltype(&scale_codes[0])>(
                const_cast<u8 *>(scales_of(half)));
    }

    /* Gives the A fragments of a K block's two wgmmas. */
    INLINE void decode(uint4 *fragments, int k_block)
    {
        u32 byte = 4 * BITS * k_block;
        if (byte % 32 == 0) words = ldmatrix_x4(codes + byte / 128 * 1024 + (byte % 128 ^ swizzle));
        uint4 top = decode_row(0, k_block), bottom = decode_row(1, k_block);
        fragments[0] = {top.x, bottom.x, top.y, bottom.y};
        fragments[1] = {top.z, bottom.z, top.w, bottom.w};
    }

  private:
    INLINE const u8 *scales_of(int half) const
    {
        return scales + half * TILES * 8 * SCALE_STRIDE;
    }

    INLINE uint4 decode_shared(CodeVec vec, int half, int k_block)
    {
        u32 t = threadIdx.x % 4, &own = multipliers[half];
        if (k_block % 4 == 0) {
            const u8 *record = scales_of(half) + k_block / 4 * RECORD_BYTES;
            const ScaleGroup first(record, 32 * t), second(record, 32 * t + 16);
            own = RECENTRED ? round_group(first)
                            : pair<BF16>(first.scale * 0x1p93f, second.scale * 0x1p93f);
        }
        u32 both = __shfl_sync(ALL_LANES, own, k_block % 4, 4);
        if (RECENTRED) return decode_recentred(vec, both);
        return scale_planes(vec, permute_bytes(both, 0, t < 2 ? 0x1010 : 0x3232));
    }

    INLINE uint4 decode_row(int half, int k_block)
    {
        StoredVec stored;
#pragma unroll
        for (int i = 0; i < VEC_WORDS; i++)
            stored.words[i] = word_of(words, half + 2 * (BITS <= 4 ? k_block * BITS / 4 % 2 : i));
        CodeVec vec = join_planes(stored, scales_of(half), k_block, threadIdx.x % 4);
        u32 in_block = GROUP_COLUMNS < 32 ? threadIdx.x % 4 * 8 : 0;
        if constexpr (PAIRED_SCALES) {
            constexpr int PER_BLOCK = 32 / GROUP_COLUMNS;
            u32 first = k_block * PER_BLOCK % 4 + in_block / GROUP_COLUMNS;
            u32 &both = multipliers[half];
            if (k_block % 2 == 0)
                both = fold_scales(scale_codes[half].words[k_block * PER_BLOCK / 4], first,
                                   first + PER_BLOCK);
            return e2m1_pairs_times(vec.words[0], k_block % 2 ? broadcast_half<true>(both)
                                                              : broadcast_half<false>(both));
        }
        if constexpr (SHARED_GROUPS) return decode_shared(vec, half, k_block);
        if (32 * k_block % GROUP_COLUMNS == 0)
            groups[half] = ScaleGroup(scales_of(half), 32 * k_block + in_block);
        return decode_scaled(vec, groups[half]);
    }
};

/* Starts the wgmmas for the first K columns of a stage. Once the first are under way, those of the
 * stage before have read their x, and `release_last` is called. */
template <int N, int K, class F>
INLINE void multiply_stage(Sums &sums, const Pipeline &pipeline, int warp, int column,
                           F release_last)
{
    pipeline.full().wait(pipeline.parity);
    const Swizzled<TOKENS> x{pipeline.stage().x[0]};
    Dequantizer weights[TILES];
#pragma unroll
    for (int i = 0; i < TILES; i++) weights[i].start(pipeline, 2 * TILES * warp + i, column);
#pragma unroll
    for (int step = 0; step < divide_up(K, 32 * GROUPED_K_BLOCKS) * TILES; step++) {
        int tile = step % TILES, k_block = step / TILES * GROUPED_K_BLOCKS;
        uint4 fragments[2 * GROUPED_K_BLOCKS];
#pragma unroll
        for (int i = 0; i < GROUPED_K_BLOCKS; i++)
            weights[tile].decode(&fragments[2 * i], k_block + i);
        wgmma_fence_operands(fragments);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * GROUPED_K_BLOCKS; i++)
            wgmma_rs<ACTIVATION, N, true>(sums[tile], fragments[i],
                                          x.descriptor(0, 32 * k_block + 16 * i));
        wgmma_commit();
        wgmma_wait<1>();
        if (step == 0) release_last();
    }
}

template <int N> INLINE void settle(Sums &sums)
{
    wgmma_wait<0>();
#pragma unroll
    for (auto &own : sums) wgmma_fence_operands<N>(own);
}

/* Accumulates a tile's first N tokens. The sums are too small by DEFERRED_SCALE. */
template <int N> INLINE void consume(Sums &sums, Pipeline &pipeline, int warp, const Tile &tile)
{
    int column = tile.begin;
    u32 last_slot = 0;
    auto release_last = [&] { pipeline.release(last_slot, column > tile.begin); };
    settle<N>(sums);
#pragma unroll 1
    for (; column + TILE_K <= tile.end; column += TILE_K, pipeline.advance()) {
        multiply_stage<N, TILE_K>(sums, pipeline, warp, column, release_last);
        last_slot = pipeline.slot;
    }
    settle<N>(sums);
    release_last();
    if (COLUMNS % TILE_K == 0 || column >= tile.end) return;
    multiply_stage<N, COLUMNS % TILE_K>(sums, pipeline, warp, column, [] {});
    settle<N>(sums);
    pipeline.release(pipeline.slot);
    pipeline.advance();
}

/* The same on mma.sync, for 8 or 16 tokens. wgmma takes as long over those as over 32. */
template <int N>
INLINE void consume_with_mma(Sums &sums, Pipeline &pipeline, int warp, const Tile &tile)
{
    const u32 lane = threadIdx.x % 32;
#pragma unroll 1
    for (int column = tile.begin; column < tile.end; column += TILE_K, pipeline.advance()) {
        pipeline.full().wait(pipeline.parity);
        const Swizzled<TOKENS> x{pipeline.stage().x[0]};
        Dequantizer weights[TILES];
#pragma unroll
        for (int i = 0; i < TILES; i++) weights[i].start(pipeline, 2 * TILES * warp + i, column);
#pragma unroll
        for (int k_block = 0; k_block < TILE_K / 32; k_block++) {
            if (k_block > 0 && k_block == divide_up(COLUMNS % TILE_K, 32) &&
                column + TILE_K > COLUMNS)
                break;
            uint4 b[N / 8], a[TILES][2];
#pragma unroll
            for (int j = 0; j < N / 8; j++)
                b[j] = ldmatrix_x4(x.at(lane % 8, k_block % 2 * 64 + lane / 8 * 16) +
                                   k_block / 2 * TOKENS * 128 + j * 1024);
#pragma unroll
            for (int i = 0; i < TILES; i++) weights[i].decode(a[i], k_block);
#pragma unroll
            for (int step = 0; step < 2; step++)
#pragma unroll
                for (int i = 0; i < TILES * N / 8; i++)
                    mma<ACTIVATION>(sums[i % TILES][i / TILES], a[i % TILES][step],
                                    word_of(b[i / TILES], 2 * step),
                                    word_of(b[i / TILES], 2 * step + 1));
        }
        /* Without the fence, TMA could overwrite the stage under a queued ldmatrix. */
        fence_proxy_async();
        pipeline.release(pipeline.slot);
    }
}
