/* The host's view of the warp-specialised GEMMs: which formats they take, their shared memory and
 * their registers. The kernels assert that the sizes here cover theirs. */
#include "backend/cuda/tma/tma.h"

/* A slice is 128 bytes of each row, the width of TMA's swizzle. */
enum { SLICE_BYTES = 128, TILE_ROWS = 64, MIN_STAGES = 3, MAX_STAGES = 12 };

static bool has_x_group_scales(const mr_gemm_shape *shape)
{
    return mr_tma_mainloop_of(shape) == MR_TMA_FP8 && shape->prologue.scheme == MR_INPUT_E4M3_GROUP;
}

mr_tma_mainloop mr_tma_mainloop_of(const mr_gemm_shape *shape)
{
    const mr_matrix_format *matrix = &shape->matrix;
    mr_input_scheme scheme = shape->prologue.scheme;
    if (shape->epilogue == MR_EPILOGUE_GLU && mr_gemm_outputs(shape) % 8) return MR_TMA_UNSUITED;
    if (matrix->bits == 16) return matrix->group ? MR_TMA_UNSUITED : MR_TMA_16BIT;

    bool fp8_x = scheme == MR_INPUT_E4M3_STATIC || scheme == MR_INPUT_E4M3_TOKEN ||
                 scheme == MR_INPUT_E4M3_GROUP;
    bool block_scales = matrix->group == 128 && matrix->scale_rows > 1;
    if (matrix->code == MR_CODE_E4M3 && fp8_x && (!matrix->group || block_scales))
        return MR_TMA_FP8;
    /* A lane's 8 columns must have one scale, and 8-bit codes spread them over 32. */
    bool one_scale = matrix->bits <= 4 || !matrix->group || matrix->group >= 32;
    return one_scale && mr_suits_tensor_cores(matrix) ? MR_TMA_DEQUANTIZES : MR_TMA_UNSUITED;
}

mr_row_format mr_tma_input_format(const mr_gemm_shape *shape)
{
    mr_tma_mainloop mainloop = mr_tma_mainloop_of(shape);
    const mr_matrix_format *matrix = &shape->matrix;
    int32_t pair_span = mr_code_has_table(matrix->code) ? 1 : 16 / mr_matrix_vec_bits(matrix);
    return (mr_row_format){mainloop == MR_TMA_FP8 ? MR_ROW_CODES : MR_ROW_UNSCALED,
                           shape->prologue.activation_type, mr_padded_columns(matrix),
                           mainloop == MR_TMA_DEQUANTIZES ? pair_span : 0};
}

bool mr_tma_has_block_scales(const mr_gemm_shape *shape)
{
    return has_x_group_scales(shape) && shape->matrix.group;
}

/* Whether the config's kernel is gemm_fp8_blocks.cu. */
static bool is_fp8_blocks(const mr_gemm_config *config)
{
    return config->kind == MR_GEMM_PERSISTENT && config->token_major;
}

/* Tiles start where a block scale does, so their widths are 32 outputs apart. */
int32_t mr_tma_min_rows(const mr_gemm_config *config, const mr_gemm_shape *shape)
{
    if (!is_fp8_blocks(config)) return config->block_rows;
    return shape->epilogue == MR_EPILOGUE_GLU ? 192 : 160;
}

static int32_t consumer_warps(const mr_gemm_config *config)
{
    return config->token_major ? 8
                               : 4 * MR_DIVIDE_UP(config->block_rows, TILE_ROWS * config->tiles);
}

/* READ_ROWS in pipeline.cuh. */
static int32_t read_rows(const mr_gemm_config *config)
{
    return config->token_major ? config->block_rows : 16 * config->tiles * consumer_warps(config);
}

/* Whether a persistent kernel takes all of an SM's registers; see persistent.cuh. */
static bool rebalances(const mr_gemm_config *config, const mr_gemm_shape *shape)
{
    return config->kind == MR_GEMM_PERSISTENT &&
           config->tokens > (mr_tma_mainloop_of(shape) == MR_TMA_DEQUANTIZES ? 32 : 64);
}

/* sizeof(Scales) in pipeline.cuh. */
static int32_t scale_bytes(const mr_gemm_config *config, const mr_gemm_shape *shape)
{
    const mr_matrix_format *matrix = &shape->matrix;
    int32_t rows = read_rows(config), weights = 16, x = 16;
    if (matrix->group)
        weights = rows / (mr_tma_mainloop_of(shape) == MR_TMA_FP8 ? 8 : 1) *
                  mr_tile_scale_bytes(matrix, config->tile_k);
    if (has_x_group_scales(shape))
        x = config->tile_k / 128 * MR_ROUND_UP(config->tokens, 16) * (int32_t)sizeof(float);
    return MR_ROUND_UP(weights, 16) + x;
}

