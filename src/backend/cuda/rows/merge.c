/* The merge operator, which adds one or two branches to the residual stream, with optional
 * RMSNorms. See mr_merge_op. */
#include "backend/cuda/rows/arguments.h"
#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"

typedef struct merge {
    mr_prepared base;
    mr_kernel *kernel;
    mr_merge_arguments constants;
} merge;

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const merge *self = (const merge *)prepared;
    mr_merge_arguments a = self->constants;
    a.input = operands->src[0], a.second = operands->src[1], a.output = operands->dst;
    return mr_launch(gpu, self->kernel, (mr_grid){batch->n_tokens, 1, 1}, &a, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    const mr_merge_arguments *a = &((merge *)prepared)->constants;
    for (size_t i = 0; i < MR_COUNT(a->norms); i++)
        mr_gpu_release(&gpu->device, (void *)a->norms[i].weight);
}

mr_status mr_gpu_check_merge(const mr_op *op, mr_error *err)
{
    if (op->dst.type == MR_F32) return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED, "on the GPU, a merge writes f32, not %s",
                   mr_float_name(op->dst.type));
}

mr_status mr_gpu_prepare_merge(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                               const mr_limits *limits, mr_error *err)
{
    (void)limits;
    merge *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (merge){{run, release}, .constants.scale = op->merge.scale};
    *out = &self->base;

    int32_t columns = op->dst.width;
    const mr_rmsnorm norms[] = {op->merge.input_norm, op->merge.second_norm, op->merge.sum_norm};
    for (size_t i = 0; i < MR_COUNT(norms); i++) {
        self->constants.norms[i].epsilon = norms[i].epsilon;
        MR_TRY(mr_gpu_constant(&self->constants.norms[i].weight, gpu, norms[i].weight,
                               columns * sizeof(float), err));
    }

    /* A thread takes eight values, up to 16 warps, which is the most that leaves each thread 128
     * registers. */
    int warps = MR_MIN(MR_DIVIDE_UP(columns, 8 * 32), 16);
    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "COLUMNS=%d WARPS=%d REPLACES=%d INPUT_TYPE=%s INPUT_PITCH=%d ",
                     columns, warps, op->merge.replaces, mr_type_define(op->src[0].type),
                     op->src[0].width);
    mr_buffer_printf(&defines, "SECOND_TYPE=%s SECOND_PITCH=%d ", mr_type_define(op->src[1].type),
                     op->src[1].width);
    mr_buffer_printf(&defines, "INPUT_NORM=%d SECOND_NORM=%d SUM_NORM=%d ", norms[0].weight != NULL,
                     norms[1].weight != NULL, norms[2].weight != NULL);
    return mr_kernel_request(&self->kernel, gpu, "merge", &defines, warps, 0, err);
}
