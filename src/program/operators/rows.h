/* The operators that work on each row of activations by itself. */
#pragma once

#include "program/operators/common.h"

/* ---- Merge ----------------------------------------------------------------------------------- */

/* A residual add with norms, for those that no GEMM's epilogue can do. It is all in f32, over
 * dst.width columns, and src[1] is optional:
 *
 *   dst = (dst + sum_norm(input_norm(src[0]) + second_norm(src[1]))) * scale */
typedef struct mr_merge_op {
    mr_rmsnorm input_norm, second_norm, sum_norm;
    float scale;
    bool replaces; /* the old dst counts as zero */
} mr_merge_op;

/* ---- Rows ------------------------------------------------------------------------------------ */

/* A GEMM's prologue on its own: RMSNorm or a GLU, and then activation quantisation. With
 * w = dst.width, x is the first w values of a row of src[0], or their norm, or glu(those, the same
 * of src[1]), which is laid out like src[0]. x is rounded once to the activation type, so a fused
 * quantiser writes the same bytes as a separate one. MR_INPUT_16BIT stores x as dst.type. The other
 * schemes ignore dst.type and write:
 *
 *   scheme        dst                          dst_scales
 *   E4M3_STATIC   E4M3 [tokens][w]             none
 *   E4M3_TOKEN    E4M3 [tokens][w]             f32 [tokens]
 *   E4M3_GROUP    E4M3 [tokens][w]             f32 [tokens][ceil(w / 128)]
 *   NVFP4         E2M1 [tokens][w / 2] bytes,  E4M3, e4m3(m / 6 / quantizer.scale), placed by
 *                 even columns in low nibbles  mr_tiled_scale_offset(); w is a multiple of 16
 *
 * Every run writes all mr_tiled_scale_bytes() of NVFP4's scales, with zeros as padding, and a block
 * whose scale is zero has zero codes. The integer schemes have no stand-alone form. */
typedef struct mr_rows_op {
    mr_rmsnorm norm;
    bool gated; /* applies the GLU; excludes the norm */
    mr_glu glu;
    mr_input_format quantizer;
} mr_rows_op;

/* cuBLASLt's layout of block scales: tiles of 128 tokens by 4 blocks, of 512 bytes each. */
static inline size_t mr_tiled_scale_bytes(size_t tokens, size_t blocks)
{
    return MR_ROUND_UP(tokens, 128) * MR_ROUND_UP(blocks, 4);
}

static inline size_t mr_tiled_scale_offset(size_t token, size_t block, size_t blocks)
{
    size_t tile = token / 128 * MR_DIVIDE_UP(blocks, 4) + block / 4;
    return tile * 512 + token % 32 * 16 + token % 128 / 32 * 4 + block % 4;
}

/* The size of dst_scales. */
static inline size_t mr_row_scale_bytes(mr_input_scheme scheme, size_t tokens, size_t width)
{
    if (scheme == MR_INPUT_NVFP4) return mr_tiled_scale_bytes(tokens, width / MR_NVFP4_BLOCK);
    if (scheme == MR_INPUT_E4M3_GROUP) return tokens * MR_DIVIDE_UP(width, 128) * sizeof(float);
    return scheme == MR_INPUT_E4M3_TOKEN ? tokens * sizeof(float) : 0;
}
