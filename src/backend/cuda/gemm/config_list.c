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
    int32_t scale_bytes =
        matrix->group ? MR_MAX(4, tile_k / matrix->group * mr_scale_group_bytes(matrix)) : 0;
    return rows * (tile_k * mr_code_bits(matrix->code) / 8 + scale_bytes);
}

/* A lane dequantises 8 columns with one scale, so a scale group must be at least that wide. The
 * scales may not take more bytes than the codes, and 16-bit weights may have no scale groups. */
bool mr_suits_tensor_cores(const mr_matrix_format *matrix)
{
    int bits = mr_code_bits(matrix->code);
    return !matrix->group || (bits < 16 && matrix->group >= 8 &&
                              8 * mr_scale_group_bytes(matrix) <= matrix->group * bits);
}

int32_t mr_tile_outputs(const mr_gemm_shape *shape)
{
    return shape->epilogue == MR_EPILOGUE_GLU ? 8 : 16;
}
