/* Persistent GEMM for block-scaled FP8 on sm_90a, for prefill. It differs from gemm_persistent.cu
 * in its main loop, mainloop_token_major.cuh, and so in its epilogue.
 *
 * Layout   As pipeline.cuh describes. A lane's sums run along a token's row, and are written
 *          straight from the registers.
 * Bound    The tensor cores, and the card's power limit.
 * Block    Takes tiles of 128 tokens. The host chooses their rows so that the last wave is nearly
 *          full. Neither TMA multicast of x in clusters of two, nor making the warpgroups take
 *          turns (ping-pong), is faster.
 * Defines  Those of mainloop_token_major.cuh, with TOKENS = 128 and aligned outputs.
 * Check    The CPU back end's linear. */
#include "backend/cuda/tma/arguments.h"
#include "backend/cuda/tma/mainloop_token_major.cuh"
#include "backend/cuda/tma/persistent.cuh"

static_assert(sizeof(PersistentGemm) <= SHARED_BYTES, "the host's plan must cover this");

/* Tiles that read the same weights are adjacent, so they run at once and share them in L2. */
struct Tiles {
    int n_tokens, rows;
    u32 across = divide_up(n_tokens, TOKENS);

    INLINE int count() const
    {
        return across * divide_up(ROWS, rows);
    }
    INLINE Tile tile(u32 i) const
    {
        int first = i % across * TOKENS, row_block = i / across;
        return {0,           row_block * (rows / PARTS),
                first,       min(TOKENS, n_tokens - first),
                across == 1, 0,
                COLUMNS,     rows};
    }
    INLINE int input_row(int token) const
    {
        return token;
    }
};

/* Writes 16 adjacent outputs of a token, of which lane t of a quad has 2t, 2t + 1, 2t + 8 and 2t
 * + 9. */
INLINE void write_16(const mr_gemm_arguments &a, size_t at, const float (&y)[4], bool wanted)
{
    const u32 t = threadIdx.x % 4;
    if constexpr (OUTPUT_TYPE != F32) {
        /* Lanes swap pairs, so that the quad fills a 32-byte sector with one store. */
        u32 front = pair<OUTPUT_TYPE>(y[0], y[1]), back = pair<OUTPUT_TYPE>(y[2], y[3]);
        u32 other = __shfl_xor_sync(ALL_LANES, t % 2 ? front : back, 1);
        if (wanted)
            static_cast<uint2 *>(a.output)[at / 4 + t / 2 + t % 2 * 2] =
                t % 2 ? uint2{other, back} : uint2{front, other};
        return;
    }
#pragma unroll
    for (int i = 0; i < 4 && wanted; i += 2) {
        float *to = static_cast<float *>(a.output) + at + 4 * i + 2 * t;
        if (EPILOGUE == ADD)
            red_add_v2(to, y[i], y[i + 1]);
        else
            *reinterpret_cast<float2 *>(to) = {y[i], y[i + 1]};
    }
}

INLINE void write_tile(const mr_gemm_arguments &a, const Sums &sums, int warp, const Tile &tile)
{
    const int token = first_token_of(warp) + threadIdx.x % 32 / 4;
    const int n_outputs = min(tile.rows / PARTS, OUTPUTS - tile.first_output);
    const size_t at = size_t(tile.first + token) * OUTPUT_PITCH + tile.first_output;
#pragma unroll
    for (int first = 0; first < BLOCK_OUTPUTS; first += 16) {
        if (first >= n_outputs) break;
        float y[2][4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const EpilogueTerms terms(a, tile.first_output + first + i / 2 * 8 +
                                             threadIdx.x % 4 * 2 + i % 2);
            const auto *groups = &sums[(first / 8 + i / 2) * PARTS];
#pragma unroll
            for (int half = 0; half < 2; half++)
                y[half][i] = apply_epilogue(a, terms, groups[0][2 * half + i % 2],
                                            groups[PARTS - 1][2 * half + i % 2]);
        }
#pragma unroll
        for (int half = 0; half < 2; half++)
            write_16(a, at + 8 * half * OUTPUT_PITCH + first, y[half],
                     token + 8 * half < tile.count);
    }
}

extern "C" __global__ void __launch_bounds__(BOUND_THREADS, 1)
    gemm_fp8_blocks(const __grid_constant__ mr_tma_gemm_arguments a)
{
    extern __shared__ __align__(1024) u8 memory[];
    PersistentGemm &gemm = *reinterpret_cast<PersistentGemm *>(memory);
    gemm.barriers.init();
    prefetch_tensor_map(a.x);
    __syncthreads();
    gemm.run(a.gemm, a.weights, &a.x, TOKENS, Tiles{a.gemm.n_tokens, a.tile_rows},
             [&](Pipeline &pipeline, int warp, const Tile &tile, int) {
                 Sums sums = {};
                 multiply(sums, pipeline, warp, tile);
                 write_tile(a.gemm, sums, warp, tile);
             });
}
