/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/gemm/arguments.h"

typedef struct mr_tma_gemm_arguments {
    mr_tensor_map weights, x;
    mr_gemm_arguments gemm;
    int tile_tokens, tile_rows; /* at most TOKENS and BLOCK_ROWS; the last tile may have fewer */
} mr_tma_gemm_arguments;
