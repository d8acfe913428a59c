/* What the files that plan routes share. */
#pragma once

#include "backend/cuda/gemm/gemm.h"

enum {
    MR_MAX_FUSED_TOKENS = 2, /* every block repeats the input step; for more, a kernel is quicker */
    MR_TILED_TOKENS = 128,   /* beyond, expanding the weights for cuBLASLt pays */
};

/* The routes found so far for a shape and a number of tokens. */
typedef struct mr_gemm_config_list {
    mr_gemm_config *configs;
    int count;
    const mr_gpu *gpu;
    const mr_gemm_shape *shape;
    int32_t tokens;
    unsigned ruled_out;
    bool hopper; /* wgmma and TMA may be used */
} mr_gemm_config_list;

/* Unless it is ruled out, or the list is full or has one of that name. */
void mr_add_gemm_config(mr_gemm_config_list *l, const mr_gemm_config *config);

/* Each adds its best guess first. */
void mr_add_gemv_configs(mr_gemm_config_list *l);
void mr_add_tiled_configs(mr_gemm_config_list *l);
void mr_add_tma_configs(mr_gemm_config_list *l);
bool mr_tma_gemm_suits(const mr_gemm_config_list *l);

/* Whether streams and tiles can decode it. */
bool mr_suits_tensor_cores(const mr_matrix_format *matrix);

/* sizeof(Slab<rows, width>) and TILE_OUTPUTS of kernels/slab.cuh. */
int32_t mr_weight_tile_bytes(const mr_matrix_format *matrix, int32_t rows, int32_t tile_k);
int32_t mr_tile_outputs(const mr_gemm_shape *shape);
