/* A list of candidate GEMM configs, and what the files that add to it share: gemv.c, gemm_tiled.c
 * and tma/configs.c, in the order that configs.c decides. */
#pragma once

#include "backend/cuda/gemm/gemm.h"

enum {
    /* Every GEMV block repeats a fused prologue, so for more tokens a separate kernel is faster. */
    MR_MAX_FUSED_TOKENS = 2,
    /* A fused prologue holds the whole row of x in a thread block's registers. */
    MR_MAX_FUSED_COLUMNS = 16384,
    /* For more tokens, dequantising the weights for cuBLASLt is faster than the tiled GEMM. */
    MR_TILED_TOKENS = 128,
};

/* The configs found so far for a shape and a number of tokens. */
typedef struct mr_gemm_config_list {
    mr_gemm_config *configs;
    int count;
    const mr_gpu *gpu;
    const mr_gemm_shape *shape;
    int32_t tokens;
    unsigned ruled_out;
} mr_gemm_config_list;

/* Appends `config`, unless it is ruled out, the list has one of that name, or the list is full. */
void mr_add_gemm_config(mr_gemm_config_list *l, const mr_gemm_config *config);

/* Each appends its kernel's candidates, best guess first. */
void mr_add_gemv_configs(mr_gemm_config_list *l);
void mr_add_tiled_configs(mr_gemm_config_list *l);

/* Whether the GEMV and the tiled GEMM can dequantise this format. */
bool mr_suits_tensor_cores(const mr_matrix_format *matrix);

/* The host's copies of sizeof(WeightTile<rows, tile_k>) and TILE_OUTPUTS in weight_tile.cuh. */
int32_t mr_weight_tile_bytes(const mr_matrix_format *matrix, int32_t rows, int32_t tile_k);
int32_t mr_tile_outputs(const mr_gemm_shape *shape);
