/* The host side of attention_verify and attention_merge. */
#include "backend/cuda/attention/verify.h"

#include "backend/cuda/attention/heads.h"
#include "backend/cuda/runtime/memory.h"

enum { WARPS = 4, MAX_STAGES = 16 }; /* in a block */
enum { MAX_SPLITS = 64, MIN_SPLITS = 4 };
enum { LANE_SPLITS = 8 }; /* the partials that a thread of the merge loads at once */

/* A context is split until every SM has a block, and a long one until it has two. A large batch
 * fills the GPU without splits, but keeps a few for its longest sequences. */
mr_status mr_verify_launch(mr_gpu *gpu, const mr_verify_plan *plan, const mr_attention_op *op,
                           mr_attention_arguments a, const mr_batch *batch, mr_error *err)
{
    int32_t room = plan->max_partials / (batch->n_tokens * op->n_heads);
    if (!room)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "a round has %d tokens, but the limit is %d",
                       batch->n_tokens, MR_MAX_ROUND_TOKENS);
    int32_t rows = batch->longest_run * (op->n_heads / op->n_kv_heads);
    const struct mr_verify_variant *variant = plan->variants;
    while (variant->block_rows < rows && variant + 1 < plan->variants + plan->n_variants) variant++;

    int32_t row_blocks = op->n_kv_heads * MR_DIVIDE_UP(rows, variant->block_rows);
    int32_t blocks = row_blocks * batch->n_sequences, n_sms = gpu->card.n_sms;
    int32_t splits = MR_MAX(2 * n_sms / blocks, MIN_SPLITS);
    if (gpu->config.attention == MR_ATTENTION_DIRECT) splits = 1;
    a.max_splits = MR_MIN(splits, MR_MIN(room, MAX_SPLITS));
    a.splits_to_fill = MR_MAX(n_sms / blocks, 1);
    a.min_split_tokens = variant->min_split_tokens;
    a.run_tokens = batch->longest_run;
    a.split_buffers = gpu->scratch[MR_SCRATCH_SUMS].memory;
    for (a.merge_lanes = 1; a.merge_lanes * LANE_SPLITS < a.max_splits;) a.merge_lanes *= 2;
    MR_TRY(mr_launch(gpu, variant->kernel, (mr_grid){row_blocks, batch->n_sequences, a.max_splits},
                     &a, err));

    int32_t token_threads = op->n_heads * op->head_size / 4 * a.merge_lanes;
    return mr_launch(gpu, plan->merge,
                     (mr_grid){MR_DIVIDE_UP(token_threads, 32 * WARPS), batch->n_tokens, 1}, &a,
                     err);
}

/* The query rows whose accumulators fit a warp's registers. */
static int32_t warp_rows(const mr_attention_op *op)
{
    return op->head_size <= 256 ? 16 : 8;
}

/* Adds the variant in which `team_warps` warps share each tile of the cache, unless shared memory
 * would leave each team less than double buffering. With one team it never does. */
static mr_status add_variant(mr_verify_plan *plan, mr_gpu *gpu, const mr_op *op, int32_t team_warps,
                             mr_error *err)
{
    const mr_attention_op *a = &op->attention;
    int32_t teams = WARPS / team_warps, rows = team_warps * warp_rows(a);
    int32_t queries = rows * (a->head_size + 8) * 2, stage = mr_kv_stage_bytes(a);
    int32_t stages = MR_MIN((gpu->half_sm_shared_bytes - queries) / stage, MAX_STAGES) / teams;
    if (stages < 2 && teams > 1) return MR_OK;

    struct mr_verify_variant *variant = &plan->variants[plan->n_variants++];
    variant->block_rows = rows;
    variant->min_split_tokens = 32 * teams; /* a split's partials cost about a tile or two */
    mr_buffer defines = mr_head_defines(op);
    mr_buffer_printf(&defines, "TEAMS=%d TEAM_WARPS=%d WARP_ROWS=%d STAGES=%d ", teams, team_warps,
                     warp_rows(a), stages);
    int32_t bytes = MR_MAX(queries + teams * stages * stage, teams * rows * mr_partial_bytes(a));
    return mr_kernel_request(&variant->kernel, gpu, "attention_verify", &defines, WARPS, bytes,
                             err);
}

mr_status mr_verify_request(mr_verify_plan *plan, mr_gpu *gpu, const mr_op *op, bool optional,
                            mr_error *err)
{
    const mr_attention_op *a = &op->attention;
    int32_t gqa_group = a->n_heads / a->n_kv_heads, block_rows = 0;
    for (int32_t warps = 1; warps <= WARPS && block_rows < a->round_tokens * gqa_group;
         warps *= 2) {
        if (warps < WARPS && warps * warp_rows(a) < 2 * gqa_group) continue; /* it holds no run */
        MR_TRY(add_variant(plan, gpu, op, warps, err));
        if (plan->n_variants) block_rows = plan->variants[plan->n_variants - 1].block_rows;
    }
    mr_buffer defines = mr_head_defines(op);
    mr_buffer_printf(&defines, "WARPS=%d LANE_SPLITS=%d ", WARPS, LANE_SPLITS);
    MR_TRY(mr_kernel_request(&plan->merge, gpu, "attention_merge", &defines, WARPS, 0, err));
    if (optional) {
        mr_kernel_make_optional(plan->merge, 1);
        for (int32_t i = 0; i < plan->n_variants; i++)
            mr_kernel_make_optional(plan->variants[i].kernel, 1);
    }
    /* Two blocks on each SM, or two splits of the largest round. */
    plan->max_partials = 2 * MR_MAX(gpu->card.n_sms * block_rows, MR_MAX_ROUND_TOKENS * a->n_heads);
    mr_scratch_want(gpu, MR_SCRATCH_SUMS, (size_t)plan->max_partials * mr_partial_bytes(a));
    return MR_OK;
}

bool mr_verify_failed(const mr_verify_plan *plan)
{
    for (int32_t i = 0; i < plan->n_variants; i++)
        if (mr_kernel_failed(plan->variants[i].kernel)) return true;
    return mr_kernel_failed(plan->merge);
}
