/* The gate of n-gram embeddings, host side: ngram_gate, and then ngram_convolution. */
#include "backend/cuda/ngrams/arguments.h"
#include "backend/cuda/recurrent/state.h"

enum { WARPS = 8, LEAST_TOKENS = 16 };

typedef struct ngram_gate {
    mr_gpu_recurrence state;
    mr_ngram_gate_arguments constants;
    int32_t n_streams, block_tokens;
    mr_kernel *gate, *convolution;
} ngram_gate;

/* Sequences that decode have their own launch, or a prompt would give each many idle blocks. */
static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const ngram_gate *self = (const ngram_gate *)prepared;
    mr_ngram_gate_arguments a = self->constants;
    a.runs = mr_step_arguments(&self->state, operands, batch);
    a.factors = gpu->scratch[MR_SCRATCH_SUMS].memory;
    MR_TRY(mr_launch(gpu, self->gate, (mr_grid){batch->n_tokens, self->n_streams, 1}, &a, err));

    mr_grid grid = {1, MR_DIVIDE_UP(self->state.shape.channels, 32 * WARPS), batch->n_single};
    if (grid.z) MR_TRY(mr_launch(gpu, self->convolution, grid, &a, err));
    a.runs.first = batch->n_single;
    grid.x = MR_DIVIDE_UP(batch->longest_run, self->block_tokens);
    grid.z = batch->n_sequences - a.runs.first;
    return grid.z ? mr_launch(gpu, self->convolution, grid, &a, err) : MR_OK;
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    const mr_ngram_gate_arguments *a = &((ngram_gate *)prepared)->constants;
    const float *arrays[] = {a->key_norm.weight, a->query_norm.weight, a->convolution_norm.weight};
    for (size_t i = 0; i < MR_COUNT(arrays); i++) mr_gpu_release(&gpu->device, (void *)arrays[i]);
    mr_release_recurrence(gpu, prepared);
}

mr_status mr_gpu_check_ngram_gate(const mr_op *op, mr_error *err)
{
    if (op->src[0].type == op->activation_type &&
        (op->ngram_gate.width | op->src[0].width | op->dst.width) % 8 == 0)
        return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "on a GPU, n-gram embeddings need 16-bit rows and a hidden_size that is a "
                   "multiple of 8; use --device cpu");
}

static mr_status request(mr_kernel **out, const ngram_gate *self, mr_gpu *gpu, const char *name,
                         const mr_op *op, mr_error *err)
{
    const mr_ngram_gate_op *own = &op->ngram_gate;
    mr_buffer defines = mr_state_defines(op, self->state.shape);
    mr_buffer_printf(&defines, "STREAMS=%d WIDTH=%d STREAMS_PITCH=%d ", own->n_streams, own->width,
                     op->dst.width);
    mr_buffer_printf(&defines, "DILATION=%d TOKENS=%d WARPS=%d ", own->dilation, self->block_tokens,
                     WARPS);
    return mr_kernel_request(out, gpu, name, &defines, WARPS, 0, err);
}

mr_status mr_gpu_prepare_ngram_gate(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                    const mr_limits *limits, mr_error *err)
{
    ngram_gate *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    const mr_ngram_gate_op *own = &op->ngram_gate;
    self->state = (mr_gpu_recurrence){{run, release}, .shape = mr_ngram_gate_recurrence(own)};
    *out = &self->state.base;
    self->n_streams = own->n_streams;
    self->block_tokens = MR_MAX(self->state.shape.taps - 1, LEAST_TOKENS);

    mr_ngram_gate_arguments *a = &self->constants;
    int32_t channels = self->state.shape.channels;
    MR_TRY(mr_gpu_norm(&a->key_norm, gpu, &own->key_norm, channels, err));
    MR_TRY(mr_gpu_norm(&a->query_norm, gpu, &own->query_norm, channels, err));
    MR_TRY(mr_gpu_norm(&a->convolution_norm, gpu, &own->convolution_norm, channels, err));
    MR_TRY(mr_gpu_constant(&self->state.constants.convolution, gpu, own->convolution,
                           (size_t)channels * own->taps * sizeof(float), err));
    mr_scratch_want(gpu, MR_SCRATCH_SUMS,
                    (size_t)limits->tokens * own->n_streams * sizeof(mr_ngram_factors));
    MR_TRY(request(&self->gate, self, gpu, "ngram_gate", op, err));
    return request(&self->convolution, self, gpu, "ngram_convolution", op, err);
}
