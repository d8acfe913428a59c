/* Launching the warp-specialised GEMMs: their TMA tensor maps, and the tiles for a batch. */
#include "backend/cuda/tma/arguments.h"
#include "backend/cuda/tma/tma.h"

enum { SLICE_BYTES = 128, ROW_GROUP = 8 };

/* A tensor of 16-bit elements and the box that one TMA copy moves, innermost dimension first. The
 * strides are in bytes, and omit the innermost dimension. */
typedef struct tensor {
    const void *base;
    uint32_t rank;
    uint64_t sizes[5], strides[4];
    uint32_t box[5];
} tensor;

/* L2 promotion is off: promoting to 256 bytes makes a step 2% slower. */
static mr_status encode(mr_tensor_map *map, mr_gpu *gpu, const tensor *t, mr_error *err)
{
    static const uint32_t ELEMENT_STRIDES[] = {1, 1, 1, 1, 1};
    CUtensorMapSwizzle swizzle = 2 * t->box[0] == SLICE_BYTES       ? CU_TENSOR_MAP_SWIZZLE_128B
                                 : 2 * t->box[0] == SLICE_BYTES / 2 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                    : CU_TENSOR_MAP_SWIZZLE_32B;
    return MR_CU(gpu, err, cuTensorMapEncodeTiled, (CUtensorMap *)map,
                 CU_TENSOR_MAP_DATA_TYPE_UINT16, t->rank, (void *)t->base, t->sizes, t->strides,
                 t->box, ELEMENT_STRIDES, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                 CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

/* The weights are viewed as [row group][gate, up][slice][row in the group][column]. All slices of a
 * row group are then requested together, so DRAM serves longer runs of each row. With one slice in
 * a stage, the columns are the whole row, which may then end anywhere. */
mr_status mr_tma_map_weights(mr_tensor_map *map, mr_gpu *gpu, const mr_gemm_config *config,
                             int32_t tile_rows, const mr_gemm_shape *shape,
                             const mr_gpu_matrix *matrix, mr_error *err)
{
    uint64_t pitch = shape->matrix.pitch;
    uint32_t parts = shape->epilogue == MR_EPILOGUE_GLU ? 2 : 1;
    uint64_t up_offset = parts == 2 ? mr_gemm_outputs(shape) : 0;
    uint32_t row_bytes = config->tile_k * shape->matrix.bits / 8;
    uint32_t slices = MR_DIVIDE_UP(row_bytes, SLICE_BYTES);
    tensor weights = {
        matrix->arrays.elements, 5,
        .sizes = {(slices > 1 ? SLICE_BYTES : pitch) / 2, ROW_GROUP,
                  slices > 1 ? pitch / SLICE_BYTES : 1, parts,
                  MR_DIVIDE_UP(matrix->n_rows - up_offset, ROW_GROUP)},
        .strides = {pitch, SLICE_BYTES, MR_MAX(up_offset, 1) * pitch, ROW_GROUP * pitch},
        .box = {row_bytes / slices / 2, ROW_GROUP, slices, parts, tile_rows / parts / ROW_GROUP}};
    return encode(map, gpu, &weights, err);
}

static mr_tma_tiling tiling_of(const mr_gemm_shape *shape, int32_t n_tokens, int32_t tokens,
                               int32_t rows)
{
    int64_t down = MR_DIVIDE_UP(shape->matrix.rows, rows);
    return (mr_tma_tiling){tokens, rows, down * MR_DIVIDE_UP(n_tokens, tokens)};
}

/* Smaller tiles can fill the last wave, but load more for each product. */
static int64_t tiling_cost(mr_tma_tiling tiling, int32_t n_sms)
{
    enum { OVERHEAD_TOKENS = 48, OVERHEAD_ROWS = 48 };
    return MR_DIVIDE_UP(tiling.count, n_sms) * (tiling.tokens + OVERHEAD_TOKENS) *
           (tiling.rows + OVERHEAD_ROWS);
}

mr_tma_tiling mr_tma_tile(const mr_gemm_config *config, const mr_gemm_shape *shape,
                          int32_t n_tokens, int32_t n_sms)
{
    int32_t row_step = MR_BLOCK_SCALE_ROWS * (shape->epilogue == MR_EPILOGUE_GLU ? 2 : 1);
    mr_tma_tiling best = tiling_of(shape, n_tokens, config->tokens, config->block_rows);
    for (int32_t rows = config->block_rows; rows >= mr_tma_min_rows(config, shape);
         rows -= row_step)
        for (int32_t tokens = config->tokens; tokens >= config->min_tokens;
             tokens -= config->token_step) {
            mr_tma_tiling tiling = tiling_of(shape, n_tokens, tokens, rows);
            /* A kernel with one tile for each block was planned for its number of blocks. */
            if (config->kind == MR_GEMM_TMA ? tiling.count == best.count
                                            : tiling_cost(tiling, n_sms) < tiling_cost(best, n_sms))
                best = tiling;
        }
    return best;
}

mr_grid mr_tma_grid(const mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm_shape *shape,
                    int32_t n_tokens)
{
    mr_tma_tiling tiling = mr_tma_tile(config, shape, n_tokens, gpu->card.n_sms);
    if (config->kind == MR_GEMM_TMA)
        return (mr_grid){MR_DIVIDE_UP(n_tokens, tiling.tokens), config->blocks, config->split_k};
    return (mr_grid){MR_MIN(tiling.count, gpu->card.n_sms), 1, 1};
}

mr_status mr_tma_launch(mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm *gemm,
                        const mr_gemm_arguments *arguments, mr_error *err)
{
    const mr_gemm_shape *shape = &gemm->plan->shape;
    int32_t n_tokens = arguments->n_tokens;
    mr_tma_tiling tiling = mr_tma_tile(config, shape, n_tokens, gpu->card.n_sms);
    mr_tma_gemm_arguments a = {
        .gemm = *arguments, .tile_tokens = tiling.tokens, .tile_rows = tiling.rows};
    mr_row_format format = mr_tma_input_format(shape);
    uint64_t pitch = (uint64_t)format.pitch * (format.form == MR_ROW_CODES ? 1 : 2);
    tensor x = {arguments->prologue.x, 2, .sizes = {pitch / 2, n_tokens}, .strides = {pitch},
                .box = {SLICE_BYTES / 2, tiling.tokens}};
    MR_TRY(mr_tma_map_weights(&a.weights, gpu, config, tiling.rows, shape, gemm->matrix, err));
    MR_TRY(encode(&a.x, gpu, &x, err));
    return mr_launch(gpu, config->kernel, mr_tma_grid(gpu, config, shape, n_tokens), &a, err);
}
