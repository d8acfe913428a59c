/* The scatter operator, from the logits of a reduced vocabulary. See mr_scatter_op. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"

typedef struct scatter {
    mr_prepared base;
    mr_kernel *kernel;
    int32_t *columns;
    unsigned n_blocks; /* for a row */
} scatter;

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const scatter *self = (const scatter *)prepared;
    mr_scatter_arguments a = {operands->src[0], self->columns, operands->dst};
    return mr_launch(gpu, self->kernel, (mr_grid){self->n_blocks, batch->n_tokens, 1}, &a, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    mr_gpu_release(&gpu->device, ((scatter *)prepared)->columns);
}

static mr_status upload_inverse_map(int32_t **out, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    int32_t *columns = mr_alloc(op->dst.width, sizeof *columns);
    if (!columns) return mr_fail_memory(err);
    for (int32_t id = 0; id < op->dst.width; id++) columns[id] = -1;
    for (int32_t i = 0; i < op->src[0].width; i++) columns[op->scatter.tokens[i]] = i;
    mr_status status = mr_gpu_constant(out, gpu, columns, op->dst.width * sizeof *columns, err);
    mr_free(columns);
    return status;
}

mr_status mr_gpu_prepare_scatter(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                 const mr_limits *limits, mr_error *err)
{
    (void)limits;
    scatter *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (scatter){{run, release}, .n_blocks = MR_DIVIDE_UP(op->dst.width, MR_SCATTER_BLOCK)};
    *out = &self->base;
    MR_TRY(upload_inverse_map(&self->columns, gpu, op, err));

    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "REDUCED=%d VOCABULARY=%d ", op->src[0].width, op->dst.width);
    return mr_kernel_request(&self->kernel, gpu, "scatter", &defines, MR_LOGITS_WARPS, 0, err);
}