/* sizeof(EpilogueBuffers) in tile_epilogue.cuh. */
static int32_t epilogue_bytes(const mr_gemm_config *config, const mr_gemm_shape *shape)
{
    if (config->token_major) return 0;
    int32_t outputs = config->block_rows / (shape->epilogue == MR_EPILOGUE_GLU ? 2 : 1);
    bool transposes = shape->output_type != MR_F32 && shape->output_aligned;
    return (transposes ? 32 : 1) * (outputs + 8) * 2 + 16 * config->tokens;
}

bool mr_tma_fit(mr_gemm_config *config, const mr_gemm_shape *shape, int32_t row_bytes,
                int32_t budget)
{
    int32_t bits = shape->matrix.bits;
    bool persistent = config->kind == MR_GEMM_PERSISTENT;
    config->tile_k = row_bytes * 8 / mr_matrix_vec_bits(&shape->matrix);
    row_bytes = config->tile_k * bits / 8;
    config->warps = consumer_warps(config) + (persistent ? 4 : 2);
    config->blocks = MR_DIVIDE_UP(shape->matrix.rows, config->block_rows);
    if (config->tile_k > 256 || (row_bytes < SLICE_BYTES && bits > 4) ||
        (row_bytes > SLICE_BYTES && shape->matrix.pitch % SLICE_BYTES))
        return false;

    int32_t x_size = mr_tma_mainloop_of(shape) == MR_TMA_FP8 ? 1 : 2;
    int32_t stage = MR_ROUND_UP(config->block_rows * row_bytes, 1024) +
                    config->tokens * config->tile_k * x_size;
    int32_t overhang = MR_MAX(16, read_rows(config) * row_bytes - stage);
    int32_t each = stage + scale_bytes(config, shape);
    int32_t results = persistent ? 0 : config->tokens * (config->block_rows + 4) * 4;
    int32_t fixed =
        16 * MAX_STAGES + (persistent ? epilogue_bytes(config, shape) : 4 * config->tokens);
    config->stages = MR_MIN((budget - fixed - overhang) / each, MAX_STAGES);
    config->shared_bytes = MR_MAX(config->stages * each + overhang, results) + fixed;
    return config->stages >= MIN_STAGES && config->shared_bytes <= budget;
}

/* Each of an SM's four partitions has 512 registers for a lane of its warps. The producers of a
 * persistent kernel give what they can spare to the consumers. They need more to gather x, or
 * for weights with scales in every row. */
static int32_t consumer_registers(const mr_gemm_config *config, const mr_gemm_shape *shape,
                                  int blocks_per_sm)
{
    bool leaves_room = config->kind == MR_GEMM_PERSISTENT && !rebalances(config, shape);
    int32_t warps = MR_DIVIDE_UP(config->warps * blocks_per_sm, 4) + leaves_room;
    int32_t each = 512 / warps / 8 * 8;
    int32_t producer = config->gathers || mr_tma_mainloop_of(shape) == MR_TMA_DEQUANTIZES ? 56 : 40;
    if (rebalances(config, shape)) each = (each * warps - producer) / (warps - 1) / 8 * 8;
    return MR_MIN(each, 248);
}

void mr_tma_define(mr_buffer *defines, const mr_gemm_config *config, const mr_gemm_shape *shape,
                   int blocks_per_sm)
{
    mr_buffer_printf(defines, "BLOCK_ROWS=%d MIN_TOKENS=%d TOKEN_STEP=%d REGISTERS=%d ",
                     config->block_rows, config->min_tokens, config->token_step,
                     consumer_registers(config, shape, blocks_per_sm));
    mr_buffer_printf(defines, "GATHER=%d MMA_SYNC=%d ", config->gathers,
                     !shape->deterministic && config->tokens <= 32);
    mr_buffer_printf(defines, "TOKEN_MAJOR=%d MIN_ROWS=%d SCALE_GROUPS=%d REBALANCES=%d ",
                     config->token_major, mr_tma_min_rows(config, shape),
                     is_fp8_blocks(config) ? MR_BLOCK_SCALE_ROWS / 8 : 1,
                     rebalances(config, shape));
    mr_buffer_printf(defines, "FP8_MMA=%d X_GROUP_SCALES=%d ",
                     mr_tma_mainloop_of(shape) == MR_TMA_FP8, has_x_group_scales(shape));
}

void mr_tma_define_output(mr_buffer *defines, const mr_row_format *format, const mr_prologue *next)
{
    bool codes = format && format->form == MR_ROW_CODES;
    mr_buffer_printf(defines, "OUTPUT_SPAN=%d OUTPUT_CODES=%d OUTPUT_POWER_OF_TWO=%d ",
                     format ? format->pair_span : 0, codes, codes && next->power_of_two);
}
