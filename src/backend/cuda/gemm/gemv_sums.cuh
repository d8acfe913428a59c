/* The streaming product's inner loop. At 4 bits an H200 leaves about three instructions for each
 * weight, so everything that can be done to a sum is not done to the weights:
 *
 *   - the codes go to the tensor cores raw, too small by a power of two (see decode_raw());
 *   - a group's scale multiplies its sum, and its zero point and offset the sum of its x;
 *   - with fewer than 8 tokens, the idle columns of the mma keep narrow groups apart. Column
 *     slot * TOKENS + token has that token's x in the slot's group and zeros elsewhere.
 *
 * Only groups too narrow even for that have their weights scaled. */
#pragma once

#include "backend/cuda/gemm/weight_tile.cuh"
#include "backend/cuda/rows/prologue.cuh"

using Stage = Slab<16, WIDTH>;

constexpr int STEPS = divide_up(COLUMNS, WIDTH), X_PIECES = divide_up(STEPS, SPLITS) * WIDTH / 8;

constexpr int SLOTS = 128 / CELL_COLUMNS < 8 / TOKENS ? 128 / CELL_COLUMNS : 8 / TOKENS;
constexpr int RUN = SLOTS * CELL_COLUMNS; /* columns that are summed before they are scaled */
constexpr bool RAW = RUN >= 32;
constexpr bool SHIFTED = RAW && (ZEROS || OFFSETS || ZERO || CODE == INT8);
constexpr bool BY_RUNS = RAW && (GROUP || SHIFTED);
constexpr bool LOOKUP = RAW && CODE == TABLE4;

/* From sm_89 on, one instruction widens two E4M3 to f16, where raw bf16 takes three. But f16 is
 * sure to hold x only if that is bare codes too. */
constexpr bool WIDENED =
    __CUDA_ARCH__ >= 890 && CODE == CODE_E4M3 && !GROUP && !SHIFTED && E4M3_SCHEME && TOKEN_FACTORS;
constexpr Type OPERAND = WIDENED ? F16 : ACTIVATION;
constexpr int SHORTFALL = WIDENED ? 0 : RAW_SHORTFALL;

/* x is raised by this power of two, or else raw bf16 codes would give sums too small for f32. */
constexpr int X_RAISE = RAW && SHORTFALL > 80 ? 80 : 0;
constexpr float SUM_GAIN = RAW ? u64(1) << (SHORTFALL - X_RAISE) : SCALED_SHORTFALL;

/* Consecutive lanes hold consecutive pieces. Four of them are two rows of an mma's operand. */
INLINE float sum_of_group(uint4 piece)
{
    float sums[4] = {};
    if (CELL_COLUMNS >= 32) {
        mma<ACTIVATION>(sums, piece, PAIR_POWER<ACTIVATION, 0>, PAIR_POWER<ACTIVATION, 0>);
        return warp_reduce<4, CELL_COLUMNS / 16>(sums[0] + sums[2], Sum{});
    }
    for (u32 both : {piece.x, piece.y, piece.z, piece.w})
        sums[0] += unpair<ACTIVATION>(both).x + unpair<ACTIVATION>(both).y;
    return warp_reduce<1, CELL_COLUMNS / 16>(sums[0], Sum{});
}

/* Four lanes hold a piece of each unit of 128 columns. This is the group that begins at `unit`. */
INLINE float sum_of_group(const uint4 (&pieces)[4], int unit)
{
    if (CELL_COLUMNS < 32) return sum_of_group(pieces[unit]);
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < CELL_COLUMNS / 32 && 32 * unit % CELL_COLUMNS == 0; i++)
        mma<ACTIVATION>(sums, pieces[unit + i], PAIR_POWER<ACTIVATION, 0>,
                        PAIR_POWER<ACTIVATION, 0>);
    return sums[0] + sums[2];
}

/* The other side of the product, in shared memory. */
struct Operands {
    /* Pieces of x. Of the 4 more, which put two tokens in different banks, one is all zeros. */
    uint4 x[TOKENS][X_PIECES + 4];
    /* A table's pair for each byte, once for each lane so that no two meet in a bank. */
    uint4 pairs[LOOKUP ? 256 * 8 : 1];
    float x_sums[TOKENS][SHIFTED ? 8 * X_PIECES / CELL_COLUMNS : 1]; /* over SUM_GAIN */

    INLINE void start()
    {
        if (SLOTS > 1 && threadIdx.x == 0) x[0][X_PIECES] = {};
        float entry = LOOKUP ? element(threadIdx.x % 16) : 0;
        for (u32 i = threadIdx.x; LOOKUP && i < 256 * 8; i += 32 * WARPS) {
            u32 both = pair<ACTIVATION>(__shfl_sync(ALL_LANES, entry, i / 8 % 16),
                                        __shfl_sync(ALL_LANES, entry, i / 8 / 16));
            pairs[i] = {both, both, both, both};
        }
    }

