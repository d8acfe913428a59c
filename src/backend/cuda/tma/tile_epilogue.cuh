/* The epilogue of the persistent GEMMs. It works from the consumers' registers and leaves the
 * stages alone, so the producers go on loading the next tile.
 *
 * Layout   A lane's sums run across tokens. f32 outputs are written as they lie, since 8 lanes fill
 *          a 32-byte sector. 16-bit outputs are transposed through shared memory, 32 tokens at a
 *          time, and written as vectors.
 * Defines  Those of mainloop.cuh, with TOKENS a multiple of 32. The outputs can be left as the next
 *          GEMM takes them: OUTPUT_SPAN for store_for_wgmma(), or 0 to keep the order; OUTPUT_CODES
 *          to quantise them as MR_INPUT_E4M3_GROUP, with OUTPUT_POWER_OF_TWO. With
 *          WEIGHTED_INPUT, a token's sums are multiplied by the tiles' weight(output row). */
#pragma once

#include "backend/cuda/rows/operand.cuh"
#include "backend/cuda/tma/mainloop.cuh"

#ifndef WEIGHTED_INPUT
#define WEIGHTED_INPUT 0
#endif

constexpr bool SCALES_SUMS = TOKEN_SCALES || WEIGHTED_INPUT;
constexpr bool TRANSPOSES = OUTPUT_TYPE != F32 && OUTPUT_ALIGNED;
constexpr int PASS_TOKENS = 32, WARP_OUTPUTS = 16 * TILES / PARTS;
static_assert(!OUTPUT_CODES || BLOCK_OUTPUTS % 128 == 0, "a block must hold whole scale groups");

struct EpilogueBuffers {
    /* The padding keeps stmatrix free of bank conflicts. */
    alignas(16) u16 outputs[TRANSPOSES ? PASS_TOKENS : 1][BLOCK_OUTPUTS + 8];
    /* Tiles alternate between the two, since a warp may be a tile ahead of another. */
    struct Tokens {
        int rows[TOKENS];
        float scales[TOKENS];
    } tokens[2];
};

/* Made before a tile's main loop, which hides the latency of its loads. */
struct TileEpilogue {
    const Tile &tile;
    const int first_output; /* of this lane, which has every eighth of its warp's */
    EpilogueTerms terms[WARP_OUTPUTS / 8];
    int row = 0; /* thread i has token i's row of the output, and its scale */
    float scale = 1;

    template <class Tiles>
    INLINE TileEpilogue(const mr_gemm_arguments &a, const Tile &tile, int warp, const Tiles &tiles)
        : tile(tile), first_output(tile.first_output + warp * WARP_OUTPUTS + threadIdx.x % 32 / 4)
    {
#pragma unroll
        for (int i = 0; i < WARP_OUTPUTS / 8; i++)
            terms[i] = {of_expert(a, tile.expert), min(first_output + 8 * i, OUTPUTS - 1)};
        if (threadIdx.x >= tile.count) return;
        row = tiles.output_row(tile.first + threadIdx.x);
        scale = token_scale(a, tiles.input_row(tile.first + threadIdx.x));
        if constexpr (WEIGHTED_INPUT) scale *= tiles.weight(row);
    }

    INLINE void write(EpilogueBuffers &buffers, EpilogueBuffers::Tokens &tokens,
                      const mr_gemm_arguments &a, const Sums &sums) const
    {
        if (threadIdx.x < TOKENS) tokens.rows[threadIdx.x] = row;
        if (SCALES_SUMS && threadIdx.x < TOKENS) tokens.scales[threadIdx.x] = scale;
        /* Output i of this lane, for its token c of the 8 from 8j. */
        auto result = [&](int i, int j, int c) {
            float factor = SUM_SCALE * (SCALES_SUMS ? tokens.scales[token_of(j, c)] : 1);
            auto sum = [&](int group) { return sums[group % TILES][j][group / TILES * 2 + c]; };
            return apply_epilogue(a, terms[i], sum(PARTS * i) * factor,
                                  sum(PARTS * i + PARTS - 1) * factor);
        };
#pragma unroll
        for (int first = 0; first < TOKENS; first += PASS_TOKENS) {
            if (first >= tile.count) break;
            if (TRANSPOSES || first == 0) named_barrier_sync(1, CONSUMER_THREADS);
            if (!TRANSPOSES) {
                write_scattered(a, tokens, first, result);
                continue;
            }
#pragma unroll
            for (int i = 0; i < WARP_OUTPUTS / 8; i++)
                stmatrix_x4_trans(
                    &buffers.outputs[threadIdx.x % 32][threadIdx.x / 32 * WARP_OUTPUTS + 8 * i],
                    map_pairs({0, 1, 2, 3}, [&](u32 j) {
                        return pair<ACTIVATION>(result(i, first / 8 + j, 0),
                                                result(i, first / 8 + j, 1));
                    }));
            named_barrier_sync(1, CONSUMER_THREADS);
            write_vectors(buffers, tokens, a, first);
        }
    }

