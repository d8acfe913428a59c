/* Sampling, host side. The kernel reads its parameters from pinned host memory and writes its
 * results there (zero-copy), so sampling is one launch and no copies. */
#include "backend/cuda/sampling/sampler.h"

#include <assert.h>

#include "backend/cuda/sampling/slices.h"

static_assert(sizeof(mr_sampler_adjustment) == sizeof(mr_logit_adjustment),
              "logit adjustments are copied as they are");
static_assert(sizeof(mr_sampler_result) == sizeof(mr_sample_result),
              "results are copied as they are");
static_assert(MR_SAMPLER_MAX_DRAFTS == MR_MAX_DRAFTS, "the kernels have a copy of the limit");

enum { WARPS = 8 }; /* of the kernels that have a thread for each word */

struct mr_sampler {
    int32_t max_samples, n_pending, n_drafts;
    mr_sampling_kernel sample;
    mr_kernel *advance_positions;
    /* These four are pinned. The extras are masks and logit adjustments, and grow as needed. */
    mr_sampler_input *inputs;
    mr_sampler_result *results;
    int32_t *drafts;
    char *extras;
    size_t extras_capacity;
    CUevent sampled, posted;
};

static mr_status prepare(mr_sampler *sampler, mr_gpu *gpu, int32_t vocabulary, mr_error *err)
{
    size_t most = MR_MAX(sampler->max_samples, 1);
    MR_TRY(mr_sampling_request(&sampler->sample, gpu, "sample", vocabulary, sampler->max_samples,
                               true, err));
    MR_TRY(MR_CU(gpu, err, cuMemHostAlloc, (void **)&sampler->inputs,
                 most * sizeof *sampler->inputs, 0));
    MR_TRY(MR_CU(gpu, err, cuMemHostAlloc, (void **)&sampler->results,
                 most * sizeof *sampler->results, 0));
    MR_TRY(MR_CU(gpu, err, cuMemHostAlloc, (void **)&sampler->drafts,
                 most * MR_MAX_DRAFTS * sizeof *sampler->drafts, 0));
    MR_TRY(MR_CU(gpu, err, cuEventCreate, &sampler->sampled, CU_EVENT_DISABLE_TIMING));
    MR_TRY(MR_CU(gpu, err, cuEventCreate, &sampler->posted, CU_EVENT_DISABLE_TIMING));
    return mr_kernel_request(&sampler->advance_positions, gpu, "advance_positions", &(mr_buffer){0},
                             WARPS, 0, err);
}

mr_status mr_gpu_prepare_sampler(mr_sampler **out, mr_device *device, int32_t vocabulary,
                                 int32_t max_samples, mr_error *err)
{
    *out = mr_alloc(1, sizeof **out);
    if (!*out) return mr_fail_memory(err);
    (*out)->max_samples = max_samples;
    mr_status status = prepare(*out, mr_gpu_enter(device), vocabulary, err);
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
    void *pinned[] = {sampler->inputs, sampler->results, sampler->drafts, sampler->extras};
    for (size_t i = 0; i < MR_COUNT(pinned); i++)
        if (pinned[i]) gpu->driver.cuMemFreeHost(pinned[i]);
    if (sampler->sampled) gpu->driver.cuEventDestroy_v2(sampler->sampled);
    if (sampler->posted) gpu->driver.cuEventDestroy_v2(sampler->posted);
    mr_free(sampler);
}

/* ---- Sampling -------------------------------------------------------------------------------- */

/* Whether the copy of the previous sample's adjustments serves this one too. */
static bool shares_adjustments(const mr_sample *samples, int32_t i)
{
    return i > 0 && samples[i].adjustments == samples[i - 1].adjustments &&
           samples[i].n_adjustments <= samples[i - 1].n_adjustments;
}

