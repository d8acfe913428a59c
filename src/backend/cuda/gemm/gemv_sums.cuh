/* The GEMV's inner loop. With 4-bit weights, an H200 has time for only about three instructions per
 * weight, so dequantisation is applied to the sums wherever it can be, and not to the weights:
 *
 *   - The codes go to the tensor cores raw, which makes them too small by a known power of two (see
 *     decode_raw() in codes.cuh).
 *   - A group's scale multiplies the group's sum. Its zero point and offset multiply the sum of x
 *     over the group.
 *   - With fewer than 8 tokens, the MMA's idle N columns keep narrow scale groups apart. MMA column
 *     i * TOKENS + token sees that token's x in scale group i, and zeros in the other groups.
 *
 * Only if the groups are too narrow even for that are the weights themselves scaled. */
#pragma once

#include "backend/cuda/gemm/weight_tile.cuh"
#include "backend/cuda/rows/prologue.cuh"

using Stage = WeightTile<16, TILE_K>;

/* X_VECS is the length of a block's share of one token's x, in vectors of 8. */
constexpr int K_TILES = divide_up(COLUMNS, TILE_K),
              X_VECS = divide_up(K_TILES, SPLIT_K) * TILE_K / 8;

/* MMA_GROUPS scale groups are summed side by side, so scales are applied every SCALE_INTERVAL
 * columns. */
constexpr int MMA_GROUPS = 128 / GROUP_COLUMNS < 8 / TOKENS ? 128 / GROUP_COLUMNS : 8 / TOKENS;
constexpr int SCALE_INTERVAL = MMA_GROUPS * GROUP_COLUMNS;
/* RAW: the tensor cores get unscaled codes. X_SUMS: a zero point or an offset needs each group's
 * sum of x. SCALES_SUMS: apply_scales() runs after each interval. LOOKUP: the codes index a table
 * in shared memory, as for NF4. */
constexpr bool RAW = SCALE_INTERVAL >= 32;
constexpr bool X_SUMS = RAW && (ZEROS || OFFSETS || ZERO || CODE == INT8);
constexpr bool SCALES_SUMS = RAW && (GROUP || X_SUMS);
constexpr bool LOOKUP = RAW && CODE == TABLE4;

/* Whether the MMA runs in f16, whatever the activation type. From sm_89 on, one instruction
 * converts two E4M3 weights to f16, where raw bf16 takes three. But f16 is sure to hold x only if x
 * is unscaled E4M3 too. */
constexpr bool F16_MMA = __CUDA_ARCH__ >= 890 && CODE == CODE_E4M3 && !X_SUMS && E4M3_SCHEME &&
                         (TOKEN_SCALES ? !GROUP : FUSED && GROUP == 128);
/* x then has group scales, which are applied with the weights'. */
constexpr bool X_SCALES = F16_MMA && !TOKEN_SCALES;
constexpr Type OPERAND = F16_MMA ? F16 : ACTIVATION;
constexpr int CODE_SHIFT = F16_MMA ? 0 : RAW_SHIFT;

/* Raw codes are too small by 2^CODE_SHIFT. In bf16 that would underflow the f32 sums, so x is
 * multiplied by 2^X_SHIFT. SUM_SCALE undoes what is left, on the final sums. */
constexpr int X_SHIFT = RAW && CODE_SHIFT > 80 ? 80 : 0;
constexpr float SUM_SCALE = RAW ? u64(1) << (CODE_SHIFT - X_SHIFT) : DEFERRED_SCALE;

/* The sum of x over a scale group, where consecutive lanes hold consecutive vectors. Four lanes'
 * vectors are two rows of an A operand, so an MMA with a matrix of ones adds them up. */
INLINE float sum_of_group(uint4 vec)
{
    float sums[4] = {};
    if (GROUP_COLUMNS >= 32) {
        mma<ACTIVATION>(sums, vec, PAIR_POWER<ACTIVATION, 0>, PAIR_POWER<ACTIVATION, 0>);
        return warp_reduce<4, GROUP_COLUMNS / 16>(sums[0] + sums[2], Sum{});
    }
    for (u32 both : {vec.x, vec.y, vec.z, vec.w})
        sums[0] += unpair<ACTIVATION>(both).x + unpair<ACTIVATION>(both).y;
    return warp_reduce<1, GROUP_COLUMNS / 16>(sums[0], Sum{});
}

