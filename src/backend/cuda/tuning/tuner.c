#include "backend/cuda/tuning/tuner.h"

#include <stdio.h>

#include "backend/cuda/runtime/profile_key.h"
#include "backend/cuda/tuning/trial.h"
#include "base/threads.h"

/* The time for tuning while an engine starts. `millrace tune` has no limit. */
#define STARTUP_SECONDS 4.0
/* A candidate must beat the default by 3%. A smaller gain is noise, and the default is better
 * tested. */
#define MARGIN 0.97

/* The order in which batch buckets are tuned, in case time runs out. Decode of one token matters
 * most, and then the prefill of long prompts. */
static const int BUCKET_ORDER[MR_GEMM_BUCKETS] = {0, 11, 3, 6, 1, 2, 4, 5, 7, 8, 9, 10};

/* Whether a bucket of the plan is still to be tuned. None is if cuBLASLt failed to open, because a
 * winner found without cuBLASLt would stay in the profile after it is installed. */
static bool lacks_entry(mr_gpu *gpu, const mr_gemm_plan *plan, int bucket)
{
    return bucket <= mr_gemm_bucket(plan->max_tokens) && gpu->blas_failure.status == MR_OK &&
           !mr_profile_winner(gpu, &plan->shape, sizeof plan->shape, 1 << bucket);
}

/* Picks the winner among `count` candidates, of which the first is the default, and returns its
 * index. Adds the verdict to `entry`, which the profile takes over. An infinite time means that the
 * candidate failed or gave a wrong result. `seconds` is NULL if there was no time to run any. */
static int decide(mr_gpu *gpu, json_t *entry, const char *const *names, const double *seconds,
                  int count)
{
    int best = 0;
    json_t *times = json_object(), *rejected = json_array();
    for (int i = 0; seconds && i < count; i++) {
        if (isinf(seconds[i]))
            json_array_append_new(rejected, json_string(names[i]));
        else
            json_object_set_new(times, names[i], json_real(seconds[i] * 1e6));
        if (seconds[i] < seconds[best] && seconds[i] < MARGIN * seconds[0]) best = i;
    }
    const char *reason = !seconds ? MR_OUT_OF_TIME
                         : best   ? "the fastest, and ahead of the default by 3% or more"
                                  : "the default: nothing was 3% faster";
    json_t *verdict = json_pack("{s:s, s:s, s:o, s:o}", "winner", names[best], "reason", reason,
                                "times_us", times, "rejected", rejected);
    if (json_object_update_new(entry, verdict) == 0)
        mr_profile_put(gpu, entry);
    else
        json_decref(entry);
    return best;
}

/* ---- GEMMs ----------------------------------------------------------------------------------- */

static json_t *gemm_entry(const mr_gemm_plan *plan, int bucket)
{
    mr_profile_key key;
    mr_profile_format format;
    mr_profile_write_key(key, &plan->shape, sizeof plan->shape, 1 << bucket);
    mr_profile_name_format(format, plan->gemms->matrix->parts[0], plan->shape.prologue.scheme);
    return json_pack("{s:s, s:s?, s:s, s:i, s:i, s:i, s:b}", "key", key, "operator",
                     plan->gemms->name, "format", format, "rows", plan->shape.matrix.rows,
                     "columns", plan->shape.matrix.columns, "tokens", 1 << bucket, "deterministic",
                     plan->shape.deterministic);
}

/* Lists a bucket's candidates and requests their kernels, along with the portable kernel that is
 * their reference. */
static mr_status prepare_candidates(mr_gemm_config configs[MR_MAX_GEMM_CONFIGS], int *count,
                                    mr_gemm_config *portable, mr_gpu *gpu, const mr_gemm_plan *plan,
                                    int bucket, mr_error *err)
{
    *count = mr_list_gemm_configs(configs, gpu, &plan->shape, bucket, plan->ruled_out);
    *portable = mr_portable_config;
    int32_t tokens = mr_gemm_plan_tokens(plan, bucket);
    for (int i = 0; i < *count; i++)
        MR_TRY(mr_gemm_prepare(&configs[i], gpu, &plan->shape, tokens, err));
    return mr_gemm_prepare(portable, gpu, &plan->shape, tokens, err);
}

static mr_status tune_gemm(mr_gpu *gpu, mr_gemm_plan *plan, int bucket, bool in_time, mr_error *err)
{
    mr_gemm_config configs[MR_MAX_GEMM_CONFIGS] = {plan->configs[bucket]}, portable;
    const char *names[MR_MAX_GEMM_CONFIGS];
    double seconds[MR_MAX_GEMM_CONFIGS];
    int count = 1;
    if (in_time) {
        MR_TRY(prepare_candidates(configs, &count, &portable, gpu, plan, bucket, err));
        MR_TRY(mr_trial_gemm_configs(seconds, gpu, plan, mr_gemm_plan_tokens(plan, bucket), configs,
                                     count, &portable, err));
    }
    for (int i = 0; i < MR_MAX_GEMM_CONFIGS; i++) names[i] = configs[i].name;
    plan->configs[bucket] =
        configs[decide(gpu, gemm_entry(plan, bucket), names, in_time ? seconds : NULL, count)];
    return MR_OK;
}

