/* tiled: the product for more tokens than streaming takes, but too few to pay for expanding the
 * matrix. It decodes any code in registers, and its sums have a fixed order.
 *
 * Bound    Memory up to about 32 tokens at 4 bits, and then the tensor cores.
 * Tile     A block takes 32 WARPS rows by TOKENS tokens, and one of SPLITS runs of the columns. A
 *          warp takes 32 rows and all of the tokens, so that each weight is decoded once.
 * Defines  Those of weights.cuh and output.cuh; WARPS, TOKENS, STAGES, WIDTH; X_PITCH, a multiple
 *          of 8, with zeros past COLUMNS. */
#include "slab.cuh"

constexpr int THREADS = 32 * WARPS, STEPS = divide_up(COLUMNS, WIDTH), X_BYTES = 2 * WIDTH;

struct Stage {
    Slab<32 * WARPS, WIDTH> weights;
    alignas(16) u8 x[TOKENS * X_BYTES];
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES, "the host's plan must cover this");

INLINE void fetch_x(Stage &stage, const mr_product_arguments &a, int first_token, int step)
{
    constexpr int ACROSS = WIDTH / 8;
#pragma unroll
    for (int pass = 0; pass < divide_up(TOKENS * ACROSS, THREADS); pass++) {
        u32 i = pass * THREADS + threadIdx.x;
        int token = i / ACROSS, column = step * WIDTH + i % ACROSS * 8;
        if (token < TOKENS)
            copy_async(stage.x + swizzled<X_BYTES, 16>(token, i % ACROSS * 16),
                       static_cast<const u16 *>(a.input.x) + size_t(first_token + token) * X_PITCH +
                           column,
                       first_token + token < a.n_tokens && column < COLUMNS);
    }
}

INLINE void multiply(float (&sums)[2][TOKENS / 8][4], const Stage &stage, int step)
{
    int top = threadIdx.x / 32 * 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    Piece pieces[2][2][2];
#pragma unroll
    for (int unit = 0; unit < WIDTH / 32; unit++) {
        uint4 w[2][2];
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
            if (unit % 2 == 0) stage.weights.read(pieces[tile], top + 16 * tile, unit);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                Cell cell = stage.weights.cell(top + 16 * tile + 8 * half + g, unit, step);
                w[tile][half] = to_natural_order(decode_scaled(pieces[tile][unit % 2][half], cell));
            }
        }
#pragma unroll
        for (int j = 0; j < TOKENS / 8; j++) {
            uint4 x = *reinterpret_cast<const uint4 *>(
                stage.x + swizzled<X_BYTES, 16>(8 * j + g, 64 * unit + 16 * t));
            multiply_unit(sums[0][j], w[0][0], w[0][1], x);
            multiply_unit(sums[1][j], w[1][0], w[1][1], x);
        }
    }
}

INLINE void write_outputs(const float (&sums)[2][TOKENS / 8][4], const mr_product_arguments &a,
                          Outputs outputs, int first_token)
{
    int top = threadIdx.x / 32 * 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int tile = 0; tile < 2; tile++)
#pragma unroll
        for (int j = 0; j < TOKENS / 8; j++)
#pragma unroll
            for (int i = 0; i < (OUTPUT_STEP == GATED ? 2 : 4); i++) {
                int place = outputs.place(top + 16 * tile + i / 2 * 8 + g);
                int token = first_token + 8 * j + 2 * t + i % 2;
                if (place < outputs.count && token < a.n_tokens)
                    emit(a, blockIdx.z, token, outputs.first + place,
                         sums[tile][j][i] * SCALED_SHORTFALL,
                         sums[tile][j][i | 2] * SCALED_SHORTFALL);
            }
}

extern "C" __global__ void __launch_bounds__(THREADS) tiled(const mr_product_arguments a)
{
    extern __shared__ __align__(128) u8 memory[];
    Stage *ring = reinterpret_cast<Stage *>(memory);
    /* Blocks that share rows are neighbours, so that the later ones find them in L2. */
    int first_token = blockIdx.x * TOKENS, first_output = blockIdx.y * 2 * WARPS * TILE_OUTPUTS;
    Outputs outputs = {first_output, OUTPUTS - first_output};
    int begin = STEPS * blockIdx.z / SPLITS, end = STEPS * (blockIdx.z + 1) / SPLITS;

    for (int i = 0; i < STAGES - 1 && begin + i < end; i++)
        ring[i].weights.fetch<THREADS>(a.matrix, outputs, begin + i, threadIdx.x);
    wait_for_inputs();
    for (int i = 0; i < STAGES - 1; i++) {
        if (begin + i < end) fetch_x(ring[i], a, first_token, begin + i);
        commit_copies();
    }

    float sums[2][TOKENS / 8][4] = {};
    for (int step = begin, slot = 0; step < end; step++, slot = slot + 1 < STAGES ? slot + 1 : 0) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        Stage &spent = ring[slot ? slot - 1 : STAGES - 1];
        if (step + STAGES - 1 < end) {
            spent.weights.fetch<THREADS>(a.matrix, outputs, step + STAGES - 1, threadIdx.x);
            fetch_x(spent, a, first_token, step + STAGES - 1);
        }
        commit_copies();
        multiply(sums, ring[slot], step);
    }
    write_outputs(sums, a, outputs, first_token);
}
