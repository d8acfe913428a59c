/* The shift operator, which gives each position the hidden state of the position before. See
 * mr_shift_op. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/drafting/row.h"

typedef struct shift {
    mr_prepared base;
    mr_kernel *kernel;
    mr_cache_layout cache;
    int32_t input_pitch, output_pitch;
} shift;

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const shift *self = (const shift *)prepared;
    mr_shift_arguments a = {
        .input = operands->src[0],
        .output = operands->dst,
        .cache = (unsigned char *)operands->cache + self->cache.layer_offset,
        .positions = batch->positions,
        .sequences = batch->sequences,
        .first_token = batch->first_token,
        .first_page = batch->first_page[self->cache.pool],
        .pages = batch->pages,
        .accepted = batch->round.n_tokens ? batch->round.accepted : NULL,
        .page_bytes = self->cache.page_bytes,
        .input_pitch = self->input_pitch,
        .output_pitch = self->output_pitch,
        .block_size = self->cache.block_size,
    };
    return mr_launch(gpu, self->kernel, (mr_grid){batch->n_tokens, 1, 1}, &a, err);
}

mr_status mr_gpu_prepare_shift(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                               const mr_limits *limits, mr_error *err)
{
    (void)limits;
    shift *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (shift){{run, NULL}, NULL, op->shift.cache, op->src[0].width, op->dst.width};
    *out = &self->base;

    mr_buffer defines = {0};
    int32_t width = op->shift.width;
    int warps = mr_row_define(&defines, width, width | self->input_pitch | self->output_pitch);
    mr_buffer_printf(&defines, "CACHE_TYPE=%s STORES=%d ", mr_type_define(self->cache.type),
                     op->shift.stores);
    return mr_kernel_request(&self->kernel, gpu, "shift", &defines, warps, 0, err);
}
