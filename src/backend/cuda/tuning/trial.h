/* The tuner's experiments. Each gives the seconds of every candidate on random data, or infinity
 * for one that cannot run here or whose result is not the reference's. */
#pragma once

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/gemm/gemm.h"

mr_status mr_trial_gemm_configs(double *seconds, mr_gpu *gpu, const mr_gemm_plan *plan,
                                int32_t n_tokens, const mr_gemm_config *configs, int count,
                                const mr_gemm_config *reference, mr_error *err);

/* One sequence decodes at `context`, with each of `partitions` as its plan's least. The reference
 * is the last of them. */
mr_status mr_trial_partitions(double *seconds, mr_gpu *gpu, mr_attention *attention,
                              int32_t context, const int32_t *partitions, int count, mr_error *err);
