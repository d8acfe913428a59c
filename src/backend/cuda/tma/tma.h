/* The host side of the warp-specialised GEMMs for sm_90a: gemm_tma.cu, gemm_persistent.cu,
 * gemm_fp8_blocks.cu and the grouped GEMM of MoE. pipeline.cuh describes what they share. */
#pragma once

#include "backend/cuda/gemm/config_list.h"

/* How the weights reach the tensor cores. */
typedef enum mr_tma_mainloop {
    MR_TMA_UNSUITED,
    MR_TMA_16BIT,
    MR_TMA_FP8,         /* with activations in FP8 too */
    MR_TMA_DEQUANTIZES, /* in registers, against 16-bit activations */
} mr_tma_mainloop;

mr_tma_mainloop mr_tma_mainloop_of(const mr_gemm_shape *shape);

/* ---- layout.c: what the host must know of the kernels' insides ------------------------------- */

/* The form in which a TMA or persistent config takes x. */
mr_row_format mr_tma_input_format(const mr_gemm_shape *shape);

/* Whether the weights have block scales and x has group scales, as token-major configs require. */
bool mr_tma_has_block_scales(const mr_gemm_shape *shape);

/* The fewest rows that a tile may be run with. */
int32_t mr_tma_min_rows(const mr_gemm_config *config, const mr_gemm_shape *shape);

/* Completes a config that has its kind, `block_rows`, `tiles` and `tokens`, with as many stages as
 * fit in `budget` bytes of shared memory. A stage holds `row_bytes` of each row of weights. Returns
 * false if the format has no such stage, or too few fit. */
bool mr_tma_fit(mr_gemm_config *config, const mr_gemm_shape *shape, int32_t row_bytes,
                int32_t budget);

/* Appends the defines of mainloop.cuh that the other GEMMs lack. */
void mr_tma_define(mr_buffer *defines, const mr_gemm_config *config, const mr_gemm_shape *shape,
                   int blocks_per_sm);

/* Appends the defines of tile_epilogue.cuh: for outputs in the form `format`, quantised as `next`
 * says, or as they are if both are NULL. */
void mr_tma_define_output(mr_buffer *defines, const mr_row_format *format, const mr_prologue *next);

/* ---- configs.c ------------------------------------------------------------------------------- */

/* Appends the candidates for a shape that has a main loop, best guess first. */
void mr_add_tma_configs(mr_gemm_config_list *l);

/* The config for one expert's matrix, with up to `tokens` in a tile. `reserved` bytes of shared
 * memory are left for the caller. */
bool mr_moe_persistent_config(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape,
                              int32_t tokens, int32_t reserved);

/* ---- launch.c -------------------------------------------------------------------------------- */

/* Encodes the tensor map of a matrix, with all its experts. */
mr_status mr_tma_map_weights(mr_tensor_map *map, mr_gpu *gpu, const mr_gemm_config *config,
                             int32_t tile_rows, const mr_gemm_shape *shape,
                             const mr_gpu_matrix *matrix, mr_error *err);

/* The tiles of a launch, which may be smaller than the config's largest. */
typedef struct mr_tma_tiling {
    int32_t tokens, rows;
    int64_t count;
} mr_tma_tiling;

mr_tma_tiling mr_tma_tile(const mr_gemm_config *config, const mr_gemm_shape *shape,
                          int32_t n_tokens, int32_t n_sms);

mr_grid mr_tma_grid(const mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm_shape *shape,
                    int32_t n_tokens);
mr_status mr_tma_launch(mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm *gemm,
                        const mr_gemm_arguments *arguments, mr_error *err);