/* Tunes one batch bucket of every plan. All the kernels are requested first, so that they compile
 * in parallel. */
static mr_status tune_bucket(bool *changed, mr_gpu *gpu, int bucket, double deadline, mr_error *err)
{
    bool compiled = mr_now() < deadline, any = false;
    for (mr_gemm_plan *plan = gpu->plans; plan; plan = plan->next) {
        mr_gemm_config configs[MR_MAX_GEMM_CONFIGS], portable;
        int count;
        if (!lacks_entry(gpu, plan, bucket)) continue;
        *changed = any = true;
        if (compiled)
            MR_TRY(prepare_candidates(configs, &count, &portable, gpu, plan, bucket, err));
    }
    if (any) MR_TRY(mr_gpu_finish_pending(gpu, err));
    for (mr_gemm_plan *plan = gpu->plans; plan; plan = plan->next)
        if (lacks_entry(gpu, plan, bucket))
            MR_TRY(tune_gemm(gpu, plan, bucket, compiled && mr_now() < deadline, err));
    return MR_OK;
}

/* ---- Attention ------------------------------------------------------------------------------- */

/* Tunes the fewest KV tokens that are worth a split of decode attention (split-KV). It is timed at
 * a context length where that choice decides the time. */
static mr_status tune_attention(bool *changed, mr_gpu *gpu, mr_attention_plan *plan,
                                double deadline, mr_error *err)
{
    enum { CONTEXT = 640, COUNT = 5 };
    const mr_attention_op *op = &plan->users->op.attention;
    if (plan->tuned || !plan->decode || gpu->config.attention != MR_ATTENTION_AUTO) return MR_OK;
    plan->tuned = true;
    int32_t shape[] = {op->n_heads,    op->n_kv_heads,       op->head_size,
                       op->cache.type, op->cache.block_size, op->window};
    const char *winner = mr_profile_winner(gpu, shape, sizeof shape, CONTEXT);

    int32_t partitions[COUNT] = {plan->min_split_tokens, plan->min_split_tokens / 2,
                                 plan->min_split_tokens * 3 / 2, 2 * plan->min_split_tokens,
                                 CONTEXT};
    char spellings[COUNT][32];
    const char *names[COUNT];
    for (int i = 0; i < COUNT; i++) {
        snprintf(spellings[i], sizeof spellings[i], "partition-%d", partitions[i]);
        names[i] = spellings[i];
        if (winner && strcmp(winner, names[i]) == 0) plan->min_split_tokens = partitions[i];
    }
    if (winner || gpu->config.tuning == MR_TUNING_CACHED) return MR_OK;

    double seconds[COUNT];
    bool in_time = mr_now() < deadline;
    if (in_time)
        MR_TRY(mr_trial_partitions(seconds, gpu, plan->users, CONTEXT, partitions, COUNT, err));
    mr_profile_key key;
    mr_profile_write_key(key, shape, sizeof shape, CONTEXT);
    json_t *entry =
        json_pack("{s:s, s:s, s:s, s:i, s:i, s:i, s:i, s:i, s:i}", "key", key, "operator",
                  "attention", "format", mr_float_name(op->cache.type), "heads", op->n_heads,
                  "kv_heads", op->n_kv_heads, "head_size", op->head_size, "window", op->window,
                  "block_size", op->cache.block_size, "context", CONTEXT);
    plan->min_split_tokens = partitions[decide(gpu, entry, names, in_time ? seconds : NULL, COUNT)];
    *changed = true;
    return MR_OK;
}

mr_status mr_tune(mr_gpu *gpu, mr_error *err)
{
    mr_tuning mode = gpu->config.tuning;
    if (mode == MR_TUNING_OFF) return MR_OK;
    /* A bucket's compiles cannot be interrupted, so none starts in the last third of the budget. */
    double deadline = mode == MR_TUNING_FULL ? INFINITY : mr_now() + STARTUP_SECONDS * 2 / 3;
    bool changed = false;
    mr_status status = MR_OK;
    for (mr_attention_plan *plan = gpu->attention_plans; plan && status == MR_OK; plan = plan->next)
        status = tune_attention(&changed, gpu, plan, deadline, err);
    for (int i = 0; i < MR_GEMM_BUCKETS && status == MR_OK && mode != MR_TUNING_CACHED; i++)
        status = tune_bucket(&changed, gpu, BUCKET_ORDER[i], deadline, err);
    if (changed) mr_profile_save(gpu);
    /* A card with too little free memory for the trials can still run the defaults. */
    return status == MR_ERR_MEMORY ? MR_OK : status;
}