/* The same, where four lanes hold a chunk of 128 columns, with one vector each from every K block.
 * Gives the sum of the group that starts in `k_block`. */
INLINE float sum_of_group(const uint4 (&vecs)[4], int k_block)
{
    if (GROUP_COLUMNS < 32) return sum_of_group(vecs[k_block]);
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < GROUP_COLUMNS / 32 && 32 * k_block % GROUP_COLUMNS == 0; i++)
        mma<ACTIVATION>(sums, vecs[k_block + i], PAIR_POWER<ACTIVATION, 0>,
                        PAIR_POWER<ACTIVATION, 0>);
    return sums[0] + sums[2];
}

/* Eight values of x in the MMA's operand type: from the prologue's registers, or from 16-bit
 * activations. */
INLINE uint4 operand_of(const Row &row, int own)
{
    if (F16_MMA) return e4m3x8_to_f16(row.e4m3_codes(own));
    float values[8];
    row.values(values, own);
    return pairs_of<ACTIVATION>(values);
}

INLINE uint4 operand_of(uint4 vec)
{
    if (OPERAND == ACTIVATION) return vec;
    return map_pairs(vec, [](u32 both) {
        return pair<OPERAND>(unpair<ACTIVATION>(both).x, unpair<ACTIVATION>(both).y);
    });
}

/* x in shared memory, as the MMA's B operand. */
struct SharedInput {
    /* Vectors of 8 values, permuted as the decoded weights are. The padding of 4 puts two tokens in
     * different banks, and x[0][X_VECS] is the vector of zeros for idle MMA columns. */
    uint4 x[TOKENS][X_VECS + 4];
    /* For each scale group, the sum of x divided by SUM_SCALE, or with X_SCALES the scale of x. */
    float of_group[TOKENS][X_SUMS || X_SCALES ? 8 * X_VECS / GROUP_COLUMNS : 1];

    INLINE void clear_padding()
    {
        if (MMA_GROUPS > 1) x[0][X_VECS] = {};
    }

    /* Stores a vector of x. `term` is its scale group's sum or scale, and is used only for a
     * group's first vector. */
    INLINE void put(int token, u32 vec, uint4 values, float term)
    {
        if ((X_SUMS || X_SCALES) && 8 * vec % GROUP_COLUMNS == 0)
            of_group[token][8 * vec / GROUP_COLUMNS] = X_SUMS ? term / SUM_SCALE : term;
        if (X_SHIFT)
            values = map_pairs(
                values, [](u32 v) { return pair_multiply<BF16>(v, PAIR_POWER<BF16, X_SHIFT>); });
        x[token][vec] = RAW ? to_raw_order(values) : to_code_order(values);
    }

    /* Stores a thread's vector number `own` of the prologue's row, if it is `wanted`. */
    INLINE void put_own(int token, const Row &row, int own, bool wanted)
    {
        uint4 values = own < THREAD_VECS ? operand_of(row, own) : uint4{};
        float term = X_SUMS                          ? sum_of_group(values)
                     : X_SCALES && own < THREAD_VECS ? row.scale[own]
                                                     : 0;
        if (wanted) put(token, vec_column(own) / 8, values, term);
    }
};

/* With LOOKUP: for each byte of two codes, its pair of table values. Each lane has its own copy, so
 * lookups have no bank conflicts. */
struct PairTable {
    uint4 pairs[LOOKUP ? 256 * 8 : 1];

    INLINE void fill()
    {
        float entry = LOOKUP ? element(threadIdx.x % 16) : 0;
        for (u32 i = threadIdx.x; LOOKUP && i < 256 * 8; i += 32 * WARPS) {
            u32 both = pair<ACTIVATION>(__shfl_sync(ALL_LANES, entry, i / 8 % 16),
                                        __shfl_sync(ALL_LANES, entry, i / 8 / 16));
            pairs[i] = {both, both, both, both};
        }
    }

    INLINE uint4 look_up(u32 word) const
    {
        u32 own = shared_address(pairs) + threadIdx.x % 32 * 4;
        return map_pairs({0, 1, 2, 3}, [&](u32 byte) {
            /* dp4a extracts the byte, scales it and adds the base address in one instruction. */
            u32 both;
            asm volatile("ld.shared.u32 %0, [%1];"
                         : "=r"(both)
                         : "r"(__dp4a(word, 128u << 8 * byte, own)));
            return both;
        });
    }
};

