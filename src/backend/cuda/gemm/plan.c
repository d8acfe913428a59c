/* GEMM plans: sharing one among GEMMs of equal shape, choosing its configs, and replacing the
 * configs that fail on this card. */
#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/runtime/profile_key.h"

/* Chooses and prepares a config for each batch bucket: the tuning profile's winner if that is still
 * a candidate, and otherwise the default. */
static mr_status choose_configs(mr_gpu *gpu, mr_gemm_plan *plan, mr_error *err)
{
    for (int bucket = 0; bucket <= mr_gemm_bucket(plan->max_tokens); bucket++) {
        mr_gemm_config configs[MR_MAX_GEMM_CONFIGS];
        int chosen = mr_list_gemm_configs(configs, gpu, &plan->shape, bucket, plan->ruled_out) - 1;
        const char *winner = mr_profile_winner(gpu, &plan->shape, sizeof plan->shape, 1 << bucket);
        while (chosen && !(winner && strcmp(configs[chosen].name, winner) == 0)) chosen--;
        plan->configs[bucket] = configs[chosen];
        MR_TRY(mr_gemm_prepare(&plan->configs[bucket], gpu, &plan->shape,
                               mr_gemm_plan_tokens(plan, bucket), err));
    }
    return MR_OK;
}

mr_status mr_gemm_join_plan(mr_gemm *gemm, mr_gpu *gpu, const mr_gemm_shape *shape,
                            int32_t max_tokens, mr_error *err)
{
    mr_gemm_plan *plan = gpu->plans;
    while (plan &&
           (plan->max_tokens != max_tokens || !mr_same_bytes(&plan->shape, shape, sizeof *shape)))
        plan = plan->next;
    if (!plan) {
        plan = mr_alloc(1, sizeof *plan);
        if (!plan) return mr_fail_memory(err);
        *plan = (mr_gemm_plan){.next = gpu->plans, .shape = *shape, .max_tokens = max_tokens};
        gpu->plans = plan;
    }
    gemm->plan = plan;
    gemm->next = plan->gemms;
    plan->gemms = gemm;
    return gemm->next ? MR_OK : choose_configs(gpu, plan, err);
}

void mr_gemm_leave_plan(mr_gpu *gpu, mr_gemm *gemm)
{
    mr_gemm_plan *plan = gemm->plan;
    if (!plan) return;
    MR_UNLINK(&plan->gemms, gemm);
    if (plan->gemms) return;
    MR_UNLINK(&gpu->plans, plan);
    mr_free(plan);
}

/* Whether a bucket's config cannot run here. cuBLASLt is asked only once for each kind of config,
 * because the query loads its kernels. */
static bool config_fails(mr_gpu *gpu, mr_gemm_plan *plan, int bucket)
{
    const mr_gemm_config *config = &plan->configs[bucket];
    if (mr_kernel_failed(config->kernel) || mr_kernel_failed(config->dequantize)) return true;
    if (config->kind < MR_GEMM_BLAS || plan->accepted & mr_gemm_config_bit(config)) return false;
    mr_error why;
    int32_t tokens = mr_gemm_plan_tokens(plan, bucket);
    if (mr_gemm_check_blas(gpu, config, plan->gemms, tokens, &why) != MR_OK) {
        mr_gpu_note_fallback(gpu, &why);
        return true;
    }
    plan->accepted |= mr_gemm_config_bit(config);
    return false;
}

/* A kind of config that fails in one bucket is ruled out in all, so that under --deterministic
 * every bucket still sums in the same order. */
mr_status mr_gpu_fall_back_linear(bool *changed, mr_gpu *gpu, mr_error *err)
{
    for (mr_gemm_plan *plan = gpu->plans; plan; plan = plan->next) {
        unsigned before = plan->ruled_out;
        for (int bucket = 0; bucket <= mr_gemm_bucket(plan->max_tokens); bucket++)
            if (config_fails(gpu, plan, bucket))
                plan->ruled_out |= mr_gemm_config_bit(&plan->configs[bucket]);
        if (plan->ruled_out == before) continue;
        *changed = true;
        MR_TRY(choose_configs(gpu, plan, err));
    }
    return MR_OK;
}
