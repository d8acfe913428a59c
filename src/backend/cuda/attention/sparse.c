/* The host side of attention_sparse and sparse_merge. */
#include "backend/cuda/attention/sparse.h"

#include "backend/cuda/attention/heads.h"
#include "backend/cuda/runtime/memory.h"

enum {
    WARPS = 4,
    TILE_HEADS = 16, /* query heads in a block, whose accumulators fill a warp's registers */
    MAX_HEAD_SIZE = 256,
    MAX_ATTENDED = 6144, /* their list and two stages for each warp then fit 99 KB */
    MAX_STAGES = 4,
    /* 2,048 chosen positions and a few more are 33 splits, of one tile for each warp. */
    MERGE_LANES = 4,
    LANE_SPLITS = 9,
};

/* The tokens are split until each SM has two blocks, whatever their contexts, so that one CUDA
 * graph serves all. */
mr_status mr_sparse_launch(mr_gpu *gpu, const mr_sparse_plan *plan, const mr_attention_op *op,
                           mr_attention_arguments a, int32_t n_tokens, mr_error *err)
{
    int32_t head_tiles = op->n_kv_heads * MR_DIVIDE_UP(op->n_heads / op->n_kv_heads, TILE_HEADS);
    int32_t useful = MR_DIVIDE_UP(mr_most_attended(op->sparsity), 16 * WARPS);
    int32_t fit = 2 * gpu->card.n_sms / head_tiles / n_tokens;
    a.max_splits = MR_MAX(MR_MIN(MR_MIN(useful, fit), MERGE_LANES * LANE_SPLITS), 1);
    if (!plan->merge) a.max_splits = 1;
    a.split_buffers = gpu->scratch[MR_SCRATCH_SUMS].memory;
    MR_TRY(mr_launch(gpu, plan->attend, (mr_grid){n_tokens, head_tiles, a.max_splits}, &a, err));
    if (a.max_splits == 1) return MR_OK;
    a.merge_lanes = MERGE_LANES;
    int32_t token_threads = op->n_heads * op->head_size / 4 * MERGE_LANES;
    return mr_launch(gpu, plan->merge,
                     (mr_grid){MR_DIVIDE_UP(token_threads, 32 * WARPS), n_tokens, 1}, &a, err);
}

mr_status mr_sparse_check(const mr_attention_op *op, mr_error *err)
{
    if (op->head_size > MAX_HEAD_SIZE || mr_most_attended(op->sparsity) > MAX_ATTENDED)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the model's sparse attention has heads of %d that see %d positions, but a "
                       "GPU takes at most %d and %d; use --device cpu",
                       op->head_size, mr_most_attended(op->sparsity), MAX_HEAD_SIZE, MAX_ATTENDED);
    if (op->sinks)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "on the GPU, sparse attention has no sinks");
    return MR_OK;
}

mr_status mr_sparse_request(mr_sparse_plan *plan, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    const mr_attention_op *a = &op->attention;
    int32_t heads = MR_MIN(a->n_heads / a->n_kv_heads, TILE_HEADS), stage = mr_kv_stage_bytes(a);
    int32_t list = MR_ROUND_UP(mr_most_attended(a->sparsity), 16) * (int32_t)sizeof(uint32_t);
    int32_t stages = MR_MIN((gpu->half_sm_shared_bytes - list) / (WARPS * stage), MAX_STAGES);
    mr_buffer defines = mr_head_defines(op);
    mr_buffer_printf(&defines, "WARPS=%d STAGES=%d POOLED=%d TOP_K=%d CHOSEN_COLUMN=%d ", WARPS,
                     stages, a->sparsity.block_tokens, a->sparsity.top_k, a->sparsity.column);
    MR_TRY(mr_kernel_request(&plan->attend, gpu, "attention_sparse", &defines, WARPS,
                             list + WARPS * MR_MAX(stages * stage, heads * mr_partial_bytes(a)),
                             err));
    if (gpu->config.deterministic || gpu->config.attention == MR_ATTENTION_DIRECT) return MR_OK;

    mr_scratch_want(gpu, MR_SCRATCH_SUMS,
                    (size_t)2 * gpu->card.n_sms * heads * mr_partial_bytes(a));
    defines = mr_head_defines(op);
    mr_buffer_printf(&defines, "WARPS=%d LANE_SPLITS=%d ", WARPS, LANE_SPLITS);
    return mr_kernel_request(&plan->merge, gpu, "sparse_merge", &defines, WARPS, 0, err);
}
