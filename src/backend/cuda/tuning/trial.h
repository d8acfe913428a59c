/* The tuner's trials. Each runs every candidate on random data, and gives its time in seconds. The
 * time is infinite for a candidate that cannot run here, or whose result differs from the
 * reference's. */
#pragma once

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/gemm/gemm.h"

mr_status mr_trial_gemm_configs(double *seconds, mr_gpu *gpu, const mr_gemm_plan *plan,
                                int32_t n_tokens, const mr_gemm_config *configs, int count,
                                const mr_gemm_config *reference, mr_error *err);

/* Times decode attention for one sequence of `context` tokens, with each of `partitions` as the
 * fewest KV tokens for a split. The last of them is the reference. */
mr_status mr_trial_partitions(double *seconds, mr_gpu *gpu, mr_attention *attention,
                              int32_t context, const int32_t *partitions, int count, mr_error *err);
