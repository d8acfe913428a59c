/* The dynamic convolution of DFlash 2. See mr_convolution_op. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"

enum { WARPS = 4 };

typedef struct convolution {
    mr_prepared base;
    mr_kernel *kernel;
    const float *weights;
    int32_t dynamic_column, blocks_per_token;
} convolution;

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const convolution *self = (const convolution *)prepared;
    mr_convolution_arguments a = {
        .input = operands->src[0],
        .dynamic = (const float *)operands->src[1] + self->dynamic_column,
        .base = self->weights,
        .output = operands->dst,
        .sequences = batch->sequences,
        .first_token = batch->first_token,
    };
    mr_grid grid = {batch->n_tokens, self->blocks_per_token, 1};
    return mr_launch(gpu, self->kernel, grid, &a, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    mr_gpu_release(&gpu->device, (void *)((convolution *)prepared)->weights);
}

mr_status mr_gpu_prepare_convolution(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                     const mr_limits *limits, mr_error *err)
{
    (void)limits;
    const mr_convolution_op *c = &op->convolution;
    int32_t columns = op->dst.width, vector = c->group_size % 8 ? 1 : 8;
    convolution *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (convolution){{run, release},
                          .dynamic_column = c->dynamic_column,
                          .blocks_per_token = MR_DIVIDE_UP(columns, vector * 32 * WARPS)};
    *out = &self->base;
    MR_TRY(mr_gpu_constant(&self->weights, gpu, c->base, sizeof(float) * c->taps * columns, err));

    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "COLUMNS=%d TAPS=%d GROUP_SIZE=%d WARPS=%d VECTOR=%d ", columns,
                     c->taps, c->group_size, WARPS, vector);
    mr_buffer_printf(&defines, "INPUT_TYPE=%s OUTPUT_TYPE=%s DYNAMIC_PITCH=%d ADDS=%d ",
                     mr_type_define(op->src[0].type), mr_type_define(op->dst.type),
                     op->src[1].width, c->epilogue == MR_EPILOGUE_ADD);
    return mr_kernel_request(&self->kernel, gpu, "convolution", &defines, WARPS, 0, err);
}
