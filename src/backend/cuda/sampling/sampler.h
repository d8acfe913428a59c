/* The sampling entries of mr_backend, which backend.h describes. */
#pragma once

#include "backend/cuda/runtime/gpu.h"

mr_status mr_gpu_prepare_sampler(mr_sampler **out, mr_device *device, int32_t vocabulary,
                                 int32_t max_samples, mr_error *err);
mr_status mr_gpu_sample(mr_device *device, mr_sampler *sampler, const float *logits, int32_t *slots,
                        const mr_sample *samples, int32_t n_samples, const mr_round *round,
                        mr_error *err);
mr_status mr_gpu_collect(mr_sample_result *results, mr_device *device, mr_sampler *sampler,
                         mr_error *err);
void mr_gpu_free_sampler(mr_device *device, mr_sampler *sampler);
mr_status mr_gpu_post_drafts(mr_device *device, mr_sampler *sampler, const int32_t *drafts,
                             int32_t count, mr_error *err);
mr_status mr_gpu_collect_drafts(int32_t *drafts, mr_device *device, mr_sampler *sampler,
                                mr_error *err);
mr_status mr_gpu_advance_positions(mr_device *device, mr_sampler *sampler, int32_t *positions,
                                   const int32_t *slots, int32_t count,
                                   const int32_t *slot_accepted, mr_error *err);
