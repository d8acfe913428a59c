/* Sampling, host side. The kernel reads its parameters from pinned host memory and writes its
 * results there (zero-copy), so sampling is one launch and no copies. */
#include "backend/cuda/sampling/sampler.h"

#include <assert.h>

#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/sampling/arguments.h"

static_assert(sizeof(mr_sampler_adjustment) == sizeof(mr_logit_adjustment),
              "logit adjustments are copied as they are");
static_assert(sizeof(mr_sampler_result) == sizeof(mr_sample_result),
              "results are copied as they are");

enum { MAX_SLICES = 32, SLICE_LOGITS = 4096, FIXED_SHARED_BYTES = 17 << 10 };

struct mr_sampler {
    int32_t vocabulary, n_pending;
    mr_kernel *kernel;
    mr_sampler_arguments arguments;
    char *extras; /* pinned: masks and logit adjustments; grows as steps need more */
    size_t extras_capacity;
    CUevent done;
};

static size_t mask_bytes(const mr_sampler *sampler)
{
    return MR_DIVIDE_UP(sampler->vocabulary, 32) * sizeof(uint32_t);
}

static mr_status prepare(mr_sampler *sampler, mr_gpu *gpu, size_t max_samples, mr_error *err)
{
    mr_sampler_arguments *a = &sampler->arguments;
    int shared_bytes = FIXED_SHARED_BYTES + (int)mask_bytes(sampler);
    if (shared_bytes > gpu->shared_bytes)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "a vocabulary of %d is too large for this GPU; use --device cpu",
                       sampler->vocabulary);
    MR_TRY(
        MR_CU(gpu, err, cuMemHostAlloc, (void **)&a->samples, max_samples * sizeof *a->samples, 0));
    MR_TRY(
        MR_CU(gpu, err, cuMemHostAlloc, (void **)&a->results, max_samples * sizeof *a->results, 0));
    MR_TRY(MR_CU(gpu, err, cuEventCreate, &sampler->done, CU_EVENT_DISABLE_TIMING));
    mr_scratch_want(gpu, MR_SCRATCH_SUMS, max_samples * MAX_SLICES * sizeof *a->slices);
    mr_scratch_want(gpu, MR_SCRATCH_COUNTERS, max_samples * sizeof *a->counters);
    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "VOCABULARY=%d ", sampler->vocabulary);
    return mr_kernel_request(&sampler->kernel, gpu, "sample", &defines, 32, shared_bytes, err);
}

mr_status mr_gpu_prepare_sampler(mr_sampler **out, mr_device *device, int32_t vocabulary,
                                 int32_t max_samples, mr_error *err)
{
    *out = mr_alloc(1, sizeof **out);
    if (!*out) return mr_fail_memory(err);
    (*out)->vocabulary = vocabulary;
    mr_status status = prepare(*out, mr_gpu_enter(device), MR_MAX(max_samples, 1), err);
    if (status != MR_OK) {
        mr_gpu_free_sampler(device, *out);
        *out = NULL;
    }
    return status;
}

void mr_gpu_free_sampler(mr_device *device, mr_sampler *sampler)
{
    if (!sampler) return;
    mr_gpu *gpu = mr_gpu_enter(device);
    gpu->driver.cuStreamSynchronize(gpu->stream);
    void *pinned[] = {(void *)sampler->arguments.samples, sampler->arguments.results,
                      sampler->extras};
    for (size_t i = 0; i < MR_COUNT(pinned); i++)
        if (pinned[i]) gpu->driver.cuMemFreeHost(pinned[i]);
    if (sampler->done) gpu->driver.cuEventDestroy_v2(sampler->done);
    mr_free(sampler);
}

static mr_status reserve_extras(mr_gpu *gpu, mr_sampler *sampler, const mr_sample *samples,
                                int32_t n_samples, mr_error *err)
{
    size_t size = 0;
    for (const mr_sample *sample = samples; sample < samples + n_samples; sample++)
        size += sample->n_adjustments * sizeof *sample->adjustments +
                (sample->mask ? mask_bytes(sampler) : 0);
    if (size <= sampler->extras_capacity) return MR_OK;
    void *larger;
    size = MR_MAX(2 * size, (size_t)1 << 20);
    MR_TRY(MR_CU(gpu, err, cuMemHostAlloc, &larger, size, 0));
    if (sampler->extras) gpu->driver.cuMemFreeHost(sampler->extras);
    sampler->extras = larger;
    sampler->extras_capacity = size;
    return MR_OK;
}

static const void *put_extra(char **next, const void *bytes, size_t size)
{
    if (!bytes || !size) return NULL;
    *next += size;
    return memcpy(*next - size, bytes, size);
}

mr_status mr_gpu_sample(mr_device *device, mr_sampler *sampler, const float *logits, int32_t *slots,
                        const mr_sample *samples, int32_t n_samples, const mr_round *round,
                        mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    (void)round;
    mr_sampler_arguments *a = &sampler->arguments;
    MR_TRY(reserve_extras(gpu, sampler, samples, n_samples, err));
    char *extras = sampler->extras;
    for (int32_t i = 0; i < n_samples; i++) {
        const mr_sample *sample = &samples[i];
        mr_sampler_input *to = (mr_sampler_input *)&a->samples[i];
        *to = (mr_sampler_input){
            .noise = sample->noise,
            .row = sample->row,
            .slot = sample->slot,
            .forced = sample->forced,
            .top_k = sample->top_k < sampler->vocabulary ? sample->top_k : 0,
            .n_adjustments = sample->n_adjustments,
            .n_top = sample->n_top,
            .logprobs = sample->logprobs,
            .temperature = sample->temperature,
            .top_p = sample->top_p,
            .min_p = sample->min_p,
        };
        to->adjustments = put_extra(&extras, sample->adjustments,
                                    sample->n_adjustments * sizeof *sample->adjustments);
        to->mask = put_extra(&extras, sample->mask, mask_bytes(sampler));
    }
    sampler->n_pending = n_samples;
    if (n_samples) {
        a->logits = logits, a->slots = slots;
        a->slices = gpu->scratch[MR_SCRATCH_SUMS].memory;
        a->counters = gpu->scratch[MR_SCRATCH_COUNTERS].memory;
        int32_t slices = MR_MIN(MR_DIVIDE_UP(sampler->vocabulary, SLICE_LOGITS), MAX_SLICES);
        if (!gpu->config.deterministic) /* the slice count sets the order of the softmax's sum */
            slices = MR_MAX(1, MR_MIN(slices, gpu->card.n_sms / n_samples));
        MR_TRY(mr_launch(gpu, sampler->kernel, (mr_grid){slices, n_samples, 1}, a, err));
    }
    return MR_CU(gpu, err, cuEventRecord, sampler->done, gpu->stream);
}

mr_status mr_gpu_collect(mr_sample_result *results, mr_device *device, mr_sampler *sampler,
                         mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    MR_TRY(MR_CU(gpu, err, cuEventSynchronize, sampler->done));
    if (sampler->n_pending)
        memcpy(results, sampler->arguments.results, sampler->n_pending * sizeof *results);
    return MR_OK;
}
