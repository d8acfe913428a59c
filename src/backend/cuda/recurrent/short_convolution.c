/* The gated short convolution, host side. One kernel takes runs of every kind. */
#include "backend/cuda/recurrent/state.h"

enum { WARPS = 4, TOKENS = 4, MAX_TAPS = TOKENS + 1 };

typedef struct gpu_convolution {
    mr_gpu_recurrence state;
    mr_kernel *kernel;
} gpu_convolution;

/* The channels that a thread takes. */
static int32_t vector_of(int32_t channels)
{
    return channels % 8 ? 1 : 8;
}

/* Sequences that decode have their own launch, or a prompt would give each many idle blocks. */
static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const gpu_convolution *self = (const gpu_convolution *)prepared;
    mr_delta_arguments a = mr_step_arguments(&self->state, operands, batch);
    int32_t channels = self->state.shape.channels;
    mr_grid grid = {1, MR_DIVIDE_UP(channels, 32 * WARPS * vector_of(channels)), batch->n_single};
    if (grid.z) MR_TRY(mr_launch(gpu, self->kernel, grid, &a, err));
    a.first = batch->n_single;
    grid.x = MR_DIVIDE_UP(batch->longest_run, TOKENS), grid.z = batch->n_sequences - a.first;
    return grid.z ? mr_launch(gpu, self->kernel, grid, &a, err) : MR_OK;
}

mr_status mr_gpu_check_short_convolution(const mr_op *op, mr_error *err)
{
    const mr_short_convolution_op *c = &op->short_convolution;
    if (c->taps > MAX_TAPS)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the model's convolutions have %d taps, but a GPU takes at most %d; use "
                       "--device cpu",
                       c->taps, MAX_TAPS);
    if (op->src[0].type != op->activation_type || op->dst.type != op->activation_type ||
        op->src[0].width != 3 * c->channels || op->dst.width != c->channels)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on the GPU, the short convolution takes one 16-bit type throughout, and "
                       "rows without padding");
    return MR_OK;
}

mr_status mr_gpu_prepare_short_convolution(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                           const mr_limits *limits, mr_error *err)
{
    (void)limits;
    gpu_convolution *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    const mr_short_convolution_op *c = &op->short_convolution;
    self->state = (mr_gpu_recurrence){{run, mr_release_recurrence},
                                      .shape = mr_short_convolution_recurrence(c)};
    *out = &self->state.base;

    mr_delta_arguments *a = &self->state.constants;
    size_t bytes = c->channels * sizeof(float);
    MR_TRY(mr_gpu_constant(&a->convolution, gpu, c->weights, bytes * c->taps, err));
    MR_TRY(mr_gpu_constant(&a->convolution_bias, gpu, c->bias, bytes, err));
    mr_buffer defines = mr_state_defines(op, self->state.shape);
    mr_buffer_printf(&defines, "WARPS=%d TOKENS=%d VECTOR=%d ", WARPS, TOKENS,
                     vector_of(c->channels));
    return mr_kernel_request(&self->kernel, gpu, "short_convolution", &defines, WARPS, 0, err);
}