/* A warp's accumulators for one row tile. The two MMAs of a K block accumulate separately, in
 * `front` and `back`, so that neither waits for the other. `scaled` holds the groups that are
 * done. */
struct Accumulators {
    float front[4] = {}, back[4] = {}, scaled[4] = {};

    /* Accumulates one weight tile. `local_tile` counts K tiles from the start of the block's split,
     * and `k_tile` from the start of the row. */
    INLINE void add(const Stage &stage, const SharedInput &input, const PairTable &table,
                    int local_tile, int k_tile)
    {
        u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        const uint4 *x = input.x[g % TOKENS] + local_tile * (TILE_K / 8) + t;
        CodeVec vecs[2][2];
#pragma unroll
        for (int k_block = 0; k_block < TILE_K / 32; k_block++) {
            if (k_block % 2 == 0) stage.read(vecs, 0, k_block);
            uint4 w[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                CodeVec vec = vecs[k_block % 2][half];
                w[half] = LOOKUP    ? table.look_up(vec.words[0])
                          : F16_MMA ? e4m3x8_to_f16({vec.words[0], vec.words[VEC_WORDS - 1]})
                          : RAW
                              ? decode_raw(vec)
                              : decode_scaled(vec, stage.group(g + 8 * half,
                                                               Stage::column_of(k_block), k_tile));
            }
            bool in_group =
                Stage::column_of(k_block) / GROUP_COLUMNS % MMA_GROUPS == g / TOKENS % MMA_GROUPS;
            uint4 inputs = *(in_group ? x + 4 * k_block : &input.x[0][X_VECS]);
            mma<OPERAND>(front, {w[0].x, w[1].x, w[0].y, w[1].y}, inputs.x, inputs.y);
            mma<OPERAND>(back, {w[0].z, w[1].z, w[0].w, w[1].w}, inputs.z, inputs.w);
            if (SCALES_SUMS && 32 * (k_block + 1) % SCALE_INTERVAL == 0)
                apply_scales(stage, input, 32 * (k_block + 1) - SCALE_INTERVAL, local_tile, k_tile);
        }
    }

    /* Writes out the row tile's partial sums, as [token][row], and clears the accumulators. */
    INLINE void flush(float (&to)[TOKENS][16])
    {
        u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        float sums[4];
#pragma unroll
        for (int i = 0; i < 4; i++) sums[i] = SCALES_SUMS ? scaled[i] : take(i), scaled[i] = 0;
        if (TOKENS == 1 && MMA_GROUPS > 1) sums[0] += sums[1], sums[2] += sums[3];
#pragma unroll
        for (int i = 0; i < 4; i += TOKENS == 1 ? 2 : 1) {
            float sum = warp_reduce<(TOKENS + 1) / 2, MMA_GROUPS * TOKENS / 4>(sums[i], Sum{});
            if (2 * t + i % 2 < TOKENS) to[2 * t + i % 2][g + i / 2 * 8] = sum * SUM_SCALE;
        }
    }

  private:
    INLINE float take(int i)
    {
        float sum = fmaf(back[i], RAW ? 1 / RAW_BACK_SCALE : 1, front[i]);
        front[i] = back[i] = 0;
        return sum;
    }

    /* Adds the sums of the interval at `first_column` to `scaled`, with their groups' zero points,
     * scales and offsets. */
    INLINE void apply_scales(const Stage &stage, const SharedInput &input, int first_column,
                             int local_tile, int k_tile)
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            u32 mma_column = threadIdx.x % 4 * 2 + i % 2;
            u32 column = first_column + mma_column / TOKENS % MMA_GROUPS * GROUP_COLUMNS;
            ScaleGroup group = stage.group(threadIdx.x % 32 / 4 + i / 2 * 8, column, k_tile);
            float sum = take(i);
            float term =
                X_SUMS || X_SCALES
                    ? input.of_group[mma_column % TOKENS]
                                    [local_tile * (TILE_K / GROUP_COLUMNS) + column / GROUP_COLUMNS]
                    : 0;
            if (X_SUMS) sum = fmaf(CODE == INT8 ? -128 : -group.zero, term, sum);
            scaled[i] = fmaf(sum, X_SCALES ? group.scale * term : group.scale, scaled[i]);
            if (OFFSETS) scaled[i] = fmaf(term, group.offset, scaled[i]);
        }
    }
};