  private:
    static INLINE int token_of(int j, int c)
    {
        return 8 * j + threadIdx.x % 4 * 2 + c;
    }

    INLINE bool exists(int output) const
    {
        return OUTPUTS % BLOCK_OUTPUTS == 0 || output < OUTPUTS;
    }

    template <class F>
    INLINE void write_scattered(const mr_gemm_arguments &a, const EpilogueBuffers::Tokens &tokens,
                                int first, F result) const
    {
#pragma unroll
        for (int own = 0; own < PASS_TOKENS / 4; own++) {
            int j = first / 8 + own / 2, token = token_of(j, own % 2), to = tokens.rows[token];
#pragma unroll
            for (int i = 0; i < WARP_OUTPUTS / 8; i++)
                if (token < tile.count && exists(first_output + 8 * i))
                    write_output(a, to, first_output + 8 * i, result(i, j, own % 2));
        }
    }

    INLINE void write_vectors(const EpilogueBuffers &buffers, const EpilogueBuffers::Tokens &tokens,
                              const mr_gemm_arguments &a, int first) const
    {
        constexpr int ACROSS = BLOCK_OUTPUTS / 8, DOWN = CONSUMER_THREADS / ACROSS;
        const int place = threadIdx.x % ACROSS * 8, output = tile.first_output + place;
#pragma unroll
        for (int down = 0; down < PASS_TOKENS; down += DOWN) {
            int token = threadIdx.x / ACROSS + down;
            const u16 *from = &buffers.outputs[token][place];
            size_t to = size_t(tokens.rows[first + token]) * OUTPUT_PITCH;
            bool wanted = first + token < tile.count && exists(output);
            uint4 values = *reinterpret_cast<const uint4 *>(from);
            u16 *outputs = static_cast<u16 *>(a.output) + to;
            if (OUTPUT_CODES)
                write_codes(a, to + output, from, wanted);
            else if (wanted && OUTPUT_SPAN)
                store_for_wgmma<OUTPUT_SPAN>(outputs, output, values);
            else if (wanted)
                *reinterpret_cast<uint4 *>(outputs + output) = values;
        }
    }

    static INLINE void write_codes(const mr_gemm_arguments &a, size_t at, const u16 *from,
                                   bool wanted)
    {
        float x[8], largest = 0;
        load8<ACTIVATION>(x, from, 0);
#pragma unroll
        for (float value : x) largest = fmaxf(largest, fabsf(value));
        float scale = e4m3_group_scale(largest);
        if (OUTPUT_POWER_OF_TWO) scale = round_up_to_power_of_two(scale);
        float inverse = __frcp_rn(scale);
#pragma unroll
        for (float &value : x) value = divide(value, scale, inverse);
        if (wanted) static_cast<uint2 *>(a.output)[at / 8] = to_e4m3x8(x);
        if (wanted && at % 128 == 0) a.output_scales[at / 128] = scale;
    }
};

/* A consumer warp's whole work on a tile. `tiles` is as for PersistentGemm::run(), and also has
 * output_row(). */
template <class Tiles>
INLINE void compute_tile(Pipeline &pipeline, EpilogueBuffers &buffers, const mr_gemm_arguments &a,
                         const Tiles &tiles, int warp, const Tile &tile, int turn)
{
    const TileEpilogue epilogue(a, tile, warp, tiles);
    Sums sums = {};
    multiply(sums, pipeline, warp, tile);
    epilogue.write(buffers, buffers.tokens[turn], a, sums);
}
