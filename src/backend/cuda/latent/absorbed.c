#include "backend/cuda/latent/absorbed.h"

#include "backend/cuda/runtime/memory.h"

enum { ATTEND_WARPS = 4, MAX_STAGES = 4, OUTPUT_WARPS = MR_LATENT_OUTPUT_ROWS / 8 };

/* A split's queries and its partial are each about as large as a tile of the cache, so it gets at
 * least two tiles. One block has to merge all of a head's splits, so they stop at about one for
 * each SM. */
enum { MIN_SPLIT_TILES = 2, MAX_SPLITS = 128 };

static mr_status attend(mr_gpu *gpu, const mr_absorbed_form *form, int32_t n_heads,
                        const mr_latent_arguments *a, int32_t longest_run, mr_error *err)
{
    /* Two bounds on the row tiles of all runs, and those of splits.cuh on the further blocks. */
    size_t n_runs = a->n_absorbed_sequences, rows = form->block_rows;
    size_t row_tiles =
        MR_MIN(n_runs * MR_DIVIDE_UP((size_t)longest_run * n_heads, rows),
               ((size_t)a->n_absorbed_tokens * n_heads + n_runs * (rows - 1)) / rows);
    size_t blocks = MR_MIN(row_tiles + form->blocks_to_fill, row_tiles * form->max_splits);
    return mr_launch(gpu, form->attend, (mr_grid){blocks, 1, 1}, a, err);
}

/* The fewer tokens there are, the more splits each has, and the more threads share their merge. */
static mr_status project(mr_gpu *gpu, const mr_absorbed_form *form,
                         const mr_latent_attention_op *op, mr_latent_arguments *a, mr_error *err)
{
    int32_t slices = MR_DIVIDE_UP(op->value_size, MR_LATENT_OUTPUT_ROWS);
    int32_t n_tokens = a->n_absorbed_tokens, groups = mr_token_groups(gpu, op->n_heads * slices);
    a->tile_tokens = MR_MIN(MR_DIVIDE_UP(n_tokens, groups), MR_LATENT_OUTPUT_TOKENS);
    groups = MR_MIN(groups, MR_DIVIDE_UP(n_tokens, a->tile_tokens));
    int32_t most_lanes = MR_MIN(32 * OUTPUT_WARPS / (a->tile_tokens * op->rank / 8), 32);
    for (a->merge_lanes = 1; 2 * a->merge_lanes <= most_lanes;) a->merge_lanes *= 2;
    return mr_launch(gpu, form->output, (mr_grid){op->n_heads, slices, groups}, a, err);
}

mr_status mr_absorbed_run(mr_gpu *gpu, const mr_absorbed_form *form,
                          const mr_latent_attention_op *op, mr_latent_arguments a,
                          int32_t longest_run, mr_error *err)
{
    char *scratch = gpu->scratch[MR_SCRATCH_SUMS].memory;
    a.partials = (unsigned short *)scratch;
    a.log_sums = (float *)(scratch + form->log_sums_at);
    a.splits = (mr_latent_splits *)(scratch + form->splits_at);
    a.blocks_to_fill = form->blocks_to_fill;
    a.min_split_tiles = form->min_split_tiles, a.max_splits = form->max_splits;
    MR_TRY(attend(gpu, form, op->n_heads, &a, longest_run, err));
    return project(gpu, form, op, &a, err);
}

/* Unsplit, a token's sums depend only on its position, as deterministic mode requires. Drafters are
 * exempt from that, since their results change no reply. */
static void plan_splits(mr_absorbed_form *form, const mr_gpu *gpu, const mr_latent_attention_op *op,
                        int32_t block_bytes)
{
    const mr_device_config *config = &gpu->config;
    bool whole =
        config->attention == MR_ATTENTION_DIRECT || (config->deterministic && !op->skips_first);
    int32_t partition = config->attention == MR_ATTENTION_SPLIT ? config->attention_partition : 0;
    form->max_splits = whole ? 1 : MAX_SPLITS;
    form->min_split_tiles = partition ? 1 + (partition - 1) / MR_LATENT_KV_TILE : MIN_SPLIT_TILES;
    bool two_fit = 2 * block_bytes + 1024 <= gpu->card.shared_bytes;
    form->blocks_to_fill = gpu->card.n_sms * (two_fit ? 2 : 1);
}

mr_status mr_absorbed_prepare(mr_absorbed_form *form, mr_gpu *gpu, const mr_op *op,
                              const mr_limits *limits, mr_error *err)
{
    const mr_latent_attention_op *l = &op->latent_attention;
    /* As many rows as have room for their queries and accumulators in the registers. */
    int32_t rows = form->block_rows = l->rank <= 256 ? 32 : 24;
    int32_t stage = MR_LATENT_KV_TILE * (mr_latent_width(l) + 8) * 2;
    int32_t fixed =
        rows * (ATTEND_WARPS * (MR_LATENT_KV_TILE + 4) * 4 + (MR_LATENT_KV_TILE + 8) * 2 + 4);
    int32_t stages = MR_MIN((gpu->half_sm_shared_bytes - fixed) / stage, MAX_STAGES);
    plan_splits(form, gpu, l, fixed + stages * stage);

    size_t query_rows = (size_t)limits->tokens * l->n_heads;
    size_t partial_rows = query_rows + (size_t)form->blocks_to_fill * rows;
    form->log_sums_at = partial_rows * l->rank * 2;
    form->splits_at = form->log_sums_at + MR_ROUND_UP(partial_rows * sizeof(float), 16);
    mr_scratch_want(gpu, MR_SCRATCH_SUMS,
                    form->splits_at + limits->tokens * sizeof(mr_latent_splits));
    mr_scratch_want(gpu, MR_SCRATCH_INTERMEDIATE, query_rows * mr_latent_width(l) * 2);

    mr_buffer defines = mr_latent_defines(op);
    mr_buffer_printf(&defines, "ROWS=%d STAGES=%d ", rows, stages);
    MR_TRY(mr_kernel_request(&form->attend, gpu, "latent_absorbed", &defines, ATTEND_WARPS,
                             fixed + stages * stage, err));
    defines = mr_latent_defines(op);
    return mr_kernel_request(&form->output, gpu, "latent_output", &defines, OUTPUT_WARPS,
                             MR_LATENT_OUTPUT_TOKENS * (l->rank + 32) * 2, err);
}
