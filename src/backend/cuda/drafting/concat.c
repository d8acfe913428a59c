/* The concat operator, which joins rows, each after its own RMSNorm. See mr_concat_op. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/drafting/row.h"
#include "backend/cuda/runtime/memory.h"

typedef struct concat {
    mr_prepared base;
    mr_kernel *kernel;
    int32_t n_parts; /* up to the last that has a width */
    mr_concat_arguments constants;
} concat;

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const concat *self = (const concat *)prepared;
    mr_concat_arguments a = self->constants;
    for (int32_t i = 0; i < self->n_parts; i++) a.parts[i].input = operands->src[i];
    a.output = operands->dst;
    return mr_launch(gpu, self->kernel, (mr_grid){batch->n_tokens, self->n_parts, 1}, &a, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    const mr_concat_arguments *a = &((concat *)prepared)->constants;
    for (size_t i = 0; i < MR_COUNT(a->parts); i++)
        mr_gpu_release(&gpu->device, (void *)a->parts[i].norm.weight);
}

mr_status mr_gpu_prepare_concat(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                const mr_limits *limits, mr_error *err)
{
    (void)limits;
    concat *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (concat){{run, release}, .constants.output_pitch = op->dst.width};
    *out = &self->base;

    int32_t widest = 0, sizes = op->dst.width;
    for (int32_t i = 0, column = 0; i < MR_MAX_SRC; column += op->concat.widths[i++]) {
        int32_t width = op->concat.widths[i];
        if (!width) continue;
        const mr_rmsnorm *norm = &op->concat.norms[i];
        mr_concat_part *part = &self->constants.parts[i];
        *part = (mr_concat_part){.norm.epsilon = norm->epsilon,
                                 .pitch = op->src[i].width,
                                 .width = width,
                                 .column = column};
        MR_TRY(mr_gpu_constant(&part->norm.weight, gpu, norm->weight, width * sizeof(float), err));
        self->n_parts = i + 1;
        widest = MR_MAX(widest, width);
        sizes |= width | part->pitch;
    }

    mr_buffer defines = {0};
    int warps = mr_row_define(&defines, widest, sizes);
    mr_buffer_printf(&defines, "OUTPUT_TYPE=%s ", mr_type_define(op->dst.type));
    return mr_kernel_request(&self->kernel, gpu, "concat", &defines, warps, 0, err);
}
