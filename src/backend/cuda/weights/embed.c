/* The embedding operator: dequantize.cu, run on the rows that the token ids name. */
#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/weights/matrix.h"

typedef struct embed {
    mr_prepared base;
    mr_gpu_matrix *table;
    mr_kernel *kernel;
    float scale;
    int32_t first_id;
} embed;

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const embed *self = (const embed *)prepared;
    mr_dequantize_arguments arguments = {
        .matrix = self->table->arrays,
        .tokens = batch->tokens,
        .slots = batch->slots,
        .permutation = self->table->permutation,
        .output = operands->dst,
        .first_row = self->first_id,
        .scale = self->scale,
    };
    return mr_launch(gpu, self->kernel, (mr_grid){batch->n_tokens, 1, 1}, &arguments, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    mr_matrix_release(gpu, ((embed *)prepared)->table);
}

mr_status mr_gpu_prepare_embed(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                               const mr_limits *limits, mr_error *err)
{
    (void)limits;
    embed *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (embed){{run, release}, .scale = op->embed.scale, .first_id = op->embed.first_id};
    *out = &self->base;
    MR_TRY(mr_matrix_acquire(&self->table, gpu, &op->embed.table, 1, 1, op->activation_type, err));

    mr_buffer defines = {0};
    mr_matrix_define(&defines, &self->table->format);
    mr_buffer_printf(&defines, "EMBED=1 N_IDS=%d OUTPUT_PITCH=%d ", op->embed.n_ids, op->dst.width);
    return mr_kernel_request(&self->kernel, gpu, "dequantize", &defines, 8, 0, err);
}
