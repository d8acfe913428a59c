#include "backend/cuda/gemm/config_list.h"

void mr_add_gemm_config(mr_gemm_config_list *l, const mr_gemm_config *config)
{
    if (l->ruled_out & mr_gemm_config_bit(config)) return;
    for (int i = 0; i < l->count; i++)
        if (strcmp(l->configs[i].name, config->name) == 0) return;
    if (l->count < MR_MAX_GEMM_CONFIGS) l->configs[l->count++] = *config;
}

int32_t mr_weight_tile_bytes(const mr_matrix_format *matrix, int32_t rows, int32_t tile_k)
{
    return rows * (tile_k * matrix->bits / 8 + mr_tile_scale_bytes(matrix, tile_k));
}

/* A lane dequantises 8 columns with one scale, so a scale group must be at least that wide. The
 * scales may not take more bytes than the codes, and 16-bit weights may have no scale groups. */
bool mr_suits_tensor_cores(const mr_matrix_format *matrix)
{
    return !matrix->group || (matrix->bits < 16 && matrix->group >= 8 &&
                              8 * matrix->record_bytes <= MR_RECORD_COLUMNS * matrix->bits);
}

int32_t mr_tile_outputs(const mr_gemm_shape *shape)
{
    return shape->epilogue == MR_EPILOGUE_GLU ? 8 : 16;
}