static mr_status reserve_extras(mr_gpu *gpu, mr_sampler *sampler, const mr_sample *samples,
                                int32_t n_samples, mr_error *err)
{
    size_t size = 0;
    for (int32_t i = 0; i < n_samples; i++) {
        size_t n_own = shares_adjustments(samples, i) ? 0 : samples[i].n_adjustments;
        size += (n_own + samples[i].n_revisions) * sizeof(mr_logit_adjustment);
        if (samples[i].mask) size += mr_token_mask_bytes(sampler->sample.vocabulary);
    }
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

static void write_inputs(mr_sampler *sampler, const mr_sample *samples, int32_t n_samples)
{
    int32_t vocabulary = sampler->sample.vocabulary;
    char *extras = sampler->extras;
    for (int32_t i = 0; i < n_samples; i++) {
        const mr_sample *sample = &samples[i];
        mr_sampler_input *to = &sampler->inputs[i];
        *to = (mr_sampler_input){
            .noise = sample->noise,
            .row = sample->row,
            .slot = sample->slot,
            .forced = sample->forced,
            .top_k = sample->top_k < vocabulary ? sample->top_k : 0,
            .n_adjustments = sample->n_adjustments,
            .n_revisions = sample->n_revisions,
            .n_top = sample->n_top,
            .logprobs = sample->logprobs,
            .draft = sample->draft,
            .temperature = sample->temperature,
            .top_p = sample->top_p,
            .min_p = sample->min_p,
        };
        to->adjustments = shares_adjustments(samples, i)
                              ? to[-1].adjustments
                              : put_extra(&extras, sample->adjustments,
                                          sample->n_adjustments * sizeof *sample->adjustments);
        to->revisions =
            put_extra(&extras, sample->revisions, sample->n_revisions * sizeof *sample->revisions);
        to->mask = put_extra(&extras, sample->mask, mr_token_mask_bytes(vocabulary));
    }
}

/* Goes backwards, since the row of a sequence's last sample says how many it has. */
static void count_in_sequences(mr_sampler_input *inputs, int32_t n_samples, int32_t round_tokens)
{
    for (int32_t i = n_samples - 1, count = 0; i >= 0; i--) {
        int32_t place = inputs[i].row % round_tokens;
        inputs[i].n_in_sequence = count = MR_MAX(count, place + 1);
        if (place == 0) count = 0;
    }
}

mr_status mr_gpu_sample(mr_device *device, mr_sampler *sampler, const float *logits, int32_t *slots,
                        const mr_sample *samples, int32_t n_samples, const mr_round *round,
                        mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    if (n_samples > sampler->max_samples)
        return mr_fail(err, MR_ERR_ARGUMENT, "%d samples exceed the %d that were prepared for",
                       n_samples, sampler->max_samples);
    MR_TRY(reserve_extras(gpu, sampler, samples, n_samples, err));
    write_inputs(sampler, samples, n_samples);
    mr_sampler_arguments a = {
        .logits = logits, .samples = sampler->inputs, .results = sampler->results, .slots = slots};
    if (round) {
        count_in_sequences(sampler->inputs, n_samples, round->n_tokens);
        a.accepted = round->accepted, a.slot_accepted = round->slot_accepted;
        a.round_tokens = round->n_tokens;
    }
    sampler->n_pending = n_samples;
    MR_TRY(mr_sampling_launch(gpu, &sampler->sample, n_samples, &a, &a.scratch, err));
    return MR_CU(gpu, err, cuEventRecord, sampler->sampled, gpu->stream);
}

mr_status mr_gpu_collect(mr_sample_result *results, mr_device *device, mr_sampler *sampler,
                         mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    MR_TRY(MR_CU(gpu, err, cuEventSynchronize, sampler->sampled));
    if (sampler->n_pending) memcpy(results, sampler->results, sampler->n_pending * sizeof *results);
    return MR_OK;
}

/* ---- Rounds ---------------------------------------------------------------------------------- */

/* With no PDL on either side: copy_words has no wait, and later kernels read positions before
 * theirs. */
static mr_status launch_for_words(mr_gpu *gpu, const mr_kernel *kernel, int32_t count,
                                  const void *arguments, mr_error *err)
{
    if (!count) return MR_OK;
    gpu->pdl_next = false;
    mr_status status =
        mr_launch(gpu, kernel, (mr_grid){MR_DIVIDE_UP(count, 32 * WARPS), 1, 1}, arguments, err);
    gpu->pdl_next = false;
    return status;
}

mr_status mr_gpu_post_drafts(mr_device *device, mr_sampler *sampler, const int32_t *drafts,
                             int32_t count, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    if (count > sampler->max_samples * MR_MAX_DRAFTS)
        return mr_fail(err, MR_ERR_ARGUMENT, "%d drafts exceed the %d that were prepared for",
                       count, sampler->max_samples * MR_MAX_DRAFTS);
    sampler->n_drafts = count;
    mr_memory_arguments a = {.to = sampler->drafts, .from = drafts, .count = count};
    MR_TRY(launch_for_words(gpu, gpu->copy_words, count, &a, err));
    return MR_CU(gpu, err, cuEventRecord, sampler->posted, gpu->stream);
}

mr_status mr_gpu_collect_drafts(int32_t *drafts, mr_device *device, mr_sampler *sampler,
                                mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    MR_TRY(MR_CU(gpu, err, cuEventSynchronize, sampler->posted));
    if (sampler->n_drafts) memcpy(drafts, sampler->drafts, sampler->n_drafts * sizeof *drafts);
    return MR_OK;
}

mr_status mr_gpu_advance_positions(mr_device *device, mr_sampler *sampler, int32_t *positions,
                                   const int32_t *slots, int32_t count,
                                   const int32_t *slot_accepted, mr_error *err)
{
    mr_advance_arguments a = {positions, slots, slot_accepted, count};
    return launch_for_words(mr_gpu_enter(device), sampler->advance_positions, count, &a, err);
}
