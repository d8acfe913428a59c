/* The product of kernels/panels.cu: how its blocks are shaped, and its launch. */
#pragma once

#include "backend/cuda/gemm/configs.h"

bool mr_tma_gemm_suits(const mr_gemm_config_list *l);
void mr_add_tma_configs(mr_gemm_config_list *l);

mr_status mr_tma_gemm_launch(mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm_shape *shape,
                             mr_grid grid, const mr_gemm_arguments *arguments, mr_error *err);
