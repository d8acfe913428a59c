/* The main loop for weights that wgmma reads straight from shared memory: 16-bit weights, or E4M3
 * weights with E4M3 activations.
 *
 * Warp     FP8 wgmma keeps only about 14 bits of a sum. So each slice of 128 columns starts from
 *          zero, and is then promoted: added in f32 on the CUDA cores, times any block scales of
 *          the weights and group scales of x. Meanwhile another warpgroup has the tensor cores.
 * Order    The order of summation depends on no tile size.
 * Defines  Those of pipeline.cuh; REGISTERS, what a consumer thread may have. */
#pragma once

#include "backend/cuda/tma/pipeline.cuh"

/* The tokens whose partial sums fit in registers beside the totals. Those left over can hold the
 * scales of PRELOADED_TOKENS, which are then fetched while wgmma runs. */
constexpr int SPARE_REGISTERS = REGISTERS - TILES * TOKENS / 2 - 16;
constexpr int PART_TOKENS = TOKENS / 2 <= SPARE_REGISTERS ? TOKENS
                            : SPARE_REGISTERS >= 32       ? 64
                                                          : 32;
constexpr int PRELOADED_TOKENS = (SPARE_REGISTERS - PART_TOKENS / 2 - 8) / 4 * 16;

/* Whether a tile's rows g and g + 8 have the same block scale: they are not a gate and an up. */
constexpr bool ONE_SCALE = EPILOGUE != GLU || TILES == 2;

/* Issues the wgmmas of `N_SLICES` slices from `slice`, for one of the warpgroup's tiles and the N
 * tokens from `first`. Unless ADD, they overwrite `sums`. */
template <int N, int N_SLICES, bool ADD>
INLINE void issue(float (*sums)[4], Stage &stage, int warp, int tile, int slice, int first)
{
    constexpr int GROUP_STRIDE = 8 * ROW_BYTES;
    const Swizzled<8, 1024, TILES * GROUP_STRIDE> weights{
        stage.weights + (warp / 4 * 8 * TILES + tile) * GROUP_STRIDE};
    const Swizzled<TOKENS> x{stage.x[0]};
    wgmma_fence_operands<N>(sums);
    wgmma_fence();
    wgmma_ss<X_TYPE, N, ADD>(sums, weights.descriptor(0, 64 * slice),
                             x.descriptor(first, 64 * slice));
#pragma unroll
    for (int k = 64 * slice + 16; k < 64 * (slice + N_SLICES); k += 16)
        wgmma_ss<X_TYPE, N, true>(sums, weights.descriptor(0, k), x.descriptor(first, k));
    wgmma_commit();
}

/* The factors by which one slice of a tile is promoted. */
struct Promotion {
    const float4 *x_scales;
    float weight_scales[2] = {1, 1};

    INLINE Promotion(const Scales &scales, int warp, int tile, int slice)
        : x_scales(reinterpret_cast<const float4 *>(scales.x[X_GROUP_SCALES ? slice : 0]) +
                   threadIdx.x % 4)
    {
#pragma unroll
        for (int half = 0; GROUP && half < 2; half++)
            weight_scales[half] =
                load<F32>(scales.weights[2 * TILES * warp + (ONE_SCALE ? 0 : half) + tile], slice);
    }
    /* For the lane's four of the 16 tokens from `first`. */
    INLINE float4 factors(int first) const
    {
        float4 x = X_GROUP_SCALES ? x_scales[first / 4] : float4{1, 1, 1, 1};
        float w = ONE_SCALE ? weight_scales[0] : 1;
        return {x.x * w, x.y * w, x.z * w, x.w * w};
    }
    INLINE void add(float (&sums)[4], const float (&part)[4], float2 factors) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float factor = (i % 2 ? factors.y : factors.x) * (ONE_SCALE ? 1 : weight_scales[i / 2]);
            sums[i] = fmaf(part[i], factor, sums[i]);
        }
    }
};

template <int N>
INLINE void add_fp8_slice(float (*sums)[4], const Pipeline &pipeline, int warp, int tile, int slice,
                          int first)
{
    float part[N / 8][4];
    issue<N, 1, false>(part, pipeline.stage(), warp, tile, slice, first);
    const Promotion promotion(pipeline.scales(), warp, tile, slice);
    float4 factors[divide_up(N, 16)];
#pragma unroll
    for (int token = 0; token < N && token < PRELOADED_TOKENS; token += 16)
        factors[token / 16] = promotion.factors(first + token);
    wgmma_wait<0>();
    wgmma_fence_operands(part);
#pragma unroll
    for (int token = 0; token < N; token += 8) {
        float4 &four = factors[token / 16];
        if (token >= PRELOADED_TOKENS && token % 16 == 0) four = promotion.factors(first + token);
        promotion.add(sums[(first + token) / 8], part[token / 8],
                      token % 16 ? float2{four.z, four.w} : float2{four.x, four.y});
    }
}

/* Accumulates a tile's first N tokens. */
template <int N> INLINE void consume(Sums &sums, Pipeline &pipeline, int warp, const Tile &tile)
{
    constexpr int PART = N < PART_TOKENS ? N : PART_TOKENS;
    static_assert(!FP8_MMA || N % PART == 0, "the tokens must divide evenly");
#pragma unroll 1
    for (int column = tile.begin; column < tile.end; column += TILE_K, pipeline.advance()) {
        pipeline.full().wait(pipeline.parity);
        if constexpr (FP8_MMA) {
#pragma unroll
            for (int i = 0; i < SLICES * TILES; i++)
#pragma unroll
                for (int first = 0; first < N; first += PART)
                    add_fp8_slice<PART>(sums[i % TILES], pipeline, warp, i % TILES, i / TILES,
                                        first);
        } else {
#pragma unroll
            for (int i = 0; i < TILES; i++)
                issue<N, SLICES, true>(sums[i], pipeline.stage(), warp, i, 0, 0);
            wgmma_wait<0>();
#pragma unroll
            for (int i = 0; i < TILES; i++) wgmma_fence_operands<N>(sums[i]);
        }
        pipeline.release(pipeline.slot);
    }
}