    /* `sum` matters only for the first piece of a group. */
    INLINE void put(int token, u32 piece, uint4 values, float sum)
    {
        if (SHIFTED && 8 * piece % CELL_COLUMNS == 0)
            x_sums[token][8 * piece / CELL_COLUMNS] = sum / SUM_GAIN;
        if (X_RAISE)
            values = map_pairs(
                values, [](u32 v) { return pair_multiply<BF16>(v, PAIR_POWER<BF16, X_RAISE>); });
        x[token][piece] = RAW ? to_raw_order(values) : to_code_order(values);
    }

    INLINE uint4 look_up(u32 word) const
    {
        u32 own = shared_address(pairs) + threadIdx.x % 32 * 4;
        return map_pairs({0, 1, 2, 3}, [&](u32 byte) {
            u32 both; /* a dot product picks the byte, scales it and adds it in one instruction */
            asm volatile("ld.shared.u32 %0, [%1];"
                         : "=r"(both)
                         : "r"(__dp4a(word, 128u << 8 * byte, own)));
            return both;
        });
    }
};

/* A warp's sums for one tile. Each mma of a unit has a chain of its own, so neither waits. */
struct Sums {
    float front[4] = {}, back[4] = {}, scaled[4] = {};

    /* `own_step` counts from the block's first columns, and `step` from the matrix's. */
    INLINE void add(const Stage &stage, const Operands &operands, int own_step, int step)
    {
        u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        const uint4 *x = operands.x[g % TOKENS] + own_step * (WIDTH / 8) + t;
        Piece pieces[2][2];
#pragma unroll
        for (int unit = 0; unit < WIDTH / 32; unit++) {
            if (unit % 2 == 0) stage.read(pieces, 0, unit);
            uint4 w[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                Piece piece = pieces[unit % 2][half];
                w[half] = LOOKUP    ? operands.look_up(piece.words[0])
                          : WIDENED ? e4m3x8_to_f16({piece.words[0], piece.words[BITS / 4 - 1]})
                          : RAW     ? decode_raw(piece)
                                    : decode_scaled(piece, stage.cell(g + 8 * half,
                                                                      Stage::own_column(unit), step));
            }
            bool in_slot = Stage::own_column(unit) / CELL_COLUMNS % SLOTS == g / TOKENS % SLOTS;
            uint4 inputs = *(in_slot ? x + 4 * unit : &operands.x[0][X_PIECES]);
            mma<OPERAND>(front, {w[0].x, w[1].x, w[0].y, w[1].y}, inputs.x, inputs.y);
            mma<OPERAND>(back, {w[0].z, w[1].z, w[0].w, w[1].w}, inputs.z, inputs.w);
            if (BY_RUNS && 32 * (unit + 1) % RUN == 0)
                scale_run(stage, operands, 32 * (unit + 1) - RUN, own_step, step);
        }
    }

    INLINE void set_aside(float (&to)[TOKENS][16])
    {
        u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        float sums[4];
#pragma unroll
        for (int i = 0; i < 4; i++) sums[i] = BY_RUNS ? scaled[i] : take(i), scaled[i] = 0;
        if (TOKENS == 1 && SLOTS > 1) sums[0] += sums[1], sums[2] += sums[3];
#pragma unroll
        for (int i = 0; i < 4; i += TOKENS == 1 ? 2 : 1) {
            float sum = warp_reduce<(TOKENS + 1) / 2, SLOTS * TOKENS / 4>(sums[i], Sum{});
            if (2 * t + i % 2 < TOKENS) to[2 * t + i % 2][g + i / 2 * 8] = sum * SUM_GAIN;
        }
    }

  private:
    INLINE float take(int i)
    {
        float sum = fmaf(back[i], RAW ? 1 / RAW_BACK_EXCESS : 1, front[i]);
        front[i] = back[i] = 0;
        return sum;
    }

    INLINE void scale_run(const Stage &stage, const Operands &operands, int first_column,
                          int own_step, int step)
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            u32 mma_column = threadIdx.x % 4 * 2 + i % 2;
            u32 column = first_column + mma_column / TOKENS % SLOTS * CELL_COLUMNS;
            Cell cell = stage.cell(threadIdx.x % 32 / 4 + i / 2 * 8, column, step);
            float sum = take(i);
            float x_sum =
                SHIFTED ? operands.x_sums[mma_column % TOKENS]
                                         [own_step * (WIDTH / CELL_COLUMNS) + column / CELL_COLUMNS]
                        : 0;
            if (SHIFTED) sum = fmaf(CODE == INT8 ? -128 : -cell.zero, x_sum, sum);
            scaled[i] = fmaf(sum, cell.scale, scaled[i]);
            if (OFFSETS) scaled[i] = fmaf(x_sum, cell.offset, scaled[i]);
        }
    }
};
