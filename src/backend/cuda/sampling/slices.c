#include "backend/cuda/sampling/slices.h"

#include "backend/cuda/runtime/memory.h"

enum { SLICE_LOGITS = 4096, FIXED_SHARED_BYTES = 19 << 10 };

static int32_t count_slices(const mr_gpu *gpu, int32_t vocabulary, int32_t n_samples)
{
    int32_t most = MR_MIN(MR_DIVIDE_UP(vocabulary, SLICE_LOGITS), MR_SAMPLER_MAX_SLICES);
    if (gpu->config.deterministic) return most; /* the count sets the order of the softmax's sum */
    return MR_MAX(1, MR_MIN(most, gpu->card.n_sms / n_samples));
}

static void want_scratch(mr_gpu *gpu, int32_t vocabulary, int32_t max_samples)
{
    size_t block_bytes =
        MR_SAMPLER_MAX_CANDIDATES * sizeof(mr_sampler_candidate) + sizeof(mr_sampler_slice);
    /* Fewer samples may be cut into more slices, but only to fill the SMs. */
    size_t n_blocks =
        MR_MAX(max_samples * count_slices(gpu, vocabulary, max_samples), gpu->card.n_sms);
    mr_scratch_want(gpu, MR_SCRATCH_SUMS,
                    n_blocks * block_bytes + max_samples * sizeof(mr_sampler_verdict));
    mr_scratch_want(gpu, MR_SCRATCH_COUNTERS, 2 * sizeof(unsigned) * max_samples);
}

mr_status mr_sampling_request(mr_sampling_kernel *out, mr_gpu *gpu, const char *name,
                              int32_t vocabulary, int32_t max_samples, bool adjusts, mr_error *err)
{
    int shared_bytes = FIXED_SHARED_BYTES + (int)mr_token_mask_bytes(vocabulary);
    if (shared_bytes > gpu->shared_bytes)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "a vocabulary of %d is too large for this GPU; use --device cpu",
                       vocabulary);
    out->vocabulary = vocabulary;
    want_scratch(gpu, vocabulary, MR_MAX(max_samples, 1));
    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "VOCABULARY=%d ADJUSTS=%d ", vocabulary, adjusts);
    return mr_kernel_request(&out->kernel, gpu, name, &defines, 32, shared_bytes, err);
}

mr_status mr_sampling_launch(mr_gpu *gpu, const mr_sampling_kernel *kernel, int32_t n_samples,
                             const void *arguments, mr_sampler_scratch *scratch, mr_error *err)
{
    if (!n_samples) return MR_OK;
    int32_t n_slices = count_slices(gpu, kernel->vocabulary, n_samples);
    size_t n_blocks = (size_t)n_samples * n_slices;
    scratch->candidates = gpu->scratch[MR_SCRATCH_SUMS].memory;
    scratch->slices = (void *)(scratch->candidates + n_blocks * MR_SAMPLER_MAX_CANDIDATES);
    scratch->verdicts = (void *)(scratch->slices + n_blocks);
    scratch->counters = gpu->scratch[MR_SCRATCH_COUNTERS].memory;
    return mr_launch(gpu, kernel->kernel, (mr_grid){n_slices, n_samples, 1}, arguments, err);
}
