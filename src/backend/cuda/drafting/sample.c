/* The sample operator, which draws a drafter's tokens as the sampler would. See mr_sample_op. */
#include <assert.h>

#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/sampling/slices.h"

static_assert(sizeof(mr_draft_sampling) == sizeof(mr_draft_params),
              "the kernel reads the round's parameters as they are");

typedef struct sample {
    mr_prepared base;
    mr_sampling_kernel kernel;
    int32_t pitch;
} sample;

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const sample *self = (const sample *)prepared;
    mr_sample_drafts_arguments a = {
        .logits = operands->src[0],
        .pitch = self->pitch,
        .rows_each = batch->n_logit_rows / batch->n_sequences,
        .params = (const mr_draft_sampling *)batch->round.params,
        .starts = batch->round.starts,
        .drafts = batch->round.drafts,
        .first_draft = batch->round.first_draft,
    };
    MR_TRY(mr_sampling_launch(gpu, &self->kernel, batch->n_logit_rows, &a, &a.scratch, err));
    gpu->pdl_next = false; /* the next pass reads what this one wrote before its PDL waits */
    return MR_OK;
}

mr_status mr_gpu_prepare_sample(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                const mr_limits *limits, mr_error *err)
{
    sample *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (sample){{run, NULL}, .pitch = op->src[0].width};
    *out = &self->base;
    return mr_sampling_request(&self->kernel, gpu, "sample_drafts", op->sample.vocabulary,
                               limits->logit_rows, false, err);
}
